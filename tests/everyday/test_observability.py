"""Middleware, logs and traces."""

import json
import logging
import subprocess
import sys

import pytest

from headrace import JobFailed, current_job
from headrace.logs import JsonFormatter, TextFormatter
from support.marks import on_sqlite


@on_sqlite
def test_middleware_wraps_each_attempt_in_the_order_declared(app):
    events = []

    def register_middleware(name):
        @app.middleware
        def middleware(job):
            assert job is current_job()
            events.append(f"<{name}")
            try:
                yield
            except KeyError:
                events.append(f"raised on {job.attempt}")
                raise
            events.append(f"{name}>")

    register_middleware("a")
    register_middleware("b")

    @app.task(retry_delay=0)
    def flaky():
        return {2: "done"}[current_job().attempt]

    @app.task
    async def async_task():
        events.append("async_task")

    job = flaky.enqueue()
    app.work(once=True)
    assert job.result() == "done"
    assert events == ["<a", "<b", "raised on 1", "raised on 1", "<a", "<b", "b>", "a>"]
    events.clear()
    async_task.enqueue()
    app.work(once=True)
    assert events == ["<a", "<b", "async_task", "b>", "a>"]


@on_sqlite
def test_middleware_can_raise_or_suppress_an_error_and_skips_workflow_bodies(app):
    @app.middleware
    def check_permission(job):
        if job.task != "suppressed":
            raise PermissionError("access denied")
        with pytest.raises(ZeroDivisionError):
            yield

    denied = app.task(lambda: 1, name="denied", max_attempts=1).enqueue()
    suppressed = app.task(lambda: 1 / 0, name="suppressed")

    @app.workflow
    async def flow(wf):
        return [await wf.step(suppressed)]

    run = flow.dispatch()
    app.work(once=True)
    assert run.result() == [None]
    with pytest.raises(JobFailed, match="access denied"):
        denied.result()


@on_sqlite
def test_middleware_that_is_not_a_sync_generator_is_rejected(app):
    async def async_generator(job):
        yield

    for fn in (async_generator, lambda job: None):
        with pytest.raises(ValueError, match="yields once"):
            app.middleware(fn)


@on_sqlite
def test_json_logs_name_the_job_on_each_of_its_records(project):
    tasks = project("""
        import logging

        @app.on_worker_start
        def add_handler():
            logging.getLogger("shop").addHandler(logging.StreamHandler())
            logging.getLogger("shop").propagate = False

        @app.task(max_attempts=1)
        def charge():
            logging.getLogger("shop").info("Charged %s", "a\\nb", extra={"cents": 1250})
            raise ValueError("declined")

        @app.task
        async def ship(n):
            await asyncio.sleep(0.01)
            await asyncio.to_thread(logging.getLogger("shop").warning, "Shipped %s", n)
    """)
    charge, ships = tasks.charge.enqueue(), tasks.ship.enqueue_many([(n,) for n in range(3)])
    records = [
        json.loads(line) for line in tasks.drain_jobs("--log-format=json").output.splitlines()
    ]
    by_message = {record["message"]: record for record in records}

    charged = by_message["Charged a\nb"]
    expected = {"job_id": charge.id, "task": "charge", "attempt": 1, "cents": 1250, "level": "INFO"}
    assert expected.items() <= charged.items()
    assert [by_message[f"Shipped {n}"]["job_id"] for n in range(3)] == [job.id for job in ships]
    assert [r["job_id"] for r in records if "declined" in r["message"]] == [charge.id]
    assert "job_id" not in records[0]


@on_sqlite
def test_user_log_handlers_are_kept_and_receive_job_fields(project):
    tasks = project("""
        import logging
        if "pytest" not in sys.modules:
            logging.basicConfig(level="INFO", format="mine %(task)s %(job_id)s %(message)s")

        @app.task
        def greet():
            logging.info("hello")
            logging.info("again", extra={"job_id": "my own"})
    """)
    job = tasks.greet.enqueue()
    output = tasks.drain_jobs().output
    assert f"mine greet {job.id} hello\nmine greet my own again\n" in output
    assert "Logging error" not in output


def test_control_characters_and_unserializable_values_are_escaped():
    loop = []
    loop.append(loop)
    extra = {"loop": loop, "object": object, "keys": {(1, 2): 3}}
    record = logging.makeLogRecord({"msg": "a\x1b[2J\ud800\nINFO forged", **extra})
    fields = json.loads(JsonFormatter().format(record))
    assert (fields["loop"], fields["object"]) == ("[[...]]", "<class 'object'>")
    assert TextFormatter().format(record).endswith("a\\x1b[2J\\ud800\n  INFO forged")


TRACED_SOURCE = """
from opentelemetry import baggage, context, trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor

from headrace import App, Throttled, current_job

provider = TracerProvider()
file = open("spans.jsonl", "a")
exporter = ConsoleSpanExporter(out=file, formatter=lambda span: span.to_json(None) + "\\n")
provider.add_span_processor(SimpleSpanProcessor(exporter))
trace.set_tracer_provider(provider)
tracer = trace.get_tracer("shop")

app = App()
app.queue("mail")

@app.task(queue="mail", retry_delay=0)
def flaky():
    tracer.start_span("inner", attributes={"tenant": baggage.get_baggage("tenant")}).end()
    if current_job().attempt == 1:
        raise KeyError("first")

@app.task
async def step(n):
    pass

@app.workflow
async def flow(wf):
    await wf.step(step, 0)

if __name__ == "__main__":
    import asyncio
    context.attach(baggage.set_baggage("tenant", "acme"))
    with tracer.start_as_current_span("request"):
        print(flaky.enqueue().id)
        asyncio.run(step.aenqueue_many([(1,), (2,)]))
        flow.dispatch()
"""


def test_trace_follows_the_job_with_a_span_for_each_attempt(project):
    tasks = project()
    job_id = run_producer(tasks, TRACED_SOURCE)
    assert tasks.run_command("work", "traced:app", "--once").returncode == 0
    spans = read_spans(tasks)

    def find_spans(name, task=None):
        return [
            s for s in spans if (s["name"], s["attributes"].get("headrace.task")) == (name, task)
        ]

    [request], [send] = find_spans("request"), find_spans("send mail", "flaky")
    first, second = attempts = find_spans("process mail", "flaky")
    assert {span["context"]["trace_id"] for span in spans} == {request["context"]["trace_id"]}
    assert (send["kind"], send["parent_id"]) == ("SpanKind.PRODUCER", request["context"]["span_id"])
    assert send["attributes"]["messaging.message.id"] == job_id
    for number, (span, inner) in enumerate(zip(attempts, find_spans("inner"), strict=True), 1):
        assert (span["kind"], span["parent_id"]) == (
            "SpanKind.CONSUMER",
            send["context"]["span_id"],
        )
        assert span["links"][0]["context"]["span_id"] == span["parent_id"]
        assert span["attributes"].items() >= {
            ("messaging.system.name", "headrace"),
            ("messaging.operation.type", "process"),
            ("messaging.destination.name", "mail"),
            ("messaging.message.id", job_id),
            ("headrace.attempt", number),
        }
        assert inner["parent_id"] == span["context"]["span_id"]
        assert inner["attributes"] == {"tenant": "acme"}
    assert (first["status"]["status_code"], second["status"]["status_code"]) == ("ERROR", "UNSET")
    assert first["attributes"]["error.type"] == "KeyError"
    assert find_spans("send default", "step")[0]["attributes"]["messaging.batch.message_count"] == 2
    assert len(find_spans("process default", "step")) == 3


def read_spans(tasks):
    return [json.loads(line) for line in (tasks.directory / "spans.jsonl").read_text().splitlines()]


def run_producer(tasks, source, **environment):
    (tasks.directory / "traced.py").write_text(source)
    command, env = [sys.executable, "traced.py"], tasks.build_environment() | environment
    return subprocess.check_output(command, cwd=tasks.directory, env=env, text=True).strip()


HOOK_TRACED_SOURCE = """
import asyncio, os
from headrace import App

app = App()

@app.on_worker_start
def configure_tracing():
    if os.path.exists("no provider"):
        return
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter

    file, provider = open("spans.jsonl", "a"), TracerProvider()
    exporter = ConsoleSpanExporter(out=file, formatter=lambda span: span.to_json(None) + "\\n")
    provider.add_span_processor(BatchSpanProcessor(exporter))
    trace.set_tracer_provider(provider)

@app.consumer("events", max_retries=0, dead_letter_queue="dead")
def store(batch):
    raise KeyError

@app.consumer("dead")
async def store_dead_letters(batch):
    pass

@app.task
def enqueue_next():
    last.using(queue="events").enqueue()

@app.task
def last():
    pass

async def send():
    await asyncio.gather(app.queue("events").asend(3), app.queue("events").asend(4))

if __name__ == "__main__":
    if "OTEL_PYTHON_TRACER_PROVIDER" not in os.environ:
        configure_tracing()
        app.queue("events").send_batch([1, 2])
        asyncio.run(send())
    enqueue_next.enqueue()
"""


def test_batch_links_to_its_senders_in_a_worker_that_configures_tracing_in_a_hook(project):
    tasks = project()
    run_producer(tasks, HOOK_TRACED_SOURCE)
    assert tasks.run_command("work", "traced:app", "--once", "--workers=1").returncode == 0
    spans = read_spans(tasks)
    sends = [s for s in spans if s["name"] == "send events" and not s["parent_id"]]
    assert len(sends) == 3
    for task in ("store", "store_dead_letters"):
        [batch] = [s for s in spans if s["attributes"].get("headrace.task") == task]
        assert batch["attributes"]["messaging.batch.message_count"] == 4
        linked = sorted(link["context"]["span_id"] for link in batch["links"])
        assert linked == sorted(send["context"]["span_id"] for send in sends)


@on_sqlite
def test_context_passes_through_programs_that_never_import_the_api(project):
    tasks = project()
    run_producer(tasks, HOOK_TRACED_SOURCE, OTEL_PYTHON_TRACER_PROVIDER="sdk_tracer_provider")
    (tasks.directory / "no provider").touch()
    assert tasks.run_command("work", "traced:app", "--once", "--queue=default").returncode == 0
    (tasks.directory / "no provider").unlink()
    assert tasks.run_command("work", "traced:app", "--once", "--workers=1").returncode == 0
    [span] = read_spans(tasks)
    assert span["attributes"]["headrace.task"] == "last" and span["parent_id"]


def test_opentelemetry_is_not_imported_for_a_program_that_does_not_use_it(tmp_path):
    script = (
        "import sys, headrace\n"
        "app = headrace.App()\n"
        "job = app.task(lambda: 1).enqueue()\n"
        "app.work(once=True)\n"
        "print(job.result(), [name for name in sys.modules if 'opentelemetry' in name])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path) == b"1 []\n"
