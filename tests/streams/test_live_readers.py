"""Readers follow a stream while real workers write it, also over HTTP and across failures."""

import asyncio
import json
from contextlib import closing
from itertools import islice

from headrace import App
from support.web_server import serve_site

SOURCE = """
@app.task(retry_delay=0)
def speak() -> None:
    job = current_job()
    job.publish_event(f"attempt {job.attempt}\\n\\ndata: injected")
    latch("continue").wait()
    if job.attempt == 1:
        raise RuntimeError("The provider disconnected.")
    job.publish_event("done")

@app.workflow
async def chat(wf: Workflow) -> None:
    wf.publish_event("started")
    await wf.step(speak)
    wf.publish_event("finished")
"""
EXPECTED = [
    ("data", "started"),
    ("data", "attempt 1\n\ndata: injected"),
    ("reset", None),
    ("data", "attempt 2\n\ndata: injected"),
    ("data", "done"),
    ("data", "finished"),
]


def parse_events(response):
    lines = (line for line in response.iter_lines() if line.startswith("data: "))
    return (json.loads(line.removeprefix("data: ")) for line in lines)


def test_reader_resumes_on_another_server_without_gap_or_repeat(project):
    tasks = project(SOURCE)
    tasks.start_supervisor()
    path = f"/api/run/{tasks.chat.dispatch().id}/events"
    with serve_site(tasks.app) as site, site.client.stream("GET", path) as response:
        assert response.headers["content-type"].startswith("text/event-stream")
        events = list(islice(parse_events(response), 2))
    tasks.latch("continue").open()
    with closing(App(tasks.url, name="project")) as other_app, serve_site(other_app) as site:
        headers = {"Last-Event-ID": str(events[-1]["id"])}
        with site.client.stream("GET", path, headers=headers) as response:
            *rest, end = parse_events(response)
        assert site.client.get(path, headers={"Last-Event-ID": "x"}).status_code == 400
        assert site.client.get("/api/job/999999/events").status_code == 404
    assert [(event["type"], event["value"]) for event in events + rest] == EXPECTED
    assert end == {}


def test_killed_supervisor_repeats_no_event_of_the_body(project):
    tasks = project(SOURCE)
    supervisor = tasks.start_supervisor("--lease", "2s")
    run = tasks.chat.dispatch()

    async def read_through_kill():
        events = []
        async for event in run.aread_events():
            events.append((event.type, event.attempt))
            if event.id == 2:
                supervisor.destroy()
                tasks.latch("continue").open()
                tasks.start_supervisor()
        return events

    # An interrupted attempt is not counted, so the first attempt's number is used twice.
    assert asyncio.run(read_through_kill()) == [
        *[("data", 1), ("data", 1)],
        *[("reset", 1), ("data", 1)],
        *[("reset", 2), ("data", 2), ("data", 2)],
        ("data", 1),
    ]
