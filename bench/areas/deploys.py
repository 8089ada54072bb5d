"""Deploy a limit over a million waiting jobs, while another queue keeps getting new ones."""

import time

from bench import harness, job_log
from bench.model import DATABASE_NAMES, OUR_DATABASES, Figures, Target, Workload
from bench.processes import start_processes
from bench.systems import headrace
from headrace import App

WAITING = 1_000_000
LIMIT = 2
HOLD_SECONDS = 0.02
PROBE_INTERVAL = 0.1


async def sync_account(number: int) -> None:
    await job_log.record_sleep(number, HOLD_SECONDS)


old_app, app = App(), App()
old_task = old_app.task(sync_account)
app.task(concurrency_group="crm", concurrency_limit=LIMIT)(sync_account)
app.queue("other")


@app.task(queue="other")
async def probe(number: int) -> None:
    job_log.record_start(number)


def measure_deployed_limit() -> Figures:
    """Enqueue with the old code, and run the new code until it has updated the last job."""
    backlog = harness.allocate_numbers(harness.scale_size(WAITING))
    headrace.enqueue_all(old_task, zip(backlog[:-1]))
    last_job, enqueue_times = old_task.enqueue(backlog[-1]), dict[int, float]()
    with start_processes(headrace.build_supervisor_command(__name__)) as pool:
        pool.wait_until(lambda: job_log.has_any_started(backlog))
        while not enqueue_times or not last_job.status().groups:
            [number] = harness.allocate_numbers(1)
            enqueue_times[number] = time.monotonic()
            probe.enqueue(number)
            pool.wait_seconds(PROBE_INTERVAL)
        updated_at, probes = time.monotonic(), range(backlog.stop, number + 1)
        pool.wait_until(lambda: job_log.have_all_started(probes))
        peak_mb = pool.leader_peak_mb
    delays = [job_log.start_times[number] - at for number, at in enqueue_times.items()]
    return {
        "peak concurrency": job_log.compute_peak_concurrency(job_log.get_spans(backlog)),
        "other queue max ms": 1000 * max(delays),
        "other queue jobs": len(delays),
        "update s": updated_at - min(job_log.get_start_times(backlog)),
        "main process MB": peak_mb,
    }


WORKLOADS = [Workload("new-limit", db, measure_deployed_limit) for db in OUR_DATABASES]

TARGETS = [
    target
    for db in OUR_DATABASES
    for target in (
        Target(
            f"Jobs at once under a limit of {LIMIT} deployed over {WAITING:,} waiting ones on "
            f"{DATABASE_NAMES[db]}",
            (f"deploys/new-limit/{db}", "peak concurrency"),
            "at most",
            LIMIT,
        ),
        Target(
            f"Slowest start in another queue during that deploy on {DATABASE_NAMES[db]}, ms",
            (f"deploys/new-limit/{db}", "other queue max ms"),
            "at most",
            1000,
        ),
    )
]
