"""A real PgBouncer in front of a test's own database."""

import shutil
import socket
import subprocess
from contextlib import contextmanager
from urllib.parse import unquote, urlsplit

from support.programs import (
    create_server_directory,
    find_free_port,
    find_program,
    get_unprivileged_options,
)
from support.proxy import replace_port
from support.waiting import wait_until

# Round robin hands each transaction another server connection, so any session state is lost.
CONFIG = """
[databases]
* = host={host} port={server_port}

[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = plain
auth_file = users
pool_mode = {pool_mode}
default_pool_size = 4
server_round_robin = 1
"""


@contextmanager
def pgbouncer(url, pool_mode="transaction"):
    """The URL of the same database behind the pooler."""
    program = find_program("pgbouncer")
    parts, port, directory = urlsplit(url), find_free_port(), create_server_directory()
    (directory / "users").write_text(f'"{parts.username}" "{unquote(parts.password or "")}"\n')
    (directory / "pgbouncer.ini").write_text(
        CONFIG.format(
            host=parts.hostname, server_port=parts.port or 5432, port=port, pool_mode=pool_mode
        )
    )
    process = subprocess.Popen(
        [program, "--quiet", "pgbouncer.ini"], cwd=directory, **get_unprivileged_options()
    )
    try:
        wait_until(lambda: _is_listening(port))
        yield replace_port(url, port)
    finally:
        process.kill()
        process.wait()
        shutil.rmtree(directory)


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
