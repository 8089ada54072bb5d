"""The tenants of `limits`, with a quota and a weight for each."""

from functools import partial

from bench import harness, job_log
from bench.areas.drain import JOBS
from bench.model import DATABASE_NAMES, OUR_DATABASES, Figures, Target, Workload
from bench.systems import headrace
from headrace import App

FEW_TENANTS, MANY_TENANTS = 1_000, 100_000
PLANS = {"basic": 2, "team": 3, "pro": 5}  # Weights.

app = App()
app.group("tenant:*", cost_budget=6, quota={"cents": "1000000/month"})
app.group("provider", cost_budget=500)
for plan_name, weight in PLANS.items():
    app.define_plan(plan_name, weight=weight, quota={"cents": f"{weight}000000/month"})


@app.task(concurrency_group=["tenant:{tenant}", "provider"], cost_units={"units": 1, "cents": 3})
async def billed_job(number: int, tenant: int) -> int:
    job_log.record_start(number)
    return number


def measure_tenants(tenant_count: int) -> Figures:
    """The first `FEW_TENANTS` have plans. Each tenant has at least one job."""
    if tenant_count > FEW_TENANTS:
        tenant_count = harness.scale_size(tenant_count)
    jobs = harness.allocate_numbers(max(harness.scale_size(JOBS), tenant_count))
    for tenant in range(FEW_TENANTS):
        app.set_plan(f"group:tenant:{tenant}", [*PLANS][tenant % len(PLANS)])
    headrace.enqueue_all(billed_job, ((number, number % tenant_count) for number in jobs))
    figures = headrace.measure_enqueued_drain(jobs, headrace.build_supervisor_command(__name__))
    harness.assert_equal(
        "the cents that one tenant used",
        app.get_quota("group:tenant:0")["cents"].used,
        3 * sum(number % tenant_count == 0 for number in jobs),
    )
    return figures | {"run µs": 1e6 / figures["jobs/s"]}


WORKLOADS = [
    Workload(f"{count}-tenants", db, partial(measure_tenants, count))
    for db in OUR_DATABASES
    for count in (FEW_TENANTS, MANY_TENANTS)
]

TARGETS = [
    target
    for db in OUR_DATABASES
    for target in (
        Target(
            f"{FEW_TENANTS:,} tenants, quotas and weights on {DATABASE_NAMES[db]}, against none",
            (f"quotas/{FEW_TENANTS}-tenants/{db}", "jobs/s"),
            "at least",
            0.8,
            baselines=((f"limits/tenants/{db}", "jobs/s"),),
        ),
        Target(
            f"{MANY_TENANTS:,} tenants, quotas on {DATABASE_NAMES[db]}, against {FEW_TENANTS:,}",
            (f"quotas/{MANY_TENANTS}-tenants/{db}", "run µs"),
            "at most",
            1.5,
            baselines=((f"quotas/{FEW_TENANTS}-tenants/{db}", "run µs"),),
        ),
    )
]
