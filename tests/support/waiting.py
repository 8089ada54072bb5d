"""Waiting on conditions, and latches with which a test blocks a job."""

import asyncio
import inspect
import time
from pathlib import Path

# Long, because it only matters to a test that is about to fail, and machines get busy.
WAIT_TIMEOUT = 40
POLL_INTERVAL = 0.02


def wait_until(condition, timeout=WAIT_TIMEOUT):
    """Return the first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"Still false after {timeout} s: {_describe_condition(condition)}")
        time.sleep(POLL_INTERVAL)
    return value


def assert_remains_true(condition, seconds=0.5):
    """Check that `condition()` stays true: the only way to see that something does not happen."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        assert condition(), f"Became false: {_describe_condition(condition)}"
        time.sleep(POLL_INTERVAL)


def _describe_condition(condition):
    return inspect.getsource(condition).strip() if inspect.isfunction(condition) else condition


class Latch:
    """A one-way latch between processes, which starts closed."""

    def __init__(self, directory, name):
        self.path = Path(directory, f"latch-{name}")

    def open(self):
        self.path.touch()

    def is_open(self):
        return self.path.exists()

    def wait(self):
        while not self.is_open():
            time.sleep(POLL_INTERVAL)

    async def await_open(self):
        while not self.is_open():
            await asyncio.sleep(POLL_INTERVAL)
