"""`/metrics` and `/healthz`. Labels hold only declared names, never per-tenant ones."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Final

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from headrace import App, Overview, QueueStatus, Usage
from headrace.app.administration import ping_database
from headrace.app.records import PoolStatus
from headrace.domain.errors import DatabaseError

type Rows = Iterable[Sequence[object]]  # Each row is the label values, then the sample value.

# (metric name, field of the status record, help text)
_QUEUE_METRICS: Final = [
    ("message_backlog", "backlog", "Messages that are not yet acknowledged."),
    ("oldest_message_age_seconds", "oldest_age", "How long the oldest of those has waited."),
    ("failed_messages", "failed", "Messages kept after their last delivery."),
    ("messages_sent_total", "sent", "Messages sent."),
    ("messages_acked_total", "acked", "Messages acknowledged."),
    ("messages_expired_total", "expired", "Messages that outlived their retention."),
    ("consumer_concurrency", "concurrency", "Invocations that are running."),
    ("consumer_errors_total", "errors", "Invocations that failed."),
]
_TASK_METRICS: Final = [
    ("attempts_total", "invocations", "Attempts that have ended."),
    ("attempt_failures_total", "failures", "Attempts that failed."),
    ("attempt_seconds_total", "wall_seconds", "The time that attempts took."),
    ("attempt_cpu_seconds_total", "cpu_seconds", "The CPU time that attempts took."),
    ("wait_seconds_total", "wait_seconds", "The time from each enqueue to its first attempt."),
]


def create_routes(app: App) -> list[Route]:
    def get_metrics(request: Request) -> Response:
        encode, media_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(DatabaseCollector(app)), media_type=media_type)

    def get_health(request: Request) -> Response:
        try:
            ping_database(app)
        except DatabaseError:
            # This route needs no token, so it says neither which database nor why.
            return JSONResponse({"status": "unavailable"}, 503)
        return JSONResponse({"status": "ok"})

    return [Route("/metrics", get_metrics), Route("/healthz", get_health)]


class DatabaseCollector(Collector):
    """Queries the database on each scrape, so every server reports cluster-wide values."""

    def __init__(self, app: App) -> None:
        self._app = app

    def collect(self) -> Iterator[Metric]:
        overview = self._app.overview()
        yield from _collect_jobs(overview)
        yield from _collect_limits(overview)
        yield from _collect_supervisors(overview)
        yield from _collect_messages(self._app.message_queues())
        yield from _collect_usage(self._app.usage("task"))
        demand = [(self._app.demand().demand,)]
        yield _build_family(
            "demand", "Running jobs, plus those that the limits would admit.", "", demand
        )


def _collect_jobs(overview: Overview) -> Iterator[Metric]:
    queues, waiting = overview.queues, Counter[tuple[str, str]]()
    for wait in overview.waits:
        waiting[wait.queue, wait.reason] += wait.jobs
    yield _build_family(
        "jobs",
        "Jobs that are stored.",
        "queue state",
        [(queue.name, *count) for queue in queues for count in queue.counts.items()],
    )
    yield _build_family(
        "oldest_job_age_seconds",
        "How long the oldest due job has waited.",
        "queue",
        [(queue.name, queue.oldest_age or 0) for queue in queues],
    )
    yield _build_family(
        "waiting_jobs",
        "Waiting jobs by the reason. It is a lower bound for a long backlog.",
        "queue reason",
        [(*labels, count) for labels, count in waiting.items()],
    )
    yield _build_family(
        "runs",
        "Runs that are stored.",
        "workflow state",
        [
            (row.workflow, state, getattr(row, state))
            for row in overview.sections.get("workflows", [])
            for state in ("unfinished", "succeeded", "failed", "cancelled")
        ],
    )


def _collect_limits(overview: Overview) -> Iterator[Metric]:
    limits = [limit for limit in overview.limits if limit.name in overview.declared]
    paused = {limit.name for limit in limits if limit.paused}
    # Token buckets can have the labels of another cap. The most utilized is then the one reported.
    caps = {
        (limit.name, cap.setting, cap.meter, f"{cap.period or 0:.15g}"): cap
        for limit in limits
        for cap in sorted(limit.caps, key=lambda cap: cap.share)
    }.items()
    labels = "limit setting meter period_seconds"
    yield _build_family(
        "limit_used", "Its use now.", labels, [(*values, cap.used) for values, cap in caps]
    )
    yield _build_family(
        "limit_allowed", "What it allows.", labels, [(*values, cap.allowed) for values, cap in caps]
    )
    yield _build_family(
        "limit_waiting_jobs",
        "The jobs that it holds back. It is a lower bound for a long backlog.",
        "limit",
        [(limit.name, limit.waiting) for limit in limits],
    )
    yield _build_family(
        "limit_paused",
        "Whether it is paused.",
        "limit",
        [(name, name in paused) for name in overview.declared],
    )


def _collect_supervisors(overview: Overview) -> Iterator[Metric]:
    states = Counter[str](supervisor.state for supervisor in overview.supervisors)
    yield _build_family(
        "supervisors",
        "Supervisors.",
        "state",
        [(state, states[state]) for state in ("live", "draining", "lost")],
    )
    pools = [
        PoolStatus.from_details(supervisor.details)
        for supervisor in overview.supervisors
        if supervisor.state != "lost"
    ]
    yield _build_family("workers", "Workers.", "", [(sum(len(pool.workers) for pool in pools),)])


def _collect_messages(queues: Sequence[QueueStatus]) -> Iterator[Metric]:
    for name, field, help_text in _QUEUE_METRICS:
        yield _build_family(
            name, help_text, "queue", [(queue.name, getattr(queue, field)) for queue in queues]
        )


def _collect_usage(tasks: Mapping[str, Usage]) -> Iterator[Metric]:
    for name, field, help_text in _TASK_METRICS:
        yield _build_family(
            name, help_text, "task", [(task, getattr(tasks[task], field)) for task in tasks]
        )
    costs = [(task, *cost) for task, usage in tasks.items() for cost in usage.cost.items()]
    yield _build_family("cost_total", "What attempts cost.", "task meter", costs)


def _build_family(name: str, help_text: str, labels: str, rows: Rows) -> Metric:
    """Build a counter if `name` ends in `_total`, else a gauge. `labels` is space-separated."""
    family_class = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = family_class(f"headrace_{name}", help_text, labels=labels.split())
    for *values, value in rows:
        assert isinstance(value, int | float)
        family.add_metric([str(label) for label in values], value)
    return family
