"""Records each attempt's usage in the transaction that stores its outcome, so exactly once."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Final

from headrace.domain.limit_key import make_partition_keys
from headrace.domain.records import (
    ExitReason,
    JobSpec,
    JobTransition,
    Meters,
    State,
    add_meters,
    compute_excess,
)
from headrace.engine.hooks import (
    AttemptHook,
    LateChargeHook,
    MaintenanceHook,
    PastUsage,
    PermitHook,
    PermitSpend,
    UsageHistoryHook,
)
from headrace.engine.repositories.lost_attempts import LostAttempt
from headrace.engine.transaction import AdmissionTransaction
from headrace.policy.limits.calendar import DEFAULT_ANCHOR, find_period
from headrace.policy.limits.quota_scopes import select_scoped_keys
from headrace.usage import reports, series
from headrace.usage.series import InboxEntry

SAMPLE_INTERVAL: Final = 5.0
ROLLUP_INTERVAL: Final = 60.0

_get_spec_and_groups: Final = attrgetter("job.spec", "job.chosen_groups")


class UsageHooks(AttemptHook, LateChargeHook, MaintenanceHook, PermitHook, UsageHistoryHook):
    def __init__(self, transaction: AdmissionTransaction) -> None:
        self.transaction = transaction

    def on_attempts_ended(self, transitions: Sequence[JobTransition]) -> None:
        entries = [
            entry
            for (spec, chosen_groups), batch in groupby(transitions, _get_spec_and_groups)
            # Replays of a workflow body are not billed. Its steps are, as jobs.
            if spec.partition.kind != "run" and (entry := _sum_attempts(spec, chosen_groups, batch))
        ]
        if entries:
            self._append_entries(entries)

    def on_late_charge(self, attempt: LostAttempt, excess: Meters) -> None:
        partition = attempt.partition
        entry = InboxEntry(partition.queue, partition.task, partition.groups, cost=excess)
        self._append_entries([entry])

    def on_permits_released(self, spends: Sequence[PermitSpend]) -> None:
        entries = [
            InboxEntry(job.queue, job.task, groups, 1, 0, wall_seconds, cost=cost, is_permit=True)
            for job, groups, cost, wall_seconds in spends
        ]
        self._append_entries(entries)

    def _append_entries(self, entries: list[InboxEntry]) -> None:
        if scopes := self.transaction.supervisors.global_state.quota_scopes:
            self._set_boundaries(entries, scopes)
        series.append_entries(self.transaction.tx, entries)

    def _set_boundaries(self, entries: list[InboxEntry], scopes: tuple[str, ...]) -> None:
        """A week or a month starts when one of its anchor's days does, so days are enough."""
        limits, now = self.transaction.limits, self.transaction.now
        scoped = [
            (entry, key)
            for entry in entries
            for key in select_scoped_keys(make_partition_keys(entry.groups, entry.queue), scopes)
        ]
        if scoped:
            limits.load_records(key for _, key in scoped)
        for entry, key in scoped:
            if (anchor := limits[key].attributes.quota_anchor) != DEFAULT_ANCHOR:
                entry.boundaries[key] = find_period("day", anchor, now)[0]

    def load_past_usage(self, limit_key: str, since: float, step: float) -> list[PastUsage]:
        series.flush_inbox(self.transaction.tx)
        return reports.load_limit_usage(self.transaction.tx, limit_key, since, step)

    def run_maintenance(self) -> bool:
        """Flush the inbox, and sample and roll up when due. Return whether a rollup is pending."""
        tx, now = self.transaction.tx, self.transaction.now
        cursors = self.transaction.supervisors.global_state.cursors
        sampled_at, rolled_up_at = cursors.get("usage", (0, 0))
        has_more = False
        series.flush_inbox(tx)
        if abs(now - sampled_at) >= SAMPLE_INTERVAL:
            series.sample_backlog(tx)
            sampled_at = now
        if abs(now - rolled_up_at) >= ROLLUP_INTERVAL:
            has_more = series.roll_up_rows(tx)
            rolled_up_at = rolled_up_at if has_more else now
        cursors["usage"] = (sampled_at, rolled_up_at)
        return has_more


def _sum_attempts(
    spec: JobSpec, chosen_groups: tuple[str, ...], transitions: Iterable[JobTransition]
) -> InboxEntry | None:
    """Sum the attempts in `transitions`, which share `spec`. Return `None` if none started."""
    uncharged_count = other_count = failures = 0
    wall = cpu = wait = 0.0
    cost: Meters = {}
    estimated: Meters = {}
    returned = ExitReason.RETURNED
    for transition in transitions:
        if (outcome := transition.outcome) is None:
            continue
        if outcome.exit_reason is returned and not outcome.charged:
            uncharged_count += 1  # The common case: `spec.cost` is added once, after the loop.
        elif outcome.exit_reason is not ExitReason.UNSTARTED:
            other_count += 1
            failures += outcome.exit_reason is ExitReason.RAISED or transition.state is State.FAILED
            add_meters(cost, billed := transition.billed_cost)
            charged = outcome.confirmed if outcome.supervisor_lost else outcome.charged
            add_meters(estimated, compute_excess(billed, charged or {}))
        else:
            continue
        wall += outcome.wall_seconds
        cpu += outcome.cpu_seconds
        if transition.started_at and transition.job.attempts == 1:
            wait += transition.started_at - transition.job.enqueued_at
    if not (count := uncharged_count + other_count):
        return None
    add_meters(cost, spec.cost, uncharged_count)
    add_meters(estimated, spec.cost, uncharged_count)
    estimated = {meter: amount for meter, amount in estimated.items() if amount}
    partition, wait = spec.partition, max(wait, 0.0)
    groups = chosen_groups or partition.groups
    sums = (count, failures, wall, cpu, cost, wait, estimated)
    return InboxEntry(partition.queue, partition.task, groups, *sums)
