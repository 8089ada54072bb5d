"""A sandbox for users' tests: the real engine, on a temporary file, with a manual clock."""

import asyncio
import atexit
import inspect
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from contextvars import copy_context
from datetime import datetime
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

from msgspec.structs import replace

from headrace.app import App
from headrace.database.sandbox.client import SandboxClient
from headrace.database.sqlite.database import SQLite
from headrace.domain.errors import InvalidState, InvalidValue
from headrace.domain.permits import PermitDecision, PermitReport
from headrace.domain.records import JobStatus, Meters, Outcome, Partition, StoredJob
from headrace.domain.units import MAX_SECONDS, Duration, parse_duration, to_datetime, to_timestamp
from headrace.domain.validation import format_value
from headrace.engine.cycle import CycleReply, CycleRequest, run_admission_cycle
from headrace.engine.explain import explain_job
from headrace.engine.lock import run_locked
from headrace.engine.outcomes import EndedAttempt
from headrace.engine.repositories import supervisors
from headrace.engine.repositories.jobs import JobResult
from headrace.engine.result_watcher import ResultWatcher
from headrace.engine.spend import record_running_charges
from headrace.engine.transaction import AdmissionTransaction
from headrace.policy.limits.reported import CapacityReport
from headrace.serialization.annotations import get_signature, is_async
from headrace.serialization.rows import to_json
from headrace.tasks.task import Task
from headrace.worker.inline import InlineAttempt
from headrace.worker.inline_permits import InlineChannel

__all__ = ["Sandbox", "sandbox"]


@contextmanager
def sandbox(app: App, *, now: datetime | None = None, hooks: bool = True) -> Iterator[Sandbox]:
    """Point the app at a temporary database, whose clock is frozen at `now`.

    Each drain runs the workers' start and stop hooks, unless `hooks` is false.
    """
    # Whole seconds, so that durations add up with no rounding.
    start = float(int(time.time())) if now is None else to_timestamp(now, "now")
    with TemporaryDirectory(prefix="headrace-") as directory, ExitStack() as cleanup:
        database = SQLite(f"/{directory}/sandbox.db")
        client = _SandboxClient(database)
        cleanup.callback(client.close)
        cleanup.callback(setattr, app, "client", app.client)
        app.client = client
        yield Sandbox(app, database, start, hooks, cleanup)


class _WorkerLoop(threading.local):
    """One event loop for all of a thread's drains: a client's open connections are bound to it."""

    def __init__(self) -> None:
        # A factory, so that the test's own current loop is left as it is.
        self.runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        atexit.register(self.runner.close)


_worker_loop = _WorkerLoop()


async def _cancel_other_tasks() -> None:
    tasks = [task for task in asyncio.all_tasks() if task is not asyncio.current_task()]
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


class _SandboxClient(SandboxClient):
    def get_singleton(self, factory: Callable[..., Any], *args: object) -> Any:
        return super().get_singleton(
            _NonBlockingWatcher if factory is ResultWatcher else factory, *args
        )


class _NonBlockingWatcher(ResultWatcher):
    """Times out at once: no job runs while the test waits, so a missing result never arrives."""

    def watch_job(self, id: int) -> Future[JobResult]:
        future = Future[JobResult]()
        future.set_exception(TimeoutError())
        return future


class _SingleSlotAllocator:
    """A `SlotAllocator` that admits one job in each cycle."""

    def __init__(self) -> None:
        self.refusal_reasons: dict[str, str] = {}
        self._free_slots = 1

    def allocate_slots(self, partition: Partition, count: int, limited: bool) -> int:
        allocated, self._free_slots = min(count, self._free_slots), 0
        return allocated

    def has_capacity(self) -> bool:
        return bool(self._free_slots)

    def accepts_successors(self, partition: Partition) -> bool:
        return False

    def deduct_peer_memory(self, get_reserved_bytes: object) -> None:
        pass

    def get_reserved_bytes(self) -> dict[str, int]:
        return {}

    def is_freeing_capacity(self, partition: Partition) -> bool:
        return False


class Sandbox:
    """A supervisor whose one worker is the calling thread."""

    def __init__(
        self, app: App, database: SQLite, start: float, runs_hooks: bool, cleanup: ExitStack
    ) -> None:
        self._database, self._runs_hooks = database, runs_hooks
        self._app, self._client, self._time, self._cleanup = app, app.client, start, cleanup
        self._metadata = supervisors.SupervisorMetadata("sandbox", os.getpid())
        self._id, self._serial, self._manifest_json = "", 0, ""
        self._attempts: list[EndedAttempt] = []
        self._capacity_reports: list[CapacityReport] = []
        database.clock = lambda: self._time

    @property
    def now(self) -> datetime:
        return to_datetime(self._time)

    def advance(self, duration: Duration) -> None:
        """Advance the clock by `duration`. Jobs that become due run at the next `drain`."""
        seconds = parse_duration(duration, "The time to advance by")
        self._register_supervisor()
        self._run_cycle(
            expected_count=0, run_maintenance=True
        )  # Starts new schedules at the old time.
        self._time += seconds

    def drain(self) -> None:
        """Run every job that can start now, including those that these jobs enqueue or unblock."""
        if asyncio._get_running_loop():
            raise InvalidState("In an `async def` test, use `await box.adrain()`.")
        runner = _worker_loop.runner
        try:
            for step in self._run_worker():
                if inspect.isawaitable(step):
                    runner.run(step, context=copy_context())
        finally:
            runner.run(_cancel_other_tasks())

    async def adrain(self) -> None:
        """`drain`, with `async def` jobs and hooks on this event loop."""
        for step in self._run_worker():
            if inspect.isawaitable(step):
                await asyncio.ensure_future(step)

    def stub(self, task: Task[..., Any], fn: Callable[..., Any]) -> None:
        """Call `fn` in place of the task's function until the sandbox closes."""
        runner = self._require_task(task).runner
        signature = get_signature(runner.fn)

        def call_stub(*args: Any, **kwargs: Any) -> Any:
            try:
                get_signature(fn).bind(*args, **kwargs)
            except TypeError:  # `fn` has other parameter names, so pass by position.
                bound = signature.bind(*args, **kwargs)
                args, kwargs = bound.args, bound.kwargs
            return fn(*args, **kwargs)

        async def acall_stub(*args: Any, **kwargs: Any) -> Any:
            value = call_stub(*args, **kwargs)
            return await value if inspect.isawaitable(value) else value

        call_stub.__signature__ = acall_stub.__signature__ = signature  # type: ignore[attr-defined]
        self._cleanup.callback(vars(runner).update, fn=runner.fn, is_async=runner.is_async)
        runner.is_async |= is_async(fn)
        runner.fn = acall_stub if runner.is_async else call_stub

    def enqueued(self, task: Task[..., Any]) -> list[JobStatus]:
        """Return the jobs of `task`, in any state, oldest first."""
        name, statuses = self._require_task(task).name, list[JobStatus]()
        while page := self._app.jobs(
            task=name, limit=1000, after=statuses[-1].id if statuses else None
        ):
            statuses += page
        return statuses

    def _require_task(self, task: Task[..., Any]) -> Task[..., Any]:
        if not isinstance(task, Task) or task.app is not self._app:
            raise InvalidValue(f"{format_value(task)} is not a task of this app.")
        return task

    def _run_worker(self) -> Iterator[object]:
        """Run start hooks, jobs and stop hooks. The caller must await each awaitable."""
        registry = self._app.registry
        for hook in registry.start_hooks if self._runs_hooks else ():
            yield hook()
        for job in self._claim_jobs():
            on_outcome = partial(self._record_outcome, job)
            yield InlineAttempt(
                registry,
                job,
                on_outcome,
                partial(self._record_charges, job),
                self._capacity_reports.append,
                InlineChannel(
                    registry, self._record_permits, self._advance_to_permit, self._explain_job
                ),
            ).run_job()
        for hook in reversed(registry.stop_hooks if self._runs_hooks else ()):
            yield hook()

    def _claim_jobs(self) -> Iterator[StoredJob]:
        self._register_supervisor()
        run_maintenance = True
        while True:
            reply = self._run_cycle(expected_count=1, run_maintenance=run_maintenance)
            yield from reply.jobs
            run_maintenance = reply.has_more_maintenance
            if not reply.jobs and not run_maintenance and reply.wait_seconds > 0:
                return

    def _record_charges(self, job: StoredJob, charged: Meters) -> bool:
        """Record what the running `job` has `charged`, and return whether it must stop."""
        return bool(run_locked(self._client, record_running_charges, self._id, {job.id: charged}))

    def _record_permits(self, reports: list[PermitReport]) -> list[PermitDecision]:
        return self._run_cycle(expected_count=0, permit_reports=reports).permit_decisions

    def _advance_to_permit(self) -> bool:
        """Advance the clock to when a waiting permit may fit, and return whether there is one."""
        times = self._client.run_read(
            lambda tx: supervisors.SupervisorRegistry(tx).global_state.permit_recheck_times
        )
        self._time = max(self._time, min(times.values(), default=0))
        return bool(times)

    def _explain_job(self, job_id: int) -> str:
        return self._client.run_read(explain_job, job_id).text

    def _record_outcome(self, job: StoredJob, outcome: Outcome) -> None:
        self._attempts.append((job, outcome))
        if outcome.failure and outcome.failure.path == "builtins.KeyboardInterrupt":
            raise KeyboardInterrupt

    def _register_supervisor(self) -> None:
        """Register, or register again if the app's manifest has changed since the last call."""
        registry = self._app.registry
        registry.validate_references()
        # Disable pruning, so that results survive a large `advance`.
        self._manifest = manifest = replace(
            registry.build_manifest(once=True), keep_finished=MAX_SECONDS
        )
        if (text := to_json(manifest)) == self._manifest_json:
            return
        if self._id:
            self._run_cycle(expected_count=0, deregister=True)
        self._client.ensure_schema()
        self._id, self._serial, self._manifest_json = f"sandbox-{os.urandom(4).hex()}", 0, text
        self._cleanup.callback(os.close, self._database.acquire_liveness_lock(self._id))
        self._client.run_transaction(
            "admission",
            lambda tx: supervisors.register_supervisor(tx, self._id, manifest, self._metadata, 0),
        )

    def _run_cycle(
        self,
        expected_count: int,
        run_maintenance: bool = False,
        deregister: bool = False,
        permit_reports: Sequence[PermitReport] = (),
    ) -> CycleReply:
        request = CycleRequest(
            self._serial + 1,
            self._metadata,
            expected_claim_count=expected_count,
            attempts=self._attempts,
            capacity_reports=self._capacity_reports,
            permit_reports=list(permit_reports),
            run_maintenance=run_maintenance,
            deregister=deregister,
            build_spec=self._app.registry.build_declared_spec,
        )
        for _, outcome in self._attempts:
            outcome.started_monotonic = time.monotonic()
        reply = self._client.run_transaction(
            "admission",
            lambda tx: AdmissionTransaction(tx, self._id).run_operation(
                run_admission_cycle, self._manifest, request, _SingleSlotAllocator()
            ),
        )
        self._serial, self._attempts = reply.serial, []
        self._capacity_reports.clear()  # In place: a job that waits for a permit still appends.
        return reply
