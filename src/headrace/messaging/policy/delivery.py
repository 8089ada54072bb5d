"""The settings that govern how a queue's messages are delivered, and their ranges."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from math import inf
from typing import Any, Self

from msgspec import Struct

from headrace.domain.errors import InvalidValue
from headrace.domain.units import parse_duration
from headrace.domain.validation import format_value, validate_integer, validate_name
from headrace.policy.limits.caps import (
    AUTO,
    MAX_CONSUMER_CONCURRENCY,
    UNLIMITED,
    validate_max_concurrency,
)
from headrace.policy.limits.manifest import AppManifest

MAX_BATCH_SIZE = 10_000
FEATURE = "messages"


class DeliverySettings(Struct, frozen=True):
    """A queue's effective settings: overrides, else declared values, else these defaults."""

    max_batch_size: int = 10
    max_batch_timeout: float = 5.0
    max_retries: int = 3
    retry_delay: float | None = None
    dead_letter_queue: str | None = None
    max_concurrency: int | None = None
    retention: float | None = None
    delivery_delay: float = 0.0
    visibility_timeout: float = 30.0

    @classmethod
    def from_settings(cls, declared: Mapping[str, Any], overrides: Mapping[str, Any]) -> Self:
        settings = {
            key: value for key, value in {**declared, **overrides}.items() if key in VALIDATORS
        }
        for key, unset_value in (("max_concurrency", AUTO), ("retention", UNLIMITED)):
            if settings.get(key) == unset_value:
                del settings[key]
        return cls(**settings)

    @property
    def effective_max_concurrency(self) -> int:
        """`max_concurrency`, or the limit of automatic scaling if that is None."""
        return self.max_concurrency or MAX_CONSUMER_CONCURRENCY


def get_declared_queues(manifest: AppManifest) -> dict[str, dict[str, Any]]:
    """Return the declared settings by queue name. Those of a consumer include its "spec"."""
    declared: dict[str, dict[str, Any]] = manifest.features.get(FEATURE, {})
    return declared


def list_consumed_queues(manifest: AppManifest) -> list[str]:
    return [name for name, settings in get_declared_queues(manifest).items() if "spec" in settings]


def merge_declarations(versions: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Merge one queue's settings from several versions of the code, as in a rolling deploy.

    The lowest `max_concurrency` and the longest `retention` win, and a version with no `retention`
    has the longest. The first version that has a consumer supplies the other settings.
    """
    merged = dict(next((version for version in versions if "spec" in version), {}))
    for key, select, default in (("max_concurrency", min, AUTO), ("retention", max, UNLIMITED)):
        merged[key] = select(
            (version.get(key, default) for version in versions),
            key=lambda value: inf if isinstance(value, str) else value,
            default=default,
        )
    return merged


def _parse_positive_duration(value: Any, label: str) -> float:
    if duration := parse_duration(value, label):
        return duration
    raise InvalidValue(f"{label} must be more than 0.")


def _parse_retention(value: Any, label: str) -> float | str:
    return UNLIMITED if value == UNLIMITED else _parse_positive_duration(value, label)


VALIDATORS: dict[str, Callable[[Any, str], Any]] = {
    "max_batch_size": partial(validate_integer, minimum=1, maximum=MAX_BATCH_SIZE),
    "max_batch_timeout": parse_duration,
    "max_retries": partial(validate_integer, maximum=1_000_000),
    "retry_delay": parse_duration,
    "dead_letter_queue": validate_name,
    "max_concurrency": validate_max_concurrency,
    "retention": _parse_retention,
    "delivery_delay": parse_duration,
    "visibility_timeout": _parse_positive_duration,
}


def validate_setting(queue: str, key: str, value: Any, label: str) -> Any:
    """Validate the setting `key` of `queue`, and return its stored form. Errors name `label`."""
    validated = VALIDATORS[key](value, label)
    if key == "dead_letter_queue" and validated == queue:
        raise InvalidValue(
            f"{label} is the queue {format_value(queue)} itself, so failed messages would be "
            "redelivered indefinitely. Name another queue."
        )
    return validated
