"""Counts the unfinished jobs of each group, so that a producer can check `max_backlog`."""

from collections.abc import Collection, Iterable, Sequence

from headrace.domain.records import JobTransition, Partition, StoredJob
from headrace.engine.hooks import (
    EnqueueLogHook,
    FinishHook,
    FlushHook,
    MoveHook,
    RetryHook,
    SettingsHook,
)
from headrace.engine.producer_limits import clear_cached_scopes
from headrace.engine.repositories import backlogs
from headrace.engine.transaction import AdmissionTransaction
from headrace.policy.limits.manifest import match_patterns


class BacklogHooks(SettingsHook, EnqueueLogHook, MoveHook, RetryHook, FinishHook, FlushHook):
    """In a database that has never had a `max_backlog`, each hook returns at once."""

    def __init__(self, transaction: AdmissionTransaction) -> None:
        self._transaction = transaction
        self._deltas: dict[str, int] = {}  # By group.

    def on_settings_change(self, limit_key: str, names: Collection[str]) -> None:
        if "max_backlog" not in names:
            return
        transaction = self._transaction
        state = transaction.supervisors.global_state
        if not state.backlog_scopes:
            self._deltas = backlogs.count_stored_jobs(transaction.tx)
        # The pattern, so that an override for each tenant does not grow the global state.
        scope, *_ = *match_patterns(limit_key, transaction.limits.rules.patterns), limit_key
        if scope not in state.backlog_scopes:
            state.backlog_scopes += (scope,)
            clear_cached_scopes()

    def on_log_entries(self, entries: Sequence[tuple[int, Partition, int]]) -> None:
        self._add_jobs((partition, count) for _, partition, count in entries)

    def on_move(self, moves: Sequence[tuple[StoredJob, Partition]]) -> None:
        self._add_jobs((old, -1) for _, old in moves)
        self._add_jobs((job.spec.partition, 1) for job, _ in moves)

    def select_retryable(self, jobs: list[StoredJob]) -> list[StoredJob]:
        return jobs

    def on_retry(self, jobs: Sequence[StoredJob]) -> None:
        self._add_jobs((job.spec.partition, 1) for job in jobs)

    def on_finish(self, transitions: Sequence[JobTransition]) -> None:
        self._add_jobs((transition.job.spec.partition, -1) for transition in transitions)

    def flush_writes(self) -> bool:
        if self._deltas:
            backlogs.add_to_counters(self._transaction.tx, self._deltas)
            self._deltas = {}
        return False

    def _add_jobs(self, counts: Iterable[tuple[Partition, int]]) -> None:
        if self._transaction.supervisors.global_state.backlog_scopes:
            for partition, count in counts:
                for group in partition.groups:
                    self._deltas[group] = self._deltas.get(group, 0) + count
