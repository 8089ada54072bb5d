"""Schedules: with real supervisors where they compete, and in a sandbox where time matters."""

import json
import signal
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from headrace import App, current_job
from headrace.testing import sandbox
from support import assert_remains_true, wait_until
from support.connections import connect

START = datetime(2027, 3, 12, 12, tzinfo=UTC)
TICK_TASK = """
    @app.task
    def tick():
        log.record_event("tick", of=current_job().scheduled_for.timestamp())
"""


@pytest.fixture
def idle_app():
    return App("sqlite:///never-opened.db")


@pytest.fixture
def firings():
    return []


@pytest.fixture
def tick(idle_app, firings):
    @idle_app.task
    def tick(label: str = ""):
        firings.append(current_job().scheduled_for)

    return tick


def advance_and_drain(box, step, times=1):
    for _ in range(times):
        box.advance(step)
        box.drain()


def test_supervisors_suspended_in_turn_make_at_most_one_job_a_tick(project):
    tasks = project(TICK_TASK + '\n    app.schedule(tick, every="100ms", overlap="allow")')
    supervisors = [tasks.start_supervisor("--workers=1") for _ in range(3)]
    for supervisor in supervisors:
        wait_until(lambda s=supervisor: len(s.list_descendants()) >= 2)
    for supervisor in supervisors:
        tick_count = tasks.log.count_entries("tick")
        supervisor.signal(signal.SIGSTOP)
        # A supervisor stopped inside a transaction blocks the others, so do not require progress.
        assert_remains_true(lambda s=supervisor: s.alive, 0.4)
        supervisor.signal(signal.SIGCONT)
        wait_until(lambda tick_count=tick_count: tasks.log.count_entries("tick") >= tick_count + 3)
    for supervisor in supervisors:
        supervisor.stop()
    ticks = [entry.of for entry in tasks.log.get_entries("tick")]
    assert len(ticks) == len(set(ticks)) >= 9


def test_status_shows_the_next_firing_until_the_schedule_leaves_the_code(project):
    old = project(TICK_TASK + '\n    app.schedule(tick, cron="0 9 1 1 *", timezone="Asia/Tokyo")')
    old.app.work(once=True)
    [schedule] = json.loads(old.run_command("status", "--json").stdout)["sections"]["schedules"]
    at = datetime.fromisoformat(schedule["next_at"]).astimezone(ZoneInfo("Asia/Tokyo"))
    assert (schedule["task"], at.month, at.day, at.hour) == ("tick", 1, 1, 9)
    assert "0 9 1 1 * (Asia/Tokyo)" in old.run_command("status").stdout

    new = project(TICK_TASK)
    new.app.work(once=True)
    assert new.app.schedules() == []


def test_scheduled_jobs_carry_their_limits(project):
    tasks = project("""
        app.group("narrow", concurrency_limit=1)

        @app.task(concurrency_group="narrow")
        async def tick():
            with log.record_span("tick"):
                await latch("go").await_open()

        app.schedule(tick, every="100ms", overlap="allow")
    """)
    tasks.start_supervisor()
    wait_until(lambda: tasks.app.counts()["waiting"] >= 3 and tasks.log.count_entries("tick"))
    assert tasks.log.get_peak_cost("tick") == 1
    assert 'group "narrow"' in tasks.app.job(tasks.app.jobs(state="waiting")[0].id).why()


def test_daily_schedule_fires_once_a_day_across_a_dst_transition(idle_app, tick, firings):
    idle_app.schedule(tick, cron="30 2 * * *", timezone="America/New_York")
    with sandbox(idle_app, now=START) as box:
        advance_and_drain(box, "6h", 12)
    local = [time.astimezone(ZoneInfo("America/New_York")) for time in firings]
    assert [f"{time:%d %H:%M}" for time in local] == ["13 02:30", "14 03:00", "15 02:30"]


@pytest.fixture
def set_clock(url, app):
    """Stops the database's own clock at a given time."""
    if url.startswith("sqlite"):
        yield lambda at: setattr(app.client.database, "clock", at.timestamp)
        return
    with connect(url, autocommit=True) as db:
        db.execute(f"""
            ALTER DATABASE {db.info.dbname} SET search_path = public, pg_catalog;
            CREATE TABLE clock AS SELECT now() AS at;
            CREATE FUNCTION public.clock_timestamp() RETURNS timestamptz RETURN (TABLE clock)
        """)
        yield lambda at: db.execute("UPDATE clock SET at = %s", [at])


@pytest.mark.parametrize(
    ("day", "expected"),
    [
        ((3, 14), {"30 1": ["01:30 EST"], "30 2": ["03:00 EDT"], "0 *": "01 03 04 05"}),
        ((11, 7), {"30 1": ["01:30 EDT"], "30 2": ["02:30 EST"], "0 *": "01 01 02 03"}),
    ],
)
def test_dst_transition_repeats_and_skips_no_firing(app, set_clock, day, expected):
    zone, firings = ZoneInfo("America/New_York"), {line: [] for line in expected}

    @app.task
    async def tick(line: str):
        firings[line].append(f"{current_job().scheduled_for.astimezone(zone):%H:%M %Z}")

    for line in firings:
        app.schedule(tick, cron=f"{line} * * *", timezone=zone, args=(line,))
    midnight = datetime(2027, *day, tzinfo=zone).astimezone(UTC)
    for half_hours in range(9):
        set_clock(midnight + half_hours * timedelta(minutes=30))
        app.work(once=True)
    assert firings | {"0 *": " ".join(time[:2] for time in firings["0 *"])} == expected


def test_downtime_is_caught_up_once(idle_app, tick, firings):
    idle_app.schedule(tick, cron="* * * * *", overlap="allow")
    with sandbox(idle_app, now=START) as box:
        advance_and_drain(box, "400d 30s")
    assert firings == [START + timedelta(days=400)]


@pytest.mark.parametrize(("overlap", "jobs"), [("skip", 1), ("allow", 3)])
def test_overlap_decides_what_happens_while_the_last_job_is_unfinished(
    idle_app, tick, overlap, jobs
):
    idle_app.schedule(tick, every="1m", overlap=overlap)
    with sandbox(idle_app, now=START) as box:
        idle_app.pause("queue:default")
        advance_and_drain(box, "1m", 3)
        assert len(box.enqueued(tick)) == jobs
        idle_app.resume("queue:default")
        box.drain()
        advance_and_drain(box, "1m")
        assert len(box.enqueued(tick)) == jobs + 1


def test_one_task_may_have_several_schedules(idle_app, tick):
    idle_app.schedule(tick, every="1h", args=("eu",))
    idle_app.schedule(tick.using(priority=5), every="1h", kwargs={"label": "us"})
    with sandbox(idle_app, now=START) as box:
        advance_and_drain(box, "1h")
        jobs = {job.args["label"]: job.priority for job in box.enqueued(tick)}
    assert jobs == {"eu": 0, "us": 5}


def test_workflow_can_be_scheduled_and_is_skipped_while_its_run_waits(idle_app, tick):
    @idle_app.workflow(max_transitions=7)
    async def nightly(wf, label: str):
        await wf.sleep("90m")
        await wf.step(tick, label)
        return label

    idle_app.schedule(nightly, every="1h", args=("x",))
    with sandbox(idle_app, now=START) as box:
        advance_and_drain(box, "30m", 6)
        first, second = sorted(idle_app.runs(), key=lambda run: int(run.id))
        assert idle_app.run(first.id).result() == "x"
        assert (second.state, second.budget["limits"]["max_transitions"]) == ("waiting", 7)


def test_bad_schedule_is_refused_when_it_is_declared(idle_app, tick):
    idle_app.schedule(tick, every="1h")
    for target, options, message in [
        (tick, {"cron": "0 25 * * *"}, 'schedule of "tick" has a bad hour'),
        (tick, {"every": "2h", "overlap": "queue"}, '"skip" or "allow"'),
        (tick, {"every": "2h", "args": "eu"}, "tuple"),
        (tick, {"every": "2h", "args": (1, 2)}, "too many"),
        (tick, {"every": "60m"}, "twice"),
        (tick.using(unique_key="k"), {"every": "2h"}, "unique_key"),
        (print, {"every": "2h"}, "task or a workflow"),
    ]:
        with pytest.raises(ValueError, match=message):
            idle_app.schedule(target, **options)


def test_due_firing_is_demand_while_no_supervisor_runs(app):
    app.schedule(app.task(lambda: None, name="tick"), every="1s")
    app.work(once=True)
    assert wait_until(lambda: app.demand().startable) == 1


def test_schedule_added_beside_an_older_one_starts_at_once(idle_app, tick, firings):
    idle_app.schedule(tick, cron="@yearly")
    with sandbox(idle_app, now=START) as box:
        box.drain()
        idle_app.schedule(tick, every="1m")
        advance_and_drain(box, "1m")
    assert firings == [START + timedelta(minutes=1)]


def test_a_task_of_another_app_is_refused_though_this_one_has_its_name(idle_app):
    idle_app.task(lambda: None, name="report")
    with pytest.raises(ValueError, match="must be on the app"):
        idle_app.schedule(App().task(lambda: None, name="report"), every="1h")
