"""The measurements that Headrace and its peers share, picked out of a report."""

from dataclasses import dataclass

from bench.model import DATABASE_NAMES, Report

_SYSTEMS = {
    "headrace": "Headrace",
    "headrace-async": "Headrace, async def",
    "headrace-def": "Headrace, def",
    "pgqueuer": "pgqueuer",
    "graphile": "graphile-worker",
    "huey": "huey",
    "dbos": "DBOS",
    "dramatiq": "Dramatiq",
    "celery": "Celery",
}

# The title, the start of the workloads' names, and the figure.
_SHARED = [
    ("Drain no-op jobs", "drain/", "jobs/s"),
    ("From launch to the first job of that backlog", "drain/", "start-up s"),
    ("Enqueue in bulk", "enqueue/bulk-", "jobs/s"),
    ("Enqueue one at a time", "enqueue/single-", "jobs/s"),
    ("1,000 workflows of 10 steps", "workflows/many-", "steps/s"),
    ("One workflow of 1,000 steps", "workflows/chain-1000-", "steps/s"),
    ("A limit of 8 on jobs of 20 ms", "limits/idle-", "idle %"),
    ("Enqueue to start, median", "latency/start-", "p50 ms"),
    ("Enqueue to start, 99th percentile", "latency/start-", "p99 ms"),
]


@dataclass(frozen=True)
class Entry:
    system: str
    database: str
    value: float

    @property
    def is_headrace(self) -> bool:
        return self.system.startswith("Headrace")

    def __str__(self) -> str:
        return f"{self.system} on {self.database}"


@dataclass(frozen=True)
class Comparison:
    title: str
    label: str
    entries: list[Entry]

    @property
    def more_is_better(self) -> bool:
        return self.label.endswith("/s")

    def find_largest_loss(self) -> tuple[Entry, Entry] | None:
        """Return the peer that beats Headrace by the largest factor, and Headrace's entry.

        A peer meets Headrace's worst entry on its database, or on PostgreSQL for Redis.
        """
        ranked = sorted(self.entries, key=lambda entry: entry.value, reverse=self.more_is_better)
        worst = {entry.database: entry for entry in ranked if entry.is_headrace}
        losses = [
            (peer, ours)
            for peer in ranked
            if (ours := worst.get("PostgreSQL" if "Redis" in peer.database else peer.database))
            and not peer.is_headrace
            and peer.value != ours.value
            and ranked.index(peer) < ranked.index(ours)
        ]
        return min(losses, key=_compute_ratio, default=None)


def _compute_ratio(pair: tuple[Entry, Entry]) -> float:
    smaller, larger = sorted(entry.value for entry in pair)
    return smaller / larger


def build_comparisons(report: Report) -> list[Comparison]:
    comparisons = []
    for title, prefix, label in _SHARED:
        entries = [
            Entry(system_name, database_name, figures[label])
            for database, database_name in DATABASE_NAMES.items()
            for system, system_name in _SYSTEMS.items()
            if label in (figures := report.results.get(f"{prefix}{system}/{database}", {}))
        ]
        if entries:
            comparisons.append(Comparison(title, label, entries))
    return comparisons
