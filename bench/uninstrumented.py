"""The benchmark's app in a supervisor and workers that measure nothing, to show what that costs.

The product has no such switch, so importing this takes out the CPU clocks, the memory readings,
the history and the accounting. What stays is the wall time by which jobs are prefetched.
"""

from unittest.mock import patch

from bench.systems.headrace import app
from headrace.policy.resources.history import History
from headrace.supervisor.memory_monitor import MemoryMonitor
from headrace.supervisor.shared_history import SharedHistory
from headrace.usage.hooks import UsageHooks

__all__ = ["app"]


def _do_nothing(*_: object) -> None:
    pass


def _record_zero_memory(history: SharedHistory, runnable: str, sample: History) -> None:
    history.tasks.setdefault(runnable, History(peaks=(0,)))


for _patch in (
    patch("time.thread_time", float),
    patch("time.process_time", float),
    patch.object(MemoryMonitor, "_sample_worker", _do_nothing),
    patch.object(MemoryMonitor, "_sample_pool", _do_nothing),
    patch.object(SharedHistory, "add_sample", _record_zero_memory),
    patch.object(UsageHooks, "on_attempts_ended", _do_nothing),
    patch.object(UsageHooks, "run_maintenance", _do_nothing),
):
    _patch.start()
