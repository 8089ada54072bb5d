"""graphile-worker on Node.js, in two processes. It deletes a finished job and stores no result."""

import json
from pathlib import Path

from bench import harness
from bench.model import Figures
from bench.processes import start_processes

WORKER = ["node", str(Path(__file__).with_name("worker.js"))]
ADD_JOBS = """
SELECT count(*) FROM graphile_worker.add_jobs(ARRAY(
    SELECT json_populate_record(
        NULL::graphile_worker.job_spec, json_build_object('identifier', 'noop', 'payload', n))
    FROM generate_series(0, %s::int - 1) n))
"""
# The newest job is the last to go, so this reads one index entry until the end.
SELECT_LAST_JOB = "SELECT id FROM graphile_worker._private_jobs ORDER BY id DESC LIMIT 1"


def measure_drain(job_count: int) -> Figures:
    """Time a backlog from its first job's start until its table is empty."""
    import psycopg  # Deferred, or it would add 15 MB to each of Headrace's workers on SQLite.

    harness.run_command(*WORKER, "install")
    log_paths = [Path(f"graphile-{index}.json") for index in range(2)]
    with psycopg.connect(harness.get_database_url(), autocommit=True) as connection:
        connection.execute(ADD_JOBS, [job_count])
        connection.execute("ANALYZE")
        with start_processes(*[[*WORKER, "work", str(path)] for path in log_paths]) as pool:
            end = pool.wait_until(lambda: not connection.execute(SELECT_LAST_JOB).fetchall())
    logs = [json.loads(path.read_text()) for path in log_paths]
    numbers = sorted(number for log in logs for number in log["numbers"])
    harness.assert_equal("each job ran exactly once", numbers == list(range(job_count)), True)
    start = min(log["firstStart"] for log in logs if log["numbers"])
    return {"jobs/s": job_count / (end - start), "jobs": job_count}
