"""The registry of an app's declarations: limits, runnables, middleware and worker hooks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Final

from msgspec.structs import replace

from headrace.database.client import Client
from headrace.domain.errors import InvalidValue
from headrace.domain.limit_key import (
    LimitKey,
    format_limit_key,
    is_pattern,
    make_group_key,
    make_queue_key,
    select_names,
    split_limit_key,
)
from headrace.domain.permits import CALL_METERS, PermitRequest
from headrace.domain.records import JOBS, UNITS, JobSpec, Meters, StoredJob
from headrace.domain.validation import suggest_name
from headrace.policy.limits.cap import Cap
from headrace.policy.limits.caps import Caps
from headrace.policy.limits.manifest import (
    AppManifest,
    CodeIdentity,
    match_patterns,
    sort_patterns,
)
from headrace.policy.limits.quota import QuotaCap
from headrace.policy.limits.rules import resolve_declaration
from headrace.policy.limits.settings import Settings, format_settings, list_caps
from headrace.tasks import tracing
from headrace.tasks.current_job import JobContext
from headrace.tasks.declaration import Declaration

if TYPE_CHECKING:
    from headrace.domain.records import Outcome

METER_TYPO_SIMILARITY: Final = 0.85  # "cent" is 0.89 to "cents", "input_tokens" 0.8 to "output_…".

type Middleware = Callable[[JobContext], AbstractContextManager[object]]


class Runnable(ABC):
    """A task, workflow or consumer, as a worker executes it."""

    is_async: bool
    registry: Registry  # Set when it is added to one.
    memory: int | None = None  # The declared bytes per job.
    prefetch_count: int | None = None  # Jobs per worker. `None` derives it from durations.
    caches_state = False  # Whether a job's next attempt is cheaper in the same worker.
    uses_middleware = True  # Whether the app's middleware applies. Tracing always does.
    declaration: Declaration | None = None  # `None` if supervisors create its jobs as they run.

    def __init__(self, key: str) -> None:
        self.key = key  # Equal to `Partition.runnable_key` of its jobs.
        self.validators: list[Callable[[], None]] = []

    @abstractmethod
    def execute_job(self, job: JobContext, args: str) -> Any:
        """Return the result's JSON, or an awaitable of it if `is_async`."""

    def get_retry_delay(self, error: BaseException | None, attempt: int) -> float | None:
        """Return the seconds until a retry, or `None` for no retry. A timeout has no `error`."""
        return None

    def start_continuation(
        self, args: str, outcome: Outcome, on_result: Callable[[str], None]
    ) -> bool:
        """Start the continuation of the job that ended with `outcome`, or return `False`.

        Any thread may then call `on_result`, with an empty string if there is no result.
        """
        return False

    def get_code_version(self) -> str:
        """Return a digest that differs for code that might run a job which this code rejects."""
        return ""

    def list_capabilities(self) -> list[str]:
        """Return the names that a job's `CodeRequirements.preferences` are matched against."""
        return []

    def build_code_identity(self) -> CodeIdentity:
        digest = self.declaration.digest if self.declaration else ""
        return CodeIdentity(digest, self.get_code_version(), tuple(self.list_capabilities()))

    def validate_references(self) -> None:
        """Run the validators, which need every declaration to be registered first."""
        for check in self.validators:
            check()


class Registry:
    get_client: Callable[[], Client]  # Set by the app, whose client can be replaced.

    def __init__(
        self, app_name: str, keep_finished: float, load_caps: Callable[[str], Caps]
    ) -> None:
        self.app_name, self.keep_finished = app_name, keep_finished
        self.limits: dict[str, Settings] = {make_queue_key("default"): {}}
        self.patterns: tuple[str, ...] = ()
        self.plans: dict[str, Settings] = {}
        self.quota_keys: tuple[str, ...] = ()  # The keys of `limits` that have a quota.
        self.backlog_keys: tuple[str, ...] = ()  # Those that have a `max_backlog`.
        self.version = 0  # Incremented by each limit declaration, to invalidate cached specs.
        self.meters = {UNITS}  # Every meter that a task's cost names.
        self.runnables: dict[str, Runnable] = {}
        self.user_middleware: list[Middleware] = []
        self.start_hooks: list[Callable[[], object]] = []
        self.stop_hooks: list[Callable[[], object]] = []
        self.features: dict[str, Any] = {}  # For `AppManifest.features`.
        self._load_caps = load_caps  # By limit key, with the stored overrides.

    def get_middleware(self, spec: JobSpec) -> list[Middleware]:
        """Return the middleware, outermost first. Not cached: a start hook may enable tracing."""
        middleware = self.user_middleware
        if middleware and not self.runnables[spec.partition.runnable_key].uses_middleware:
            middleware = []
        return [tracing.trace_attempt, *middleware] if tracing.is_traced(spec) else middleware

    def declare_limit(self, key: LimitKey, settings: Settings) -> None:
        declared = self.limits.get(key, {})
        for setting in settings.keys() & declared.keys():
            if settings[setting] != declared[setting]:
                raise InvalidValue(
                    f"The {format_limit_key(key)} is declared twice, with a {setting} of "
                    f"{format_settings(declared)[setting]} and of "
                    f"{format_settings(settings)[setting]}."
                )
        self.limits[key] = declared | settings
        if "quota" in settings:
            self.quota_keys += (key,)
        if "max_backlog" in settings:
            self.backlog_keys += (key,)
        if is_pattern(key):
            self.patterns = sort_patterns(self.limits)
        self.version += 1

    def declare_plan(self, name: str, settings: Settings) -> None:
        if name == "none":
            raise InvalidValue('A plan cannot be named "none", since `--plan none` removes a plan.')
        if self.plans.setdefault(name, settings) != settings:
            raise InvalidValue(f'The plan "{name}" is defined twice, with different settings.')
        self.version += 1

    def add_runnable(self, runnable: Runnable) -> None:
        if runnable.key in self.runnables:
            kind, _, name = runnable.key.partition(":")
            noun = {"job": "tasks", "run": "workflows"}.get(kind, "consumers")
            raise InvalidValue(f'Two {noun} are named "{name}". Give one of them another name=.')
        self.runnables[runnable.key] = runnable
        runnable.registry = self

    def validate_references(self) -> None:
        """Raise `InvalidValue` if a declaration refers to something that is not declared."""
        for runnable in self.runnables.values():
            runnable.validate_references()

    def list_names(self, kind: str) -> list[str]:
        """Return the declared names of `kind`, which is "queue" or "group"."""
        return select_names(self.limits, kind)

    def get_settings(self, key: LimitKey, subject: str) -> Settings:
        """Return the settings for `key`. An undeclared key raises, so a typo is never "unlimited".

        `subject` starts the error message, as in 'Task "resize"'.
        """
        matched, settings = match_patterns(key, self.patterns), self.limits.get(key)
        if matched and settings is None:
            return self.limits[matched[0]]
        if matched:
            settings = resolve_declaration(key, self.limits, matched, {}, {})
        if settings is None:
            kind, name = split_limit_key(key)
            hint = (
                suggest_name(name, self.list_names(kind))
                or f' Declare it with app.{kind}("{name}").'
            )
            raise InvalidValue(
                f"{subject} uses the {format_limit_key(key)}, which is not declared.{hint}"
            )
        return settings

    def validate_spec(self, spec: JobSpec, subject: str) -> None:
        """Raise `InvalidValue` if `spec` uses an undeclared limit or costs more than a cap.

        Of an `AnyOf`, one member that is large enough suffices.
        """
        errors: dict[str, str] = {}  # By limit key.
        for key in spec.partition.limit_keys:
            for cap in list_caps(self.get_settings(key, subject)):
                if cap.meter not in spec.cost:
                    _validate_omitted_meter(spec.cost, subject, key, cap)
                elif (
                    spec.cost[cap.meter] > cap.capacity
                    and not isinstance(cap, QuotaCap)
                    and (error := self._check_cost(spec, key, cap.meter))
                ):
                    errors[key] = error
        if errors:
            fitting = [g for g in spec.partition.groups if make_group_key(g) not in errors]
            for entry in spec.partition.alternatives:
                if not set(entry).isdisjoint(fitting):
                    for member in entry:
                        errors.pop(make_group_key(member), None)
        if errors:
            raise InvalidValue(next(iter(errors.values())))

    def validate_permit(self, request: PermitRequest, subject: str) -> None:
        """Raise `InvalidValue` if `request` names an undeclared group, or omits a limited meter."""
        cost = request.group_cost
        for key in [make_group_key(group) for entry in request.groups for group in entry]:
            for cap in list_caps(self.get_settings(key, subject)):
                if cap.meter not in cost:
                    _validate_omitted_meter(cost, subject, key, cap)

    def _check_cost(self, spec: JobSpec, key: LimitKey, meter: str) -> str | None:
        """Return why the job is too big for `key`, if it is."""
        amount = spec.cost[meter]
        # The cost exceeds the declared cap, but a stored override may have raised that.
        for cap in self._load_caps(key):
            if cap.meter == meter and amount > cap.capacity and not isinstance(cap, QuotaCap):
                cost = amount if meter == UNITS else f"{amount} {meter}"
                return (
                    f'A job of "{spec.partition.task}" costs {cost}, but the '
                    f"{format_limit_key(key)} "
                    f"has a {cap.setting} of {cap}, so it could never start."
                )
        return None

    def build_declared_spec(self, job: StoredJob) -> tuple[JobSpec, str]:
        """Implements `engine.redeclaration.SpecBuilder`."""
        declaration = self.runnables[job.spec.partition.runnable_key].declaration
        assert declaration is not None
        return declaration.try_build_spec(job)

    def build_manifest(self, queues: Sequence[str] = (), once: bool = False) -> AppManifest:
        """Return the manifest of a supervisor. The first call reads source files."""
        code = {key: runnable.build_code_identity() for key, runnable in self.runnables.items()}
        return replace(self.build_local_manifest(queues), code=code, exits_when_drained=once)

    def build_local_manifest(self, queues: Sequence[str] = ()) -> AppManifest:
        """Return the declarations alone, for a process that runs no jobs."""
        served = sorted(queues or self.list_names("queue"))
        meters = sorted(self.meters - {UNITS})
        return AppManifest(
            limits=self.limits,
            queues=served,
            runnable_keys=sorted(self.runnables),
            keep_finished=self.keep_finished,
            features=self.features,
            meters=meters,
            plans=self.plans,
            app_name=self.app_name,
        )

    def get_local_manifest(self) -> AppManifest | None:
        """Return the manifest, or `None` if the app declares nothing, like a CLI command's."""
        return self.build_local_manifest() if self.runnables or self.version else None


def _validate_omitted_meter(cost: Meters, subject: str, key: str, cap: Cap) -> None:
    """Raise `InvalidValue` unless `cost` may omit the meter of `cap`, and has no typo of it."""
    meter = cap.meter
    if meter == JOBS:
        return
    if not isinstance(cap, QuotaCap) and meter not in CALL_METERS:
        similar_meters = [name for name in cost if suggest_name(name, [meter])]
        hint = f' Did you mean "{meter}" for "{similar_meters[0]}"?' if similar_meters else ""
        raise InvalidValue(
            f'{subject} must name the meter "{meter}" in its cost_units, '
            f"because the {format_limit_key(key)} limits it.{hint}"
        )
    for name in cost:
        if name != UNITS and (hint := suggest_name(name, [meter], METER_TYPO_SIMILARITY)):
            raise InvalidValue(
                f'{subject} has the meter "{name}" in its cost_units, but the {cap.setting} of the '
                f'{format_limit_key(key)} is on "{meter}".{hint}'
            )
