"""One `App` serves many threads and survives `fork`."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

FORK_PROGRAM = """
import asyncio, os, sys
from headrace import App

app = App()

@app.task
def note(label: str): ...

def enqueue(label):
    note.enqueue(label)
    asyncio.run(note.aenqueue(f"async {label}"))

enqueue("before")
for n in range(4):
    if os.fork() == 0:
        enqueue(f"child {n}")
        sys.exit()  # With every finalizer, which must leave the parent's connections alone.
assert [os.wait()[1] for _ in range(4)] == [0] * 4
enqueue("after")
"""


def test_each_job_enqueued_around_a_fork_exists_once(app, project):
    environment = project().build_environment()
    subprocess.run([sys.executable, "-c", FORK_PROGRAM], env=environment, check=True, timeout=60)
    labels = ["before", "after", *(f"child {n}" for n in range(4))]
    labels += [f"async {label}" for label in labels]
    assert sorted(status.args["label"] for status in app.jobs()) == sorted(labels)


def test_threads_share_an_app_from_its_first_use(app):
    @app.task
    def note(n: int): ...

    with ThreadPoolExecutor(16) as pool:
        jobs = list(pool.map(note.enqueue, range(200)))
    assert [job.status().args["n"] for job in jobs] == list(range(200))
    assert app.counts()["waiting"] == 200


def test_import_loads_only_what_enqueueing_needs():
    code = "import sys, headrace; headrace.App; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"asyncio", "click", "rich", "psutil", "psycopg", "uvloop"}.isdisjoint(loaded)
    assert "headrace.engine.transaction" not in loaded
