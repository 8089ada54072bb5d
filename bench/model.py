"""What an area declares: the workloads to measure, and the targets that their figures must meet."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Literal

type Database = Literal["postgres", "postgres-1ms", "sqlite", "redis", "redis-volatile"]
type Figures = dict[str, float]  # each label carries its unit: "jobs/s", "p99 ms"
type Figure = tuple[str, str]  # a workload's full name, and a label

OUR_DATABASES: tuple[Database, ...] = ("postgres", "sqlite")
LATENCY_DATABASES: tuple[Database, ...] = ("postgres", "postgres-1ms", "sqlite")
REDIS_SERVERS: tuple[Database, ...] = ("redis", "redis-volatile")
DATABASE_NAMES = {
    "postgres": "PostgreSQL",
    "postgres-1ms": "PostgreSQL 1 ms away",
    "sqlite": "SQLite",
    "redis": "Redis",
    "redis-volatile": "volatile Redis",
}


@dataclass(frozen=True)
class Workload:
    """One measurement, made in a new process on a new database. Its full name is
    `area/name/database`."""

    name: str
    database: Database
    measure: Callable[[], Figures]
    _: KW_ONLY
    rounds: int = 1  # each figure is the median of this many rounds
    timeout_factor: float = 1  # multiplies --timeout
    shared_database: str | None = (
        None  # workloads with one such name use one database, to fill it once
    )


@dataclass(frozen=True)
class Target:
    """A bound on a figure, or on its ratio to the largest of the figures in `of`."""

    text: str
    figure: Figure
    bound: Literal["at least", "at most"]
    limit: float
    baselines: tuple[Figure, ...] = ()

    def evaluate_results(self, results: Mapping[str, Figures]) -> TargetResult:
        build_result = partial(TargetResult, self.text, *self.figure, self.bound, self.limit)
        try:
            value, *others = (
                results[name][label] for name, label in (self.figure, *self.baselines)
            )
        except KeyError:
            return build_result("not measured")
        reference = max(others, default=None)
        needed = self.limit if reference is None else self.limit * reference
        met = value >= needed if self.bound == "at least" else value <= needed
        return build_result("met" if met else "missed", value, reference)


@dataclass(frozen=True)
class TargetResult:
    text: str
    workload: str
    label: str
    bound: str
    limit: float
    outcome: Literal["met", "missed", "not measured"]
    value: float | None = None
    reference: float | None = None


@dataclass
class Report:
    """Everything that one run found. This is the shape of the JSON file."""

    setup: dict[str, str]
    scale: float
    seconds: float
    results: dict[str, Figures]
    rounds: dict[str, list[Figures]]
    failures: dict[str, str]
    target_results: list[TargetResult]
