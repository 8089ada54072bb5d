"""Memory readings of the host and of worker processes, all taken by the supervisor."""

import math
import os
import re
import sys
import time
from contextlib import suppress
from typing import NamedTuple

import psutil

from headrace.policy.resources.headroom import MIB, Headroom
from headrace.supervisor.cgroup import Cgroups, read_host_id

_LINUX = sys.platform == "linux"
PROC_DIRECTORY = "/proc"
# Sandboxed kernels such as gVisor report only `VmRSS`.
_STATUS_PATTERN = re.compile(rb"\n(VmHWM|VmRSS|RssFile):\s*(\d+)")

# Mapped files count up to about the size of a program's code. The excess is file content that the
# kernel can drop, and a job that maps a huge file is not a heavy job.
_MAX_MAPPED_CODE_BYTES = 64 * MIB


def count_usable_cores(cgroups: Cgroups) -> int:
    """Return the cores that this process may run on, or its CPU quota if that is less."""
    cores = os.process_cpu_count() or 1
    return min(cores, math.ceil(cgroups.read_cpu_quota() or cores))


def read_system_memory(cgroups: Cgroups) -> list[Headroom]:
    """Return the readable memory limits of the cgroups and of the host."""
    readings = cgroups.read_memory()
    with suppress(OSError):
        host = psutil.virtual_memory()
        readings.append(Headroom.from_host(host.total, host.available, read_host_id()))
    return readings


class MemorySample(NamedTuple):
    current: int
    peak: int  # since the previous reading


def read_process_memory(pid: int) -> MemorySample:
    """Return the resident memory of process `pid`, or zeros if it has exited.

    Linux keeps a high-water mark that can be reset, so a spike between two readings is seen.
    Elsewhere the peak equals the current size.
    """
    with suppress(OSError, psutil.Error):
        if not _LINUX:
            resident = psutil.Process(pid).memory_info().rss
            return MemorySample(resident, resident)
        fields = dict(_STATUS_PATTERN.findall(_read_proc_file(f"{pid}/status")))
        peak, resident, mapped = (
            int(fields.get(name, 0)) * 1024 for name in (b"VmHWM", b"VmRSS", b"RssFile")
        )
        if peak <= resident or not _reset_peak(pid):
            peak = resident
        mapped_data = max(0, mapped - _MAX_MAPPED_CODE_BYTES)
        return MemorySample(resident - mapped_data, peak - mapped_data)
    return MemorySample(0, 0)


class CurrentProcessGauge:
    """Measures this process without resetting its high-water mark, which other code may read."""

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._resident = 0

    def read_memory(self, scan: bool = False) -> MemorySample:
        with suppress(OSError, psutil.Error):  # Such as having no file descriptor left.
            self._resident = self._process.memory_info().rss
        return MemorySample(self._resident, self._resident)


class ProcessTreeGauge:
    """Measures a worker together with the subprocesses of its jobs."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._descendant_pids: list[int] = []
        self._shared_bytes: dict[int, int] = {}
        self._next_scan_at = self._shared_expires_at = 0.0

    def read_memory(self, scan: bool = True) -> MemorySample:
        """`scan` also searches for new subprocesses, which is the expensive part."""
        worker = read_process_memory(self._pid)
        subprocess_bytes = self._sum_subprocess_bytes(scan)
        return MemorySample(
            worker.current + subprocess_bytes, max(worker.peak, worker.current + subprocess_bytes)
        )

    def _sum_subprocess_bytes(self, scan: bool) -> int:
        now = time.monotonic()
        confirmed = self._descendant_pids
        if scan and now >= self._next_scan_at:
            self._descendant_pids = find_descendants(self._pid)
            # The scan is slower with many threads, and much slower on macOS.
            self._next_scan_at = now + min(1.0, max(0.01, 100 * (time.monotonic() - now)))
            # Until it calls exec, a new process looks as big as its parent. So it counts from
            # the second scan that finds it.
            confirmed = [pid for pid in self._descendant_pids if pid in confirmed]
            if now >= self._shared_expires_at:
                self._shared_bytes.clear()
                self._shared_expires_at = now + 1
            self._shared_bytes = {
                pid: self._shared_bytes[pid]
                if pid in self._shared_bytes
                else _read_shared_bytes(pid)
                for pid in confirmed
            }
        return sum(
            max(0, read_process_memory(pid).current - shared)
            for pid, shared in self._shared_bytes.items()
        )


def find_descendants(pid: int) -> list[int]:
    pids = []
    with suppress(OSError, psutil.Error):
        if not os.path.exists(f"{PROC_DIRECTORY}/{pid}/task/{pid}/children"):
            return [child.pid for child in psutil.Process(pid).children(recursive=True)]
        # psutil would read every process on the machine to answer this.
        for thread in os.listdir(f"{PROC_DIRECTORY}/{pid}/task"):
            for child in map(int, _read_proc_file(f"{pid}/task/{thread}/children").split()):
                pids += [child, *find_descendants(child)]
    return pids


def _read_shared_bytes(pid: int) -> int:
    """Return the copy-on-write bytes that a forked process still shares with its parent."""
    with suppress(OSError):
        if match := re.search(rb"Shared_Dirty:\s*(\d+)", _read_proc_file(f"{pid}/smaps_rollup")):
            return int(match[1]) * 1024
    return 0


def _reset_peak(pid: int) -> bool:
    try:
        with open(f"{PROC_DIRECTORY}/{pid}/clear_refs", "wb", 0) as file:
            file.write(b"5")
    except OSError:  # Some sandboxes forbid it, and the mark then covers the process's whole life.
        return False
    return True


def _read_proc_file(path: str) -> bytes:
    descriptor = os.open(f"{PROC_DIRECTORY}/{path}", os.O_RDONLY)
    try:
        return os.read(descriptor, 65536)
    finally:
        os.close(descriptor)
