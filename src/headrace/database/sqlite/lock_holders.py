"""Identifies the process that holds a SQLite database's write lock, from Linux's `/proc/locks`."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Final

WAL_WRITE_LOCK_OFFSET: Final = 120  # In the `-shm` file.


def describe_lock_holder(database_path: str) -> str | None:
    """Return the pid, name and state of the holder, or None if the system does not report one."""
    # SQLite's lock is first: the holder of `write.lock` may itself be waiting for that one.
    for path, offset in (
        (f"{database_path}-shm", WAL_WRITE_LOCK_OFFSET),
        (f"{database_path}-headrace/write.lock", 0),
    ):
        with suppress(OSError):
            pattern = rf"^\d+: \w+ +ADVISORY +WRITE (\d+) \S+:{os.stat(path).st_ino} {offset} "
            if match := re.search(pattern, Path("/proc/locks").read_text(), re.MULTILINE):
                status = Path(f"/proc/{match[1]}/stat").read_text(errors="replace")
                name, _, fields = status.partition("(")[2].rpartition(") ")
                state = ", which is stopped," if fields[0] in "Tt" else ""
                return f"Process {match[1]} ({name!r}){state}"
    return None
