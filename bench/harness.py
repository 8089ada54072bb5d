"""Measurement functions, which are the same for Headrace and its peers."""

import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator

import psutil

from bench import job_log
from bench.model import Figures
from bench.processes import Processes, list_process_tree, read_cpu_seconds

PYTHON = [sys.executable, "-m"]
HEADRACE = [*PYTHON, "headrace"]

_next_number = 0


def get_database_url() -> str:
    return os.environ["BENCH_URL"]


def scale_size(size: int, minimum: int = 1) -> int:
    return max(minimum, round(size * float(os.environ["BENCH_SCALE"])))


def allocate_numbers(count: int) -> range:
    """Job numbers that this workload has not used yet."""
    global _next_number
    _next_number += count
    return range(_next_number - count, _next_number)


def assert_equal(description: str, actual: object, expected: object) -> None:
    """A figure counts only if the work behind it was done."""
    if actual != expected:
        raise AssertionError(f"{description}: found {actual}, expected {expected}")


def time_call(action: Callable[[], object]) -> float:
    start = time.monotonic()
    action()
    return time.monotonic() - start


def measure_median_ms(action: Callable[[], object], times: int = 5) -> float:
    action()  # The first call fills caches.
    return 1000 * statistics.median(time_call(action) for _ in range(times))


def run_command(*command: str) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def list_server_processes() -> list[psutil.Process]:
    """The database server's processes. SQLite has none."""
    pid = os.environ.get("BENCH_SERVER")
    return list_process_tree(psutil.Process(int(pid))) if pid else []


def wait_until_idle(pool: Processes) -> None:
    """Wait until the pool and the database server use almost no CPU."""
    while True:
        before = read_cpu_seconds(pool.list_processes())
        pool.wait_seconds(0.5)
        members = pool.list_processes()
        is_idle = read_cpu_seconds(members) - before <= 0.02 + 0.01 * len(pool.leaders)
        if is_idle and all(
            member.status() != psutil.STATUS_RUNNING for member in list_server_processes()
        ):
            return


def measure_idle_cpu(pool: Processes) -> Figures:
    seconds, before = scale_size(5, minimum=2), read_cpu_seconds(pool.list_processes())
    pool.wait_seconds(seconds)
    return {"% of a core": 100 * (read_cpu_seconds(pool.list_processes()) - before) / seconds}


def measure_drain(
    pool: Processes, jobs: range, is_drained: Callable[[], bool], unit: str = "job"
) -> Figures:
    """Time a backlog from its first job's start until the queue has recorded the last one's end."""
    launched = time.monotonic()
    pool.wait_until(lambda: job_log.has_any_started(jobs))
    before = _read_cpu_by_role(pool)
    pool.wait_until(lambda: job_log.have_all_started(jobs))
    end = pool.wait_until(is_drained, interval=0.002)
    after = _read_cpu_by_role(pool)
    assert_equal(f"{unit}s that ran exactly once", job_log.count_single_executions(jobs), len(jobs))
    start = min(job_log.get_start_times(jobs))
    return {
        f"{unit}s/s": len(jobs) / (end - start),
        f"{unit}s": len(jobs),
        "start-up s": max(0, start - launched),
        **{
            f"{part} CPU µs/{unit}": 1e6 * (after[part] - before[part]) / len(jobs)
            for part in after
        },
        "main process MB": pool.leader_peak_mb,
    }


def _read_cpu_by_role(pool: Processes) -> dict[str, float]:
    return {
        "main": read_cpu_seconds(pool.leaders),
        "children": read_cpu_seconds(
            process for process in pool.list_processes() if process not in pool.leaders
        ),
        "server": read_cpu_seconds(list_server_processes()),
    }


def measure_latency(
    pool: Processes, enqueue_each: Callable[[Iterator[int]], object], count: int
) -> Figures:
    """Time from just before each enqueue to its job's first line."""
    jobs = allocate_numbers(count)
    sent: list[float] = []
    gaps = random.Random(0)

    def paced() -> Iterator[int]:
        for number in jobs:
            # Uneven gaps, so that the enqueues don't fall into step with a poll.
            time.sleep(gaps.uniform(0.015, 0.035))
            sent.append(time.monotonic())
            yield number

    enqueue_each(paced())
    pool.wait_until(lambda: job_log.have_all_started(jobs))
    assert_equal("jobs that ran exactly once", job_log.count_single_executions(jobs), count)
    waits = [
        1000 * (start - at) for start, at in zip(job_log.get_start_times(jobs), sent, strict=True)
    ]
    percentiles = statistics.quantiles(waits, n=100, method="inclusive")
    return {"p50 ms": percentiles[49], "p99 ms": percentiles[98]}
