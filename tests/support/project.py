"""A user's project: a tasks module on disk, and real `headrace` processes that run it."""

import importlib.util
import os
import secrets
import signal
import subprocess
import sys
import textwrap
from contextlib import suppress
from pathlib import Path

import psutil

from support.joblog import JobLog
from support.waiting import WAIT_TIMEOUT, Latch

TESTS = Path(__file__).parent.parent

PREAMBLE = """\
import asyncio, functools, os, signal, subprocess, sys, time
from headrace import *
from support.joblog import JobLog
from support.waiting import Latch
URL = os.environ.get("HEADRACE_URL", {url!r})
log = JobLog({directory!r})
latch = functools.partial(Latch, {directory!r})
app = App(URL, name="project")
"""


def is_alive(pid):
    """Whether a process can still run code. An orphan's zombie may linger in a container."""
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Supervisor:
    """A `headrace` process that leads its own session, with its output in a file."""

    def __init__(self, command, directory, env):
        self._output = directory / f"output-{secrets.token_hex(4)}.log"
        with self._output.open("wb") as output:
            self.process = subprocess.Popen(
                command,
                cwd=directory,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self.pid = self.process.pid
        self._known_processes = set()

    @property
    def output(self):
        return self._output.read_text(errors="replace")

    @property
    def alive(self):
        return self.process.poll() is None

    def list_descendants(self):
        """Return its watchdog, its workers and their subprocesses, as `psutil.Process`."""
        processes = []
        if self.alive:
            with suppress(psutil.NoSuchProcess):
                processes = psutil.Process(self.pid).children(recursive=True)
        self._known_processes.update(processes)
        return processes

    def signal(self, number):
        """Signal the supervisor alone."""
        self.list_descendants()  # Orphans cannot be found after it exits.
        self.process.send_signal(number)

    def freeze(self):
        """Return once every thread of the supervisor has stopped."""
        self.signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.pid, os.WSTOPPED)

    def wait(self, timeout=WAIT_TIMEOUT):
        """Its exit status."""
        return self.process.wait(timeout)

    def stop(self):
        """Shut it down gracefully, and return its exit status."""
        self.signal(signal.SIGTERM)
        return self.wait()

    def kill(self):
        self.signal(signal.SIGKILL)
        self.wait()

    def destroy(self):
        """Leave nothing of it running, whatever state it is in."""
        self.kill()
        for process in self._known_processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()


class Project:
    """An imported tasks module, whose names (`app`, the tasks, `log`, `latch`) are attributes."""

    def __init__(self, projects, source):
        self._projects = projects
        self.directory, self.url = projects.directory, projects.url
        name = f"tasks_{secrets.token_hex(4)}"
        self.target = f"{name}:app"
        path = self.directory / f"{name}.py"
        preamble = PREAMBLE.format(url=self.url, directory=str(self.directory))
        path.write_text(preamble + textwrap.dedent(source))
        spec = importlib.util.spec_from_file_location(name, path)
        self.module = sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(self.module)

    def __getattr__(self, name):
        return getattr(self.module, name)

    def start_supervisor(self, *flags, env=None):
        """Start a supervisor. `env={"HEADRACE_URL": ...}` sends it to another address."""
        return self.spawn_command("work", self.target, *flags, env=env)

    def drain_jobs(self, *flags, env=None):
        """Run a supervisor with `--once` to its successful end."""
        supervisor = self.start_supervisor("--once", *flags, env=env)
        assert supervisor.wait() == 0, supervisor.output
        return supervisor

    def spawn_command(self, *args, env=None):
        """Start any `headrace` command in the background."""
        supervisor = Supervisor(_build_command(args), self.directory, self.build_environment(env))
        self._projects.supervisors.append(supervisor)
        return supervisor

    def run_command(self, *args, env=None):
        """Run a `headrace` command to its end, and return the `CompletedProcess`."""
        return subprocess.run(
            _build_command(args),
            cwd=self.directory,
            env=self.build_environment(env),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=WAIT_TIMEOUT,
        )

    def build_environment(self, extra=None):
        path = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
        return os.environ | {"HEADRACE_URL": self.url, "PYTHONPATH": path} | (extra or {})


class Projects:
    """Makes projects that share a database, a job log and latches, and cleans up after them."""

    def __init__(self, directory, url):
        self.directory, self.url = Path(directory), url
        self.log = JobLog(directory)
        self.supervisors = []
        self._projects = []

    def __call__(self, source=""):
        self._projects.append(Project(self, source))
        return self._projects[-1]

    def latch(self, name):
        return Latch(self.directory, name)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for supervisor in self.supervisors:
            supervisor.destroy()
        for project in self._projects:
            project.app.close()
            del sys.modules[project.module.__name__]


def _build_command(args):
    return [sys.executable, "-m", "headrace", *map(str, args)]
