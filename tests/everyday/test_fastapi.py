"""The FastAPI example, served by uvicorn, with a real worker."""

import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from shutil import copy

import httpx

from support import wait_until
from support.programs import find_free_port

EXAMPLE = Path(__file__).parents[2] / "examples" / "fastapi_shop.py"


def test_order_and_its_job_commit_or_roll_back_together(project):
    p, port = project(), find_free_port()
    copy(EXAMPLE, p.directory)
    command = [sys.executable, "-m", "uvicorn", "fastapi_shop:api", f"--port={port}"]
    with (
        subprocess.Popen(command, cwd=p.directory, env=p.build_environment()) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=40, trust_env=False) as http,
    ):

        def is_server_ready():
            with suppress(httpx.ConnectError):
                return http.get("/jobs/0").status_code == 404

        try:
            wait_until(is_server_ready)
            p.spawn_command("work", "fastapi_shop:app")
            placed = http.post("/orders", json={"email": "ada@example.com", "cents": 1250})
            declined = http.post("/orders", json={"email": "ada@example.com", "cents": 9000})
            assert (placed.status_code, declined.status_code) == (202, 402)
            job = f"/jobs/{placed.json()['job']}"
            assert (
                wait_until(lambda: http.get(job).json()["receipt"]) == "ada@example.com paid $12.50"
            )
            assert len(p.app.jobs()) == 1
        finally:
            server.terminate()
