"""A worker advances a body on its step's result before that result is stored."""

import pytest

from support.waiting import WAIT_TIMEOUT, assert_remains_true, wait_until

# The body logs each value that it receives. That is a side effect, which only a test may have.
SOURCE = """
    @app.task(cost_units=2)
    {define} echo(number):
        log.record_event("step", number=number)
        if number == 5:
            {fifth_step}
        return number

    @app.workflow(queue="runs", max_cost_units=100)
    async def chain(wf):
        log.record_event("replay")
        seen = []
        for number in range(10):
            value = await wf.step(echo, number)
            log.record_event("received", number=value)
            if value == 5:
                {after_fifth_step}
            seen.append([value, wf.now().timestamp(), wf.budget["usage"]["cost_units"]])
        log.record_event("seen", seen=seen)
        await wf.wait_for("finish")
        return seen
"""


def start_chain(project, define="async def", fifth_step="pass", after_fifth_step="pass"):
    source = SOURCE.format(define=define, fifth_step=fifth_step, after_fifth_step=after_fifth_step)
    tasks = project('    app.queue("runs")\n' + source)
    return tasks, tasks.chain.dispatch(), tasks.start_supervisor("--workers=1")


def list_executed_steps(tasks):
    return [entry.number for entry in tasks.log.get_entries("step")]


@pytest.mark.parametrize("define", ["def", "async def"])
def test_replay_sees_the_same_values_times_and_usage(project, define):
    tasks, run, supervisor = start_chain(project, define, "current_job().charge(units=7)")
    [first] = wait_until(lambda: tasks.log.get_entries("seen"))
    assert supervisor.stop() == 0
    assert tasks.log.count_entries("replay") == 1
    run.signal("finish")
    tasks.start_supervisor("--workers=1")
    assert run.result(timeout=WAIT_TIMEOUT) == first.seen
    assert [usage for *_, usage in first.seen] == [2, 4, 6, 8, 10, 17, 19, 21, 23, 25]
    assert list_executed_steps(tasks) == list(range(10))


def test_result_that_the_budget_withholds_starts_no_further_step(project):
    tasks, run, _ = start_chain(project, fifth_step="current_job().charge(units=500)")
    wait_until(lambda: run.status().state == "failed")
    assert "BudgetExceeded" in run.status().error
    assert list_executed_steps(tasks) == list(range(6))


def test_signal_during_a_step_is_kept_and_causes_no_replay(project):
    tasks, run, _ = start_chain(project, fifth_step='await latch("step").await_open()')
    wait_until(lambda: 5 in list_executed_steps(tasks))
    run.signal("finish")
    tasks.latch("step").open()
    assert [value for value, *_ in run.result(timeout=WAIT_TIMEOUT)] == list(range(10))
    assert list_executed_steps(tasks) == list(range(10))
    assert tasks.log.count_entries("replay") == 1


def test_paused_queue_stops_a_run_whose_steps_are_in_another_queue(project):
    tasks, run, _ = start_chain(project, fifth_step='await latch("step").await_open()')
    wait_until(lambda: 5 in list_executed_steps(tasks))
    tasks.app.pause("queue:runs")
    tasks.latch("step").open()
    wait_until(lambda: "paused" in run.why())
    assert_remains_true(lambda: 6 not in list_executed_steps(tasks))
    tasks.app.resume("queue:runs")
    run.signal("finish")
    run.result(timeout=WAIT_TIMEOUT)
    assert list_executed_steps(tasks) == list(range(10))


def test_step_is_not_repeated_when_the_body_then_crashes_its_worker(project):
    crash_once = 'log.count_entries("received", number=5) > 1 or os._exit(1)'
    tasks, run, _ = start_chain(project, after_fifth_step=crash_once)
    run.signal("finish")
    run.result(timeout=WAIT_TIMEOUT)
    assert list_executed_steps(tasks) == list(range(10))


def test_result_is_stored_while_the_body_is_blocked(project):
    tasks, run, _ = start_chain(project, after_fifth_step='latch("body").wait()')
    wait_until(lambda: len(tasks.app.jobs(task="echo", state="succeeded")) == 6)
    tasks.latch("body").open()
    run.signal("finish")
    run.result(timeout=WAIT_TIMEOUT)
    assert list_executed_steps(tasks) == list(range(10))


def test_sequential_steps_take_fewer_than_two_cycles_each(project):
    tasks, _, _ = start_chain(project)
    wait_until(lambda: tasks.log.get_entries("seen"))
    sql = "SELECT serial FROM headrace_supervisors"
    [(cycle_count,)] = tasks.app.client.run_read(lambda tx: tx.fetch_rows(sql))
    assert cycle_count < 20


def test_run_stays_on_the_worker_that_has_its_body(project):
    tasks = project("""
        @app.task
        async def wait_for_latch(name):
            log.record_event(name, worker=os.getpid())
            await latch(name).await_open()

        @app.workflow
        async def chain(wf):
            log.record_event("replay")
            for _ in range(3):
                await wf.step(wait_for_latch, "step")
    """)
    tasks.start_supervisor("--workers=2", "--concurrency=2")
    names = ["first", "second", "third"]
    jobs = {name: tasks.wait_for_latch.enqueue(name) for name in names}
    wait_until(lambda: all(map(tasks.log.count_entries, names)))
    workers = {name: tasks.log.get_entries(name)[0].worker for name in names}
    run = tasks.chain.dispatch()
    [first_step] = wait_until(lambda: tasks.log.get_entries("step"))
    # Leave one job in the other worker. As the busiest with a free slot, it is allocated first.
    remaining = next(name for name in names if workers[name] != first_step.worker)
    for name in set(names) - {remaining}:
        tasks.latch(name).open()
        jobs[name].result(timeout=WAIT_TIMEOUT)
    tasks.latch("step").open()
    run.result(timeout=WAIT_TIMEOUT)
    assert [entry.worker for entry in tasks.log.get_entries("step")] == [first_step.worker] * 3
    assert tasks.log.count_entries("replay") == 1
    tasks.latch(remaining).open()
