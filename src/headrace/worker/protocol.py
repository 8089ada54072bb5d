"""The messages between a supervisor and a worker, and their length-prefixed framing."""

from collections.abc import Iterator

import msgspec
from msgspec import Struct

from headrace.domain.permits import PermitDecision, PermitReport
from headrace.domain.records import JobSpec, Meters, Outcome
from headrace.policy.limits.reported import CapacityReport
from headrace.worker.flags import Flags


class JobRequest(Struct, array_like=True, gc=False):
    job_id: int
    args: str
    attempt: int
    attempt_offset: int
    run_id: int | None
    step: int | None
    continuation: tuple[str, str] | None = None  # A runnable key, and its arguments.


class JobBatch(Struct, array_like=True):
    spec: JobSpec
    rate_limited: bool  # If so, the worker reports when each job starts.
    claimed_at: float
    requests: list[JobRequest]
    chosen_groups: tuple[str, ...] = ()  # See `StoredJob`.


class LoadApp(Struct, tag=True):
    """The first command: import the app at `target`."""

    target: str
    url: str
    flags: Flags
    is_async_by_key: dict[str, bool]  # The supervisor's runnables.
    spend_log_directory: str  # Empty if the supervisor could not create it.


class ExecuteJobs(Struct, tag=True):
    batches: list[JobBatch]


class StopJob(Struct, tag=True):
    job_id: int
    timed_out: bool = False


class RecallJobs(Struct, tag=True):
    """Report every job that has not started as `UNSTARTED`."""


class Ping(Struct, tag=True):
    """Reply with `Pong`."""


class AbortWaits(Struct, tag=True):
    """Raise `InvalidState(message)` from the job's calls to `result()`."""

    job_id: int
    message: str


class PermitDecisions(Struct, tag=True):
    decisions: list[PermitDecision]


class Quit(Struct, tag=True):
    pass


class StartupResult(Struct, tag=True):
    error: str | None = None
    cpu_seconds: float = 0.0


class Report(Struct, tag=True, omit_defaults=True):
    outcomes: list[Outcome] = []
    timed_job_ids: list[int] = []  # Jobs with a timeout that are about to start.
    started_job_ids: list[int] = []  # Rate-limited jobs whose code has been entered.
    charges: dict[int, Meters] = {}
    loop_blocked: bool = False
    cpu_seconds: float = 0.0  # The process's total.
    capacity_reports: list[CapacityReport] = []
    permit_reports: list[PermitReport] = []


class JobLingering(Struct, tag=True):
    """Jobs whose code has ended, but whose thread pool calls or continuations are running."""

    outcomes: list[Outcome]


class Pong(Struct, tag=True):
    awaited_ids: dict[int, list[int]]  # By the id of each job that is blocked in `result()`.


type Command = (
    LoadApp | ExecuteJobs | StopJob | RecallJobs | Ping | AbortWaits | PermitDecisions | Quit
)
type WorkerMessage = StartupResult | Report | JobLingering | Pong


def encode_frame(message: Command | WorkerMessage) -> bytes:
    body = msgspec.msgpack.encode(message)
    return len(body).to_bytes(4) + body


class FrameDecoder[M]:
    def __init__(self, decoder: msgspec.msgpack.Decoder[M]) -> None:
        self._decode = decoder.decode
        self._buffer = bytearray()

    def decode_messages(self, data: bytes) -> Iterator[M]:
        """Append `data` to the buffer, and yield each complete message."""
        buffer = self._buffer
        buffer += data
        while len(buffer) >= 4 and len(buffer) >= (end := 4 + int.from_bytes(buffer[:4])):
            message = self._decode(buffer[4:end])
            del buffer[:end]
            yield message
