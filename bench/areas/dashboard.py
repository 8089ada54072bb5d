"""The dashboard over a million jobs, what leaving it open costs, and pushes over HTTP."""

import json
import random
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import batched

from bench import harness, web
from bench.areas import blocked
from bench.areas.drain import JOBS
from bench.model import DATABASE_NAMES, OUR_DATABASES, Figures, Target, Workload
from bench.processes import start_processes
from bench.systems import headrace
from bench.systems.headrace import app

PAGES = """
/ /?since=24h /queues /queue?name=default /queue/settings?name=default /runs /workers
/usage /usage?by=group /limits /limits?search=tenant:9 /limits?search=nobody
/limit?name=group:quota /limit?name=group:tenant:7
/jobs /jobs?state=failed /jobs?state=cancelled /jobs?group=tenant:7 /jobs?error=nothing
/api/overview /api/jobs?state=waiting /api/demand /metrics
""".split()  # noqa: SIM905
TENANT_PAGES = """
/ /queues /workers /limits /limits?search=customer:9 /limits?search=nobody
/usage?by=group /usage?by=group&sort=cost.cents /usage?by=group&search=er:99
/usage?by=group&offset=1000 /limit?name=group:customer:7 /limit?name=group:customer:backlog
/jobs?group=customer:7 /api/overview /api/demand /metrics /api/limits?search=customer:77777
/api/limit/tenant?name=group:customer:7 /api/usage?by=group&sort=cost.cents
""".split()  # noqa: SIM905
LARGEST_BACKLOG = 498
REFRESH_SECONDS = 2
PUSH = 100  # messages in one call, which is the most that Cloudflare's own API takes
SUPERVISOR = headrace.build_supervisor_command(blocked.__name__)

app.queue("pushed")
app.group("customer:*", rate="1/day")


@app.task(concurrency_group="customer:{customer}", cost_units={"cents": lambda cents: cents})
async def customer_job(customer: str, cents: int) -> None:
    pass


def time_pages(client: web.Client, paths: list[str]) -> Figures:
    figures = {
        f"{path} ms": harness.measure_median_ms(partial(client.get, path), 3) for path in paths
    }
    status = harness.measure_median_ms(partial(harness.run_command, *harness.HEADRACE, "status"), 3)
    return figures | {"slowest page ms": max(figures.values()), "headrace status ms": status}


def measure_pages() -> Figures:
    blocked.fill_blocked_backlog()
    with start_processes(SUPERVISOR) as pool, web.start_server() as client:
        harness.wait_until_idle(pool)
        [job] = app.jobs(state="waiting", limit=1)
        figures = time_pages(client, [*PAGES, f"/jobs/{job.id}"])
    figures["/jobs/ID ms"] = figures.pop(f"/jobs/{job.id} ms")
    return figures


def enqueue_customer_jobs() -> int:
    """Enqueue in random order, and return the number of tenants. Each may start one job."""
    size, tenants = harness.scale_size(blocked.BLOCKED), harness.scale_size(blocked.TENANTS)
    calls = [(str(number % tenants), 1) for number in range(size)]
    calls += [("backlog", 1)] * (LARGEST_BACKLOG + 1) + [("spender", 9 * tenants)]
    random.Random(0).shuffle(calls)
    headrace.enqueue_all(customer_job, iter(calls))
    return tenants + 2


def measure_tenant_pages() -> Figures:
    """Each tenant has run one job and waits for its own rate."""
    tenants = enqueue_customer_jobs()
    supervisor = headrace.build_supervisor_command(__name__)
    with start_processes(supervisor) as pool, web.start_server() as client:
        pool.wait_until(lambda: app.counts()["succeeded"] == tenants, interval=1)
        harness.wait_until_idle(pool)
        wait = json.loads(client.get("/api/overview"))["bottleneck"]
        expected = ("group:customer:backlog", LARGEST_BACKLOG)
        harness.assert_equal("the bottleneck", (wait["limit"], wait["jobs"]), expected)
        names = re.findall(rb">(customer:\w+)<", client.get("/usage?by=group&sort=cost.cents"))
        harness.assert_equal("the biggest spender", names[0], b"customer:spender")
        return time_pages(client, TENANT_PAGES)


def measure_drain_with_dashboard() -> Figures:
    blocked.fill_blocked_backlog()
    size, closed = harness.scale_size(JOBS), threading.Event()
    before = headrace.measure_drain(size, command=SUPERVISOR)

    def watch(client: web.Client) -> None:
        while not closed.is_set():
            client.get("/")
            closed.wait(REFRESH_SECONDS)

    with web.start_server() as client, ThreadPoolExecutor() as threads:
        client.get("/")  # The page is open already.
        watching = threads.submit(watch, client)
        try:
            watched = headrace.measure_drain(size, command=SUPERVISOR)
        finally:
            closed.set()
        watching.result()
    # One on each side, since every drain leaves the tables larger for the next.
    after = headrace.measure_drain(size, command=SUPERVISOR)
    without = (before["jobs/s"] + after["jobs/s"]) / 2
    return {"jobs/s": watched["jobs/s"], "jobs/s without it": without}


def measure_http_pushes() -> Figures:
    size, queue = harness.scale_size(50_000), app.queue("pushed")
    bulks = list(batched(({"id": number} for number in range(size)), PUSH, strict=False))
    headrace.install_schema()
    with web.start_server() as client:
        path = f"{client.create_queue('pushed')}/messages/batch"
        direct = harness.time_call(lambda: [queue.send_batch(bulk) for bulk in bulks])
        requests = [{"messages": [{"body": body} for body in bulk]} for bulk in bulks]
        pushed = harness.time_call(lambda: [client.post(path, request) for request in requests])
    harness.assert_equal("messages in the queue", queue.status().backlog, 2 * size)
    return {"HTTP messages/s": size / pushed, "send_batch messages/s": size / direct}


WORKLOADS = [
    workload
    for db in OUR_DATABASES
    for workload in (
        Workload("pages", db, measure_pages, shared_database="blocked", timeout_factor=2),
        Workload("tenants", db, measure_tenant_pages, timeout_factor=2),
        Workload("left-open", db, measure_drain_with_dashboard, shared_database="blocked"),
        Workload("pushes", db, measure_http_pushes, rounds=3),
    )
]

TARGETS = [
    target
    for db in OUR_DATABASES
    for target in (
        *(
            Target(
                f"{description} over {blocked.BLOCKED:,} jobs on {DATABASE_NAMES[db]}",
                (f"dashboard/pages/{db}", label),
                "at most",
                300,
            )
            for description, label in (
                ("Each page and `/metrics`", "slowest page ms"),
                ("`headrace status`", "headrace status ms"),
            )
        ),
        Target(
            f"Each page with {blocked.TENANTS:,} blocked tenants on {DATABASE_NAMES[db]}",
            (f"dashboard/tenants/{db}", "slowest page ms"),
            "at most",
            300,
        ),
        Target(
            f"Drain with a dashboard open on {DATABASE_NAMES[db]}, against none",
            (f"dashboard/left-open/{db}", "jobs/s"),
            "at least",
            0.9,
            baselines=((f"dashboard/left-open/{db}", "jobs/s without it"),),
        ),
        Target(
            f"Bulk pushes over HTTP on {DATABASE_NAMES[db]}, against `send_batch`",
            (f"dashboard/pushes/{db}", "HTTP messages/s"),
            "at least",
            1 / 3,
            baselines=((f"dashboard/pushes/{db}", "send_batch messages/s"),),
        ),
    )
]
