"""Start processes, watch them from outside, and leave none behind."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psutil

MB = 1_000_000


def list_process_tree(leader: psutil.Process) -> list[psutil.Process]:
    with suppress(psutil.NoSuchProcess):
        return [leader, *leader.children(recursive=True)]
    return []


def sum_readings(
    reading: Callable[[psutil.Process], float], members: Iterable[psutil.Process]
) -> float:
    """Add up a reading over processes, any of which may exit meanwhile."""
    result = 0.0
    for member in members:
        with suppress(psutil.NoSuchProcess):
            result += reading(member)
    return result


def read_cpu_seconds(members: Iterable[psutil.Process]) -> float:
    """The CPU time of these processes and of the children that they have reaped."""
    return sum_readings(lambda member: sum(member.cpu_times()[:4]), members)


class Processes:
    """The commands that were started (the leaders), and all that they start in turn."""

    def __init__(self) -> None:
        self.leaders: list[psutil.Popen] = []
        self.leader_peak_mb = 0.0

    def list_processes(self) -> list[psutil.Process]:
        return [member for leader in self.leaders for member in list_process_tree(leader)]

    def wait_until(self, condition: Callable[[], object], interval: float = 0.01) -> float:
        """Wait for a condition, and return the time at which the check that saw it began."""
        while True:
            for leader in self.leaders:
                if leader.poll() is not None:
                    raise RuntimeError(f"{leader.args} exited with status {leader.returncode}")
                self.leader_peak_mb = max(self.leader_peak_mb, leader.memory_info().rss / MB)
            now = time.monotonic()
            if condition():
                return now
            time.sleep(interval)

    def wait_seconds(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        self.wait_until(lambda: time.monotonic() >= end)


@contextmanager
def start_processes(*commands: list[str], **options: Any) -> Iterator[Processes]:
    processes = Processes()
    try:
        for command in commands:
            processes.leaders.append(psutil.Popen(command, **options))
        yield processes
    finally:
        members = processes.list_processes()
        for leader in processes.leaders:
            with suppress(psutil.NoSuchProcess):
                leader.terminate()
        psutil.wait_procs(processes.leaders, timeout=20)
        for member in members:
            with suppress(psutil.NoSuchProcess):
                member.kill()
