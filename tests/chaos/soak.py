"""Run the campaign's load with pruning on and no faults, and check that resource usage stays flat.

python -m chaos.soak --database postgres --minutes 20
"""

import argparse
import itertools
import random
import signal
import statistics
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from chaos.rollouts import Rollouts
from support.postgres import Postgres, execute
from support.project import Projects

SOURCE = """
    from chaos import declare_workloads

    app = App(URL, name="project", keep_finished="15s")
    load = declare_workloads(app, log)
"""
SAMPLES = 40
# The last quarter is compared with the second, since the first one fills caches and files.
TOLERANCE = {"jobs/s": 0.1, "memory MB": 0.1, "database MB": 0.25, "rows": 0.25, "open files": 0.25}


def read_database_bytes(url):
    if url.startswith("postgresql"):
        return execute(url, "SELECT pg_database_size(current_database())")[0][0]
    path = Path(url.removeprefix("sqlite:///"))
    return sum(file.stat().st_size for file in path.parent.glob(f"{path.name}*"))


def count_table_rows(tx):
    on_sqlite = tx.database.url.startswith("sqlite")
    table_source = "sqlite_schema WHERE type = 'table' AND" if on_sqlite else "pg_tables WHERE"
    column = "name" if on_sqlite else "tablename"
    tables = [
        name
        for (name,) in tx.fetch_rows(
            f"SELECT {column} FROM {table_source} {column} LIKE 'headrace%'"
        )
    ]
    return Counter(
        {table: tx.fetch_rows(f"SELECT count(*) FROM {table}")[0][0] for table in tables}
    )


def read_resource_usage(supervisors):
    memory = files = 0
    for supervisor in supervisors:
        for process in [psutil.Process(supervisor.pid), *supervisor.list_descendants()]:
            with suppress(psutil.NoSuchProcess):
                memory += process.memory_info().rss
                files += process.num_fds()
    return {"memory MB": memory / 1e6, "open files": files}


def generate_samples(project, seconds, rate):
    """Offer `rate` jobs a second, and yield the measures at even intervals."""
    next(w for w in project.load if isinstance(w, Rollouts)).deploy_earlier_versions()
    supervisors = [project.start_supervisor("--workers=2") for _ in range(2)]
    rng, began = random.Random(1), time.monotonic()
    submitted = dict.fromkeys(project.load, 0)
    for sample in range(1, SAMPLES + 1):
        since = time.monotonic()
        while (elapsed := time.monotonic() - began) < seconds * sample / SAMPLES:
            for workload in project.load:
                if missing := int(elapsed * rate * workload.share) - submitted[workload]:
                    workload.submit_work(rng, missing)
                    workload.acknowledged.clear()
                    submitted[workload] += missing
            time.sleep(0.1)
        executions = project.log.count_entries()
        project.log.clear()
        for run in project.app.runs(state="failed", limit=1000):  # Pruning leaves these alone.
            project.app.run(run.id).delete()
        yield {
            "jobs/s": executions / (time.monotonic() - since),
            "database MB": read_database_bytes(project.url) / 1e6,
            "rows": project.app.client.run_read(count_table_rows).total(),
            **read_resource_usage(supervisors),
        }


def run_soak(database, minutes, rate):
    """Print the measures, and return whether all of them stayed level."""
    with ExitStack() as stack:
        directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="headrace-soak-"))
        if database == "postgres":
            url = stack.enter_context(Postgres()).url
        else:
            url = f"sqlite:///{directory}/headrace.db"
        project = stack.enter_context(Projects(directory, url))(SOURCE)
        samples = []
        for sample in generate_samples(project, minutes * 60, rate):
            samples.append(sample)
            print(database, *(f"{v:8.1f} {k}" for k, v in sample.items()), flush=True)
        print("Rows:", *project.app.client.run_read(count_table_rows).most_common(8))
    _, second, _, last = itertools.batched(samples, SAMPLES // 4, strict=True)
    is_stable = True
    for measure, tolerance in TOLERANCE.items():
        before, after = (statistics.median(s[measure] for s in part) for part in (second, last))
        degradation = (before - after if measure == "jobs/s" else after - before) / before
        is_stable &= degradation <= tolerance
        expected = "level" if degradation <= tolerance else "NOT LEVEL"
        print(f"{database}: {measure} went from {before:.1f} to {after:.1f}: {expected}")
    return is_stable


def main():
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that it cleans up.
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--database", choices=["sqlite", "postgres"], help="default: both")
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--rate", type=int, default=500, help="jobs offered each second")
    options = parser.parse_args()
    databases = [options.database] if options.database else ["sqlite", "postgres"]
    is_stable = [run_soak(database, options.minutes, options.rate) for database in databases]
    sys.exit(not all(is_stable))


if __name__ == "__main__":
    main()
