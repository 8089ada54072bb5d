"""Reaps the orphaned processes that a supervisor adopts when it is PID 1 or a subreaper."""

import asyncio
import os
from collections.abc import Callable, Container
from contextlib import suppress
from typing import Final

import psutil

REAP_INTERVAL: Final = 0.5  # Polled, because uvloop reserves SIGCHLD.


async def reap_orphans_periodically(get_managed_pids: Callable[[], Container[object]]) -> None:
    """`get_managed_pids` returns the children whose exit status other code will collect."""
    while True:
        await asyncio.sleep(REAP_INTERVAL)
        with suppress(OSError, psutil.Error):
            if os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                _reap_orphans(get_managed_pids())


def _reap_orphans(managed_pids: Container[object]) -> None:
    for child in psutil.Process().children():
        with suppress(OSError):
            # A child in this session was started by the app's own code, which may wait for it.
            if child.pid not in managed_pids and os.getsid(child.pid) != os.getsid(0):
                os.waitpid(child.pid, os.WNOHANG)
