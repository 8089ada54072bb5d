"""This release opens the stored database of every version, and finishes the work in it."""

import os
import re
from contextlib import closing

import pytest

from headrace import App, DatabaseError
from support import wait_until
from support.connections import connect
from support.postgres import create_scratch_database
from upgrade.stored import DIRECTORY, dump_database, find_empty_tables, get_source, restore_database

STORED_VERSIONS = sorted(
    int(path.name.partition("-")[0]) for path in DIRECTORY.glob("*-sqlite.sql")
)
each_version = pytest.mark.parametrize("version", STORED_VERSIONS)


def read_dump(version, url):
    return (DIRECTORY / f"{version}-{re.match('sqlite|postgres', url)[0]}.sql").read_text()


@each_version
def test_stored_database_has_a_row_in_every_table(version, url):
    assert find_empty_tables(read_dump(version, url)) == set()


@each_version
def test_migrated_tables_equal_new_ones(version, url, postgres_server, tmp_path):
    def read_definitions(url):
        app = App(url)
        app.counts()
        app.close()
        statements = re.findall(r"^(?:CREATE|ALTER) [^;]*", dump_database(url), re.MULTILINE)
        return sorted(statement.split() for statement in statements)

    restore_database(url, read_dump(version, url))
    with create_scratch_database(postgres_server) as new:
        new = f"sqlite:///{tmp_path}/new.db" if url.startswith("sqlite") else new
        assert read_definitions(url) == read_definitions(new), "A released migration was edited."


@each_version
def test_work_in_a_stored_database_is_finished(version, url, project):
    restore_database(url, read_dump(version, url))
    tasks = project(get_source(version))
    app = tasks.app
    tasks.latch("mended").open()
    tasks.start_supervisor("--workers=1")

    kept = tasks.double.using(unique_key="kept").enqueue(1)
    assert (kept.created, kept.result(timeout=0)) == (False, 2)
    assert app.usage()["double"].failures == 1
    assert app.limits("group:tenant:acme").override == {"concurrency_limit": 7}
    assert app.retry(state="failed") == 1
    app.resume("group:tenant:paused")
    tasks.events.redrive()

    [parent] = (app.run(status.id) for status in app.runs(tags={"customer": "acme"}))
    [child] = (app.run(status.id) for status in app.runs(workflow="child"))
    parent.signal("late", 1)
    child.signal("more", 4)
    assert parent.result(timeout=40) == [202, 204, 1, 2, 3, 204]
    order = tasks.order.get(unique_key="order")
    order.send("pay")
    assert order.result(timeout=40) == {"total": 30}

    def get_logged_values(name, field):
        return sorted(getattr(entry, field) for entry in tasks.log.get_entries(name))

    wait_until(lambda: get_logged_values("double", "n") == [2, 3, 4, 5, 7, 8])
    wait_until(
        lambda: get_logged_values("message", "body") == ["delayed", "fresh", "held", "poison"]
    )
    wait_until(lambda: tasks.log.count_entries("tick") and not tasks.events.status().backlog)
    wait_until(lambda: not (counts := app.counts())["waiting"] and not counts["running"])
    assert (app.counts()["failed"], app.counts()["cancelled"]) == (0, 1 if version == 1 else 2)
    if version >= 2:
        assert [entry.word for entry in tasks.log.get_entries("speak")] == ["first", "second"]
        assert get_logged_values("index", "revision") == [2]
        first = app.job(min(app.jobs(task="speak"), key=lambda status: int(status.id)).id)
        types = [event.type for event in first.read_events()]
        assert types == ["data", "progress", "reset"] * 2 + ["data", "progress"]
        quota = app.get_quota("group:account:acme")["cents"]
        assert (quota.limit, quota.credit) == (1000, 50)


def test_migration_refuses_while_a_format_1_supervisor_is_alive(url):
    restore_database(url, read_dump(1, url))
    app = App(url)

    def execute(statement):
        with closing(connect(url, autocommit=True)) as connection:
            return connection.execute(statement).fetchall()

    [(supervisor_id,)] = execute("UPDATE headrace_leases SET expires_at = 1e12 RETURNING id")
    liveness_lock = app.client.database.acquire_liveness_lock(supervisor_id)  # None on PostgreSQL.
    with pytest.raises(DatabaseError, match=r"0\.1\.0 still use it: pid \d+ on host. Stop those"):
        app.counts()
    assert execute("SELECT max(version) FROM headrace_schema") == [(1,)]

    execute("UPDATE headrace_leases SET expires_at = 0 RETURNING id")
    if liveness_lock is not None:
        os.close(liveness_lock)
    assert app.counts()["failed"] == 1
    app.close()
