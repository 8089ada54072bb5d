"""Queues, limits, wait reasons and supervisors, from one snapshot and with bounded work."""

from datetime import datetime
from typing import Any, Final, Literal

from msgspec import Struct

from headrace.database.transaction import Transaction
from headrace.domain.limit_key import LimitKey, is_pattern, make_queue_key, select_names
from headrace.domain.records import State
from headrace.domain.units import to_datetime
from headrace.engine.repositories import jobs
from headrace.engine.repositories.supervisors import SupervisorRecord
from headrace.messaging.persistence.queues import QueueRepository
from headrace.messaging.persistence.status import list_summaries
from headrace.monitoring.backlog import Backlog
from headrace.monitoring.backlog_sizes import MAX_COUNT
from headrace.monitoring.limit_search import describe_limits, list_active_limits
from headrace.monitoring.limit_status import LimitStatus
from headrace.monitoring.waits import Wait, add_message_waits, find_bottleneck, list_job_waits
from headrace.policy.limits.manifest import AppManifest
from headrace.schedules.repository import list_statuses
from headrace.workflows.persistence import run_listing

MAX_ACTIVE_LIMITS: Final = 10  # The `max_count` of `list_active_limits`.

SELECT_BLOCKING_LIMITS: Final = f"""
SELECT DISTINCT name FROM (SELECT name FROM headrace_wait_lists WHERE name > '' LIMIT {MAX_COUNT}) l
"""


class QueueOverview(Struct, frozen=True, kw_only=True):
    name: str
    counts: dict[State, int]
    oldest_age: float | None  # Seconds since the oldest job that is due was enqueued.
    paused: bool


class SupervisorStatus(Struct, frozen=True, kw_only=True):
    id: str
    host: str
    pid: int
    state: Literal["live", "draining", "lost"]
    queues: list[str]
    running: int
    refused: dict[str, str]  # The reason for each task that it has no capacity for.
    details: dict[str, Any]


class Overview(Struct, frozen=True, kw_only=True):
    at: datetime
    database: str
    queues: list[QueueOverview]
    limits: list[LimitStatus]  # The busiest first.
    declared: list[str]  # The declared keys, without patterns: independent of the tenant count.
    waits: list[Wait]  # The largest first.
    bottleneck: Wait | None  # The largest wait of the cause that holds back the most.
    unlisted: int  # The number of blocking limits that `limits` omits, up to `MAX_COUNT`.
    supervisors: list[SupervisorStatus]
    sections: dict[str, list[Any]]  # The rows that features add, by section name.


def build_overview(tx: Transaction, local_manifest: AppManifest | None) -> Overview:
    backlog = Backlog(tx, local_manifest)
    limits = backlog.limits
    counts = jobs.count_jobs(tx, supervisors=backlog.supervisors)
    declared = sorted(LimitKey(key) for key in limits.rules.declared_keys if not is_pattern(key))
    active = list_active_limits(backlog, MAX_ACTIVE_LIMITS)
    keys = {*declared, *map(make_queue_key, counts), *active}
    groups, oldest_times = backlog.group_jobs(keys)
    limits.load_records(
        [*keys, *[key for g in groups if g.blocked_on for key in g.partition.limit_keys]]
    )
    statuses = describe_limits(backlog, keys)
    queues = QueueRepository.open_read_only(limits)
    consumers = list_summaries(queues)
    waits = add_message_waits(list_job_waits(backlog, groups), groups, queues, consumers)
    ages = {queue: max(tx.now - at, 0) for queue, at in oldest_times.items()}
    message_ages = {r.queue: max(r.oldest_age or 0, ages.get(r.queue, 0)) for r in consumers}
    supervisors = map(_describe_supervisor, backlog.supervisors.records.values())
    return Overview(
        at=to_datetime(tx.now),
        database=tx.database.name,
        queues=[
            QueueOverview(
                name=queue,
                counts=counts.get(queue) or dict.fromkeys(State, 0),
                oldest_age=ages.get(queue),
                paused=limits[make_queue_key(queue)].paused,
            )
            for queue in sorted(select_names(keys, "queue"))
        ],
        limits=[
            s for s in statuses if any((s.caps, s.override, s.paused, s.throttled_until, s.waiting))
        ],
        declared=list(declared),
        waits=[wait for wait, _ in waits],
        bottleneck=find_bottleneck(waits, ages | message_ages, bool(backlog.supervisors.live)),
        unlisted=sum(key not in keys for (key,) in tx.fetch_rows(SELECT_BLOCKING_LIMITS)),
        supervisors=sorted(supervisors, key=lambda status: (status.host, status.pid)),
        sections={
            "consumers": consumers,
            "workflows": run_listing.count_runs(backlog.supervisors),
            "schedules": list_statuses(tx),
        },
    )


def _describe_supervisor(supervisor: SupervisorRecord) -> SupervisorStatus:
    metadata = supervisor.metadata
    return SupervisorStatus(
        id=supervisor.id,
        host=metadata.host,
        pid=metadata.pid,
        state="lost" if supervisor.is_dead else "draining" if metadata.draining else "live",
        queues=supervisor.manifest.queues,
        running=sum(len(claim.ids) for claim in supervisor.claims if not claim.is_successor),
        refused=metadata.refusal_reasons,
        details=metadata.details,
    )
