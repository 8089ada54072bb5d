"""The invariant checker accepts the log of a correct run, and rejects each corrupted log."""

import asyncio
from copy import copy
from random import Random
from types import SimpleNamespace

import pytest

from chaos import declare_workloads
from chaos.workloads import RATE, group_entries
from headrace import App
from support import wait_until
from support.joblog import JobLog

KINDS = (
    "Unlimited",
    "AtMostOnce",
    "Rated",
    "RunTrees",
    "Messages",
    "MixedCost",
    "ChargingRuns",
    "Cancellations",
)


async def run_with_worker(app, action):
    async with app.worker():
        return await asyncio.to_thread(action)


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    directory = tmp_path_factory.mktemp("checker")
    app = App(f"sqlite:///{directory}/headrace.db")
    load = {
        type(workload).__name__: workload for workload in declare_workloads(app, JobLog(directory))
    }
    for kind in KINDS:
        load[kind].submit_work(Random(1), 2)

    def is_done():
        counts = app.counts()
        return not (
            counts["waiting"] or counts["running"] or any(w.is_busy() for w in load.values())
        )

    asyncio.run(run_with_worker(app, lambda: wait_until(is_done)))
    yield load
    app.close()


def copy_entry(entry, **changes):
    vars(entry := copy(entry)).update(changes)
    return entry


def never_return(log):
    log["returned"].clear()


def return_another_result(log):
    log["free"].append(copy_entry(log["free"][0], token="later"))
    log["returned"].append(copy_entry(log["returned"][0], token="later"))


def start_twice(log):
    log["once"].append(log["once"][0])


def pass_the_rate(log):
    log["rated"][:0] = [log["rated"][0]] * RATE


def pass_the_budget(log):
    log["step"].append(copy_entry(log["step"][0], position="one more"))


def repeat_a_step(log):
    log["step"][0].token = "later"


def add_override(log, limit, value, execution):
    """Log an override that was set just before `execution` was claimed."""
    override = SimpleNamespace(limit=limit, value=value, at=execution.claimed_at - 1e-3)
    log["override_set"].append(copy_entry(override, start=execution.start))


def pass_a_lowered_limit(log):
    execution = log["mixed_cost"][-1]
    add_override(log, "group:budget", execution.cost - 1, execution)


def start_while_paused(log):
    execution = log["mixed_cost"][-1]
    add_override(log, f"group:tenant:{execution.tenant}", 0, execution)


def start_after_a_cancel(log):
    execution = log["cancellable"][0]
    log["cancelled"].append(copy_entry(execution, at=execution.claimed_at - 1e-3))


def pass_a_changed_rate(log):
    add_override(log, "group:rated", "1/60s", log["rated"][-1])


def charge_more(log):
    log["charging"][-1].cents += 1


def charge_less(log):
    log["charging"][-1].cents -= 1


def start_after_an_overdraft(log):
    last = log["charging"][-1]
    log["charging"].append(copy_entry(last, position=last.position + 1, cents=0))


@pytest.mark.parametrize(
    ("kind", "corrupt_log", "expected"),
    [
        ("Unlimited", never_return, "lost"),
        ("AtMostOnce", never_return, "lost"),
        ("Messages", never_return, "lost"),
        ("Unlimited", return_another_result, "unfenced"),
        ("AtMostOnce", start_twice, "repeated"),
        ("Rated", pass_the_rate, "limit passed"),
        ("RunTrees", pass_the_budget, "overspent"),
        ("RunTrees", repeat_a_step, "repeated"),
        ("MixedCost", pass_a_lowered_limit, "limit passed"),
        ("MixedCost", start_while_paused, "limit passed"),
        ("Cancellations", start_after_a_cancel, "uncancelled"),
        ("Rated", pass_a_changed_rate, "limit passed"),
        ("ChargingRuns", charge_more, "uncounted"),
        ("ChargingRuns", charge_less, "overcounted"),
        ("ChargingRuns", start_after_an_overdraft, "overspent"),
    ],
)
def test_checker_reports_a_violation_in_the_log(load, kind, corrupt_log, expected):
    workload = load[kind]
    log = group_entries(workload.log.get_entries(), "name")
    assert list(workload.find_violations(log)) == []
    corrupt_log(log)
    assert {item.partition(":")[0] for item in workload.find_violations(log)} == {expected}


def test_checker_reports_a_slot_that_is_still_held(load):
    probes = load["LeakProbes"]
    probes.groups, probes.result_timeout = [("serial", 2, 1)], 0.5
    holder = probes.await_barrier.using(concurrency_group="serial").enqueue("nobody", 2)

    def collect_leaks():
        leaks = list(probes.find_leaks())
        holder.cancel()
        return leaks

    [leak] = asyncio.run(run_with_worker(probes.app, collect_leaks))
    assert leak.startswith("leaked: serial")
