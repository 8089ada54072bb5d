"""`headrace serve`, as a process."""

import re
import socket

import httpx
import psutil
import pytest

from headrace import App
from support import wait_until
from support.project import Projects
from support.web_server import build_auth_header


@pytest.fixture
def tasks(sqlite_url, tmp_path):
    with Projects(tmp_path, sqlite_url) as projects:
        yield projects()


def get_status_code(url, token):
    return httpx.get(
        f"{url}/api/jobs", headers=build_auth_header(token), trust_env=False
    ).status_code


def test_serve_defaults_to_loopback_and_a_generated_token(tasks):
    server = tasks.spawn_command("serve", "--port=0")
    url, token = wait_until(
        lambda: re.search(r"(http://\S+)/#token=(\S+)\n", server.output)
    ).groups()
    sockets = psutil.Process(server.pid).net_connections()
    assert {connection.laddr.ip for connection in sockets if connection.status == "LISTEN"} == {
        "127.0.0.1"
    }
    assert (get_status_code(url, token), get_status_code(url, "wrong")) == (200, 401)
    assert server.stop() == 0


def test_tokens_from_the_environment_work_and_are_not_printed(tasks):
    tokens = {
        "HEADRACE_TOKEN": "s3cret\n",
        "HEADRACE_READ_TOKEN": "look",
        "HEADRACE_SEND_TOKEN": "go",
    }
    server = tasks.spawn_command("serve", "--port=0", env=tokens)
    url = wait_until(lambda: re.search(r"(http://\S+)\n", server.output))[1]
    assert [get_status_code(url, token) for token in ("s3cret", "look", "go")] == [200, 200, 403]
    assert "s3cret" not in server.output


def test_a_port_in_use_is_a_clear_error(tasks):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        result = tasks.run_command("serve", f"--port={listener.getsockname()[1]}")
    assert result.returncode == 1
    assert "Choose another host or port" in result.stderr


@pytest.mark.parametrize("servers", ["db", "db:6432", "a,b", "a:1,b", "a,b:2", "[::1]:1,[::1]:2"])
def test_database_name_keeps_hosts_and_omits_the_password(servers):
    app = App(f"postgresql://me:secret@{servers}/jobs?password=secret")  # This connects to nothing.
    assert app.client.database.name == f"postgresql://me@{servers}/jobs"
