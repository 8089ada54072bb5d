"""The outside programs that tests run."""

import os
import pwd
import shutil
import socket
import tempfile
from pathlib import Path


class MissingProgram(Exception):
    """Raised in a test or a fixture, it skips the test."""


def find_program(name, package=None):
    """The path of a program, looking also where Debian keeps those of servers."""
    versions = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    directories = [*os.get_exec_path(), "/usr/sbin", *map(str, versions)]
    if path := shutil.which(name, path=os.pathsep.join(directories)):
        return path
    raise MissingProgram(f"{name} is missing. On Debian: apt-get install {package or name}")


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def get_unprivileged_options():
    """Options for `subprocess`, since PostgreSQL and PgBouncer refuse to run as root."""
    if os.geteuid() != 0:
        return {}
    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


def create_server_directory():
    """A new folder that an `get_unprivileged_options` server may write to."""
    directory = Path(tempfile.mkdtemp(prefix="headrace-"))
    if owner := get_unprivileged_options():
        os.chown(directory, owner["user"], owner["group"])
    return directory
