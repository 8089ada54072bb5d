"""An array of 64-bit integers in memory that a worker shares with its supervisor.

It shows which jobs have been dequeued and which are running, without a message per job. It stays
readable when the worker cannot send: after a crash, or while C code holds the GIL.
"""

import mmap
import os
import tempfile
from typing import Final

from headrace.worker.flags import Flags

PAUSED: Final = 0  # While this is set, the worker returns jobs instead of running them.
DEQUEUED_COUNT: Final = 1  # Jobs started or returned. They are dequeued in the order sent.
_FIRST_SLOT: Final = 2  # Each slot holds the id of a running job, or 0.

type SharedState = memoryview[int]


def get_slot_indexes(flags: Flags) -> range:
    return range(_FIRST_SLOT, _FIRST_SLOT + flags.concurrency + flags.threads)


def get_running_job_ids(state: SharedState) -> set[int]:
    return set(state[_FIRST_SLOT:]) - {0}


def create_backing_file() -> int:
    # memfd is preferred because a container may have no writable directory.
    if memfd_create := getattr(os, "memfd_create", None):
        return int(memfd_create("headrace-worker-state"))
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def map_state(flags: Flags, fd: int = -1) -> SharedState:
    """Map the file `fd`, or by default anonymous memory for an in-process worker."""
    size = 8 * get_slot_indexes(flags).stop
    if fd >= 0:
        os.ftruncate(fd, size)
    return memoryview(mmap.mmap(fd, size, trackfd=False)).cast("q")
