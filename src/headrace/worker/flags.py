"""Parses and validates the flags of `headrace work`."""

from collections.abc import Mapping
from typing import Any, Final, Literal, Self

from msgspec import Struct

from headrace.domain.errors import InvalidValue
from headrace.domain.units import parse_duration, parse_size
from headrace.domain.validation import format_value, validate_integer, validate_options

MAX_COUNT: Final = 10_000
POOL_ONLY_FLAGS: Final = (
    *("workers", "min_workers", "max_workers", "idle_grace"),
    *("max_worker_memory", "max_jobs", "log_format"),
)


class Flags(Struct, frozen=True):
    queue: tuple[str, ...] = ()
    min_workers: int = 1
    max_workers: int = 1
    idle_grace: float = 30.0
    concurrency: int = 100
    threads: int = 1
    max_memory: int | None = None
    no_system_memory: bool = False
    max_worker_memory: int | None = None
    max_jobs: int | None = None
    once: bool = False
    time_limit: float | None = None
    grace: float | None = 25.0
    lease: float = 30.0
    log_format: Literal["text", "json"] = "text"

    @classmethod
    def parse_options(cls, options: Mapping[str, Any], default_max_workers: int = 1) -> Self:
        validate_options(options, (*cls.__struct_fields__, "workers"), "A worker")
        values = {
            name: _parse_value(name, value)
            for name, value in options.items()
            if value is not None or name == "grace"
        }
        if (workers := values.pop("workers", None)) is not None:
            if conflicts := values.keys() & {"min_workers", "max_workers"}:
                raise InvalidValue(
                    f"--workers sets both bounds, so leave out {_format_flag(min(conflicts))}."
                )
            values |= {"min_workers": workers, "max_workers": workers}
        values.setdefault("max_workers", max(default_max_workers, values.get("min_workers", 1)))
        flags = cls(**values)
        if flags.min_workers > flags.max_workers:
            raise InvalidValue(
                f"--min-workers ({flags.min_workers}) is above --max-workers ({flags.max_workers})."
            )
        return flags

    @classmethod
    def parse_in_process(cls, options: Mapping[str, Any]) -> Self:
        if name := next((name for name in POOL_ONLY_FLAGS if name in options), None):
            raise InvalidValue(
                f"{name}= is for the worker processes of `headrace work`. "
                "In this process there is one worker: size it with concurrency= and threads=."
            )
        return cls.parse_options(options)


def _format_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _parse_value(name: str, value: Any) -> Any:
    flag = _format_flag(name)
    match name:
        case "queue":
            texts = [value] if isinstance(value, str) else value
            return tuple({queue.strip(): 0 for text in texts for queue in text.split(",")})
        case "min_workers":
            return validate_integer(value, flag, 0, MAX_COUNT)
        case "workers" | "max_workers" | "concurrency" | "threads":
            return validate_integer(value, flag, 1, MAX_COUNT)
        case "max_jobs":
            return validate_integer(value, flag, 1)
        case "max_memory" | "max_worker_memory":
            return parse_size(value, flag)
        case "grace" if str(value).lower() == "none":
            return None
        case "grace" | "idle_grace":
            return parse_duration(value, flag)
        case "lease" | "time_limit":
            if (duration := parse_duration(value, flag)) < 1:
                raise InvalidValue(f"{flag} must be at least 1s.")
            return duration
        case "once" | "no_system_memory" if not isinstance(value, bool):
            raise InvalidValue(f"{name}= must be True or False, not {format_value(value)}.")
    return value
