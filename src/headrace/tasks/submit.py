"""Submission of new jobs and runs to the database."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Protocol

from headrace.database.client import Client
from headrace.database.transaction import EnqueueResult, Transaction
from headrace.domain.errors import HeadraceError, InvalidState
from headrace.domain.records import NewJob
from headrace.engine.backlog_check import find_backlog_errors
from headrace.engine.enqueue import submit_enqueue
from headrace.engine.producer_limits import load_scopes
from headrace.engine.quota_check import find_quota_errors
from headrace.tasks.app_core import AppCore, make_async
from headrace.tasks.current_job import JobContext, require_outside_workflow
from headrace.tasks.registry import Registry
from headrace.tasks.tracing import trace_enqueue

if TYPE_CHECKING:
    from headrace.database.group_commit import GroupCommitter


class StepSubmitter(Protocol):
    """Stores jobs that a workflow step enqueues, which count against the step's run."""

    def store_jobs(self, connection: object) -> list[EnqueueResult]: ...

    async def astore_jobs(self, connection: object) -> list[EnqueueResult]: ...


type RequestResult = list[EnqueueResult] | HeadraceError
type StepSubmitterFactory = Callable[[Client, JobContext, Sequence[NewJob]], StepSubmitter]

_create_step_submitter: StepSubmitterFactory
_list_running_jobs: Callable[[], Iterable[JobContext]] = tuple


def register_step_submitter(factory: StepSubmitterFactory) -> None:
    global _create_step_submitter
    _create_step_submitter = factory


def register_job_lister(list_running_jobs: Callable[[], Iterable[JobContext]]) -> None:
    """For a process that runs nothing but jobs, where any thread may be working for one."""
    global _list_running_jobs
    _list_running_jobs = list_running_jobs


def _get_calling_step() -> JobContext | None:
    """Return the job whose run pays for what the caller enqueues. Raises if that is unknown."""
    if job := require_outside_workflow():
        return None if job.run_job_id is None else job
    for running in _list_running_jobs():
        if running.spec.partition.budgeted:
            raise InvalidState(
                f'This thread has no current job, and job {running.id} of "{running.task}" runs '
                "in this worker under a max_cost_units, which would not count what it enqueues. "
                "Use a ThreadPoolExecutor or asyncio.to_thread, or start the thread with "
                "Thread(context=contextvars.copy_context())."
            )
    return None


def submit_jobs(
    app: AppCore, jobs: Sequence[NewJob], connection: object = None
) -> list[EnqueueResult]:
    """Store `jobs` atomically: in a new transaction, or in the caller's on `connection`."""
    with trace_enqueue(jobs) as record_ids:
        if step := _get_calling_step():
            app.client.read_on_connection(connection, _require_admissible, app.registry, jobs)
            stored = _create_step_submitter(app.client, step, jobs).store_jobs(connection)
        else:
            stored = app.client.write_on_connection(
                connection, _submit_request, app.registry, jobs
            )()
        record_ids([job_id for job_id, _ in stored])
    return stored


async def asubmit_jobs(
    app: AppCore, jobs: Sequence[NewJob], connection: object = None
) -> list[EnqueueResult]:
    with trace_enqueue(jobs) as record_ids:
        if step := _get_calling_step():
            await make_async(Client.run_read)(app.client, _require_admissible, app.registry, jobs)
            stored = await _create_step_submitter(app.client, step, jobs).astore_jobs(connection)
        # An external transaction may hold a unique key, which must not block a group commit.
        elif connection is not None or any(job.unique_key for job in jobs):
            get_stored = await app.client.awrite_on_connection(
                connection, _submit_request, app.registry, jobs
            )
            stored = get_stored()
        else:
            committer = app.client.get_singleton(_create_committer, app.registry)
            [result] = await committer.submit_items([jobs])
            if isinstance(result, HeadraceError):
                raise result
            stored = result
        record_ids([job_id for job_id, _ in stored])
    return stored


def _find_refusals(
    tx: Transaction, registry: Registry, requests: Sequence[Sequence[NewJob]]
) -> Mapping[int, HeadraceError]:
    """Return, by index in `requests`, the error of each that a limit refuses as a whole."""
    stored = load_scopes(tx, requests)
    errors: dict[int, HeadraceError] = {}
    if scopes := stored.backlog_scopes + registry.backlog_keys:
        errors |= find_backlog_errors(tx, requests, scopes, registry.get_local_manifest)
    if scopes := stored.quota_scopes + registry.quota_keys:
        errors |= find_quota_errors(tx, requests, scopes, registry.get_local_manifest)
    return errors


def _require_admissible(tx: Transaction, registry: Registry, jobs: Sequence[NewJob]) -> None:
    if refusals := _find_refusals(tx, registry, [jobs]):
        raise refusals[0]


def _submit_request(
    tx: Transaction, registry: Registry, jobs: Sequence[NewJob]
) -> Callable[[], list[EnqueueResult]]:
    _require_admissible(tx, registry, jobs)
    if jobs and jobs[0].replacement:
        from headrace.engine.replacement import enqueue_replacements

        stored = enqueue_replacements(tx, jobs)
        return lambda: stored
    return submit_enqueue(tx, jobs)


def _create_committer(
    client: Client, registry: Registry
) -> GroupCommitter[Sequence[NewJob], RequestResult]:
    from headrace.database.group_commit import GroupCommitter

    def submit_requests(
        tx: Transaction, requests: list[Sequence[NewJob]]
    ) -> tuple[Mapping[int, HeadraceError], Callable[[], list[EnqueueResult]]]:
        refusals = _find_refusals(tx, registry, requests)
        accepted = [job for i, jobs in enumerate(requests) if i not in refusals for job in jobs]
        return refusals, submit_enqueue(tx, accepted)

    def store_requests(requests: list[Sequence[NewJob]]) -> list[RequestResult]:
        """A refused request does not fail the others that share its commit."""
        refusals, get_stored = client.run_write(submit_requests, requests)
        stored = iter(get_stored())
        return [refusals.get(i) or [*islice(stored, len(jobs))] for i, jobs in enumerate(requests)]

    return GroupCommitter(store_requests)
