"""Enqueueing from inside a step, which charges the step's run."""

import asyncio
from collections.abc import Sequence

from headrace.database.client import Client
from headrace.database.transaction import EnqueueResult, Transaction
from headrace.domain.records import NewJob
from headrace.engine.enqueue import enqueue_jobs
from headrace.engine.lock import run_locked
from headrace.engine.replacement import enqueue_replacements
from headrace.engine.transaction import AdmissionTransaction
from headrace.tasks.current_job import JobContext
from headrace.workflows.persistence import step_charges


class StepSubmission:
    """Stores the jobs that a step enqueues, and charges its run for them.

    On PostgreSQL the admission lock's holder must never wait for a user's transaction, as an insert
    of a unique key may. So with a key or a `connection`, the charge commits first, the jobs are
    stored next, and those that were not stored are refunded. A job with a `replacement` takes the
    lock itself, so it is stored that way on SQLite too.
    """

    def __init__(self, client: Client, step: JobContext, jobs: Sequence[NewJob]) -> None:
        assert step.run_job_id is not None
        self._client, self._jobs, self._run_id = client, jobs, step.run_job_id
        self._charge_arguments = (step.job_id, step.attempt, step.run_job_id, jobs)

    def store_jobs(self, connection: object) -> list[EnqueueResult]:
        client = self._client
        replaces = any(job.replacement for job in self._jobs)
        if not client.database.uses_leases and not replaces:
            return client.write_on_connection(connection, self._store_under_write_lock)
        if connection is None and all(job.unique_key is None for job in self._jobs):
            return run_locked(client, step_charges.charge_and_enqueue, *self._charge_arguments)
        run_locked(client, step_charges.charge_jobs, *self._charge_arguments)
        stored = None
        try:
            store = enqueue_replacements if replaces else enqueue_jobs
            stored = client.write_on_connection(connection, store, self._jobs)
        finally:
            self._refund_unstored(stored)
        return stored

    async def astore_jobs(self, connection: object) -> list[EnqueueResult]:
        client = self._client
        if connection is None:
            return await asyncio.to_thread(self.store_jobs, None)
        if not client.database.uses_leases:
            return await client.awrite_on_connection(connection, self._store_under_write_lock)
        await asyncio.to_thread(
            lambda: run_locked(client, step_charges.charge_jobs, *self._charge_arguments)
        )
        stored = None
        try:
            stored = await client.awrite_on_connection(connection, enqueue_jobs, self._jobs)
        finally:
            await asyncio.to_thread(self._refund_unstored, stored)
        return stored

    def _store_under_write_lock(self, tx: Transaction) -> list[EnqueueResult]:
        return AdmissionTransaction(tx).run_operation(
            step_charges.charge_and_enqueue, *self._charge_arguments
        )

    def _refund_unstored(self, stored: Sequence[EnqueueResult] | None) -> None:
        jobs = self._jobs if stored is None else step_charges.select_unstored(self._jobs, stored)
        if jobs:
            run_locked(self._client, step_charges.refund_jobs, self._run_id, jobs)
