"""The gauge, against real processes that allocate real memory."""

import subprocess
import sys
import time

import psutil
import pytest

from headrace.supervisor.memory_readings import ProcessTreeGauge
from support import wait_until

MIB = 2**20
EXEC_STDIN = "import sys\nfor line in sys.stdin: exec(line); print(flush=True)"

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture
def process():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", EXEC_STDIN], **pipes) as child:

        def run_code(code):
            print(code, file=child.stdin, flush=True)
            child.stdout.readline()

        run_code("import mmap, os, subprocess")
        child.run_code = run_code
        yield child


def sample_memory(gauge, seconds):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        yield gauge.read_memory()
        time.sleep(0.01)


@linux_only
def test_a_spike_between_readings_is_seen_once(process):
    gauge = ProcessTreeGauge(process.pid)
    idle = gauge.read_memory().current
    process.run_code("b'x' * int(100 * 2**20)")
    spike, after = gauge.read_memory(), gauge.read_memory()
    assert spike.peak - idle == pytest.approx(100 * MIB, rel=0.05)
    assert after.peak - idle < 5 * MIB


def test_a_subprocess_counts_towards_its_worker(process):
    gauge = ProcessTreeGauge(process.pid)
    idle = gauge.read_memory().current
    hog = "import sys; buffer = b'x' * (100 << 20); sys.stdin.read()"
    process.run_code(
        f"hog = subprocess.Popen([sys.executable, '-c', {hog!r}], stdin=subprocess.PIPE)"
    )
    assert any(size.current - idle > 100 * MIB for size in sample_memory(gauge, 20))


@linux_only
def test_a_forked_child_does_not_count_its_parent_again(process):
    process.run_code("buffer = b'x' * (100 << 20); r, w = os.pipe()")
    gauge = ProcessTreeGauge(process.pid)
    before = gauge.read_memory().current
    process.run_code("os.fork() or (os.close(w), os.read(r, 1), os._exit(0))")
    assert max(size.peak for size in sample_memory(gauge, 0.3)) - before < 20 * MIB


@linux_only
def test_a_mapped_file_is_not_a_large_job(process, tmp_path):
    with (tmp_path / "data").open("wb") as file:
        file.truncate(200 * MIB)
    gauge = ProcessTreeGauge(process.pid)
    process.run_code(f"f = open({file.name!r}); m = mmap.mmap(f.fileno(), 0, prot=1); m[::4096]")
    assert gauge.read_memory().current < 100 * MIB


def test_a_process_that_has_exited_reads_as_zero(process):
    gauge = ProcessTreeGauge(process.pid)
    process.stdin.close()
    process.wait()
    assert gauge.read_memory() == (0, 0)


@linux_only
def test_kernel_that_reports_only_the_resident_size_is_measured(process, tmp_path, monkeypatch):
    process.run_code("child = subprocess.Popen(['cat'], stdin=subprocess.PIPE)")
    [child] = psutil.Process(process.pid).children()
    for pid, kib in ((process.pid, 300 * 1024), (child.pid, 100 * 1024)):
        (tmp_path / str(pid)).mkdir()
        status = f"Name:\tpython\nVmSize:\t900000 kB\nVmRSS:\t{kib} kB\nVmData:\t1 kB\n"
        (tmp_path / f"{pid}/status").write_text(status)
    monkeypatch.setattr("headrace.supervisor.memory_readings.PROC_DIRECTORY", str(tmp_path))
    gauge = ProcessTreeGauge(process.pid)
    wait_until(lambda: gauge.read_memory() == (400 * MIB, 400 * MIB))
