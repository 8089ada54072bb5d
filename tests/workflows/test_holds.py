"""`wf.hold_limits` and `step_groups`."""

import asyncio
from contextlib import closing, suppress

import pytest
from msgspec.structs import replace

from headrace import (
    AnyOf,
    App,
    Fail,
    InvalidState,
    InvalidValue,
    QuotaExceeded,
    RunFailed,
    current_job,
)
from support.fake_supervisor import FakeSupervisor
from support.waiting import wait_until


@pytest.fixture
def note(app, executed):
    @app.task
    def note(text: str) -> list[str]:
        executed.append(text)
        return [*current_job().groups]

    return note


@pytest.fixture
def session(app, note):
    """A workflow that holds the one browser until the signal "close"."""
    app.group("browser", concurrency_limit=1)

    @app.workflow
    async def session(wf, name: str):
        async with wf.hold_limits("browser"):
            wf.add_cleanup(note.using(concurrency_group="browser"), f"close {name}")
            await wf.step(note.using(concurrency_group="browser"), f"open {name}")
            await wf.wait_for("close")
        await wf.wait_for("finish")

    return session


def count_used(app, group="browser"):
    return app.limits(f"group:{group}").in_use["jobs"]


def test_hold_lasts_through_waits_and_restarts_until_its_cleanups_end(app, session, note, executed):
    first, second = session.dispatch("a"), session.dispatch("b")
    app.work(once=True)
    job = note.using(concurrency_group="browser").enqueue("job")
    app.work(once=True)
    assert (executed, count_used(app)) == (["open a"], 1)
    assert first.status().held_groups == ["browser"]
    assert app.limits("group:browser").holders == [first.id]
    for waiter in (second, job):
        assert f"1 of 1 slots in use by run {first.id}" in waiter.why()
    first.signal("close")
    app.work(once=True)
    second.cancel()
    app.work(once=True)
    assert [text for text in executed if text != "job"] == [
        "open a",
        "close a",
        "open b",
        "close b",
    ]
    assert (job.status().state, count_used(app)) == ("succeeded", 0)
    assert [call.kind for call in first.history()][:5] == [
        *("hold", "cleanup", "step", "wait_for", "release")
    ]


def test_steps_and_called_children_share_the_slot_one_at_a_time(app, executed, work):
    app.group("browser", concurrency_limit=2)

    @app.task(concurrency_group="browser")
    async def click(index: int) -> int:
        executed.append(1)
        await asyncio.sleep(0.01)
        used = (await app.alimits("group:browser")).in_use["jobs"]
        executed.append(-1)
        return used

    @app.workflow
    async def holding_child(wf):
        async with wf.hold_limits("browser"):
            return await wf.for_each(click, range(2))

    @app.workflow
    async def flow(wf):
        async with wf.hold_limits("browser"):
            return await wf.gather(wf.for_each(click, range(3)), wf.call(holding_child))

    work()
    assert flow.dispatch().result(timeout=30) == [[1] * 3, [1] * 2]
    assert (executed, count_used(app)) == ([1, -1] * 5, 0)


def test_permit_uses_the_slot_of_the_enclosing_hold(app, work):
    app.group("browser", concurrency_limit=1)

    @app.task
    def click() -> int:
        with current_job().acquire_limits("browser"):
            return count_used(app)

    @app.workflow
    async def flow(wf):
        async with wf.hold_limits("browser"):
            return await wf.step(click)

    work()
    assert flow.dispatch().result(timeout=30) == 1


def test_started_child_queues_behind_the_hold(app, session, executed):
    @app.workflow
    async def flow(wf):
        async with wf.hold_limits("browser"):
            await wf.start(session, "child")
            await wf.wait_for("close")

    run = flow.dispatch()
    app.work(once=True)
    assert executed == []
    run.signal("close")
    app.work(once=True)
    assert executed == ["open child"]


def test_waiter_reserves_nothing_against_the_steps_of_the_holder(app, note):
    app.group("browser", concurrency_limit=1)
    app.group("tenant:*", concurrency_limit=1)

    @app.workflow(step_groups="tenant:a")
    async def flow(wf):
        async with wf.hold_limits("browser"):
            await wf.sleep(0)
            await wf.step(note, "click")

    runs = [flow.dispatch() for _ in range(3)]
    app.work(once=True)
    assert [run.status().state for run in runs] == ["succeeded"] * 3


def test_quota_counts_a_hold_once_and_the_steps_inside_a_hold(app, note, executed):
    app.group("metered", concurrency_limit=1, quota="3/month")

    @app.workflow
    async def flow(wf, group: str):
        async with wf.hold_limits(group):
            for _ in range(3):
                await wf.step(note.using(concurrency_group=group), group)

    metered = flow.dispatch("metered")
    app.work(once=True)
    with pytest.raises(QuotaExceeded):
        metered.result(timeout=0)
    assert executed == ["metered"] * 2


def test_hold_with_a_cost_chooses_a_member_with_capacity(app):
    app.group("gpu:*", cost_budget={"gigabytes": 10})

    @app.workflow(max_cost_units=0)
    async def flow(wf):
        async with wf.hold_limits(AnyOf("gpu:a", "gpu:b"), cost_units={"gigabytes": 6}) as groups:
            wf.set_metadata({"groups": groups})
            await wf.wait_for("close")

    runs = [flow.dispatch() for _ in range(3)]
    app.work(once=True)
    assert [run.status().metadata.get("groups") for run in runs] == [["gpu:a"], ["gpu:b"], None]


def test_hold_on_an_ordered_group_keeps_its_turn(app, note, executed):
    app.group("chat", ordered=True)
    reply = note.using(concurrency_group="chat")

    @app.workflow
    async def flow(wf):
        async with wf.hold_limits("chat"):
            await wf.wait_for("go")
            await wf.step(reply, "inside")

    run = flow.dispatch()
    app.work(once=True)
    reply.enqueue("outside")
    app.work(once=True)
    run.signal("go")
    app.work(once=True)
    assert executed == ["inside", "outside"]


def test_timeout_while_waiting_for_a_hold_leaves_nothing_held(app, session, work):
    @app.workflow
    async def flow(wf):
        with suppress(TimeoutError):
            async with asyncio.timeout(0.1), wf.hold_limits("browser"):
                return "held"
        return "timed out"

    work()
    holder = session.dispatch("a")
    wait_until(lambda: holder.status().held_groups)
    assert flow.dispatch().result(timeout=30) == "timed out"
    holder.cancel()
    wait_until(lambda: count_used(app) == 0)


def test_hold_that_could_only_deadlock_is_an_error(app):
    app.group("lock:*", concurrency_limit=1)
    app.group("pair", concurrency_limit=2)

    @app.workflow
    async def flow(wf, outer: str, inner: str):
        async with wf.hold_limits(outer):
            await wf.wait_for("go")
            async with wf.hold_limits(inner):
                await wf.wait_for("close")

    arguments = [("lock:a", "lock:a"), ("lock:b", "lock:c"), ("lock:c", "lock:b"), ("pair", "pair")]
    runs = [flow.dispatch(*pair) for pair in arguments]
    app.work(once=True)
    for run in runs:
        run.signal("go")
        app.work(once=True)
    for run in runs[0], runs[2]:
        with pytest.raises(RunFailed, match="could only deadlock"):
            run.result(timeout=0)
    assert [run.status().held_groups for run in runs] == [
        [],
        ["lock:b", "lock:c"],
        [],
        ["pair"] * 2,
    ]
    assert count_used(app, "pair") == 2


@pytest.mark.parametrize("call", ["step", "for_each", "child"])
@pytest.mark.parametrize("limit", [1, 2])
def test_step_that_closes_a_cycle_of_holds_is_an_error(app, note, call, limit):
    app.group("lock:*", concurrency_limit=limit)

    @app.workflow
    async def child(wf, group: str):
        await wf.step(note.using(concurrency_group=group), "child")

    @app.workflow
    async def flow(wf, held: str, needed: str):
        async with wf.hold_limits(held):
            await wf.wait_for("go")
            task = note.using(concurrency_group=needed)
            try:
                if call == "child":
                    await wf.call(child, needed)
                else:
                    await (wf.step(task, "a") if call == "step" else wf.for_each(task, ["a", "b"]))
            except (InvalidState, RunFailed) as error:
                return str(error)

    runs = [flow.dispatch("lock:a", "lock:b"), flow.dispatch("lock:b", "lock:a")]
    app.work(once=True)
    for run in runs:
        run.signal("go")
        app.work(once=True)
    first, second = [run.result(timeout=0) for run in runs]
    assert first is None
    assert 'deadlock: the group "lock:a"' in second if limit == 1 else second is None
    assert count_used(app, "lock:a") == count_used(app, "lock:b") == 0


def test_rate_counts_a_hold_and_each_step_inside_it(app, box, note, executed):
    app.group("browser", concurrency_limit=1, rate="3/m")

    @app.workflow
    async def flow(wf):
        async with wf.hold_limits("browser"):
            await wf.for_each(note.using(concurrency_group="browser"), list("abcde"))

    run = flow.dispatch()
    box.drain()
    assert executed == list("ab")
    assert "rate" in run.why()
    box.advance("62s")
    box.drain()
    assert (executed, run.status().state) == (list("abcde"), "succeeded")


@pytest.mark.parametrize("groups", [(), ("browsr",), (["browser"],)])
def test_bad_groups_are_an_error(app, groups):
    app.group("browser", concurrency_limit=1)

    @app.workflow
    async def flow(wf):
        async with wf.hold_limits(*groups):
            pass

    run = flow.dispatch()
    app.work(once=True)
    assert run.status().error.startswith("InvalidValue")


@pytest.mark.parametrize("from_call", [None, 1, 2])
def test_retry_acquires_the_hold_again_before_any_step(app, session, note, executed, from_call):
    @app.task
    def fail_once() -> None:
        executed.append("attempt")
        if executed.count("attempt") == 1:
            raise Fail("declined")

    @app.workflow
    async def flow(wf):
        async with wf.hold_limits("browser"):
            if from_call:
                wf.add_cleanup(note, "close")
            await wf.step(fail_once)
            await wf.step(note.using(concurrency_group="browser"), "click")

    run = flow.dispatch()
    app.work(once=True)
    holder = session.dispatch("a")
    app.work(once=True)
    run.retry(from_call=from_call)
    app.work(once=True)
    assert f"in use by run {holder.id}" in run.why()
    holder.signal("close")
    app.work(once=True)
    run.result(timeout=0)
    close = ["close"] * bool(from_call)
    assert executed == ["attempt", *close, "open a", "close a", "attempt", "click", *close]
    assert count_used(app) == 0


def test_step_groups_reach_every_descendant(app, note):
    app.group("tenant:*", quota={"cents": "10/month"})
    app.group("api")

    @app.task
    def enqueue_note() -> str:
        return note.enqueue("enqueued").id

    @app.workflow(step_groups="api")
    async def child(wf):
        return await wf.step(note, "child")

    @app.workflow(step_groups="tenant:{tenant}")
    async def flow(wf, tenant: str = "acme"):
        own = await wf.step(note.using(concurrency_group="api"), "own")
        return [own, *await wf.join(await wf.start(child)), await wf.step(enqueue_note)]

    pipeline = app.pipeline("stages", step_groups=["tenant:{tenant}"])
    pipeline.then(app.task(lambda state: {"groups": current_job().groups}, name="stage"))
    run, pipeline_run = flow.dispatch(), pipeline.dispatch({"tenant": "b"})
    app.work(once=True)
    own, inherited, job_id = run.result(timeout=0)
    assert (own, inherited) == (["api", "tenant:acme"], ["tenant:acme", "api"])
    assert app.job(job_id).result(timeout=0) == run.status().step_groups == ["tenant:acme"]
    assert pipeline_run.result(timeout=0)["groups"] == ["tenant:b"]
    with pytest.raises(InvalidValue, match="not declared"):
        flow.using(step_groups="tenat:{tenant}").dispatch()
    with pytest.raises(InvalidValue, match='needs the parameter "user"'):
        flow.using(step_groups="tenant:{user}")


def test_step_group_is_the_tenant_before_a_pattern_of_the_task(app, executed):
    app.group("tenant:*")
    app.group("site:*")
    app.group("browser", concurrency_limit=1)
    app.queue("steps")

    @app.task(queue="steps", concurrency_group=["site:{site}", "browser"])
    def fetch(site: str) -> None:
        executed.append(site[0])

    @app.workflow(step_groups="tenant:{tenant}")
    async def crawl(wf, tenant: str, sites: list[str]):
        await wf.for_each(fetch, sites)

    crawl.dispatch("a", [f"a{index}" for index in range(12)])
    crawl.dispatch("b", ["b"] * 3)
    app.work(once=True, queue="default")
    app.work(once=True)
    assert executed[:8].count("b") == 3


def declare_session(app, step_groups):
    """Each message is a turn, whose step returns its groups."""
    app.group("tenant:*")
    app.group("org:*")
    get_groups = app.task(lambda: current_job().groups, name="get_groups")

    @app.workflow(step_groups=step_groups)
    async def session(wf, tenant: str):
        while (message := await wf.wait_for("message")) is True:
            await wf.step(get_groups)
        await wf.continue_as_new(message)

    return session


def take_turn(app, run):
    run.signal("message")
    app.work(once=True)
    return [call.value for call in run.history() if call.kind == "step"][-1]


def test_step_groups_follow_a_deploy_and_a_new_input_unless_the_dispatch_set_them(app, url):
    session = declare_session(app, "tenant:{tenant}")
    run, pinned = session.dispatch("a"), session.using(step_groups="tenant:x").dispatch("a")
    assert (take_turn(app, run), take_turn(app, pinned)) == (["tenant:a"], ["tenant:x"])
    with closing(App(url)) as deployed:
        declare_session(deployed, "org:{tenant}")
        assert (take_turn(deployed, run), take_turn(deployed, pinned)) == (["org:a"], ["tenant:x"])
        run.signal("message", "b")
        assert take_turn(deployed, run) == run.status().step_groups == ["org:b"]


def test_no_step_group_is_dropped_while_two_versions_are_live(app, url):
    run = declare_session(app, "tenant:{tenant}").dispatch("a")
    take_turn(app, run)
    manifest = app.registry.build_manifest()
    manifest.code["run:session"] = replace(manifest.code["run:session"], version="earlier")
    with closing(App(url)) as deployed:
        FakeSupervisor(deployed.client, manifest)
        declare_session(deployed, "org:{tenant}")
        assert take_turn(deployed, run) == ["tenant:a", "org:a"]
