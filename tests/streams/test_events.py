"""Jobs and runs publish events, which readers receive in order, during the work or after it."""

import json

import pytest

from headrace import InvalidState, InvalidValue, JobFailed, NotFound, Workflow, current_job
from headrace.streams import repository


def summarize_events(handle, after=None):
    return [(event.type, event.value) for event in handle.read_events(after=after)]


@pytest.fixture
def speak(app):
    @app.task
    def speak(words: list[str]) -> None:
        for word in words:
            current_job().publish_event(word)

    return speak


def test_events_have_consecutive_ids_and_resume_after_any(app, speak):
    words = [f"word {index}" for index in range(2_500)]
    job = speak.enqueue(words)
    app.work(once=True)
    events = list(job.read_events())
    assert [(event.id, event.value) for event in events] == list(enumerate(words, 1))
    assert {(event.type, event.job_id, event.attempt) for event in events} == {("data", job.id, 1)}
    for after in (0, 1, 250, 1_001, "2499", 2_500):
        assert list(job.read_events(after=after)) == events[int(after) :]


@pytest.mark.parametrize("after", [-1, 3, "x", 1.5, True, "9" * 30])
def test_invalid_position_is_refused(app, speak, after):
    job = speak.enqueue(["a", "b"])
    app.work(once=True)
    with pytest.raises(InvalidValue, match="after"):
        list(job.read_events(after=after))


def test_reset_precedes_each_further_attempt(app):
    @app.task(max_attempts=2, retry_delay=0)
    async def fail_twice() -> None:
        job = current_job()
        job.publish_event(job.attempt)
        if job.attempt < 3:
            raise RuntimeError("Not yet.")

    job = fail_twice.enqueue()
    app.work(once=True)
    assert summarize_events(job) == [("data", 1), ("reset", None), ("data", 2)]
    job.retry()
    app.work(once=True)
    assert [(event.type, event.attempt) for event in job.read_events(after=3)] == [
        ("reset", 3),
        ("data", 3),
    ]


def test_run_stream_has_its_own_events_once_and_its_steps_in_order(app, speak):
    @app.workflow
    async def converse(wf: Workflow) -> None:
        for turn in ("a", "b"):
            wf.publish_event(f"before {turn}")
            await wf.step(speak, [turn])
        await wf.wait_for("resume")
        wf.publish_event("end")

    run = converse.dispatch()
    app.work(once=True)
    run.signal("resume")
    app.work(once=True)
    events = list(run.read_events())
    assert [event.value for event in events] == ["before a", "a", "before b", "b", "end"]
    assert summarize_events(app.job(events[3].job_id)) == [("data", "b")]


def test_progress_is_in_the_status_and_the_stream(app, speak, cli):
    @app.task
    def count() -> None:
        current_job().set_progress(3, 10)
        current_job().publish_event("halfway")

    @app.workflow
    async def speak_all(wf: Workflow) -> None:
        await wf.for_each(speak, [["a"], ["b"], ["c"]])

    job, run = count.enqueue(), speak_all.dispatch()
    assert job.status().progress is None
    app.work(once=True)
    assert (job.status().progress, run.status().progress) == ((3, 10), (3, 3))
    assert summarize_events(job)[0] == ("progress", {"done": 3, "total": 10})
    assert "progress 3 of 10" in cli.read_rows("show", job.id)


def test_oversized_event_is_refused(app, speak):
    job = speak.using(max_attempts=1).enqueue(["kept", "x" * (1 << 20)])
    app.work(once=True)
    with pytest.raises(JobFailed, match="the maximum is 1,048,576"):
        job.result(0)
    assert summarize_events(job) == [("data", "kept")]


def test_reader_that_resumes_among_dropped_events_gets_an_error(app, speak, monkeypatch):
    monkeypatch.setattr(repository, "MAX_STREAM_BYTES", 20_000)
    job = speak.enqueue([f"{index:050}" for index in range(2_000)])
    app.work(once=True)
    ids = [event.id for event in job.read_events()]
    assert ids[0] > 1 and ids == list(range(ids[0], 2_001))
    with pytest.raises(InvalidState, match=f"Events 2 to {ids[0] - 1} were dropped"):
        list(job.read_events(after=1))


def test_events_are_deleted_with_their_job(app, speak):
    job = speak.enqueue(["a"])
    app.work(once=True)
    job.delete()
    with pytest.raises(NotFound):
        list(job.read_events())
    for table in ("streams", "stream_chunks", "publishers"):
        sql = f"SELECT count(*) FROM headrace_{table}"
        assert app.client.run_read(lambda tx, sql=sql: tx.fetch_rows(sql))[0][0] == 0


def test_follow_prints_events_as_text(app, speak, cli):
    job = speak.enqueue(["\x1b[2Ja\n"])
    app.work(once=True)
    assert cli("show", job.id, "--follow") == f'1 data job={job.id} "\\u001b[2Ja\\n"\n'
    assert json.loads(cli("show", job.id, "--follow", "--json"))["value"] == "\x1b[2Ja\n"
