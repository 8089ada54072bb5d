"""Start and end times in shared memory, indexed by job number.

Every job of every system writes here, so no figure depends on a queue's own records.
"""

import asyncio
import mmap
import os
from itertools import accumulate
from time import monotonic

CAPACITY = 4_000_000
FILE_SIZE = CAPACITY * 17

# The runner imports the areas only to list their workloads, and has no file.
_path = os.environ.get("BENCH_JOB_LOG")
_memory = mmap.mmap(os.open(_path, os.O_RDWR) if _path else -1, FILE_SIZE)
_view = memoryview(_memory)

execution_counts = _view[:CAPACITY]
start_times = _view[CAPACITY : CAPACITY * 9].cast("d")
end_times = _view[CAPACITY * 9 :].cast("d")


def record_start(number: int) -> None:
    start_times[number] = monotonic()
    execution_counts[number] += 1


async def record_sleep(number: int, seconds: float) -> None:
    record_start(number)
    await asyncio.sleep(seconds)
    end_times[number] = monotonic()


def has_any_started(numbers: range) -> bool:
    return _memory.find(b"\1", numbers.start, numbers.stop) != -1


def have_all_started(numbers: range) -> bool:
    return _memory.find(b"\0", numbers.start, numbers.stop) == -1


def count_single_executions(numbers: range) -> int:
    """How many of these jobs ran exactly once."""
    return _memory[numbers.start : numbers.stop].count(1)


def get_start_times(numbers: range) -> list[float]:
    return [time for time in start_times[numbers.start : numbers.stop] if time]


def get_spans(numbers: range) -> list[tuple[float, float]]:
    return [(start_times[number], end_times[number]) for number in numbers if end_times[number]]


def compute_concurrency(spans: list[tuple[float, float]]) -> list[tuple[float, int]]:
    """Each moment at which a span begins or ends, with the number open from then on."""
    edges = sorted([(start, 1) for start, _ in spans] + [(end, -1) for _, end in spans])
    levels = accumulate(step for _, step in edges)
    return [(time, level) for (time, _), level in zip(edges, levels, strict=True)]


def compute_peak_concurrency(spans: list[tuple[float, float]]) -> int:
    return max((level for _, level in compute_concurrency(spans)), default=0)


def compute_mean_concurrency(
    spans: list[tuple[float, float]], window: tuple[float, float] | None = None
) -> float:
    """Average over `window`, which by default omits the first and last tenth of the starts."""
    times = sorted(start for start, _ in spans)
    first, last = window or (times[len(times) // 10], times[-1 - len(times) // 10])
    return sum(max(0, min(end, last) - max(start, first)) for start, end in spans) / (last - first)
