"""Finds the waiting jobs and assigned plans that a deploy would break. It writes nothing."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Final, Literal

from msgspec import Struct

from headrace.database.client import Client
from headrace.database.transaction import Transaction
from headrace.domain.errors import InvalidValue
from headrace.domain.failure import Failure
from headrace.domain.limit_key import format_limit_key
from headrace.domain.records import JobKind, StoredJob
from headrace.engine.explain_routing import describe_stranded_job, list_absent_apps
from headrace.engine.repositories import declarations
from headrace.engine.repositories.supervisors import SupervisorRegistry
from headrace.policy.limits.manifest import DeclaredNames
from headrace.policy.limits.redeclaration import Declarations, apply_declaration
from headrace.tasks.app_core import AppCore
from headrace.tasks.registry import Registry
from headrace.tasks.runner import TaskRunner

MAX_PAGE_BYTES: Final = 8 << 20

MAX_LISTED_IDS: Final = 10

type Cause = Literal["removed", "arguments", "undeclared", "renamed app", "replay"]
# Given jobs that the app declares, yields the runs among them that it cannot continue.
type RunChecker = Callable[[Sequence[StoredJob]], Iterable[tuple[StoredJob, Failure]]]


class Incompatibility(Struct):
    """Jobs or runs of one `task` with one `cause`. `reason` describes the first of `ids`.

    For the `kind` "plan", `task` is the name of a plan, and `ids` are the limits that have it.
    For "message", `task` is the name of a queue.
    """

    kind: JobKind | Literal["plan", "message"]
    task: str
    cause: Cause
    reason: str
    count: int = 0
    ids: list[str] = []  # The first `MAX_LISTED_IDS`.

    def add_id(self, id: str) -> None:
        self.count += 1
        if self.count <= MAX_LISTED_IDS:
            self.ids.append(id)


def list_incompatibilities(app: AppCore, check_runs: RunChecker) -> list[Incompatibility]:
    """Check each unfinished job and run, and each assigned plan, as if only `app` served it."""
    problems: dict[tuple[object, ...], Incompatibility] = {}

    def add_problem(job: StoredJob, cause: Cause, reason: str) -> None:
        key = job.spec.partition.kind, job.spec.partition.task, cause
        problems.setdefault(key, Incompatibility(*key, reason)).add_id(str(job.id))

    checker = app.client.run_read(_Checker, app.registry)
    for jobs in _scan_unfinished_jobs(app.client):
        accepted_jobs = []
        for job in jobs:
            if cause_and_reason := checker.check_job(job):
                add_problem(job, *cause_and_reason)
            elif checker.is_served(job):
                accepted_jobs.append(job)
        for job, failure in check_runs(accepted_jobs):
            add_problem(job, "replay", str(failure))
    for key, plan in _scan_assigned_plans(app.client):
        if reason := checker.check_plan(key, plan):
            problem = Incompatibility("plan", plan, "removed", reason)
            problems.setdefault(("plan", plan), problem).add_id(key)
    return list(problems.values())


def _scan_assigned_plans(client: Client) -> Iterator[tuple[str, str]]:
    """Yield the key of each limit that has a plan, with the plan's name."""
    last_key = ""
    while page := client.run_read(declarations.scan_plans, last_key):
        yield from ((key, plan) for key, plan in page if plan)
        last_key = page[-1][0]


def _scan_unfinished_jobs(client: Client) -> Iterator[list[StoredJob]]:
    """Yield pages of jobs in id order. Each read is short, so that none holds back a vacuum."""
    last_id = 0
    while sizes := client.run_read(declarations.scan_job_sizes, last_id):
        ids, total_bytes = [], 0
        for last_id, size in sizes:
            if size is not None:
                ids.append(last_id)
                total_bytes += size
            if total_bytes > MAX_PAGE_BYTES:
                break
        yield sorted(client.run_read(declarations.load_jobs, ids), key=lambda job: job.id)


class _Checker:
    def __init__(self, tx: Transaction, registry: Registry) -> None:
        supervisors, manifest = SupervisorRegistry(tx), registry.build_manifest()
        self._registry = registry
        self._running_ids = set(supervisors.get_running_jobs())
        self._app_names = set(supervisors.global_state.app_retentions)
        self._former_names = list_absent_apps(supervisors, manifest)
        self._foreign_keys: set[str] = set()  # What other live apps run.
        self._defined_plans = set(registry.plans)  # By this code or by another live app.
        for other in (supervisor.manifest for supervisor in supervisors.live):
            if other.app_name == manifest.app_name:
                continue
            self._app_names.add(other.app_name)
            shared_count = len(registry.runnables.keys() & other.runnable_keys)
            # Before a rename is deployed, the old name is still live, with mostly the same tasks.
            if manifest.app_name not in self._app_names and shared_count * 2 > len(other.code):
                self._former_names.add(other.app_name)
            else:
                self._foreign_keys.update(other.runnable_keys)
                self._defined_plans.update(other.plans)
        history = DeclaredNames(declarations.load_declared_names(tx))
        self._declarations = Declarations(set(), DeclaredNames(registry.limits), history)

    def is_served(self, job: StoredJob) -> bool:
        partition = job.spec.partition
        return partition.runnable_key in self._registry.runnables and not self._is_foreign(job)

    def _is_foreign(self, job: StoredJob) -> bool:
        owner_name = job.spec.partition.code.app
        return owner_name != self._registry.app_name and owner_name in self._app_names

    def check_plan(self, key: str, plan: str) -> str | None:
        """Return why the limit `key` would lose its `plan`, if it would."""
        if plan in self._defined_plans or key not in self._declarations.live_limits:
            return None
        return (
            f'this code does not define "{plan}", so they would have their declared settings. '
            "Keep its define_plan, or assign them another plan first"
        )

    def check_job(self, job: StoredJob) -> tuple[Cause, str] | None:
        partition, app_name = job.spec.partition, self._registry.app_name
        runnable = self._registry.runnables.get(partition.runnable_key)
        owner_name = partition.code.app
        # A batch has no stored call to check, and a running job has its code already.
        if partition.kind == "batch" or (job.id in self._running_ids and partition.kind == "job"):
            return None
        if self._is_foreign(job):
            if runnable and owner_name in self._former_names:
                return "renamed app", describe_stranded_job(owner_name, app_name)
            return None
        if runnable is None:
            if owner_name != app_name and partition.runnable_key in self._foreign_keys:
                return None
            return "removed", (
                f'this code does not declare "{partition.task}". Keep it until its work is done, '
                f'or give its replacement name="{partition.task}"'
            )
        spec = job.spec
        try:
            if isinstance(runnable, TaskRunner):
                runnable.signature.decode_arguments(job.args)
            if declaration := runnable.declaration:
                declared = declaration.build_spec(job.args, spec.call_options)
                if spec.partition.code.declarations != (declaration.digest,):
                    spec = apply_declaration(spec, declared, declaration.digest, self._declarations)
        except InvalidValue as error:
            return "arguments", str(error)
        for key in spec.partition.limit_keys:
            if key not in self._declarations.live_limits:
                return "undeclared", f"this code does not declare the {format_limit_key(key)}"
        return None
