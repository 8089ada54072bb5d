"""A standalone script that kills a supervisor's workers when it dies or its lease expires.

On stdin, `+PGID` and `-PGID` add and remove a process group, and `@TIME` sets the deadline. It is
a separate process because a frozen supervisor cannot act, and a job can disarm a timer in its
worker. It runs with `python -IS`, so it may import only the standard library.
"""

import os
import re
import select
import signal
import sys
import time
from contextlib import suppress


def read_clock(include_suspend: bool) -> float:
    """Return monotonic seconds. A database lease elapses during system suspend; a lock does not."""
    uptime_clock = getattr(time, "CLOCK_UPTIME_RAW", time.CLOCK_MONOTONIC)
    return time.clock_gettime(
        getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC) if include_suspend else uptime_clock
    )


def run_watchdog(include_suspend: bool, deadline: float, write_lock_path: str) -> None:
    """Read stdin until EOF or `deadline`, then kill every registered process group."""
    supervisor_pid = os.getppid()
    groups: set[int] = set()
    partial_line = b""
    while True:
        remaining = deadline - read_clock(include_suspend)
        if not select.select([0], [], [], min(max(remaining, 0), 1))[0]:
            if remaining <= 0:
                break
            continue
        if not (data := os.read(0, 4096)):
            break
        *lines, partial_line = (partial_line + data).split(b"\n")
        for line in lines:
            if line.startswith(b"@"):
                deadline = float(line[1:])
            elif line.startswith(b"+"):
                groups.add(int(line[1:]))
            else:
                groups.discard(int(line[1:]))
    for group in groups:
        kill_group(group)
    if write_lock_path and remaining <= 0:
        kill_lock_holder(supervisor_pid, write_lock_path)
    for group in groups:
        wait_for_group(group)


def kill_lock_holder(pid: int, lock_path: str) -> None:
    """Kill the frozen supervisor `pid` if it holds SQLite's write lock, which blocks all others."""
    with suppress(OSError):
        pattern = rf"^\d+: FLOCK +ADVISORY +WRITE {pid} \S+:{os.stat(lock_path).st_ino} "
        for _ in range(20):  # A supervisor that has resumed releases it within this time.
            with open("/proc/locks") as locks:
                if not re.search(pattern, locks.read(), re.MULTILINE):
                    return
            time.sleep(0.005)
        os.kill(pid, signal.SIGKILL)
        print(f"Killed supervisor {pid}: it was frozen, and held {lock_path}.", file=sys.stderr)


def kill_group(group: int) -> bool:
    """Send SIGKILL to `group`, and return whether it contained a process."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signal.SIGKILL)
        return True
    return False


def wait_for_group(group: int) -> None:
    # Bounded, because a killed process stays in its group until it is reaped.
    deadline = time.monotonic() + 0.3
    while kill_group(group) and time.monotonic() < deadline:
        time.sleep(0.005)


def start_spend_recovery(directory: str) -> None:
    """Start a process that records any spend logs in `directory`, and do not wait for it."""
    with suppress(OSError):
        if os.listdir(directory):
            import subprocess

            subprocess.Popen([sys.executable, "-P", "-m", "headrace.app.spend_recovery", directory])


if __name__ == "__main__":
    for signal_number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(signal_number, signal.SIG_IGN)
    run_watchdog(sys.argv[1] == "True", float(sys.argv[2]), sys.argv[4])
    start_spend_recovery(sys.argv[3])
