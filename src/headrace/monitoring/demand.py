"""The autoscaling signal: the running jobs, plus those that the limits would admit now."""

from collections.abc import Collection
from itertools import groupby
from typing import Final

from msgspec import Struct

from headrace.database.transaction import Transaction
from headrace.domain.records import Meters, Partition
from headrace.engine.repositories import partitions, wait_lists
from headrace.messaging.persistence.batches import list_due_invocations
from headrace.messaging.persistence.queues import QueueRepository
from headrace.monitoring.backlog import MAX_PARTITIONS, Backlog, divide_budget
from headrace.policy.admission.alternatives import select_limits
from headrace.policy.admission.wait_lists import Candidate
from headrace.policy.limits.manifest import AppManifest
from headrace.policy.limits.state import Block
from headrace.schedules.hooks import list_due_firings
from headrace.serialization.rows import compute_partition_id
from headrace.workflows.persistence.signals import list_inbox_demand

MAX_STARTABLE: Final = 10_000

SELECT_UNDECLARED: Final = (
    "SELECT list_key FROM headrace_wait_lists WHERE reason = 'undeclared' LIMIT 100"
)


class Demand(Struct, frozen=True, kw_only=True):
    demand: int  # `running` + `startable`.
    running: int
    startable: int  # The jobs that would start now, given unlimited workers.
    more: bool  # Whether `startable` was truncated.


class _AdmissionSimulator(Backlog):
    """Admits jobs in memory, by the real limit check, as if workers were unlimited."""

    admitted_count = 0

    def admit_jobs(self, partition: Partition, cost: Meters, count: int) -> bool:
        """Admit as many of `count` jobs as the limits allow. Return whether that was all."""
        limits = self.limits.get_partition_limits(partition)
        if not self.supervisors.list_serving(partition):
            # The supervisor that is started for these jobs will declare their limits.
            for limit in limits:
                limit.declared = True
        partition_id = compute_partition_id(partition)
        while count:  # Each round may fill one member of an `AnyOf`.
            selection = select_limits(partition, limits, partition_id, cost, count, self.tx.now)
            if isinstance(allowed := selection.allowed, Block):
                return False
            for limit in selection.limits:
                limit.add_running_jobs(cost, allowed, limit.has_rate)
            self.admitted_count += allowed
            count -= allowed
        return True

    def drain_partitions(self, candidates: list[Candidate]) -> bool:
        """Admit from `candidates` round-robin. Return whether `MAX_STARTABLE` cut that short."""
        self.limits.load_records(
            key for candidate in candidates for key in candidate.partition.limit_keys
        )
        page_size = 1
        while candidates and self.admitted_count < MAX_STARTABLE:
            partitions.query_head_jobs(self.tx, candidates, page_size)()
            candidates = [c for c in candidates if self._admit_heads(c) and c.has_more]
            page_size = min(page_size * 16, divide_budget(MAX_STARTABLE, len(candidates), 1))
        return bool(candidates)

    def _admit_heads(self, candidate: Candidate) -> bool:
        """Consume the loaded jobs of `candidate`. Return whether all were admitted."""
        heads = list(candidate.head_jobs)
        candidate.head_jobs.clear()
        candidate.min_job_id = heads[-1].id + 1 if heads else candidate.min_job_id
        by_cost = groupby(heads, key=lambda head: head.cost)
        return all(
            self.admit_jobs(candidate.partition, cost, len(list(jobs))) for cost, jobs in by_cost
        )


def compute_demand(
    tx: Transaction, queues: Collection[str], local_manifest: AppManifest | None
) -> Demand:
    """Compute the demand of `queues`, or of all queues if that is empty."""
    simulator = _AdmissionSimulator(tx, local_manifest)

    def is_selected(queue: str) -> bool:
        return not queues or queue in queues

    # A wait list that is not due for a recheck is still blocked. With no live supervisor to
    # schedule a recheck, those blocked on an undeclared limit are waiting for a supervisor.
    rows = tx.fetch_rows(
        wait_lists.SELECT_ACTIVE_WAIT_LISTS,
        r=[("",)],
        now=tx.now,
        count=wait_lists.MAX_DUE_WAIT_LISTS,
    )
    if not simulator.supervisors.live:
        rows += tx.fetch_rows(SELECT_UNDECLARED)
    keys = {
        key
        for text, *_ in rows
        if is_selected((key := wait_lists.decode_wait_list_key(text)).queue)
    }
    samples = [simulator.sample_wait_lists(keys, MAX_PARTITIONS, minimum=10)]
    samples += [log for queue, log in simulator.sample_enqueue_log().items() if is_selected(queue)]
    candidates = [candidate for sample in samples for candidate in sample.candidates]
    truncated = simulator.drain_partitions(sorted(candidates, key=lambda c: -c.partition.priority))
    delayed = simulator.group_delayed_jobs(due=True)
    due = [(group.partition, group.cost, group.count.jobs) for group in delayed]
    # Work that is due, but that its feature has not turned into jobs yet.
    pending = [
        *list_due_invocations(QueueRepository.open_read_only(simulator.limits)),
        *list_inbox_demand(tx),
        *list_due_firings(simulator.supervisors),
    ]
    due += [(spec.partition, spec.cost, count) for spec, count in pending]
    simulator.limits.load_records(key for partition, _, _ in due for key in partition.limit_keys)
    for partition, cost, count in due:
        if count and is_selected(partition.queue):
            simulator.admit_jobs(partition, cost, count)
    running = sum(
        is_selected(claim.partition.queue)
        for _, claim in simulator.supervisors.get_running_jobs().values()
    )
    truncated |= any(group.count.truncated for group in delayed)
    return Demand(
        demand=running + simulator.admitted_count,
        running=running,
        startable=simulator.admitted_count,
        more=truncated or any(sample.truncated for sample in samples),
    )
