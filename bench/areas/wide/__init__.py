"""Each feature at two sizes, ten times apart. An item should cost no more at the larger."""

from functools import partial

from bench import harness
from bench.areas.wide import calls, django, jobs, limits, runs, tenants
from bench.model import DATABASE_NAMES, OUR_DATABASES, Figures, Target, Workload
from bench.systems import headrace

CASES = jobs.CASES | tenants.CASES | limits.CASES | calls.CASES | runs.CASES | django.CASES


def measure_case(name: str, size: int) -> Figures:
    case, figures = CASES[name], {}
    headrace.install_schema()
    for label, cost in zip(case.labels, case.measure(harness.scale_size(size)), strict=True):
        figures[f"{label} µs"] = cost.wall
        if cost.cpu is not None:
            figures[f"{label} CPU µs"] = cost.cpu
    return figures


WORKLOADS = [
    Workload(f"{name}-{size}", db, partial(measure_case, name, size))
    for name, case in CASES.items()
    for db in OUR_DATABASES
    for size in (case.size // 10, case.size)
]

TARGETS = [
    Target(
        f"{case.size:,} {name} on {DATABASE_NAMES[db]}, against a tenth: {label}",
        (f"wide/{name}-{case.size}/{db}", f"{label} µs"),
        "at most",
        1.5,
        baselines=((f"wide/{name}-{case.size // 10}/{db}", f"{label} µs"),),
    )
    for name, case in CASES.items()
    for db in OUR_DATABASES
    for label in case.labels
]
