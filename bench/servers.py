"""Throwaway databases on loopback. All but the volatile Redis sync each write to disk."""

import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from urllib.parse import urlsplit

from bench import ROOT
from bench.model import Database
from bench.processes import start_processes
from support.postgres import Postgres, create_scratch_database
from support.programs import find_free_port, find_program


@dataclass(frozen=True)
class Environment:
    """The working directory and database of one workload."""

    directory: Path
    url: str
    server_pid: str = ""


class Servers(ExitStack):
    """Creates databases for workloads. Its servers stop when its `with` block ends."""

    def __init__(self) -> None:
        super().__init__()
        self._shared: dict[tuple[Database, str], Environment] = {}

    @cached_property
    def _postgres(self) -> Postgres:
        return self.enter_context(Postgres(fsync="on", synchronous_commit="on"))

    @contextmanager
    def open_environment(self, database: Database, shares: str | None) -> Iterator[Environment]:
        if shares is None:
            with self._create_environment(database) as environment:
                yield environment
            return
        if (database, shares) not in self._shared:
            self._shared[database, shares] = self.enter_context(self._create_environment(database))
        yield self._shared[database, shares]

    @contextmanager
    def _create_environment(self, database: Database) -> Iterator[Environment]:
        with tempfile.TemporaryDirectory(prefix="headrace-bench-") as name:
            directory = Path(name)
            match database:
                case "sqlite":
                    yield Environment(directory, f"sqlite:///{directory / 'queue.db'}")
                case "postgres":
                    pid = (self._postgres.directory / "data/postmaster.pid").read_text().split()[0]
                    with create_scratch_database(self._postgres.url) as url:
                        yield Environment(directory, url, pid)
                case "postgres-1ms":
                    with self._create_environment("postgres") as direct:
                        yield from _start_latency_proxy(direct)
                case "redis":
                    yield from _start_redis(
                        directory, "--appendonly", "yes", "--appendfsync", "always"
                    )
                case "redis-volatile":
                    yield from _start_redis(directory)


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _start_latency_proxy(direct: Environment) -> Iterator[Environment]:
    port, upstream = find_free_port(), urlsplit(direct.url).port
    command = [sys.executable, "-m", "bench.proxy", str(port), str(upstream), "0.001"]
    with start_processes(command, cwd=ROOT) as proxy:
        proxy.wait_until(lambda: is_listening(port))
        yield replace(direct, url=direct.url.replace(f":{upstream}/", f":{port}/"))


def _start_redis(directory: Path, *persistence: str) -> Iterator[Environment]:
    port = find_free_port()
    command = [find_program("redis-server"), "--bind", "127.0.0.1", "--port", str(port)]
    command += ["--save", "", "--logfile", "log", *persistence]
    with start_processes(command, cwd=directory) as server:
        server.wait_until(lambda: is_listening(port))
        yield Environment(directory, f"redis://127.0.0.1:{port}/0", str(server.leaders[0].pid))
