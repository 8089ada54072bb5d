"""The supervisor's handle on one worker: a child process, or threads in this process."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import count, islice
from typing import ClassVar

import msgspec
import psutil

from headrace.domain.records import Meters, Outcome, StoredJob
from headrace.policy.resources.footprint import Footprint, JobType
from headrace.policy.resources.pool_status import WorkerState
from headrace.supervisor.lease import Lease
from headrace.supervisor.memory_readings import (
    CurrentProcessGauge,
    ProcessTreeGauge,
    find_descendants,
)
from headrace.supervisor.watchdog import kill_group, wait_for_group
from headrace.tasks.registry import Registry
from headrace.worker.executor import Executor
from headrace.worker.flags import Flags
from headrace.worker.hooks import run_start_hooks, run_stop_hooks
from headrace.worker.protocol import (
    Command,
    FrameDecoder,
    LoadApp,
    Quit,
    StartupResult,
    WorkerMessage,
    encode_frame,
)
from headrace.worker.shared_state import (
    DEQUEUED_COUNT,
    PAUSED,
    SharedState,
    create_backing_file,
    map_state,
)

_worker_ids = count(1)

type MessageHandler = Callable[[Worker, WorkerMessage], None]


class Worker(ABC):
    pid: int
    gauge: ProcessTreeGauge | CurrentProcessGauge
    shared_state: SharedState

    def __init__(self, on_message: MessageHandler) -> None:
        self.id = next(_worker_ids)
        self.started = False  # Has completed startup. Unlike `ready`, it survives a disconnect.
        self.ready = self.stopping = self.loop_blocked = False
        self.startup_error: str | None = None
        self.kill_reason: str | None = None  # Set if the supervisor killed it.
        self.idle_since = 0.0

        self.jobs: dict[int, StoredJob] = {}  # Running and prefetched, in the order sent.
        self.slow_jobs: dict[int, float] = {}  # Send times of those not eligible for prefetch.
        self.is_async: bool | None = None
        self.isolated = False  # Whether the last job sent needs the worker to itself.
        self.charges: dict[int, Meters] = {}  # The latest reported, in case the worker crashes.
        self.sent_count = 0
        self.accepted_count = 0  # `sent_count`, less the jobs returned unstarted.
        self.revoked_ids: set[int] = set()  # Revoked jobs that it has not reported yet.
        self.unstoppable_ids: set[int] = set()  # Jobs that only a kill can stop.
        self.lingering_outcomes: dict[int, Outcome] = {}  # Used if it exits before reporting them.
        self.awaited_ids: dict[int, list[int]] = {}  # From its last `Pong`.
        # When it last had no job, or replied to `Ping` with its event loop running.
        self.responsive_at = time.monotonic()

        self.footprint = Footprint(0, 0)
        self.size_before_pressure = 0
        self.killed_for_memory = False
        self.inferred_requirements: dict[JobType, int] = {}  # Set with `killed_for_memory`.
        self.reported_cpu = self.cpu_at_last_sample = self.cpu_at_exit = 0.0  # Seconds.
        self._on_message = on_message

    @property
    def state(self) -> WorkerState:
        if self.stopping or not self.ready:
            return "leaving" if self.started else "starting"
        return "busy" if self.jobs else "idle"

    @property
    def paused(self) -> bool:
        return bool(self.shared_state[PAUSED])

    @paused.setter
    def paused(self, paused: bool) -> None:
        self.shared_state[PAUSED] = paused

    def get_queued_job_ids(self) -> list[int]:
        """Return the jobs that the worker has not dequeued, which are the last ones sent."""
        count = 0 if self.revoked_ids else self.sent_count - self.shared_state[DEQUEUED_COUNT]
        return list(islice(reversed(self.jobs), count))[::-1]

    def remove_jobs(self, outcomes: Sequence[Outcome]) -> list[tuple[StoredJob, Outcome]]:
        """Remove the job of each of `outcomes`, and return the pairs."""
        for entries in (self.slow_jobs, self.lingering_outcomes):
            for outcome in outcomes if entries else ():
                entries.pop(outcome.id, None)
        return [(self.jobs.pop(outcome.id), outcome) for outcome in outcomes]

    def find_duplicate_ids(self, jobs: Sequence[StoredJob]) -> set[int]:
        """Return those of `jobs` whose earlier execution is still running in this process."""
        return set()

    @abstractmethod
    async def run_until_exit(self) -> str:
        """Return a description of the exit, once the worker and its subprocesses have ended."""

    @abstractmethod
    def send_command(self, command: Command) -> None: ...

    @abstractmethod
    def kill(self, reason: str = "was killed by its supervisor") -> None: ...


class ProcessWorker(Worker, asyncio.Protocol):
    def __init__(self, on_message: MessageHandler, load: LoadApp, lease: Lease) -> None:
        super().__init__(on_message)
        self._socket, child_socket = socket.socketpair()
        self._socket.sendall(encode_frame(load))
        with (
            child_socket,
            open(create_backing_file(), "rb", 0) as state_file,
            lease.open_liveness_locks() as lock_fds,
        ):
            self.shared_state = map_state(load.flags, state_file.fileno())
            fds = [child_socket.fileno(), state_file.fileno(), *lock_fds]
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "headrace.worker.process", *map(str, fds)],
                stdin=subprocess.DEVNULL,
                pass_fds=fds,
                start_new_session=True,
            )
        self.pid = self._process.pid
        lease.notify_watchdog(f"+{self.pid}")
        self.gauge = ProcessTreeGauge(self.pid)
        self._lease = lease
        self._decoder: FrameDecoder[WorkerMessage] = FrameDecoder(
            msgspec.msgpack.Decoder(WorkerMessage)
        )
        self._transport: asyncio.Transport | None = None
        self._disconnected = asyncio.Event()

    async def run_until_exit(self) -> str:
        loop = asyncio.get_running_loop()
        exited = asyncio.Event()

        def reap_process() -> None:
            # WNOWAIT leaves a zombie, so the group's id cannot be reused before `kill_group`.
            os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)
            kill_group(self.pid)
            with suppress(psutil.Error):
                self.cpu_at_exit = sum(psutil.Process(self.pid).cpu_times()[:2])
            self._process.wait()
            wait_for_group(self.pid)
            self._lease.notify_watchdog(f"-{self.pid}")
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(exited.set)

        threading.Thread(target=reap_process, name="headrace-wait", daemon=True).start()
        self._transport, _ = await loop.create_unix_connection(lambda: self, sock=self._socket)
        if self.stopping:
            self.send_command(Quit())
        await exited.wait()
        with suppress(TimeoutError):  # Its last reports may still be in the socket.
            await asyncio.wait_for(self._disconnected.wait(), 1)
        self._transport.abort()
        code = self._process.returncode
        if code >= 0:
            return f"exited with status {code}"
        return f"was killed by {next((s.name for s in signal.Signals if s == -code), -code)}"

    def data_received(self, data: bytes) -> None:
        for message in self._decoder.decode_messages(data):
            self._on_message(self, message)

    def connection_lost(self, exc: Exception | None) -> None:
        self.ready = False
        self._disconnected.set()

    def send_command(self, command: Command) -> None:
        if self._transport and not self._transport.is_closing():
            self._transport.write(encode_frame(command))

    def kill(self, reason: str = "was killed by its supervisor") -> None:
        self.kill_reason, self.stopping = self.kill_reason or reason, True
        if self._process.returncode is None:
            # A job may have started a process in another group, where it would outlive its limits.
            for pid in reversed(find_descendants(self.pid)):
                with suppress(OSError):
                    if (group := os.getpgid(pid)) != self.pid:
                        kill_group(group)
            kill_group(self.pid)


class InProcessWorker(Worker):
    """Threads cannot be killed, so a job holds its limits until it returns."""

    _running_workers: ClassVar[dict[InProcessWorker, Registry]] = {}

    def __init__(
        self, on_message: MessageHandler, registry: Registry, flags: Flags, spend_log_directory: str
    ) -> None:
        super().__init__(on_message)
        loop = asyncio.get_running_loop()

        def send_message(message: WorkerMessage) -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(self._receive_message, message)

        def run_worker() -> None:
            send_message(StartupResult(error := run_start_hooks(registry, loop)))
            if not error:
                self._executor.start_extra_threads()
                self._executor.run_sync_jobs()
                run_stop_hooks(registry, loop)
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(self._exited.set)

        self.pid, self.gauge = os.getpid(), CurrentProcessGauge()
        self.shared_state = map_state(flags)
        self._executor = Executor(
            registry, loop, flags, self.shared_state, send_message, spend_log_directory
        )
        self._thread = threading.Thread(target=run_worker, daemon=True)
        self._registry, self._quit_requested = registry, False
        self._exited = asyncio.Event()

    async def run_until_exit(self) -> str:
        self._running_workers[self] = self._registry
        self._thread.start()
        try:
            await self._exited.wait()
        finally:
            del self._running_workers[self]
            self._executor.close()
        return "exited"

    def find_duplicate_ids(self, jobs: Sequence[StoredJob]) -> set[int]:
        return {
            job.id
            for worker, registry in self._running_workers.copy().items()
            if worker is not self and registry is self._registry
            for job in jobs
            if job.id in worker.jobs
        }

    def _receive_message(self, message: WorkerMessage) -> None:
        self._on_message(self, message)
        if self._quit_requested and not self.jobs:
            self._executor.close()

    def send_command(self, command: Command) -> None:
        """`Quit` is postponed until the last job has been reported."""
        self._quit_requested |= isinstance(command, Quit)
        if not (isinstance(command, Quit) and self.jobs):
            self._executor.handle_command(command)

    def kill(self, reason: str = "") -> None:
        pass
