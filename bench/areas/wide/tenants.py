"""Plans, quotas, credit, usage reports, and the checks that an enqueue makes."""

import json
import random
from collections.abc import Iterator
from functools import partial
from typing import Any
from urllib.parse import urlencode

from bench import harness, job_log, web
from bench.areas.wide import timing
from bench.areas.wide.timing import COMMAND_SAMPLES, Case, Cost, time_async_calls, time_calls
from bench.systems import headrace
from headrace import current_job

PLANS = {"basic": 1, "team": 4, "pro": 9}  # Weights.
SAMPLES = 31

app = timing.create_app()
app.group("account:*", quota={"cents": ["900000/day", "9000000/month"]}, max_backlog=1_000_000)
app.group("upstream", concurrency_limit=50)
for plan_name, weight in PLANS.items():
    app.define_plan(plan_name, weight=weight, quota={"cents": f"{weight}000000/month"})

# By method of `App`: its arguments after the name, the flags of `headrace limit`, and the route.
OPERATIONS: dict[str, tuple[dict[str, Any], str | None, str]] = {
    "set_plan": ({"plan": "pro"}, "--plan=team", "plan"),
    "add_credit": ({"amounts": {"cents": 5}}, "--add-credit=cents=5", "credit"),
    "set_limit": ({"weight": 3}, "--weight=2", "set"),
    "get_quota": ({}, "", "quota"),
    "get_tenant": ({}, None, "tenant"),
}


@app.task(
    concurrency_group=["account:{account}", "upstream"], cost_units={"cents": lambda cents: cents}
)
async def billed_job(number: int, account: int, cents: int) -> None:
    job_log.record_start(number)
    current_job().charge(cents=cents // 2)


def time_operation(client: web.Client, method: str, names: list[str]) -> Iterator[Cost]:
    arguments, flags, route = OPERATIONS[method]

    def send_request(name: str) -> bytes:
        if arguments:
            return client.post(f"/api/limit/{route}", arguments | {"name": name})
        return client.get(f"/api/limit/{route}?{urlencode({'name': name})}")

    # `get_tenant` computes a share of all tenants' usage, so each of them is an item.
    item_count = len(names) if method == "get_tenant" else 1
    draw_names = partial(random.Random(method).choices, names)
    yield time_calls(partial(getattr(app, method), **arguments), draw_names(k=SAMPLES), item_count)
    yield time_async_calls(
        partial(getattr(app, f"a{method}"), **arguments), draw_names(k=SAMPLES), item_count
    )
    if flags is not None:
        commands = [f"limit {name} {flags}" for name in draw_names(k=COMMAND_SAMPLES)]
        yield time_calls(timing.run_headrace, commands)
    yield time_calls(send_request, draw_names(k=SAMPLES), item_count)


def time_usage_reports(client: web.Client, size: int) -> Iterator[Cost]:
    """Each report covers all tenants. Over HTTP it returns the 100 that spent the most."""
    by, patterns = ("group", "task"), ["account:*"] * COMMAND_SAMPLES
    path = "/api/usage?by=group&sort=cost.cents&group="
    harness.assert_equal("lines of the report", len(app.usage(by, group=patterns[0])), size)
    harness.assert_equal("a page", len(json.loads(client.get(path + patterns[0]))), min(size, 100))
    yield time_calls(lambda group: app.usage(by, group=group), patterns, size)
    yield time_async_calls(lambda group: app.ausage(by, group=group), patterns, size)
    invoice = "usage --by=group,task --price=cents=0.01 --csv --group="
    yield time_calls(lambda group: timing.run_headrace(invoice + group), patterns, size)
    yield time_calls(lambda group: client.get(path + group), patterns, size)


def measure_plans(size: int) -> Iterator[Cost]:
    rng, names = random.Random(size), [f"group:account:{account}" for account in range(size)]
    accounts = [*range(size), *timing.draw_skewed(2 * size, size)]
    rng.shuffle(accounts)
    cents = [2 + round(rng.lognormvariate(2, 1)) for _ in accounts]
    with timing.start_supervisor(__name__) as pool:
        yield time_calls(lambda name: app.set_plan(name, rng.choice([*PLANS])), names)
        timing.run_jobs(pool, billed_job, [0], [0])
        yield timing.time_per_item(
            len(accounts), lambda: timing.run_jobs(pool, billed_job, accounts, cents)
        )
        harness.assert_equal(
            "cents used", app.usage()[billed_job.name].cost["cents"], sum(c // 2 for c in cents)
        )
        with web.start_server() as client:
            yield from time_usage_reports(client, size)
            for method in OPERATIONS:
                yield from time_operation(client, method, names)


def measure_checked_enqueues(size: int) -> Iterator[Cost]:
    """Enqueue under a quota and `max_backlog`, onto a backlog, with a supervisor and then none."""
    accounts = timing.draw_skewed(size, 50)
    app.pause("group:upstream")

    def time_enqueues() -> Iterator[Cost]:
        yield time_calls(lambda account: billed_job.enqueue(0, account, 1), accounts[:100])
        yield time_async_calls(lambda account: billed_job.aenqueue(0, account, 1), accounts[:100])

    with timing.start_supervisor(__name__) as pool:
        calls = ((0, account, 1) for account in accounts)
        yield timing.time_per_item(size, partial(headrace.enqueue_all, billed_job, calls))
        harness.wait_until_idle(pool)
        yield from time_enqueues()
    for account in accounts[: size // 10]:
        billed_job.enqueue(0, account, 1)
    yield from time_enqueues()
    expected = size + size // 10 + 4 * len(accounts[:100])
    harness.assert_equal("jobs", headrace.count_waiting(), expected)


_OPERATION_LABELS = [
    label
    for label in timing.list_labels("usage", *OPERATIONS)
    if label != "get_tenant (command)"  # No command offers it.
]

CASES = {
    "tenants-with-plans": Case(measure_plans, 2000, ["first plan", "run", *_OPERATION_LABELS]),
    "jobs-under-max-backlog": Case(
        measure_checked_enqueues,
        20_000,
        ["bulk", "enqueue", "aenqueue", "enqueue, no supervisor", "aenqueue, no supervisor"],
    ),
}
