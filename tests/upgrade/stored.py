"""A database of each kind as this version left it, with unfinished work of every kind in it.

`make stored-databases` writes those of the current version. Once a version is released, its files
stay as they are, and show that every later release can still finish its work.
"""

import re
import socket
import sqlite3
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path

import psycopg

import headrace
from headrace.app import sessions
from headrace.database.migrations import VERSION
from support import wait_until
from support.postgres import Postgres, create_scratch_database
from support.programs import find_program
from support.project import Projects

DIRECTORY = Path(__file__).parent / "stored"

SOURCE = """
    app = App(URL, name="project", keep_finished="10000d")
    app.group("tenant:*", concurrency_limit=1, rate="1000/day")
    mended = latch("mended").is_open

    @app.task(concurrency_group="tenant:{tenant}")
    async def double(n: int, tenant: str = "acme") -> int:
        log.record_event("double", n=n)
        if tenant == "slow":
            await latch("mended").await_open()
        if tenant == "broken" and not mended():
            raise Fail("not yet")
        return 2 * n

    @app.workflow(max_cost_units=10)
    async def child(wf, n: int) -> int:
        return await wf.step(double, n) + await wf.wait_for("more")

    @app.workflow(max_cost_units=10)
    async def parent(wf) -> list[int]:
        started = await wf.start(child, 100)
        first = await wf.for_each(double, [101, 102])
        second = [await wf.wait_for(name) for name in ("late", "early", "lent")]
        await wf.sleep(1)
        return [*first, *second, *await wf.join(started)]

    order = app.machine("order", initial="pending")
    order.state("pending", on={"pay": "paid"}, defer=["ship"])
    order.state("paid", on={"ship": "done"})
    order.state("done", final=True)

    events = app.queue("events")

    @app.consumer("events", max_batch_size=1, max_retries=0)
    async def consume(batch):
        [message] = batch.messages
        if message.body == "poison" and not mended():
            raise ValueError("not yet")
        if message.body == "held":
            log.record_event("held")
            await latch("mended").await_open()
        log.record_event("message", body=message.body)

    @app.task
    async def tick() -> None:
        log.record_event("tick")

    app.schedule(tick, every="2s")
"""

FORMAT_2_SOURCE = """
    app.group("account:*", quota={"cents": "100/month"}, rate=TokenBucket("1000/day"))
    app.group("thread:*", ordered=True, max_backlog=10)
    app.define_plan("pro", quota={"cents": "1000/month"})

    @app.task(concurrency_group=["account:acme", "thread:{thread}"], cost_units={"cents": 10})
    async def speak(thread: str, word: str) -> None:
        current_job().publish_event(word)
        current_job().set_progress(1, 2)
        current_job().charge(cents=7)
        log.record_event("speak", word=word)
        await latch("mended").await_open()

    @app.task
    async def index(revision: int) -> None:
        log.record_event("index", revision=revision)
        await latch("mended").await_open()
"""


def get_source(version):
    return SOURCE + (FORMAT_2_SOURCE if version >= 2 else "")


def fill_format_2(tasks):
    """Leave a lost supervisor, credit, an ordered group, a stream and a job to replace."""
    lost = tasks.start_supervisor("--lease=2s", "--workers=1")
    tasks.app.set_plan("group:account:acme", "pro")
    tasks.app.add_credit("group:account:acme", {"cents": 50}, idempotency_key="payment")
    first, _ = tasks.speak.enqueue_many([("a", "first"), ("a", "second")])
    wait_until(lambda: first.status().progress)
    lost.kill()
    supervisor = tasks.start_supervisor("--lease=2s", "--workers=1")
    tasks.index.using(unique_key="index").enqueue(1)
    wait_until(lambda: tasks.log.count_entries("speak") == 2 and tasks.log.count_entries("index"))
    return supervisor


def fill_database(tasks):
    supervisor = fill_format_2(tasks)
    tasks.double.using(unique_key="kept", unique_for="10000d").enqueue(1).result(timeout=30)
    tasks.double.enqueue(2, "broken")
    tasks.double.enqueue_many([(3, "slow"), (4, "slow")])
    tasks.app.set_limit("group:tenant:acme", concurrency_limit=7)
    tasks.app.pause("group:tenant:paused")
    tasks.double.enqueue(5, "paused")
    tasks.double.using(delay="1h").enqueue(6).cancel()
    run = tasks.parent.using(tags={"customer": "acme"}).dispatch()
    run.signal("early", 2, event_id="once")
    tasks.order.using(unique_key="order").dispatch({"total": 30}).send("ship")
    tasks.events.send_batch(["poison", "held"])
    wait_until(
        lambda: "late" in str(run.status().waiting_for) and tasks.log.count_entries("double", n=100)
    )
    wait_until(lambda: tasks.app.counts()["failed"] and tasks.log.count_entries("double", n=3))
    wait_until(lambda: tasks.events.status().failed and tasks.log.count_entries("held"))
    wait_until(lambda: tasks.log.count_entries("tick") > 5)  # Time enough for the charts' samples.
    supervisor.kill()
    tasks.index.using(unique_key="index", on_conflict="cancel").enqueue(2)
    tasks.double.enqueue(7)
    tasks.double.using(delay="2s").enqueue(8)
    tasks.events.send("fresh")
    tasks.events.send("delayed", delay="2s")
    sessions.revoke_session(tasks.app, "signed-out", 60)
    with closing(connect(tasks.url)) as connection:
        run.signal("lent", 3, connection=connection)
        connection.commit()


def connect(url):
    if url.startswith("sqlite"):
        return sqlite3.connect(url.removeprefix("sqlite:///"))
    return psycopg.connect(url)


def dump_database(url):
    if url.startswith("sqlite"):
        with closing(connect(url)) as db:
            return "\n".join(db.iterdump()) + "\n"
    command = [find_program("pg_dump", "postgresql"), "--inserts", "--no-owner", "--no-acl", url]
    text = subprocess.check_output(command, text=True)
    # Comments, and commands that only psql knows.
    return re.sub(r"^(--.*|\\(un)?restrict .*|)\n", "", text, flags=re.MULTILINE)


def restore_database(url, text):
    with closing(connect(url)) as db:
        (db.executescript if url.startswith("sqlite") else db.execute)(text)
        db.commit()


def find_empty_tables(text):
    created, populated = (
        set(re.findall(rf'^{verb} "?(?:public\.)?(headrace_\w+)', text, re.MULTILINE))
        for verb in ("CREATE TABLE", "INSERT INTO")
    )
    assert created
    if "CREATE TABLE public." not in text:
        created.discard("headrace_commit_tokens")  # Only PostgreSQL can lose a commit's response.
    return created - populated


def create_dump(kind, server):
    with tempfile.TemporaryDirectory() as directory, create_scratch_database(server.url) as url:
        url = url if kind == "postgres" else f"sqlite:///{directory}/headrace.db"
        with Projects(directory, url) as project:
            fill_database(project(get_source(VERSION)))
        text = dump_database(url).replace(f'"{socket.gethostname()}"', '"host"')
    for path in (directory, Path(headrace.__file__).parent.parent):  # In tracebacks.
        text = text.replace(f"{path}/", "")
    return text


def main():
    with Postgres() as server:
        for kind in ("sqlite", "postgres"):
            # Some rows live for less than a second, and the supervisor has to die in it.
            for _ in range(6):
                if not (empty := find_empty_tables(text := create_dump(kind, server))):
                    break
            assert not empty, f"`fill_database` leaves no row in {empty}."
            (DIRECTORY / f"{VERSION}-{kind}.sql").write_text(text)


if __name__ == "__main__":
    main()
