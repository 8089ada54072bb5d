"""The usual first mistakes each get an answer that names the way out."""

import asyncio
import gc
import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

import headrace
from headrace import App, DatabaseError, InvalidValue, JobFailed, RunFailed
from support import wait_until

TASKS = "from headrace import App\napp = App()\n"


@pytest.fixture
def url(sqlite_url):
    return sqlite_url


@pytest.mark.parametrize(
    ("target", "status", "said"),
    [
        ("./tasks.py", 0, "Database: "),
        ("tasks.app", 1, 'Did you mean "tasks:app"?'),
        ("signal:app", 1, "hides your signal.py"),
        ("headrace:app", 1, "hides your headrace.py"),
    ],
)
def test_target_that_is_nearly_right_works_or_says_why_not(project, target, status, said):
    tasks = project()
    for name in ("tasks", "signal", "headrace"):
        (tasks.directory / f"{name}.py").write_text(TASKS)
    # Like the installed command, and unlike `python -m`, start without this folder on the path.
    done = tasks.run_command("work", target, "--once", env={"PYTHONSAFEPATH": "1"})
    assert done.returncode == status and said in done.stderr, done.stderr


@pytest.mark.parametrize(
    ("missing", "code", "extra"),
    [
        ("psycopg", "headrace.App('postgresql:///jobs')", "postgres"),
        ("starlette", "import headrace.web", "web"),
        ("uvicorn", "from headrace.cli import main; main(['serve'])", "web"),
    ],
)
def test_missing_extra_says_how_to_install_it(project, missing, code, extra):
    tasks = project()
    tasks.app.counts()
    program = f"import sys; sys.modules[{missing!r}] = None; import headrace; {code}"
    done = subprocess.run(
        [sys.executable, "-c", program],
        env=tasks.build_environment(),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    assert f"pip install 'headrace[{extra}]'" in done.stderr.splitlines()[-1]


def test_database_in_a_missing_folder_says_so(tmp_path):
    with pytest.raises(DatabaseError, match="its directory does not exist"):
        App(f"sqlite:///{tmp_path}/nowhere/jobs.db").counts()


def test_result_that_never_comes_names_the_database_and_a_blocked_loop(app, url):
    @app.task
    def idle() -> None: ...

    async def wait_in_a_loop():
        job.result(timeout=0.01)

    job = idle.enqueue()
    with pytest.raises(TimeoutError, match="no worker") as plain:
        job.result(timeout=0.01)
    assert plain.value.__notes__ == [f"Its database is {url}"]
    with pytest.raises(TimeoutError, match="await aresult"):
        asyncio.run(wait_in_a_loop())
    with pytest.raises(TimeoutError) as awaited:
        asyncio.run(job.aresult(timeout=0.01))
    assert awaited.value.__notes__ == plain.value.__notes__


@pytest.mark.parametrize("wait", [lambda job: job.result(), lambda job: asyncio.run(job.aresult())])
def test_wait_with_no_timeout_and_no_worker_says_so_and_goes_on(
    app, url, caplog, monkeypatch, wait
):
    @app.task
    def answer() -> int:
        return 42

    monkeypatch.setattr("headrace.tasks.job.NO_WORKER_WARNING_DELAY", 0.01)
    job = answer.enqueue()
    with ThreadPoolExecutor() as pool:
        result = pool.submit(wait, job)
        try:
            wait_until(lambda: f"<Job {job.id}> in {url} still waits: no worker" in caplog.text)
        finally:
            app.work(once=True)
        assert result.result() == 42


def test_crowd_that_waits_for_no_worker_is_told_once(app, caplog, monkeypatch):
    answer = app.task(lambda: 42, name="answer")
    monkeypatch.setattr("headrace.tasks.job.NO_WORKER_WARNING_DELAY", 0.01)
    monkeypatch.setattr(
        "headrace.engine.result_watcher.time", SimpleNamespace(monotonic=lambda: 1.0)
    )
    jobs = [answer.enqueue() for _ in range(50)]

    async def wait():
        return await asyncio.gather(*(job.aresult() for job in jobs))

    with ThreadPoolExecutor() as pool:
        results = pool.submit(asyncio.run, wait())
        try:
            wait_until(lambda: "still waits: no worker" in caplog.text)
        finally:
            app.work(once=True)
        assert results.result() == [42] * 50
    assert caplog.text.count("still waits") == 1


def test_name_given_without_its_keyword_is_refused(app):
    with pytest.raises(InvalidValue, match="name="):
        app.task("greet")


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_missing_await_and_wrong_kinds_of_step_are_named(app):
    @app.task
    async def ask() -> int:
        return 1

    @app.task
    async def forgetful_task() -> int:
        return ask()

    @app.workflow
    async def forgetful(wf) -> int:
        return wf.step(ask)

    @app.workflow
    async def hasty(wf) -> int:
        return await wf.step(ask())

    @app.workflow
    async def mixed_up(wf) -> int:
        return await wf.step(hasty)

    expected = {
        forgetful_task.enqueue(): "missing `await`",
        forgetful.dispatch(): "`await` may be missing",
        hasty.dispatch(): "as in `await wf.step(ask, …)`",
        mixed_up.dispatch(): "a workflow to wf.call",
    }
    app.work(once=True)
    for handle, said in expected.items():
        with pytest.raises((JobFailed, RunFailed), match=re.escape(said)):
            handle.result(timeout=0)
    gc.collect()  # The forgotten coroutine warns as it goes.


def test_ctrl_c_says_how_long_it_waits_and_a_second_one_ends_that(project):
    tasks = project("""
        @app.task
        def slow() -> None:
            latch("started").open()
            time.sleep(600)
    """)
    job = tasks.slow.enqueue()
    supervisor = tasks.start_supervisor("--grace=10m")
    tasks.latch("started").wait()
    supervisor.signal(signal.SIGINT)
    wait_until(lambda: "They get 600s, and Ctrl-C stops them now." in supervisor.output)
    supervisor.signal(signal.SIGINT)
    assert supervisor.wait() == 0
    assert job.status().state == "waiting"


TYPED = """\
from typing import assert_type

from headrace import App, JobFailed, Workflow

app = App()


@app.task
def count(text: str, least: int = 0) -> int:
    return max(least, len(text))


@app.task(max_attempts=2)
async def ask(prompt: str) -> str:
    return prompt


@app.workflow(max_cost_units=10)
async def agent(wf: Workflow, topic: str) -> list[str]:
    assert_type(await wf.step(count, topic), int)
    assert_type(await wf.step(ask.using(priority=1), prompt=topic), str)
    assert_type(await wf.for_each(count, [topic], {"least": 1}), list[int])
    assert_type(await wf.for_each(ask, [topic], on_error="collect"), list[str | JobFailed])
    assert_type(await wf.call(agent, topic), list[str])
    assert_type(await (await ask.aenqueue(topic)).aresult(), str)
    await wf.step(ask, 1)  # wrong
    await wf.step(count)  # wrong
    await wf.for_each(ask, [1])  # wrong
    await wf.call(agent, 1)  # wrong
    return []


assert_type(count("a"), int)
assert_type(count.enqueue("a").result(), int)
assert_type(ask.using(delay="1m").enqueue("a").result(), str)
assert_type(agent.dispatch("a").result(), list[str])
count.enqueue(1)  # wrong
ask.enqueue(promt="a")  # wrong
ask.using(priority=1).enqueue()  # wrong
ask.using(priorty=1)  # wrong
agent.dispatch(1)  # wrong
"""


def test_mypy_in_a_users_project_knows_results_and_catches_wrong_arguments(tmp_path):
    (tmp_path / "tasks.py").write_text(TYPED)
    # On the path, mypy treats the package as an installed one, which needs its `py.typed`.
    env = os.environ | {"PYTHONPATH": str(Path(headrace.__file__).parent.parent)}
    command = [sys.executable, "-m", "mypy", "--strict", "tasks.py"]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    flagged = {int(line) for line in re.findall(r"^tasks.py:(\d+): error", done.stdout, re.M)}
    wrong = {n for n, line in enumerate(TYPED.splitlines(), 1) if line.endswith("# wrong")}
    assert flagged == wrong, done.stdout + done.stderr
