"""Run each workload in a process of its own, so that one that fails or hangs harms no other."""

import importlib
import json
import os
import statistics
import sys
from pathlib import Path
from types import ModuleType

import psutil

from bench import ROOT, job_log
from bench.model import Figures, Workload
from bench.processes import start_processes
from bench.servers import Environment


class WorkloadError(Exception):
    pass


def import_area(name: str) -> ModuleType:
    return importlib.import_module(f"bench.areas.{name}")


def list_workloads(name: str) -> dict[str, Workload]:
    return {
        f"{name}/{workload.name}/{workload.database}": workload
        for workload in import_area(name).WORKLOADS
    }


def compute_medians(rounds: list[Figures]) -> Figures:
    return {label: statistics.median(r[label] for r in rounds if label in r) for label in rounds[0]}


def run_round(name: str, environment: Environment, scale: float, timeout: float) -> Figures:
    log, figures, job_log_path = (
        environment.directory / name for name in ("output.log", "figures.json", "job-log")
    )
    with job_log_path.open("wb") as file:
        file.truncate(job_log.FILE_SIZE)
    # Headrace reads its flags from the environment too, and has to run on its defaults.
    # Without bytecode, an editable install would be compiled anew by every process.
    excluded_prefixes = ("HEADRACE_", "PYTHONDONTWRITEBYTECODE")
    env = {
        key: value for key, value in os.environ.items() if not key.startswith(excluded_prefixes)
    } | {
        "PYTHONPATH": os.pathsep.join([str(ROOT), *filter(None, [os.getenv("PYTHONPATH")])]),
        # The areas import Headrace's app even where they measure a peer on Redis.
        **({} if environment.url.startswith("redis") else {"HEADRACE_URL": environment.url}),
        "BENCH_URL": environment.url,
        "BENCH_SERVER": environment.server_pid,
        "BENCH_SCALE": str(scale),
        "BENCH_JOB_LOG": str(job_log_path),
    }
    command = [sys.executable, "-m", "bench.runner", name, str(figures)]
    with (
        log.open("w") as out,
        start_processes(
            command, env=env, cwd=environment.directory, stdout=out, stderr=out
        ) as child,
    ):
        try:
            status = child.leaders[0].wait(timeout)
        except psutil.TimeoutExpired:
            raise WorkloadError(f"{_read_log_tail(log)}\nStopped after {timeout:g} s.") from None
    if status != 0:
        raise WorkloadError(_read_log_tail(log))
    result: Figures = json.loads(figures.read_text())
    return result


def _read_log_tail(log: Path) -> str:
    return "\n".join(log.read_text(errors="replace").splitlines()[-30:])


if __name__ == "__main__":
    name, destination = sys.argv[1:]
    measured = list_workloads(name.partition("/")[0])[name].measure()
    Path(destination).write_text(json.dumps(measured))
