"""Aborts the wait, for a result or a permit, of a job in this pool that is part of a deadlock."""

import asyncio
from contextlib import suppress
from typing import Final

from headrace.domain.errors import DatabaseError, InvalidState
from headrace.domain.failure import Failure
from headrace.domain.permits import PermitDecision
from headrace.engine.deadlock import Deadlock, find_deadlock
from headrace.supervisor.database_client import DatabaseClient
from headrace.supervisor.pool import WorkerPool
from headrace.worker.protocol import AbortWaits

CHECK_INTERVAL: Final = 0.6
# Supervisors publish their jobs' waits with a delay, so one observation may be stale.
REQUIRED_OBSERVATIONS: Final = 3


async def resolve_deadlocks_periodically(pool: WorkerPool, database: DatabaseClient) -> None:
    """Reads the database only while a job of `pool` waits for a result or a permit."""
    previous: Deadlock | None = None
    observation_count = 0
    while True:
        await asyncio.sleep(CHECK_INTERVAL)
        deadlock = None
        if pool.get_awaited_ids() or pool.permits.waiting:
            with suppress(DatabaseError):
                deadlock = await asyncio.to_thread(database.client.run_read, find_deadlock)
        observation_count = observation_count + 1 if deadlock == previous else 1
        previous = deadlock
        if not deadlock or observation_count < REQUIRED_OBSERVATIONS:
            continue
        if deadlock.permit_id is not None:
            refusal = Failure.from_exception(InvalidState(deadlock.message))
            pool.permits.send_decisions([PermitDecision(deadlock.permit_id, refusal=refusal)])
        else:
            for worker in pool.workers.values():
                if deadlock.job_id in worker.jobs:
                    worker.send_command(AbortWaits(deadlock.job_id, deadlock.message))
