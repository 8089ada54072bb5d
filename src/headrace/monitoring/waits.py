"""What work waits for, and which of those causes is the bottleneck."""

from collections import Counter
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Final, Literal

from msgspec import Struct
from msgspec.structs import replace

from headrace.domain.records import JobKind
from headrace.domain.units import format_duration
from headrace.engine.explain import explain_block, explain_worker_wait
from headrace.messaging.persistence.batches import count_due_batches
from headrace.messaging.persistence.queues import QueueRepository
from headrace.messaging.persistence.status import QueueSummary, is_out_of_workers
from headrace.messaging.policy.batching import PENDING_STAGES
from headrace.monitoring.backlog import Backlog, JobGroup
from headrace.policy.admission.wait_lists import TEMPORARY_REASONS
from headrace.policy.limits.state import BlockReason

MIN_WORKER_WAIT_SECONDS: Final = 5  # Shorter waits for a worker are normal.


class Wait(Struct, kw_only=True):
    """The jobs or messages of one queue that wait for the same reason."""

    queue: str
    reason: BlockReason | Literal["workers", "unserved", "delayed"]
    limit: str | None = None  # Set if a limit blocks the jobs.
    task: str | None = None  # Set if one task's jobs wait for a worker.
    jobs: int
    more: bool  # Whether `jobs` was truncated.
    job_id: str  # The job that `why` describes, or "" for messages.
    kind: JobKind | Literal["message"] = "job"  # What `jobs` counts.
    why: str


# Each wait with the estimate of its untruncated count.
type SizedWaits = list[tuple[Wait, int]]


def list_job_waits(backlog: Backlog, groups: Iterable[JobGroup]) -> SizedWaits:
    """Return one `Wait` for each queue, reason, limit and task, the largest first."""
    waits: dict[object, Wait] = {}
    sizes: Counter[object] = Counter()
    for group in groups:
        # A run's delay is its own sleep. A batch that no limit blocks is counted as its messages.
        kind = group.partition.kind
        if group.blocked_on or kind == "job" or (kind == "run" and not group.due_at):
            wait = _describe_wait(backlog, group)
            key = (wait.queue, wait.reason, wait.limit, wait.task)
            sizes[key] += group.count.size
            if (merged := waits.setdefault(key, wait)) is not wait:
                merged.jobs += wait.jobs
                merged.more |= wait.more
    sized = [(wait, sizes[key]) for key, wait in waits.items()]
    return sorted(sized, key=lambda item: (-item[1], int(item[0].job_id)))


def add_message_waits(
    waits: SizedWaits, groups: list[JobGroup], queues: QueueRepository, rows: list[QueueSummary]
) -> SizedWaits:
    """Add the messages that wait for a worker. Size a consumer's blocked batches by messages."""
    supervisors = queues.limits.supervisors
    ready = {g.partition.queue for g in groups if g.partition.kind == "batch" and not g.blocked_on}
    blocked = {wait.queue for wait, _ in waits if wait.kind == "batch" and wait.limit}
    counts = {r.queue: sum(queues[r.queue].counts[s] for s in PENDING_STAGES) for r in rows}
    result = [
        (wait, max(size, counts.get(wait.queue, 0)) if wait.kind == "batch" else size)
        for wait, size in waits
        if wait.kind != "batch" or wait.limit
    ]
    for name, count in counts.items():
        if name in blocked or not (spec := queues.get_consumer_spec(name)):
            continue
        is_waiting = name in ready or is_out_of_workers(supervisors, spec.partition)
        if is_waiting and count_due_batches(queues, name, queues.resolve_settings(name), 1):
            wait = Wait(
                queue=name,
                reason="workers" if supervisors.list_serving(spec.partition) else "unserved",
                task=spec.partition.task,
                jobs=count,
                more=False,
                job_id="",
                kind="message",
                why=explain_worker_wait(supervisors, spec.partition),
            )
            result.append((wait, count))
    return sorted(result, key=lambda item: -item[1])


def find_bottleneck(
    waits: SizedWaits, ages: Mapping[str, float], has_supervisor: bool
) -> Wait | None:
    """Return the largest wait of the cause that holds back most: one limit, or the workers.

    `ages` has the age of the oldest waiting job or message of each queue.
    """
    candidates = [
        (wait, size)
        for wait, size in waits
        if wait.reason != "delayed"
        and (wait.reason != "workers" or ages.get(wait.queue, 0) >= MIN_WORKER_WAIT_SECONDS)
    ]
    if not candidates:
        return None
    if not has_supervisor:  # No change to a limit would start a job.
        why = "no supervisor is running; start one with `headrace work`"
        return replace(candidates[0][0], reason="unserved", limit=None, why=why)
    totals: Counter[str | None] = Counter()
    for wait, size in candidates:
        totals[wait.limit] += size
    return max(candidates, key=lambda item: totals[item[0].limit])[0]


def _describe_wait(backlog: Backlog, group: JobGroup) -> Wait:
    partition, supervisors, job_id = group.partition, backlog.supervisors, str(group.first_id)
    make_wait = partial(
        Wait,
        queue=partition.queue,
        jobs=group.count.jobs,
        more=group.count.truncated,
        job_id=job_id,
        kind=partition.kind,
    )
    is_served = bool(supervisors.list_serving(partition))
    if key := group.blocked_on:
        why = explain_block(backlog.limits, partition, group.cost, f"job {job_id}")
        # Only a supervisor moves jobs off the wait list of a limit that has capacity again.
        if is_served or (why and key.reason not in TEMPORARY_REASONS):
            why = why or explain_worker_wait(supervisors, partition)
            return make_wait(reason=key.reason, limit=key.limit, why=why)  # type: ignore[arg-type]
    elif (delay := group.due_at - backlog.tx.now) > 0:
        return make_wait(
            reason="delayed", why=f"delayed; the next is due in {format_duration(delay)}"
        )
    return make_wait(
        reason="workers" if is_served else "unserved",
        task=partition.task,
        why=explain_worker_wait(supervisors, partition),
    )
