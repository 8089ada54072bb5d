"""Edge-case values and exceptions arrive intact or are rejected, and affect no other job."""

import asyncio
import math
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from uuid import UUID

import pytest

from headrace import HeadraceError, JobFailed

NUL, SURROGATE = "a\0b", "a\ud800b"


@dataclass
class Order:
    tenant: str
    id: UUID
    total: Decimal
    at: datetime
    scan: bytes


@pytest.fixture
def echo(app):
    @app.task
    async def echo(value):
        return value

    return echo


def test_annotations_determine_the_decoded_types(app):
    app.group("tenant:*", concurrency_limit=1)

    @app.task(concurrency_group="tenant:{order.tenant}")
    def keep(order: Order) -> list[Order]:
        assert isinstance(order.total, Decimal)
        return [order]

    order = Order("acme", UUID(int=7), Decimal("0.10"), datetime.now(UTC), b"\0\xff")
    job = keep.enqueue(order)
    app.work(once=True)
    assert job.result() == [order]
    assert [status.id for status in app.jobs(group="tenant:acme")] == [job.id]


def test_big_numbers_and_nul_arrive_exactly(app, echo, project):
    value = [2**53 + 1, 10**30, -(10**30), 0.1, 1e308, NUL, {NUL: "🦆"}]
    job = echo.enqueue(value)
    app.work(once=True)
    assert job.result() == job.status().args["value"] == value
    output = project().run_command("show", job.id, "--json").stdout
    assert str(2**53 + 1) in output
    assert str(10**30) in output


@pytest.mark.parametrize("value", [math.nan, SURROGATE, {1: 2}, datetime.now(UTC)], ids=type)
def test_argument_that_would_arrive_changed_is_rejected(echo, value):
    with pytest.raises(ValueError, match="value"):
        echo.enqueue([value])


def test_bad_result_or_error_text_fails_only_its_own_job(app, echo):
    @app.task(retry_delay=0)
    async def return_invalid(index: int):
        return [math.nan, SURROGATE, object(), "x" * 2**24][index]

    @app.task(max_attempts=1)
    async def raise_invalid_text():
        raise ValueError(f"{NUL} {SURROGATE} end")

    healthy = echo.enqueue_many([(n,) for n in range(25)])
    bad = [*return_invalid.enqueue_many([(n,) for n in range(4)]), raise_invalid_text.enqueue()]
    healthy += echo.enqueue_many([(n,) for n in range(25, 50)])
    app.work(once=True)
    assert [job.result() for job in healthy] == list(range(50))
    assert [(job.status().state, job.status().attempts) for job in bad] == [("failed", 1)] * 5
    assert "end" in bad[-1].status().error
    assert b"\0" not in bad[-1].status().error.encode()


@pytest.mark.parametrize("option", ["concurrency_group", "unique_key"])
def test_bad_name_among_concurrent_enqueues_is_rejected_alone(app, echo, option):
    app.group("tenant:*", concurrency_limit=1)

    async def enqueue(tenant):
        return await echo.using(**{option: f"tenant:{tenant}"}).aenqueue(1)

    async def main():
        tenants = [NUL, *range(50), SURROGATE]
        return await asyncio.gather(*map(enqueue, tenants), return_exceptions=True)

    first, *_, last = asyncio.run(main())
    assert isinstance(first, HeadraceError)
    assert isinstance(last, HeadraceError)
    assert app.counts()["waiting"] == 50


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_unusual_exception_is_recorded_and_the_worker_survives(project, kind):
    tasks = project(f"""
        class NeedsArguments(Exception):
            def __init__(self, code, *, reason):
                super().__init__(f"{{code}} {{reason}}")

        class Unprintable(Exception):
            def __str__(self):
                raise RuntimeError

        @app.task(max_attempts=1)
        {kind} fail(name: str):
            log.record_event(name)
            if name != "nothing":
                raise {{
                    "NeedsArguments": lambda: NeedsArguments(418, reason="teapot"),
                    "Unprintable": Unprintable,
                    "SystemExit": lambda: SystemExit(3),
                    "KeyboardInterrupt": KeyboardInterrupt,
                    "CancelledError": asyncio.CancelledError,
                    "StopIteration": StopIteration,
                    "ExceptionGroup": lambda: ExceptionGroup("two", [KeyError("inner"), OSError()]),
                    "ValueError": lambda: ValueError("x" * 50_000_000),
                }}[name]()
    """)
    details = {
        "NeedsArguments": "418 teapot",
        "Unprintable": "",
        "SystemExit": "3",
        "KeyboardInterrupt": "",
        "CancelledError": "",
        "StopIteration": "",
        "ExceptionGroup": "inner",
        "ValueError": "xxx",
    }
    *failed, last = tasks.fail.enqueue_many([(name,) for name in [*details, "nothing"]])
    tasks.drain_jobs("--workers=1")
    for job, (name, detail) in zip(failed, details.items(), strict=True):
        with pytest.raises(JobFailed, match=name) as caught:
            job.result()
        record = f"{caught.value} {caught.value.traceback}"
        assert detail in record
        assert len(record) < 200_000
    assert last.status().state == "succeeded"
    assert len({entry.pid for entry in tasks.log.get_entries()}) == 1
