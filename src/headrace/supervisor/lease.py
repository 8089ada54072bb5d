"""A supervisor's liveness lease, and the watchdog that fences its jobs when it expires."""

import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Final

from headrace.database.client import Client
from headrace.database.transaction import Database
from headrace.domain.errors import DatabaseError
from headrace.engine.repositories import supervisors
from headrace.supervisor import watchdog
from headrace.supervisor.spend_logs import SpendLogDirectory

# Jobs are killed after this fraction of the lease, so they have exited before it expires.
FENCING_FRACTION: Final = 0.85
RENEWALS_PER_LEASE: Final = 6


class Lease:
    """One supervisor id. If the lease is lost, the supervisor registers again with a new id."""

    def __init__(self, database: Database, duration: float, has_watchdog: bool) -> None:
        self.id = os.urandom(8).hex()
        self.database, self.duration, self.has_watchdog = database, duration, has_watchdog
        self._lost = False
        self._closed = threading.Event()
        # On SQLite, an in-process supervisor holds a file lock, which lasts until it exits.
        self._expires = has_watchdog or database.uses_leases
        self._deadline = self._read_clock() + duration * FENCING_FRACTION
        self._lock_fd = None if has_watchdog else database.acquire_liveness_lock(self.id)
        self._watchdog: subprocess.Popen[bytes] | None = None
        self.spend_logs = SpendLogDirectory(database, self.id)
        if has_watchdog:
            # A SQLite database has only this host, so whoever reaps this supervisor reads its logs.
            directory = self.spend_logs.path if database.uses_leases else ""
            write_lock_path = (
                "" if database.uses_leases else f"{database.get_local_directory()}/write.lock"
            )
            arguments = [str(database.uses_leases), "inf", directory, write_lock_path]
            with self.open_liveness_locks() as fds:
                self._watchdog = subprocess.Popen(
                    [sys.executable, "-IS", watchdog.__file__, *arguments],
                    stdin=subprocess.PIPE,
                    bufsize=0,
                    pass_fds=[*fds, *self.spend_logs.lock_fds],
                    env=os.environ | {"HEADRACE_URL": database.url},
                    start_new_session=True,
                )
        self._renewal_thread = threading.Thread(
            target=self._renew_periodically, name="headrace-lease", daemon=True
        )
        if not database.uses_leases:  # The watchdog then covers a freeze during registration.
            self.start_renewal(self.compute_deadline())

    @property
    def watchdog_pid(self) -> int | None:
        return self._watchdog.pid if self._watchdog else None

    @contextmanager
    def open_liveness_locks(self) -> Iterator[list[int]]:
        """Yield lock descriptors for a child. A frozen parent that kept one would seem alive."""
        fds = [fd for fd in [self.database.acquire_liveness_lock(self.id)] if fd is not None]
        try:
            yield fds
        finally:
            for fd in fds:
                os.close(fd)

    def _read_clock(self) -> float:
        return watchdog.read_clock(self.database.uses_leases)

    def compute_deadline(self) -> float:
        """Return a safe fencing deadline for a lease that is granted after this call."""
        return self._read_clock() + self.duration * FENCING_FRACTION

    def start_renewal(self, deadline: float) -> None:
        self._set_deadline(deadline)
        if self._renewal_thread.ident is None:
            self._renewal_thread.start()

    @property
    def remaining_seconds(self) -> float:
        """Seconds until the fencing deadline. Once 0, it stays 0."""
        if self._watchdog and self._watchdog.poll() is not None:
            self._lost = True
        remaining_seconds = self._deadline - self._read_clock() if self._expires else self.duration
        self._lost |= remaining_seconds <= 0
        return 0 if self._lost else remaining_seconds

    def _renew_periodically(self) -> None:
        interval = self.duration / RENEWALS_PER_LEASE
        client = Client(self.database, migrate=False, timeout=interval)
        while not self._closed.wait(interval) and self.remaining_seconds:
            deadline = self.compute_deadline()
            try:
                if self.database.uses_leases and not client.run_write(
                    supervisors.renew_lease, self.id, self.duration
                ):
                    self._lost = True
            except DatabaseError:
                interval = min(self.duration / RENEWALS_PER_LEASE, 0.5)
                continue
            interval = self.duration / RENEWALS_PER_LEASE
            if self.remaining_seconds:
                self._set_deadline(deadline)
        client.close()

    def _set_deadline(self, deadline: float) -> None:
        self._deadline = deadline
        self.notify_watchdog(f"@{deadline}")

    def notify_watchdog(self, line: str) -> None:
        if self._watchdog and self._watchdog.stdin:
            with suppress(OSError, ValueError):  # It has exited, which `remaining_seconds` detects.
                self._watchdog.stdin.write(f"{line}\n".encode())

    def close(self) -> None:
        self._closed.set()
        self.spend_logs.close()
        if self._watchdog and self._watchdog.stdin:
            self._watchdog.stdin.close()
            self._watchdog.wait()
        if self._lock_fd is not None:
            os.close(self._lock_fd)
        self.database.remove_supervisor_files(self.id)
