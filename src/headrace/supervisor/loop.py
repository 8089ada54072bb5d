"""The supervisor's main loop: runs admission cycles, and dispatches the claimed jobs."""

import asyncio
import logging
import math
import os
import socket
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, Final, Self

from msgspec import to_builtins

from headrace.domain.errors import DatabaseError, DatabaseUnavailable
from headrace.domain.limit_key import make_queue_key
from headrace.engine.cycle import CycleRequest, SupervisorReaped
from headrace.engine.explain import explain_remaining_jobs
from headrace.engine.explain_routing import list_stranded_work
from headrace.engine.outcomes import count_recordable
from headrace.engine.repositories import supervisors
from headrace.supervisor.cycle_schedule import CycleSchedule
from headrace.supervisor.database_client import DatabaseClient, RedundantCycle
from headrace.supervisor.deadlock_monitor import resolve_deadlocks_periodically
from headrace.supervisor.deferral_log import DeferralLog
from headrace.supervisor.lease import Lease
from headrace.supervisor.pool import WorkerPool
from headrace.supervisor.shared_history import SharedHistory
from headrace.supervisor.worker_handles import (
    InProcessWorker,
    MessageHandler,
    ProcessWorker,
    Worker,
)
from headrace.tasks.app_core import AppCore
from headrace.worker.environment import reject_green_threads
from headrace.worker.flags import Flags
from headrace.worker.protocol import LoadApp

log = logging.getLogger("headrace")

LEASE_CHECK_INTERVAL: Final = 0.5
STATUS_INTERVAL: Final = 1.0
SHUTDOWN_RETRY_TIMEOUT: Final = 5.0  # For database calls after the grace period.


class Supervisor:
    def __init__(self, app: AppCore, flags: Flags, target: str | None, started_at: float) -> None:
        """With no `target` for worker processes to import, jobs run in this process."""
        reject_green_threads()
        app.registry.validate_references()
        for queue in flags.queue:
            app.registry.get_settings(make_queue_key(queue), "--queue")
        self.app, self.flags, self.target = app, flags, target
        manifest = app.registry.build_manifest(flags.queue, flags.once)
        self.database_client = DatabaseClient(app.client, manifest)
        self.ready = asyncio.Event()
        self.grace_deadline: float | None = None  # Set once a shutdown has begun.
        self._schedule = CycleSchedule(self.database_client)
        self._pool: WorkerPool | None = None
        self._serial, self._has_refused_jobs = 0, False
        self._history, self._deferral_log = SharedHistory(self.database_client), DeferralLog()
        self._host, self._pool_status = socket.gethostname(), dict[str, Any]()
        self._published: tuple[float, object] = (0.0, None)  # The time, and the pool's summary.
        limit = flags.time_limit or float("inf")
        self._exit_deadline = started_at + limit
        # Shutdown begins early enough to stop jobs, run hooks and store outcomes within the limit.
        self._shutdown_at = self._exit_deadline - min(max(limit / 10, 1), limit / 2, 5)

    @classmethod
    def create_in_process(cls, app: AppCore, flags: Mapping[str, Any]) -> Self:
        return cls(app, Flags.parse_in_process(flags), None, time.monotonic())

    def get_child_pids(self) -> set[int | None]:
        if (pool := self._pool) is None:
            return set()
        return {pool.lease.watchdog_pid, *(worker.pid for worker in pool.workers.values())}

    def shut_down(self, immediately: bool = False) -> None:
        """Stop claiming, and stop the running jobs after `--grace` or `immediately`."""
        grace = 0 if immediately else self.flags.grace
        if self.grace_deadline is not None and not immediately:
            return
        self.grace_deadline = float("inf") if grace is None else time.monotonic() + grace
        self.database_client.retry_deadline = min(
            self.grace_deadline + SHUTDOWN_RETRY_TIMEOUT, self._exit_deadline
        )
        if pool := self._pool:
            job_count = sum(len(worker.jobs) for worker in pool.workers.values())
            period = "as long as they need" if grace is None else f"{grace:g}s"
            hint = (
                f" They get {period}, and Ctrl-C stops them now."
                if job_count and grace != 0
                else ""
            )
            log.info(
                "Shutting down. Jobs running: %s.%s", job_count, hint, extra={"event": "shutdown"}
            )
            pool.recall_queued_jobs()
            if not job_count and not pool.ended_jobs:
                self.database_client.retry_deadline = min(
                    time.monotonic() + SHUTDOWN_RETRY_TIMEOUT, self._exit_deadline
                )
            if grace is not None:
                asyncio.get_running_loop().call_later(grace, pool.stop_all_jobs)
        self._schedule.requested.set()

    async def run(self) -> None:
        """Run until shutdown. Cancellation begins one, and a second skips the grace period."""
        task = asyncio.create_task(self._run_until_shutdown())
        cancelled: asyncio.CancelledError | None = None
        while not task.done():
            try:
                await asyncio.wait([task])
            except asyncio.CancelledError as error:
                self.shut_down(immediately=cancelled is not None)
                cancelled = error
        task.result()
        if cancelled:
            raise cancelled

    async def _run_until_shutdown(self) -> None:
        time_limit_task = asyncio.create_task(self._enforce_time_limit())
        try:
            await self.database_client.submit_call(self.database_client.client.ensure_schema)
            while self.grace_deadline is None and not await self._run_session():
                log.warning(
                    "The lease ran out, so the running jobs were stopped. Joining again.",
                    extra={"event": "lease.lost"},
                )
        finally:
            time_limit_task.cancel()
            self.database_client.close()

    async def _enforce_time_limit(self) -> None:
        if self.flags.time_limit is not None:
            await asyncio.sleep(self._shutdown_at - time.monotonic())
            log.info("The time limit is nearly over.", extra={"event": "time.closing"})
            self.shut_down(immediately=True)

    async def _run_session(self) -> bool:
        """Register under a new lease and run jobs. Return False if the lease was lost."""
        database, has_watchdog = self.database_client.client.database, self.target is not None
        lease = await self.database_client.call_with_retry(
            lambda: Lease(database, self.flags.lease, has_watchdog)
        )
        pool = self._pool = WorkerPool(
            self.app.registry,
            self.flags,
            lease,
            self._history,
            lambda on_message: self._create_worker(on_message, lease),
            self._schedule.requested.set,
            self._exit_deadline,
        )
        background_tasks: list[asyncio.Task[None]] = []
        self._serial, finished, claims_known = 0, False, False
        try:
            metadata = self._build_metadata(pool)
            lease.start_renewal(
                await self.database_client.call_with_retry(
                    lambda: self._register_supervisor(lease, metadata)
                )
            )
            pool.scaler.spawn_workers(self.flags.min_workers)
            await self._history.sync_history()
            await self._log_stranded_work()
            coroutines = (
                self.database_client.listen_for_wakeups(lease.id, self._schedule.handle_wakeup),
                self.database_client.vacuum_periodically(),
                self._fence_on_lease_loss(pool),
                self._history.sync_periodically(),
                resolve_deadlocks_periodically(pool, self.database_client),
                lease.spend_logs.recover_periodically(self.database_client.client),
            )
            background_tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
            with suppress(SupervisorReaped):
                finished = await self._run_cycles(pool)
            claims_known = True
        finally:
            await pool.close(kill=not finished)
            for task in background_tasks:
                task.cancel()
            await asyncio.gather(*background_tasks, return_exceptions=True)
            try:
                # If a cycle's commit is in doubt, only the reaper can tell which jobs are claimed.
                if claims_known:
                    await self._deregister_supervisor(pool)
            finally:
                lease.close()
        if pool.scaler.fatal_error:
            raise pool.scaler.fatal_error
        return finished

    def _register_supervisor(self, lease: Lease, metadata: supervisors.SupervisorMetadata) -> float:
        """Insert the supervisor record, and return the first fencing deadline."""
        deadline = lease.compute_deadline()
        details = (lease.id, self.database_client.manifest, metadata, lease.duration)
        self.database_client.client.run_transaction(
            "admission", lambda tx: supervisors.register_supervisor(tx, *details)
        )
        # A file lock does not expire, so the time spent registering is not deducted.
        return deadline if lease.database.uses_leases else lease.compute_deadline()

    def _create_worker(self, on_message: MessageHandler, lease: Lease) -> Worker:
        if self.target is None:
            return InProcessWorker(on_message, self.app.registry, self.flags, lease.spend_logs.path)
        is_async_by_key = {
            key: runnable.is_async for key, runnable in self.app.registry.runnables.items()
        }
        load = LoadApp(
            self.target, lease.database.url, self.flags, is_async_by_key, lease.spend_logs.path
        )
        return ProcessWorker(on_message, load, lease)

    def _build_metadata(self, pool: WorkerPool) -> supervisors.SupervisorMetadata:
        """The pool status is rebuilt once per `STATUS_INTERVAL`, or when its summary changes."""
        now, summary = time.monotonic(), (pool.scaler.reason, len(pool.workers))
        if now - self._published[0] > STATUS_INTERVAL or summary != self._published[1]:
            self._pool_status, self._published = (
                to_builtins(pool.scaler.build_status()),
                (now, summary),
            )
        draining = self.grace_deadline is not None
        return supervisors.SupervisorMetadata(
            self._host,
            os.getpid(),
            draining,
            details=self._pool_status,
            in_process=self.target is None,
            awaited_ids=pool.get_awaited_ids(),
        )

    async def _fence_on_lease_loss(self, pool: WorkerPool) -> None:
        """Kill the workers when the lease is lost, even while an admission cycle is blocked."""
        while remaining := pool.lease.remaining_seconds:
            await asyncio.sleep(min(remaining, LEASE_CHECK_INTERVAL))
        pool.stop_all_jobs()
        for worker in pool.workers.values():
            worker.kill()
        self._schedule.requested.set()

    async def _run_cycles(self, pool: WorkerPool) -> bool:
        """Return True after a shutdown or the end of `--once`, and False if the lease is lost."""
        claimed_count, equivalence_key, schedule = 0, "", self._schedule
        published_waits: dict[int, list[int]] = {}
        while pool.lease.remaining_seconds:
            if pool.scaler.fatal_error:
                self.shut_down()
            elif pool.can_claim:
                self.ready.set()
            schedule.requested.clear()
            draining = self.grace_deadline is not None
            if draining and not pool.has_jobs:
                return True
            request, now = self._build_request(pool), time.monotonic()
            # Claim nothing while outcomes are backlogged: new jobs would add to the backlog.
            if not draining and pool.can_claim and not pool.ended_jobs:
                request.expected_claim_count = max(8, len(request.attempts) or claimed_count)
            request.run_maintenance = schedule.is_maintenance_due(now) and not draining
            request.exits_when_idle = (
                self.flags.once and bool(request.expected_claim_count) and not pool.has_jobs
            )
            create_allocator = pool.snapshot_capacity(self._shutdown_at - now)
            is_optional = not (
                request.is_required
                or pool.permits.waiting
                or request.metadata.awaited_ids != published_waits
                or schedule.is_maintenance_required(now)
            )
            # Jobs that end during the wait for the lock release their limits in this cycle.
            if equivalence_key:
                request.late_attempts = pool.ended_jobs
            try:
                reply, allocator = await self.database_client.run_admission_cycle(
                    pool.lease.id, request, create_allocator, equivalence_key, is_optional
                )
            except RedundantCycle as redundant:
                pool.stop_jobs(redundant.stopping_ids, "cancel")
                await self._wait_for_next_cycle(pool, math.inf)
                continue
            self._serial, claimed_count = reply.serial, len(reply.jobs)
            equivalence_key = reply.equivalence_key if reply.wait_seconds > 0 else ""
            self._history.peer_count = reply.peer_count
            self._has_refused_jobs = bool(allocator.refusal_reasons)
            published_waits = request.metadata.awaited_ids
            schedule.record_reply(reply, request.run_maintenance)
            accepts_jobs = self.grace_deadline is None and bool(pool.lease.remaining_seconds)
            pool.permits.send_decisions(reply.permit_decisions)
            pool.dispatch_jobs(reply, allocator, accepts_jobs)
            pool.stop_jobs(reply.stopping_ids, "cancel")
            if request.run_maintenance:
                pool.lease.spend_logs.delete_recorded_logs(pool.list_held_job_ids)
            if accepts_jobs:
                self._deferral_log.log_deferrals(allocator)
                pool.scaler.resize_pool(allocator)
                if reply.is_drained and not pool.expects_capacity(allocator):
                    await self._log_remaining_jobs()
                    return True
            if pool.ended_jobs and allocator.is_instant_batch:
                # Wait up to 1 ms so that one cycle records both the new jobs and `pool.ended_jobs`.
                schedule.requested.clear()
                await schedule.wait_for_request(0)
            await self._wait_for_next_cycle(pool, reply.wait_seconds)
        return False

    async def _log_stranded_work(self) -> None:
        for line in await self._read_report(list_stranded_work):
            log.warning("%s", line, extra={"event": "app.stranded"})

    async def _log_remaining_jobs(self) -> None:
        """Call before deregistering, while the wait reasons still include this supervisor's."""
        for line in await self._read_report(explain_remaining_jobs):
            log.info("Left: %s", line, extra={"event": "once.left"})

    async def _read_report(self, build_report: Callable[..., list[str]]) -> list[str]:
        """Return the lines of a report on the manifest, or none if the database fails."""
        client, manifest = self.database_client.client, self.database_client.manifest
        with suppress(DatabaseError):
            return await self.database_client.submit_call(
                lambda: client.run_read(build_report, manifest)
            )
        return []

    def _build_request(self, pool: WorkerPool) -> CycleRequest:
        request = CycleRequest(self._serial + 1, self._build_metadata(pool))
        request.build_spec = self.app.registry.build_declared_spec
        count = count_recordable(pool.ended_jobs)
        request.attempts, pool.ended_jobs = pool.ended_jobs[:count], pool.ended_jobs[count:]
        request.started_ids, request.charges = pool.started_job_ids, pool.charges
        request.read_spend_logs = pool.lease.spend_logs.read_peer_logs
        pool.started_job_ids, pool.charges = set(), {}
        request.late_permit_reports = pool.permits.reports
        request.capacity_reports, pool.capacity_reports = pool.capacity_reports, []
        return request

    async def _wait_for_next_cycle(self, pool: WorkerPool, max_seconds: float) -> None:
        is_busy = pool.has_jobs or self._has_refused_jobs or self.flags.once
        timeout = min(max_seconds, self._schedule.advance_poll_interval(is_busy))
        is_requested = pool.ended_jobs or self._schedule.requested.is_set()
        if not is_requested and (timeout > 0 or not pool.can_claim):
            await self._schedule.wait_for_request(timeout)

    async def _deregister_supervisor(self, pool: WorkerPool) -> None:
        """Record the remaining outcomes, then remove the supervisor record."""
        try:
            while True:
                request = self._build_request(pool)
                request.deregister, request.may_reap = not pool.ended_jobs, False
                reply, _ = await self.database_client.run_admission_cycle(
                    pool.lease.id, request, pool.snapshot_capacity(0)
                )
                self._serial = reply.serial
                if request.deregister:
                    break
            pool.lease.spend_logs.delete_all_logs()
            await self._history.flush_samples()
        except SupervisorReaped:
            pass
        except DatabaseUnavailable:
            log.error(
                "Exiting with %s outcomes not stored. Those jobs run again once the lease expires.",
                len(request.attempts) + len(pool.ended_jobs),
                extra={"event": "database.abandoned"},
            )
