"""Identifies a pool's worker processes, each of which creates a file at start-up."""

import os
from pathlib import Path

import psutil

from bench.processes import Processes


def register_worker() -> None:
    """For `app.on_worker_start`."""
    Path(f"worker-{os.getpid()}").touch()


def list_workers(pool: Processes) -> list[psutil.Process]:
    return [process for process in pool.list_processes() if Path(f"worker-{process.pid}").exists()]
