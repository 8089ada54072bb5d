"""`Job`, the handle of a stored job, and the base class that it shares with `Run`."""

from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from headrace.domain.errors import Cancelled, HeadraceError, InvalidState, JobFailed
from headrace.domain.events import Event
from headrace.domain.failure import Failure
from headrace.domain.records import JobStatus, State
from headrace.domain.units import Duration, parse_duration
from headrace.engine.lock import run_locked
from headrace.engine.repositories import jobs
from headrace.serialization import Codec, decode_json
from headrace.tasks.app_core import AppCore, make_async
from headrace.tasks.current_job import job_context, require_outside_workflow
from headrace.tasks.events import open_event_source
from headrace.tasks.result_waits import register_wait

if TYPE_CHECKING:
    from concurrent.futures import Future

    from headrace.engine.hooks import Explanation
    from headrace.engine.result_watcher import ResultWatcher

NO_WORKER_WARNING_DELAY = 5.0  # Seconds.


class Handle[R]:
    """The id of a job or run, and the methods that wait for its result."""

    __slots__ = ("_app", "_codec", "_job_id", "created")
    noun = "job"

    def __init__(
        self, app: AppCore, job_id: int, codec: Codec | None, created: bool = True
    ) -> None:
        self._app, self._job_id, self._codec = app, job_id, codec
        self.created = created  # False if `unique_key` matched an existing job.

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Handle) and other._job_id == self._job_id

    def __hash__(self) -> int:
        return self._job_id

    @property
    def id(self) -> str:
        return str(self._job_id)

    def result(self, timeout: Duration | None = None) -> R:
        """Wait for the result. Raises `JobFailed`, `QuotaExceeded`, `Cancelled`, `TimeoutError`."""
        timeout_seconds = None if timeout is None else parse_duration(timeout, "The timeout")
        if (job_result := self._poll_result()) is None:
            from concurrent.futures import wait

            future = self._watch_result()
            try:
                if timeout_seconds is None and wait([future], NO_WORKER_WARNING_DELAY).not_done:
                    self._warn_if_unserved()
                job_result = future.result(timeout_seconds)
            except TimeoutError:
                raise self._build_timeout_error() from None
            finally:
                future.cancel()
        return self._unwrap_result(job_result)

    async def aresult(self, timeout: Duration | None = None) -> R:
        import asyncio

        timeout_seconds = None if timeout is None else parse_duration(timeout, "The timeout")
        job_result = await asyncio.to_thread(self._poll_result) if job_context.get() else None
        try:
            job_result = job_result or await self._await_result(timeout_seconds)
        except TimeoutError:
            # The timeout may have been shorter than the first poll.
            if (job_result := await asyncio.to_thread(self._poll_result)) is None:
                raise await asyncio.to_thread(self._build_timeout_error) from None
        return self._unwrap_result(job_result)

    async def _await_result(self, timeout_seconds: float | None) -> jobs.JobResult:
        import asyncio

        future = asyncio.wrap_future(self._watch_result())
        try:
            if timeout_seconds is None:
                await asyncio.wait([future], timeout=NO_WORKER_WARNING_DELAY)
                if not future.done():
                    await asyncio.to_thread(self._warn_if_unserved)
            return await asyncio.wait_for(future, timeout_seconds)
        finally:
            future.cancel()

    def read_events(self, after: int | str | None = None) -> Iterator[Event]:
        """Yield the published events that follow the id `after`, until the job or run ends."""
        return iter(open_event_source(self._app.client, self._job_id, after))

    def aread_events(self, after: int | str | None = None) -> AsyncIterator[Event]:
        return aiter(open_event_source(self._app.client, self._job_id, after))

    def why(self) -> str:
        """Explain what the job waits for, with the usage and holders of a blocking limit."""
        return self._explain_state().text

    async def awhy(self) -> str:
        return await make_async(type(self).why)(self)

    def _explain_state(self) -> Explanation:
        from headrace.engine.explain import explain_job

        return self._app.client.run_read(
            explain_job, self._job_id, self._app.registry.get_local_manifest()
        )

    def _get_watcher(self) -> ResultWatcher:
        from headrace.engine.result_watcher import ResultWatcher

        return self._app.client.get_singleton(ResultWatcher)

    def _watch_result(self) -> Future[jobs.JobResult]:
        future = self._get_watcher().watch_job(self._job_id)
        register_wait(future, self._job_id)
        return future

    def _poll_result(self) -> jobs.JobResult | None:
        """Return the result, if any. Raises if waiting would deadlock the calling job."""
        client, caller = self._app.client, require_outside_workflow()
        job_result = client.run_read(jobs.load_results, [self._job_id]).get(self._job_id)
        if job_result is None and caller:
            from headrace.engine.deadlock import find_conflicting_cap

            if limit := client.run_read(
                find_conflicting_cap, self._job_id, caller.spec.partition, caller.spec.cost
            ):
                raise InvalidState(
                    f"Job {caller.id} would wait indefinitely: job {self.id} cannot start while it "
                    f"holds {limit}. Put the two in different groups, or make them steps of a "
                    "workflow."
                )
        return job_result

    def _warn_if_unserved(self) -> None:
        """Log a warning if no worker serves the job, since the caller has no timeout."""
        import logging

        with suppress(HeadraceError):  # The wait itself raises any persistent error.
            if not self._get_watcher().try_acquire_throttle(NO_WORKER_WARNING_DELAY):
                return
            if (explanation := self._explain_state()).is_unserved:
                database_name = self._app.client.database.name
                logging.getLogger("headrace").warning(
                    "%r in %s still waits: %s.", self, database_name, explanation.text
                )

    def _build_timeout_error(self) -> TimeoutError:
        import asyncio

        error = TimeoutError(f"The {self.noun} {self.id} has no result yet: {self.why()}.")
        # A worker that was started in another directory has another SQLite file.
        error.add_note(f"Its database is {self._app.client.database.name}")
        if asyncio._get_running_loop():
            error.add_note("result() blocks the event loop. In async code, use `await aresult()`.")
        return error

    def _unwrap_result(self, job_result: jobs.JobResult) -> R:
        if job_result.state is None:
            raise jobs.build_not_found_error(self._job_id)
        if job_result.state is State.CANCELLED:
            raise Cancelled(f"The {self.noun} {self.id} was cancelled.")
        if job_result.state is State.FAILED:
            raise self._build_error(job_result.failure or Failure("Error", ""))
        text, label = job_result.result or "null", f"The result of the {self.noun} {self.id}"
        value: R = (
            decode_json(text, label) if self._codec is None else self._codec.decode(text, label)
        )
        return value

    def _build_error(self, failure: Failure) -> Exception:
        return failure.to_quota_error() or JobFailed(
            failure.type, failure.message, failure.traceback, self.id
        )


class Job[R](Handle[R]):
    __slots__ = ()

    def status(self) -> JobStatus:
        return self._app.client.run_read(jobs.get_status, self._job_id)

    def cancel(self) -> bool:
        """Cancel the job, stopping it if it runs. Return `False` if it had already finished."""
        from headrace.engine import job_operations

        if run_locked(self._app.client, job_operations.cancel_jobs, [self._job_id]):
            return True
        self._app.client.run_read(jobs.get_kind_and_task, self._job_id)  # Raises `NotFound`.
        return False

    def retry(self) -> None:
        """Requeue a failed or cancelled job with `max_attempts` new attempts and the same id."""
        from headrace.engine import job_operations

        if not run_locked(self._app.client, job_operations.retry_jobs, [self._job_id]):
            raise InvalidState(
                f"Only a failed or cancelled job can be retried, and job {self.id} is "
                f"{self.status().state}."
            )

    def delete(self) -> None:
        """Delete the job. A running job is cancelled first, and deleted once it has stopped."""
        from headrace.engine import job_operations

        if not run_locked(self._app.client, job_operations.delete_jobs, [self._job_id]):
            self._app.client.run_read(jobs.get_kind_and_task, self._job_id)  # Raises `NotFound`.
            raise InvalidState(f"Job {self.id} cannot be deleted while its run needs it.")

    astatus = make_async(status)
    acancel = make_async(cancel)
    aretry = make_async(retry)
    adelete = make_async(delete)
