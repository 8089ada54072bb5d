"""The options of tasks and calls. They are validated once, and applied to each job."""

from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, Final, Literal, TypedDict

from msgspec import Struct

from headrace.domain.errors import InvalidValue
from headrace.domain.records import UNITS, JobSpec, Meters, NewJob, Replacement
from headrace.domain.units import Duration, Size, parse_duration, to_timestamp
from headrace.domain.validation import format_value, suggest_name, validate_integer, validate_name
from headrace.policy.limits.caps import validate_meter
from headrace.serialization.annotations import get_signature
from headrace.tasks.group_template import (
    EntryTemplate,
    Groups,
    GroupTemplate,
    is_constant_entry,
    parse_entry,
)

MAX_GROUPS: Final = 16

type Cost = int | Callable[..., int]
type Arguments = Mapping[str, Any]


class SharedOptions(TypedDict, total=False):
    """The options that both `app.task` and `using` accept. They determine the `JobSpec`."""

    queue: str
    priority: int
    concurrency_group: Groups | None
    cost_units: Cost | Mapping[str, Cost]
    timeout: Duration | None
    max_attempts: int


class TaskOptions(SharedOptions, total=False):
    name: str
    concurrency_limit: int | None
    memory: Size | None
    retry_delay: Duration | Callable[[int], Duration] | None
    retry_on: type[BaseException] | Sequence[type[BaseException]]


class StoreOptions(TypedDict, total=False):
    unique_key: str | None
    unique_for: Duration | None
    debounce: Duration | None
    max_debounce: Duration | None
    on_conflict: Literal["cancel"] | None
    connection: Any


class CallOptions(SharedOptions, StoreOptions, total=False):
    delay: Duration | None
    run_at: datetime | None
    deadline: Duration | None


class JobOptions(Struct, frozen=True):
    """Validated options, with durations in seconds and `run_at` as a Unix time."""

    queue: str = "default"
    priority: int = 0
    groups: tuple[EntryTemplate, ...] = ()
    costs: dict[str, int | Callable[[Arguments], int]] = {}
    timeout: float | None = None
    max_attempts: int = 5
    delay: float | None = None
    run_at: float | None = None
    deadline: float | None = None
    unique_key: str | None = None
    unique_for: float | None = None
    debounce: float | None = None
    max_debounce: float | None = None
    on_conflict: str | None = None
    connection: object = None

    @property
    def is_constant(self) -> bool:
        """Whether every call produces a job with the same groups and cost."""
        has_constant_cost = not any(map(callable, self.costs.values()))
        return has_constant_cost and all(map(is_constant_entry, self.groups))

    def compute_cost(self, arguments: Arguments) -> Meters:
        cost = {UNITS: 1}
        for meter, amount in self.costs.items():
            cost[meter] = amount if isinstance(amount, int) else amount(arguments)
        return cost

    def merge_options(
        self, overrides: Mapping[str, Any], parameters: Sequence[str], name: str
    ) -> JobOptions:
        """Return a copy with `overrides` validated and applied. Unknown options are ignored.

        `parameters` and `name` are those of the task or workflow.
        """
        changes: dict[str, Any] = {}
        for option, value in overrides.items():
            label = f'The {option} of "{name}"'
            match option:
                case "queue":
                    changes[option] = validate_name(value, label)
                case "priority":
                    changes[option] = validate_integer(value, label, -100, 100)
                case "max_attempts":
                    changes[option] = validate_integer(value, label, 1, 1_000_000)
                case "concurrency_group":
                    changes["groups"] = parse_groups(value, parameters, label)
                case "cost_units":
                    changes["costs"] = _parse_costs(value, parameters, label)
                case "timeout" | "deadline" | "delay" | "unique_for" | "debounce" | "max_debounce":
                    changes[option] = None if value is None else parse_duration(value, label)
                    if changes[option] == 0 and option != "delay":
                        raise InvalidValue(f"{label} must be greater than 0, or None to unset it.")
                case "run_at":
                    changes[option] = None if value is None else to_timestamp(value, label)
                case "unique_key":
                    changes[option] = None if value is None else validate_name(value, label)
                case "on_conflict":
                    if value not in ("cancel", None):
                        raise InvalidValue(
                            f'{label} must be "cancel" or None, not {format_value(value)}.'
                        )
                    changes[option] = value
                case "connection":
                    changes[option] = None if value is None else validate_connection(value)
        if changes.get("delay") is not None and changes.get("run_at") is not None:
            raise InvalidValue(f'Give "{name}" a delay or a run_at, not both.')
        if "delay" in changes or "run_at" in changes:
            changes = {"delay": None, "run_at": None} | changes
        return self.__replace__(**changes)

    def build_job(self, spec: JobSpec, args: str) -> NewJob:
        key, period = self.unique_key, self.unique_for
        if key is None and period is not None:
            raise InvalidValue(f'The unique_for of "{spec.partition.task}" needs a unique_key.')
        job = NewJob(spec, args, self.delay, self.run_at, self.deadline, None, None, key, period)
        if self.debounce or self.max_debounce or self.on_conflict:
            self._validate_replacement(spec.partition.task)
            job.delay = self.debounce or self.delay
            job.replacement = Replacement(
                bool(self.debounce), self.max_debounce, bool(self.on_conflict)
            )
        return job

    def _validate_replacement(self, name: str) -> None:
        if self.max_debounce and not 0 < (self.debounce or 0) <= self.max_debounce:
            raise InvalidValue(f'The max_debounce of "{name}" needs a debounce that is no longer.')
        label = f'The {"debounce" if self.debounce else "on_conflict"} of "{name}"'
        if self.unique_key is None:
            raise InvalidValue(f"{label} needs a unique_key.")
        if self.unique_for:
            raise InvalidValue(f"{label} runs the last call, which unique_for would discard.")
        if self.debounce and (self.delay or self.run_at):
            raise InvalidValue(f"{label} is its delay, so remove its delay or run_at.")
        if self.connection is not None:
            raise InvalidValue(
                f"{label} cannot be used with a connection, whose transaction would stop every "
                "supervisor until it ends. Make the call after the commit."
            )


def validate_connection(connection: object) -> object:
    from headrace.database.external.drivers import detect_library

    detect_library(connection)
    return connection


def parse_groups(value: Any, parameters: Sequence[str], label: str) -> tuple[EntryTemplate, ...]:
    names = value if isinstance(value, list | tuple) else [] if value is None else [value]
    if len(names) > MAX_GROUPS:
        raise InvalidValue(f"{label} has {len(names)} groups, but a job may have {MAX_GROUPS}.")
    entries = [parse_entry(name, label) for name in names]
    return tuple(tuple(GroupTemplate(n, parameters, label) for n in entry) for entry in entries)


def _parse_costs(
    value: Any, parameters: Sequence[str], label: str
) -> dict[str, int | Callable[[Arguments], int]]:
    by_meter = value if isinstance(value, Mapping) else {UNITS: value}
    return {
        validate_meter(meter, label): (
            _bind_cost_function(cost, parameters, label)
            if callable(cost)
            else validate_integer(cost, label)
        )
        for meter, cost in by_meter.items()
    }


def _bind_cost_function(
    fn: Callable[..., int], parameters: Sequence[str], label: str
) -> Callable[[Arguments], int]:
    """Adapt the cost function `fn` to take a call's arguments, and to validate its result.

    Arguments are passed by name if the parameters of `fn` are among the task's `parameters`, and
    otherwise by position.
    """
    fn_parameters = get_signature(fn).parameters.values()
    kinds = {parameter.kind.name for parameter in fn_parameters}
    named = [parameter for parameter in fn_parameters if not parameter.kind.name.startswith("VAR")]
    unknown = [
        parameter.name
        for parameter in named
        if parameter.name not in parameters and parameter.default is parameter.empty
    ]
    keywords: Sequence[str] = ()
    positional: Sequence[str] = ()
    if not unknown and "POSITIONAL_ONLY" not in kinds and kinds != {"VAR_POSITIONAL"}:
        keywords = [parameter.name for parameter in named if parameter.name in parameters]
        keywords = parameters if "VAR_KEYWORD" in kinds else keywords
    elif "VAR_POSITIONAL" in kinds or len(named) == len(parameters):
        positional = parameters
    else:
        name = (unknown or [named[0].name])[0]
        raise InvalidValue(
            f"{label} is a function of {format_value(name)}, but the task has no such parameter."
            + suggest_name(name, parameters)
        )

    def compute_cost(arguments: Arguments) -> int:
        try:
            amount = fn(*[arguments[n] for n in positional], **{n: arguments[n] for n in keywords})
        except Exception as error:
            raise InvalidValue(f"{label} raised {type(error).__name__}: {error}") from error
        return validate_integer(amount, label)

    return compute_cost
