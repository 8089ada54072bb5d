"""The directories of spend logs on this host, one for each supervisor, and their recovery."""

import asyncio
import fcntl
import os
import shutil
import stat
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Final

from headrace.database.client import Client
from headrace.database.transaction import Database
from headrace.domain.errors import DatabaseError
from headrace.domain.records import Spend, StoredJob
from headrace.engine.lock import run_locked
from headrace.engine.repositories.lost_attempts import RETENTION, is_supervisor_known
from headrace.engine.spend import SpendLogs, record_spend_logs
from headrace.worker import spend_log

RECOVERY_INTERVAL: Final = 2.0


def read_directory(directory: Path) -> SpendLogs:
    spends = (spend_log.read_spend(f"{directory}/{name}") for name in _list_names(directory))
    return {(spend.job_id, spend.claimed_at): spend for spend in spends if spend}


def record_directory(client: Client, directory: Path) -> bool:
    """Record the logs in `directory`. Return false if they are not for the database of `client`."""
    if not (logs := read_directory(directory)):
        return True
    # Every supervisor on this host finds the directories of other databases, so it takes no lock.
    is_known = client.run_read(is_supervisor_known, directory.name)
    return is_known and run_locked(client, record_spend_logs, directory.name, logs)


class SpendLogDirectory:
    """One supervisor's directory, which is locked while it or its watchdog lives.

    If it cannot be created, `path` is empty and charges only reach the supervisor in reports.
    """

    def __init__(self, database: Database, supervisor_id: str) -> None:
        self.path = ""
        self.lock_fds: list[int] = []
        self._foreign_directories: set[Path] = set()  # They belong to other databases.
        try:
            root = _create_root(database)
            # Locked under a name that recovery skips, or it could be taken for an orphan.
            (unlocked := root / f".{supervisor_id}").mkdir()
            self.lock_fds.append(os.open(unlocked, os.O_RDONLY))
            fcntl.flock(self.lock_fds[0], fcntl.LOCK_EX)
            self.path = str(unlocked.rename(root / supervisor_id))
        except OSError as error:
            spend_log.warn_of_missing_logs(str(error))

    def read_spend(self, job: StoredJob) -> Spend | None:
        """Return what the current attempt of `job` has logged."""
        name = spend_log.build_file_name(job.id, job.claimed_at)
        return spend_log.read_spend(f"{self.path}/{name}") if self.path else None

    def read_peer_logs(self, supervisor_id: str) -> SpendLogs:
        """Return the logs of another supervisor, which exist only if it ran on this host."""
        return read_directory(Path(self.path).parent / supervisor_id) if self.path else {}

    def delete_recorded_logs(self, list_held_ids: Callable[[], set[int]]) -> None:
        """Delete, in the background, the logs of all jobs whose outcomes are stored."""
        if names := _list_names(self.path):
            held_ids = list_held_ids()
            paths = [
                Path(self.path, name)
                for name in names
                if spend_log.parse_job_id(name) not in held_ids
            ]
            threading.Thread(
                target=_delete_files, args=[paths], name="headrace-spend-logs", daemon=True
            ).start()

    def delete_all_logs(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    def close(self) -> None:
        """Release the lock. Any remaining logs are left for recovery."""
        with suppress(OSError):
            os.rmdir(self.path)
        while self.lock_fds:
            os.close(self.lock_fds.pop())

    async def recover_periodically(self, client: Client) -> None:
        while self.path:
            with suppress(DatabaseError):
                await asyncio.to_thread(self.recover_orphans, client)
            await asyncio.sleep(RECOVERY_INTERVAL)

    def recover_orphans(self, client: Client) -> None:
        """Record and delete the directories of the supervisors that have died on this host."""
        root = Path(self.path).parent
        for name in _list_names(root) if self.path else ():
            directory = root / name
            if name.startswith(".") or directory in self._foreign_directories:
                continue
            with suppress(OSError):  # It is locked, or another supervisor has just deleted it.
                _require_unlocked(directory)
                is_expired = time.time() - directory.stat().st_mtime > RETENTION
                if record_directory(client, directory) or is_expired:
                    shutil.rmtree(directory)
                else:
                    self._foreign_directories.add(directory)


def _create_root(database: Database) -> Path:
    """Return this user's parent directory of spend logs, which no other user may write to."""
    root = Path(database.get_local_directory(), f"headrace-spend-{os.getuid()}")
    root.mkdir(mode=0o700, exist_ok=True)
    status = root.lstat()
    if status.st_uid != os.getuid() or not stat.S_ISDIR(status.st_mode):
        raise PermissionError(f"{root} is not a directory that this user owns")
    root.chmod(0o700)
    return root


def _require_unlocked(directory: Path) -> None:
    fd = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
    finally:
        os.close(fd)


def _list_names(directory: Path | str) -> list[str]:
    try:
        return os.listdir(directory)
    except OSError:
        return []


def _delete_files(paths: Iterable[Path]) -> None:
    for path in paths:
        with suppress(OSError):
            path.unlink()
