"""Apps that share a database keep their own unique keys, schedules and finished runs."""

from headrace import Workflow
from support import wait_until


def declare_cleanup(app):
    @app.task
    def cleanup() -> None: ...

    return cleanup


def test_unique_key_holds_within_an_app_and_for_its_unregistered_producers(
    create_app, start_supervisor
):
    shop, blog, script = (declare_cleanup(create_app(name)) for name in ("shop", "blog", "script"))
    start_supervisor(shop.app)
    start_supervisor(blog.app)
    ids = [task.using(unique_key="k").enqueue().id for task in (shop, blog, shop, blog, script)]

    assert ids[0] == ids[2] == ids[4] != ids[1] == ids[3]


def test_equal_schedules_fire_for_each_app_and_outlast_a_stopped_one(create_app, start_supervisor):
    supervisors = []
    for name in ("shop", "blog"):
        app = create_app(name)
        app.schedule(declare_cleanup(app), every="1s")
        supervisors.append(start_supervisor(app))
        supervisors[-1].run_cycle(0, run_maintenance=True)
    for supervisor in supervisors:
        wait_until(lambda supervisor=supervisor: supervisor.claim_jobs() or supervisor.held)
    supervisors[0].stop()
    supervisors[1].run_cycle(0, run_maintenance=True)

    assert len(app.schedules()) == 2


def test_each_app_keeps_its_finished_runs_for_its_own_time(create_app):
    def finish_run(app):
        cleanup = declare_cleanup(app)

        @app.workflow
        async def publish(wf: Workflow) -> None:
            await wf.step(cleanup)

        app.work(once=True)
        run = publish.dispatch()
        app.work(once=True)
        return run

    kept_run = finish_run(create_app("shop"))
    finish_run(blog := create_app("blog", keep_finished=0))
    blog.work(once=True)

    assert [status.id for status in blog.runs()] == [kept_run.id]
