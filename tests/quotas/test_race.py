"""Real supervisors that race for the last of a quota."""

import os
import signal
import time
from collections import Counter

import pytest

from headrace import QuotaExceeded
from support.waiting import wait_until

ACME = "group:tenant:acme"
SOURCE = """
app.group("tenant:*", quota={"cents": "500/month"}, concurrency_limit=4)

@app.task(concurrency_group="tenant:acme", cost_units={"cents": lambda cents: cents}, retry_delay=0)
async def call_provider(cents: int, stage: int) -> None:
    current_job().charge(cents=cents)
    log.record_event("paid", cents=cents, stage=stage, supervisor=os.getppid())
    await latch(f"stage-{stage}").await_open()
"""


def test_four_supervisors_never_pass_a_quota_through_kills_and_restarts(project):
    tasks = project(SOURCE)
    app, log = tasks.app, tasks.log
    day = (time.gmtime().tm_mday + 14) % 28 + 1  # No period ends during the test.
    app.set_limit(ACME, quota_anchor=f"2001-01-{day:02}T00:00Z")
    flags = ("--workers=1", "--lease=3s")
    supervisors = [tasks.start_supervisor(*flags) for _ in range(4)]
    wait_until(lambda: len(app.overview().supervisors) == 4)

    # Each kill comes while all four slots hold jobs that have paid and not ended.
    for stage, kills_supervisor in enumerate([False, True]):
        jobs = tasks.call_provider.enqueue_many([(cents, stage) for cents in (7, 11, 13, 17)])
        wait_until(lambda stage=stage: log.count_entries("paid", stage=stage) == 4)
        victim = log.get_entries("paid", stage=stage)[0]
        if kills_supervisor:
            next(s for s in supervisors if s.pid == victim.supervisor).kill()
            supervisors.append(tasks.start_supervisor(*flags))
        else:
            os.kill(victim.pid, signal.SIGKILL)
        wait_until(lambda stage=stage: log.count_entries("paid", stage=stage) > 4)
        tasks.latch(f"stage-{stage}").open()
        for job in jobs:
            job.result(timeout=40)

    tasks.latch("stage-2").open()
    costs = [23, 5, 11, 2] * 20 + [1] * 10
    jobs = tasks.call_provider.enqueue_many([(cents, 2) for cents in costs])
    wait_until(lambda: not app.counts()["waiting"] and not app.counts()["running"])
    states = Counter(job.status().state for job in jobs)
    assert states["succeeded"] == log.count_entries("paid", stage=2) and states["failed"]
    with pytest.raises(QuotaExceeded):
        jobs[-1].result()

    quota, invoice = app.get_quota(ACME)["cents"], app.usage("group")["tenant:acme"]
    logged = sum(entry.cents for entry in log.get_entries("paid"))
    assert (logged, quota.used, invoice.cost["cents"]) == (500, 500, 500)
    assert (quota.reserved, quota.remaining) == (0, 0) and "cents" not in invoice.estimated_cost
