"""`headrace work --reload`."""

from pathlib import Path

from support import wait_until
from support.project import is_alive


def test_reload_runs_the_edited_code_and_survives_a_broken_edit(project):
    tasks = project("""
        @app.task
        def get_version():
            return "first"
    """)
    supervisor = tasks.start_supervisor("--reload", "--workers", "1", "--queue", "default")
    assert tasks.get_version.enqueue().result(timeout=30) == "first"
    path = Path(tasks.__file__)
    source = path.read_text()

    path.write_text(source + "\ndef broken(:\n")
    wait_until(lambda: "SyntaxError" in supervisor.output)
    job = tasks.get_version.enqueue()
    path.write_text(source.replace('"first"', '"second"'))
    assert job.result(timeout=30) == "second"

    processes = supervisor.list_descendants()
    supervisor.stop()
    wait_until(lambda: not any(is_alive(process.pid) for process in processes))


def test_reload_is_refused_with_once(project):
    supervisor = project().start_supervisor("--reload", "--once")
    assert supervisor.wait() == 2
    assert "remove --once" in supervisor.output
