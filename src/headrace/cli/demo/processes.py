"""The real `headrace work` and `headrace serve` that the demo runs."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from headrace import HeadraceError


class Command:
    def __init__(self, name: str, process: subprocess.Popen[bytes], log: Path) -> None:
        self._name, self._process, self._log = name, process, log

    def check_alive(self) -> None:
        if self._process.poll() is not None:
            output = self._log.read_text(errors="replace")[-2_000:].strip()
            raise HeadraceError(f"The demo's `headrace {self._name}` stopped.\n{output}")

    def wait_for_line(self, prefix: str) -> str:
        while True:
            for line in self._log.read_text(errors="replace").splitlines():
                if line.startswith(prefix):
                    return line
            self.check_alive()
            time.sleep(0.05)


@contextmanager
def run_command(directory: Path, name: str, *args: str) -> Iterator[Command]:
    log = directory / f"{name}.log"
    # The user's HEADRACE_* variables must not affect the demo.
    env = {key: value for key, value in os.environ.items() if not key.startswith("HEADRACE_")}
    with (
        log.open("wb") as output,
        subprocess.Popen(
            [sys.executable, "-m", "headrace", name, *args],
            cwd=directory,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        ) as process,
    ):
        try:
            yield Command(name, process, log)
        finally:
            process.terminate()
