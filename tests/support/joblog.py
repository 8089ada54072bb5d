"""A log that jobs write themselves, so that tests need not trust Headrace's own tables."""

import fcntl
import json
import math
import os
import secrets
import time
from bisect import bisect_left
from contextlib import ExitStack, contextmanager
from itertools import accumulate
from pathlib import Path
from types import SimpleNamespace

from support.waiting import Latch


class JobLog:
    """One file that any process may append to. Times are `time.monotonic()`, which they share."""

    def __init__(self, directory):
        self._directory = Path(directory)
        self._path = self._directory / "jobs.log"

    def latch(self, name):
        return Latch(self._directory, name)

    # In a job

    def record_event(self, name, **fields):
        """Record that something happened."""
        self._append_record(name=name, start=time.monotonic(), pid=os.getpid(), **fields)

    @contextmanager
    def record_span(self, name="job", *, cost=1, **fields):
        """Record the start and the end of a block."""
        key = secrets.token_hex(8)
        self.record_event(name, key=key, cost=cost, **fields)
        try:
            yield
        finally:
            self._append_record(ends=key, end=time.monotonic())

    @contextmanager
    def hold_slots(self, limit, capacity=1, cost=1):
        """Take `cost` of a limit's `capacity` file locks, or record a "breach".

        A killed job writes no end to its span, but the kernel frees its locks as it dies. So this
        stays exact where `get_peak_cost` cannot.
        """
        with ExitStack() as held:
            # Serialize acquisition, or a scan could miss a slot that is released during it.
            with (self._directory / f"lock-{limit}").open("a") as mutex:
                fcntl.flock(mutex, fcntl.LOCK_EX)
                missing_count = cost
                for slot in range(capacity):
                    if missing_count and (
                        lock := _try_lock(self._directory / f"lock-{limit}-{slot}")
                    ):
                        held.enter_context(lock)
                        missing_count -= 1
            if missing_count:
                self.record_event("breach", limit=limit)
                self.latch("breach").open()
            yield

    def _append_record(self, **record):
        # One write to a file opened for appending, so lines never interleave.
        with self._path.open("ab", buffering=0) as file:
            file.write(json.dumps(record).encode() + b"\n")

    # In a test

    def get_entries(self, name=None, **fields):
        """Return matching entries by start time, with `name`, `start`, `end`, `pid` and fields.

        `end` is infinite for a span that is still open, or whose process was killed.
        """
        text = self._path.read_text() if self._path.exists() else ""
        records = [json.loads(line) for line in text.split("\n")[:-1]]
        ends = {record["ends"]: record["end"] for record in records if "ends" in record}
        filters = fields if name is None else fields | {"name": name}
        matches = [
            SimpleNamespace(
                **record,
                end=ends.get(record["key"], math.inf) if "key" in record else record["start"],
            )
            for record in records
            if "ends" not in record and all(record.get(k) == v for k, v in filters.items())
        ]
        return sorted(matches, key=lambda entry: entry.start)

    def clear(self):
        self._path.unlink()

    def count_entries(self, name=None, **fields):
        return len(self.get_entries(name, **fields))

    def get_open_spans(self, name=None, **fields):
        """The matching spans that have not ended."""
        return [entry for entry in self.get_entries(name, **fields) if entry.end == math.inf]

    def get_peak_cost(self, name=None, **fields):
        """The highest total cost of the matching spans that were open at one moment."""
        spans = [entry for entry in self.get_entries(name, **fields) if hasattr(entry, "key")]
        changes = [(s.start, s.cost) for s in spans] + [(s.end, -s.cost) for s in spans]
        return max(accumulate(change for _, change in sorted(changes)), default=0)

    def get_peak_window_cost(self, seconds, name=None, **fields):
        """The highest total cost of the matching entries that started within any `seconds`."""
        entries = self.get_entries(name, **fields)
        starts = [entry.start for entry in entries]
        totals = [0, *accumulate(getattr(entry, "cost", 1) for entry in entries)]
        return max(
            (totals[bisect_left(starts, t + seconds)] - totals[i] for i, t in enumerate(starts)),
            default=0,
        )


def _try_lock(path):
    file = path.open("a")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file
