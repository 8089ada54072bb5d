"""Resets a job's events before its next attempt, and deletes a stream with its job."""

from collections.abc import Sequence

from headrace.domain.events import NewEvent
from headrace.domain.records import ExitReason, JobTransition, State, StoredJob
from headrace.engine.hooks import AttemptHook, DeleteHook, EventHook, RetryHook
from headrace.engine.repositories.job_state import JobRow
from headrace.engine.transaction import AdmissionTransaction
from headrace.streams import repository


class StreamHooks(AttemptHook, RetryHook, DeleteHook, EventHook):
    def __init__(self, transaction: AdmissionTransaction) -> None:
        self._tx = transaction.tx

    def on_attempts_ended(self, transitions: Sequence[JobTransition]) -> None:
        waiting = State.WAITING
        if requeued := [transition for transition in transitions if transition.state is waiting]:
            self._reset_events(
                [
                    t.job
                    for t in requeued
                    if t.outcome and t.outcome.exit_reason is not ExitReason.UNSTARTED
                ]
            )

    def select_retryable(self, jobs: list[StoredJob]) -> list[StoredJob]:
        return jobs

    def on_retry(self, jobs: Sequence[StoredJob]) -> None:
        self._reset_events(jobs)

    def _reset_events(self, jobs: Sequence[StoredJob]) -> None:
        """Append a reset for each job that has published. A run resumes, so it keeps its events."""
        attempts = {job.id: job.attempts + 1 for job in jobs if job.spec.partition.kind != "run"}
        if attempts and (publishers := repository.delete_publishers(self._tx, attempts)()):
            self.on_events(
                [
                    NewEvent(stream_id, id, attempts[id], "reset", "null")
                    for id, stream_id in publishers
                ]
            )

    def on_events(self, events: Sequence[NewEvent]) -> None:
        repository.trim_streams(self._tx, repository.append_events(self._tx, events)())

    def select_retained(self, rows: Sequence[JobRow], pruning: bool) -> set[int]:
        return set()

    def on_delete(self, rows: Sequence[JobRow]) -> None:
        if ids := [row.id for row in rows if row.kind != "batch"]:
            repository.delete_streams(self._tx, ids)
