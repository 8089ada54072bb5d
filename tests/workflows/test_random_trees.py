"""Random trees of runs, under random budgets, interruptions, cancels and retries."""

import asyncio
import random
import re
from collections import Counter
from contextlib import closing
from itertools import count

import pytest

from headrace import App, BudgetExceeded, Cancelled, current_job

LIMITS = {
    "max_transitions": (2, 12),
    "max_for_each_items": (1, 6),
    "max_state_bytes": (3000, 6000),
    "max_cost_units": (5, 60),
    "max_started_workflows": (0, 4),
}


class PlanGenerator:
    """A plan is a list of calls, as JSON. Each step has a unique name."""

    def __init__(self, rng):
        self.rng, self.names = rng, count()

    def make_budgets(self):
        return {name: self.rng.randint(*LIMITS[name]) for name in self.rng.sample(list(LIMITS), 2)}

    def make_step(self):
        return [f"s{next(self.names)}", self.rng.randint(0, 5), self.rng.choice([0, 0, 0, 1])]

    def make_plan(self, depth):
        return [self.make_call(depth) for _ in range(self.rng.randint(1, 3))]

    def make_call(self, depth):
        rng = self.rng
        kinds = ["step", "for_each", "sleep"] + ["gather", "call", "start"] * 2 * bool(depth)
        match kind := rng.choice(kinds):
            case "step":
                return [kind, self.make_step()]
            case "for_each":
                return [kind, [self.make_step() for _ in range(rng.randint(0, 4))]]
            case "gather":
                return [kind, [self.make_plan(depth - 1) for _ in range(2)]]
            case "call" | "start":
                return [kind, [self.make_budgets(), self.make_plan(depth - 1)]]
        return [kind, None]


def compute_expected_result(plan):
    evaluators = {
        "step": lambda step: step[0],
        "for_each": lambda steps: [step[0] for step in steps],
        "gather": lambda plans: [compute_expected_result(each) for each in plans],
        "call": lambda child: compute_expected_result(child[1]),
        "start": lambda child: compute_expected_result(child[1]),
        "sleep": lambda _: None,
    }
    return [evaluators[kind](argument) for kind, argument in plan]


def build_app(url, starts, rng):
    """Build a new app, whose body cache is empty."""
    app = App(url)

    @app.task(cost_units=lambda step: step[1], retry_delay=0)
    async def execute_step(step):
        name, cost, failures = step
        starts.append((name, cost, current_job().run_id))
        await asyncio.sleep(rng.random() * 0.01)
        assert current_job().attempt > failures
        return name

    async def execute_plan(wf, plan):
        results, children = [], {}
        for kind, argument in plan:
            if kind == "step":
                results.append(await wf.step(execute_step, argument))
            elif kind == "for_each":
                results.append(await wf.for_each(execute_step, argument))
            elif kind == "gather":
                results.append(await wf.gather(*[execute_plan(wf, each) for each in argument]))
            elif kind == "call":
                results.append(await wf.call(tree.using(**argument[0]), argument[1]))
            elif kind == "start":
                children[len(results)] = await wf.start(tree.using(**argument[0]), argument[1])
                results.append(None)
            else:
                results.append(await wf.sleep(0))
        for index, result in zip(children, await wf.join(*children.values()), strict=True):
            results[index] = result
        return results

    app.tree = tree = app.workflow(execute_plan, name="tree")
    return app


async def run_worker_briefly(app, starts, steps):
    """Stop the worker after `steps` more starts, which interrupts the running steps."""
    target_count = len(starts) + steps
    async with app.worker(grace=0):
        for _ in range(30):
            if len(starts) < target_count:
                await asyncio.sleep(0.005)


def check_budgets(app, starts, idle):
    runs = {run.id: run for run in app.runs(limit=1000)}
    cost, descendants = Counter(), Counter()

    def list_ancestors(id):
        return [id, *list_ancestors(runs[id].parent_id)] if id else []

    for _, amount, run_id in starts:
        cost.update(dict.fromkeys(list_ancestors(run_id), amount))
    for run in runs.values():
        descendants.update(list_ancestors(run.parent_id))
    for id, run in runs.items():
        limits, usage = run.budget["limits"], run.budget["usage"]
        job_calls = [call for call in app.run(id).history() if call.job_ids and call.kind != "join"]
        assert cost[id] <= usage["cost_units"] <= (limits["max_cost_units"] or 10**6)
        assert descendants[id] == usage["started_workflows"] <= limits["max_started_workflows"]
        assert len(job_calls) <= usage["transitions"] <= limits["max_transitions"]
        assert all(
            len(c.job_ids) <= limits["max_for_each_items"] for c in job_calls if c.name == "act"
        )
        # With no waiting job, nothing is prepaid.
        assert not idle or cost[id] == usage["cost_units"]


def raise_exceeded_budget(app, root):
    """Raise the budget that stopped the tree. Return whether there was one."""
    try:
        root.result(timeout=0)
    except BudgetExceeded as error:
        stopped = app.run(re.search(r"of run (\d+)", str(error))[1])
        stopped.retry(**{error.limit: stopped.status().budget["limits"][error.limit] * 2 + 3})
    except Cancelled:
        pass
    else:
        return False
    if root.status().finished_at:
        root.retry()
    return True


@pytest.mark.parametrize("seed", range(6))
def test_no_job_exceeds_a_budget_and_no_journaled_step_runs_again(url, seed):
    rng = random.Random(f"{seed} {url.partition(':')[0]}")
    plans, starts, recorded = PlanGenerator(rng), [], {}
    plan = plans.make_plan(2) + plans.make_plan(2)
    with closing(build_app(url, starts, random.Random(seed))) as app:
        root = app.tree.using(**plans.make_budgets() | {"max_state_bytes": "1MB"}).dispatch(plan)
        for iteration in range(200):
            with closing(build_app(url, starts, random.Random(iteration))) as worker:
                if briefly := iteration < 12 and rng.random() < 0.7:
                    asyncio.run(run_worker_briefly(worker, starts, rng.randint(1, 4)))
                    if rng.random() < 0.2:
                        root.cancel()
                else:
                    worker.work(once=True)
            check_budgets(app, starts, idle=not briefly)
            counts = Counter(name for name, _, _ in starts)
            done = [job.args["step"][0] for job in app.jobs(state="succeeded", limit=1000)]
            assert len(done) == len(set(done))
            recorded = {name: counts[name] for name in done} | recorded
            assert recorded == {name: counts[name] for name in recorded}
            if not briefly and not raise_exceeded_budget(app, root):
                break
        assert root.result(timeout=0) == compute_expected_result(plan)
        assert {run.state for run in app.runs(limit=1000)} == {"succeeded"}
        assert app.counts() == dict.fromkeys(app.counts(), 0) | {"succeeded": len(recorded)}
