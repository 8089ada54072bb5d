"""The directory beside a SQLite database, through which its processes coordinate.

It contains `write.lock`, which Headrace's writers acquire, and two files for each supervisor:
`<id>.alive`, which is locked while the supervisor lives, and `<id>.wake`, a notification pipe.

The content of `write.lock` is the id floor: the last id that an external transaction allocated.
Unlike the counter in the database, it survives a rollback, so that id is never used again.
The supervisors also keep their spend logs in it.
"""

import fcntl
import os
import time
from contextlib import suppress
from typing import Final

from headrace.database.sqlite.errors import convert_error
from headrace.database.transaction import Listener
from headrace.domain.errors import DatabaseError

# A supervisor that started within this many seconds may miss a notification, until it polls.
PIPE_LIST_TTL: Final = 0.002


def read_id_floor(write_lock: int) -> int:
    return int.from_bytes(os.pread(write_lock, 8, 0))


class LockDirectory:
    def __init__(self, database_path: str) -> None:
        self.database_path = database_path
        self.path = f"{database_path}-headrace"
        self._pipe_names: list[str] = []
        self._listed_at = 0.0

    def open_lock(self, name: str, access: int = os.O_RDONLY) -> int:
        # Read access suffices for `flock`, so all users of the database can share the file.
        try:
            with suppress(FileExistsError):
                os.mkdir(self.path)
            return os.open(f"{self.path}/{name}", access | os.O_CREAT, 0o666)
        except OSError as error:
            raise convert_error(error, self.database_path) from error

    def open_write_lock(self, access: int = os.O_RDONLY) -> int:
        return self.open_lock("write.lock", access)

    def store_id_floor(self, last_id: int) -> None:
        """The caller must hold SQLite's write lock. A user who may only read the file skips it."""
        with (
            suppress(DatabaseError, OSError),
            open(self.open_write_lock(os.O_WRONLY), "wb") as file,
        ):
            file.write(last_id.to_bytes(8))

    def acquire_liveness_lock(self, supervisor_id: str) -> int:
        fd = self.open_lock(f"{supervisor_id}.alive")
        fcntl.flock(fd, fcntl.LOCK_SH)
        return fd

    def is_alive(self, supervisor_id: str) -> bool:
        try:
            with open(f"{self.path}/{supervisor_id}.alive", "rb", buffering=0) as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            pass
        return False

    def remove_files(self, supervisor_id: str) -> None:
        for suffix in ("alive", "wake"):
            with suppress(FileNotFoundError):
                os.unlink(f"{self.path}/{supervisor_id}.{suffix}")

    def open_listener(self, supervisor_id: str) -> Listener:
        try:
            return PipeListener(f"{self.path}/{supervisor_id}.wake")
        except OSError as error:
            raise convert_error(error, self.database_path) from error

    def write_notifications(self, sender: str = "") -> None:
        """Write to every pipe except that of `sender`. Never raise: the caller has committed."""
        if (now := time.monotonic()) - self._listed_at > PIPE_LIST_TTL:
            with suppress(OSError):
                self._pipe_names = [n for n in os.listdir(self.path) if n.endswith(".wake")]
                self._listed_at = now
        for name in self._pipe_names:
            if name != f"{sender}.wake":
                with suppress(OSError):  # The pipe was removed, or is full of notifications.
                    # Opened for reading too, so that the write cannot raise SIGPIPE.
                    fd = os.open(f"{self.path}/{name}", os.O_RDWR | os.O_NONBLOCK)
                    try:
                        os.write(fd, b".")
                    finally:
                        os.close(fd)


class PipeListener(Listener):
    def __init__(self, path: str) -> None:
        with suppress(FileExistsError):
            os.mkfifo(path)
        self._fd = os.open(path, os.O_RDWR | os.O_NONBLOCK)

    def fileno(self) -> int:
        return self._fd

    def consume_notifications(self) -> set[bytes]:
        return {b""} if os.read(self._fd, 1 << 16) else set()

    def close(self) -> None:
        os.close(self._fd)
