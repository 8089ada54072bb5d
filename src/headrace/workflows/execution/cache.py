"""A per-process LRU cache of suspended bodies, so that a run is not replayed at every step."""

import threading
import time
from collections import OrderedDict
from collections.abc import Mapping
from contextvars import Context, ContextVar, copy_context
from typing import Final

from headrace.tasks.current_job import JobContext, job_context
from headrace.workflows.execution.footprint import measure_footprint
from headrace.workflows.execution.replay import Replay

MAX_BODIES: Final = 2_000
MAX_BYTES: Final = 64 << 20  # The sum of the cached bodies' sizes in memory.
# A worker is not told when a run is cancelled, or finishes in another worker.
MAX_IDLE_SECONDS: Final = 300.0

# Measuring takes time in proportion to the body. So its growth is estimated from what it receives
# and how long it computes, and it is measured again when that is significant beside its size.
BYTES_PER_JSON_BYTE: Final = 32  # Small dicts take about 15 times their JSON.
BYTES_PER_CPU_SECOND: Final = 200 << 20  # About the rate at which Python code can build objects.
ACTIVATION_OVERHEAD_SECONDS: Final = 100e-6
MAX_UNMEASURED_BYTES: Final = MAX_BYTES // MAX_BODIES

# For integrations, whose code runs in a body but does not receive its `wf`.
current_replay: Final = ContextVar[Replay | None]("headrace_replay", default=None)


class CachedBody:
    def __init__(
        self, replay: Replay, stall_timeout: float, job: JobContext, scope: Mapping[str, object]
    ) -> None:
        """`scope` has the body's globals, which its size excludes."""
        self.replay, self.stall_timeout, self._scope = replay, stall_timeout, scope
        self.size = 0  # Bytes, as last measured.
        self.cached_at = 0.0
        self._estimated_growth = 0.0
        self._state_bytes = 0
        self.context: Context = copy_context()  # Isolates each body's context variables.
        # A copy of `job`, because the original references its asyncio task and that task's memory.
        job_stub = JobContext(job.job_id, job.spec, 1, job.run_job_id, job.step, lambda *_: None)
        self.context.run(job_context.set, job_stub)
        self.context.run(current_replay.set, replay)

    def update_size(self, cpu_seconds: float) -> None:
        """Account for an activation that took `cpu_seconds`."""
        state_bytes = self.replay.record.spent.state_bytes
        self._estimated_growth += (
            max(0, state_bytes - self._state_bytes) * BYTES_PER_JSON_BYTE
            + max(0, cpu_seconds - ACTIVATION_OVERHEAD_SECONDS) * BYTES_PER_CPU_SECOND
        )
        self._state_bytes = state_bytes
        if self._estimated_growth > self.size / 2 + MAX_UNMEASURED_BYTES:
            shared = [self._scope, *self._scope.values()]
            self.size = measure_footprint(self.replay, shared, MAX_BYTES)
            self._estimated_growth = 0.0


class BodyCache:
    """A body is removed from the cache while it runs."""

    def __init__(self) -> None:
        self._bodies: OrderedDict[object, CachedBody] = OrderedDict()
        self._total_bytes = 0
        self._lock = threading.Lock()

    def pop_body(self, key: object) -> CachedBody | None:
        with self._lock:
            if body := self._bodies.pop(key, None):
                self._total_bytes -= body.size
            return body

    def add_body(self, key: object, body: CachedBody) -> list[CachedBody]:
        """Insert `body`, and return the evicted bodies, least recently used first."""
        with self._lock:
            evicted = [self._bodies.pop(key)] if key in self._bodies else []
            self._bodies[key], body.cached_at = body, time.monotonic()
            self._total_bytes += body.size - sum(replaced.size for replaced in evicted)
            while self._must_evict(body.cached_at):
                evicted.append(self._bodies.popitem(last=False)[1])
                self._total_bytes -= evicted[-1].size
        return evicted

    def _must_evict(self, now: float) -> bool:
        if len(self._bodies) > (1 if self._total_bytes > MAX_BYTES else MAX_BODIES):
            return True
        oldest = next(iter(self._bodies.values()), None)
        return oldest is not None and now - oldest.cached_at > MAX_IDLE_SECONDS
