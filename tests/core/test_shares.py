"""Tenants share whatever is contended, in proportion to their weights."""

import random
from collections import Counter
from contextlib import closing
from itertools import batched

import pytest

from headrace import App, InvalidValue, TokenBucket
from support.fake_supervisor import start_fake_supervisor
from support.manual_clock import use_manual_clock

WEIGHTS = {"a": 5, "b": 3, "c": 2}


def run_cycles(app, step_count, slot_count, step_seconds=0.1):
    """Run jobs that each last one step, and return the (tenant, cost) of each."""
    starts = []
    with use_manual_clock(app) as clock:
        supervisor = start_fake_supervisor(app)
        for _ in range(step_count):
            supervisor.finish_jobs(supervisor.held, wall=1.0)
            while free_slots := slot_count - len(supervisor.held):
                if supervisor.run_cycle(free_slots).wait_seconds > 0:
                    break
            for job in supervisor.held.values():
                [tenant] = [g for g in job.spec.partition.groups if g.startswith("tenant:")]
                starts.append((tenant.removeprefix("tenant:"), job.spec.cost))
            clock.now += step_seconds
    return starts


def compute_shares(starts, meter="units"):
    totals = Counter()
    for tenant, cost in starts:
        totals[tenant] += cost[meter]
    return {tenant: total / totals.total() for tenant, total in totals.items()}


def declare_task(app, groups=("provider", "tenant:{tenant}"), **limits):
    app.group("provider", **limits)
    app.group("tenant:*")
    app.group("conversation:*", concurrency_limit=1)

    @app.task(concurrency_group=groups, cost_units={"tokens": lambda tokens: tokens})
    def complete(tenant: str, tokens: int = 100, conversation: str = "") -> None: ...

    return complete


CONTENDED = {
    "slots": ({"concurrency_limit": 4}, 50, "units"),
    "workers": ({"cost_rate": {"tokens": "9000000/s"}}, 3, "units"),
    "starts": ({"rate": "30/s", "cost_rate": {"tokens": "9000000/s"}}, 50, "units"),
    "window": ({"cost_rate": {"tokens": "20000/s"}}, 50, "tokens"),
    "bucket": ({"cost_rate": {"tokens": TokenBucket("20000/s", burst=4000)}}, 50, "tokens"),
    "budget": ({"cost_budget": {"tokens": 4000}}, 50, "tokens"),
    "window_and_slots": ({"cost_rate": {"tokens": "9000/s"}, "concurrency_limit": 8}, 50, "tokens"),
}


@pytest.mark.parametrize("weights", [WEIGHTS, dict.fromkeys("abc", 1)], ids=["weighted", "equal"])
@pytest.mark.parametrize("resource", CONTENDED)
def test_tenants_share_the_contended_resource_by_weight(app, resource, weights):
    limits, slot_count, meter = CONTENDED[resource]
    complete = declare_task(app, **limits)
    for tenant, weight in weights.items():
        app.group(f"tenant:{tenant}", weight=weight)
    complete.enqueue_many([("a", 2000)] * 300 + [("b", 100)] * 1500 + [("c", 500)] * 400)

    shares = compute_shares(run_cycles(app, 80, slot_count), meter)

    expected = {tenant: weight / sum(weights.values()) for tenant, weight in weights.items()}
    assert shares == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("seed", range(6))
def test_random_tenants_share_by_weight(sqlite_url, seed):
    rng = random.Random(seed)
    limits, slot_count, meter = CONTENDED[rng.choice(sorted(CONTENDED))]
    weights = {tenant: rng.randint(1, 5) for tenant in "abcde"[: rng.randint(2, 5)]}
    with closing(App(sqlite_url)) as app:
        complete = declare_task(
            app, ["provider", "tenant:{tenant}", "user:{conversation}"], **limits
        )
        app.group("user:*")
        for tenant, weight in weights.items():
            app.group(f"tenant:{tenant}", weight=weight)
            max_tokens, user_count = rng.choice([300, 1000, 2000]), rng.choice([1, 5, 200])
            complete.enqueue_many(
                (tenant, rng.randint(150, max_tokens), f"{tenant}{n % user_count}")
                for n in range(1500)
            )
        shares = compute_shares(run_cycles(app, 100, slot_count), meter)

    expected = {tenant: weight / sum(weights.values()) for tenant, weight in weights.items()}
    assert shares == pytest.approx(expected, abs=0.03), limits


@pytest.mark.parametrize("limits", [{"cost_rate": "20000/s"}, {"rate": "50/s"}], ids=str)
def test_tenant_is_not_starved_when_contention_moves_from_slots_to_a_rate(app, limits):
    app.group("provider", concurrency_limit=4, **limits)
    app.group("tenant:*")

    @app.task(concurrency_group=["provider", "tenant:{tenant}"], cost_units=lambda units: units)
    def complete(tenant: str, units: int) -> None: ...

    complete.enqueue_many([("a", 700)] * 200 + [("b", 500)] * 200 + [("c", 400)] * 200)

    tenants = [tenant for tenant, _ in run_cycles(app, 100, 50, step_seconds=0.02)]

    assert len(tenants) > 50
    assert all(set(batch) == set("abc") for batch in batched(tenants[:50], 10, strict=True))


def test_tenant_that_is_alone_gets_the_whole_limit(app):
    complete = declare_task(app, concurrency_limit=4)
    app.group("tenant:a", weight=1000)
    complete.enqueue_many([("c",)] * 40)
    assert len(run_cycles(app, 10, slot_count=50)) == 40


def test_jobs_with_no_limit_do_not_disturb_the_shares_of_a_rate(app):
    complete = declare_task(app, cost_rate={"tokens": "20000/s"})
    complete.enqueue_many([("a", 2000)] * 100 + [("b", 100)] * 1000)
    unlimited = complete.using(concurrency_group="tenant:{tenant}")
    unlimited.enqueue_many([("a", 0), ("c", 0)] * 600)

    starts = run_cycles(app, 50, slot_count=20)

    assert compute_shares(starts, "tokens") == pytest.approx({"a": 0.5, "b": 0.5, "c": 0}, abs=0.05)


@pytest.mark.parametrize("conversation_count", [20, 400])
@pytest.mark.parametrize(("limits", "slot_count"), [({"concurrency_limit": 1}, 5), ({}, 1)])
def test_tenant_gains_no_share_from_many_conversations(app, limits, slot_count, conversation_count):
    groups = ["provider", "tenant:{tenant}", "conversation:{conversation}"]
    complete = declare_task(app, groups, **limits)
    complete.enqueue_many([("a", 1, f"a{n % conversation_count}") for n in range(400)])
    complete.enqueue_many([("b", 1, "b")] * 40)

    shares = compute_shares(run_cycles(app, 40, slot_count))

    assert shares == pytest.approx({"a": 0.5, "b": 0.5}, abs=0.03)


def test_group_with_tenant_true_is_the_tenant_wherever_it_is_listed(app):
    groups = ["conversation:{conversation}", "provider", "tenant:{tenant}"]
    complete = declare_task(app, groups, concurrency_limit=1)
    app.group("tenant:*", tenant=True)
    app.group("tenant:b", weight=3)
    complete.enqueue_many([("a", 1, f"a{n}") for n in range(40)] + [("b", 1, "b")] * 40)

    shares = compute_shares(run_cycles(app, 40, slot_count=5))

    assert shares == pytest.approx({"a": 0.25, "b": 0.75}, abs=0.03)


def test_weight_override_changes_the_shares_and_is_shown(app, box):
    complete = declare_task(app, concurrency_limit=1)
    box.drain()
    app.set_limit("group:tenant:a", weight=4)
    jobs = complete.enqueue_many([("a",), ("b",)] * 20)
    supervisor = start_fake_supervisor(app)
    for _ in range(21):
        supervisor.finish_jobs(supervisor.held)
        supervisor.run_cycle(1)

    finished = Counter(s.groups[1] for job in jobs if (s := job.status()).state == "succeeded")
    assert finished == {"tenant:a": 16, "tenant:b": 4}
    status = app.limits("group:tenant:a")
    assert (status.override, status.attributes["weight"]) == ({"weight": 4}, 4)


def test_declaring_only_a_weight_keeps_the_limits_of_the_pattern(app):
    app.group("tenant:*", concurrency_limit=2, tenant=True)
    app.group("tenant:a", weight=5)
    app.group("tenant:b", rate="1/s")
    assert app.limits("group:tenant:a").declared == {
        "concurrency_limit": 2,
        "weight": 5,
        "tenant": True,
    }
    assert app.limits("group:tenant:b").declared == {"rate": "1/s", "tenant": True}


def test_job_over_an_inherited_limit_is_refused(app):
    complete = declare_task(app)
    app.group("tenant:*", cost_budget={"tokens": 50})
    app.group("tenant:a", weight=5)
    with pytest.raises(InvalidValue, match="could never start"):
        complete.enqueue("a", 51)


@pytest.mark.parametrize(
    ("setting", "value"),
    [("weight", 0), ("weight", 1001), ("weight", 1.5), ("weight", "unlimited"), ("tenant", 1)],
)
def test_invalid_weight_or_tenant_is_refused_by_name(app, setting, value):
    with pytest.raises(InvalidValue, match=f'The {setting} of the group "tenant:a"'):
        app.group("tenant:a", **{setting: value})
    with pytest.raises(InvalidValue, match=f'The {setting} of the group "tenant:a"'):
        app.set_limit("group:tenant:a", **{setting: value})
