"""A throwaway PostgreSQL server, and throwaway databases on any server."""

import secrets
import shutil
import subprocess
from contextlib import contextmanager
from urllib.parse import urlsplit

import psycopg

from support.programs import (
    create_server_directory,
    find_free_port,
    find_program,
    get_unprivileged_options,
)

SERVER_VARIABLE = "HEADRACE_TEST_POSTGRES"


class Postgres:
    """A server on loopback for the length of a `with` block. Keywords are its settings."""

    def __init__(self, **settings):
        self.port = find_free_port()
        self._password = secrets.token_hex(8)
        self.url = f"postgresql://postgres:{self._password}@127.0.0.1:{self.port}/postgres"
        self._settings = {
            "port": self.port,
            "listen_addresses": "127.0.0.1",
            "unix_socket_directories": "",
            "max_connections": 500,
        } | settings

    def __enter__(self):
        find_program("initdb", "postgresql")
        self.directory = create_server_directory()
        (self.directory / "password").write_text(self._password)
        self._run_program(
            "initdb",
            *("--username=postgres", "--auth=password", "--pwfile=password"),
            *("--encoding=UTF8", "--locale=C", "--no-sync"),
        )
        with (self.directory / "data/postgresql.conf").open("a") as conf:
            conf.writelines(f"{name} = '{value}'\n" for name, value in self._settings.items())
        self.start()
        return self

    def __exit__(self, *_):
        if (self.directory / "data/postmaster.pid").exists():
            self.crash()
        shutil.rmtree(self.directory)

    def start(self, standby=False):
        if standby:
            (self.directory / "data/standby.signal").touch()
            if owner := get_unprivileged_options():
                shutil.chown(self.directory / "data/standby.signal", owner["user"])
        self._run_program("pg_ctl", "start", "--wait", "--log=log")

    def promote(self):
        self._run_program("pg_ctl", "promote", "--wait")

    def crash(self):
        """Stop with no checkpoint and no notice to clients, so the next start has to recover."""
        self._run_program("pg_ctl", "stop", "--wait", "--mode=immediate")

    def _run_program(self, program, *args):
        process = subprocess.run(
            [find_program(program, "postgresql"), "--pgdata=data", *args],
            cwd=self.directory,
            capture_output=True,
            text=True,
            **get_unprivileged_options(),
        )
        if process.returncode:
            log = self.directory / "log"
            tail = log.read_text()[-2000:] if log.exists() else ""
            raise RuntimeError(f"{program} failed:\n{process.stderr}{tail}")


@contextmanager
def create_scratch_database(server_url, options=""):
    """The URL of a new database, which is dropped afterwards."""
    name = f"headrace_test_{secrets.token_hex(6)}"
    execute(server_url, f"CREATE DATABASE {name} {options}")
    try:
        yield urlsplit(server_url)._replace(path=f"/{name}").geturl()
    finally:
        execute(server_url, f"DROP DATABASE {name} WITH (FORCE)")


def execute(url, statement):
    """Run one statement on a connection of its own, and return its rows, if any."""
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None
