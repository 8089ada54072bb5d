"""Uses the backend as a Django project would. `manage.py shell` runs it."""

import asyncio
import json
import pickle
import subprocess
import sys
from contextlib import suppress
from datetime import datetime, timedelta
from unittest.mock import patch
from zoneinfo import ZoneInfo

import pytest
from django.core.checks import run_checks
from django.db import connection, transaction
from django.tasks import TaskResultStatus, default_task_backend, task
from django.tasks.exceptions import InvalidTask, TaskResultDoesNotExist
from django.test import Client
from django.utils import timezone
from django.utils.safestring import mark_safe
from extra_tasks import (
    ahang,
    break_connection,
    count_orders,
    echo,
    flaky,
    hang,
    log,
    return_invalid,
)
from shop.models import Order
from shop.urls import task_in_urls

from headrace.django import get_app


def run_worker():
    command = ["manage.py", "headrace", "work", "--once", "--workers=1", "--log-format=json"]
    output = subprocess.check_output([sys.executable, *command], stderr=subprocess.STDOUT)
    messages = [json.loads(line)["message"] for line in output.splitlines()]
    successes = [message for message in messages if message.endswith("state=SUCCESSFUL")]
    assert len(successes) == len(set(successes)) > 0


def check_transactions():
    with suppress(ZeroDivisionError), transaction.atomic():
        Order.objects.create(email="rolled@back")
        dropped = echo.enqueue("dropped")
        assert echo.get_result(dropped.id).status == "READY"
        raise ZeroDivisionError
    with pytest.raises(TaskResultDoesNotExist):
        echo.get_result(dropped.id)

    http = Client(headers={"host": "localhost"})
    placed = http.post("/orders", {"email": "ada@example.com"}).json()
    yield
    receipt = http.get(f"/receipts/{placed['receipt']}").json()
    assert receipt == {"status": "SUCCESSFUL", "text": Order.objects.get().receipt}
    assert log.count_entries("echo", first="dropped") == 0


def check_priorities_and_deferral():
    for priority in (-5, 5):
        echo.using(priority=priority).enqueue(priority)
    later = echo.using(run_after=timezone.now() + timedelta(hours=1)).enqueue("later")
    yield
    assert [e.first for e in log.get_entries("echo") if e.first in (-5, 5)] == [5, -5]
    later.refresh()
    assert later.status == "READY"
    get_app().job(later.id).cancel()
    later.refresh()
    assert (later.status, later.errors[0].exception_class.__name__) == ("FAILED", "Cancelled")


def check_results():
    positional, keyword = echo.enqueue("a", (2,), 3, k=4), echo.enqueue("b", second=2)
    yield
    positional, keyword = echo.get_result(positional.id), asyncio.run(echo.aget_result(keyword.id))
    assert positional.return_value == ["a", [2], [3], {"k": 4}]
    assert (positional.args, positional.kwargs) == (["a", [2], 3], {"k": 4})
    assert (keyword.args, keyword.kwargs, keyword.attempts) == (["b"], {"second": 2}, 1)
    assert keyword.enqueued_at < keyword.started_at < keyword.finished_at
    with pytest.raises(TaskResultDoesNotExist):
        default_task_backend.get_result("nonsense")


def check_fetched_result_equals_enqueued_result():
    for variant in (echo, echo.using(priority=3, max_attempts=2)):
        result = variant.enqueue("a", second=2)
        assert echo.get_result(result.id) == result
    repeated_time = datetime(2025, 10, 26, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Berlin"))
    times = [repeated_time, timezone.now() + timedelta(days=1)]
    results = [echo.using(run_after=time).enqueue("a") for time in times]
    assert [echo.get_result(result.id) for result in results] == results
    yield
    assert repr([echo.get_result(result.id).task.run_after for result in results]) == repr(times)


def check_results_that_are_not_json():
    results = [return_invalid.enqueue(is_bytes) for is_bytes in (False, True)]
    yield
    for result, error_class in zip(results, (TypeError, ValueError), strict=True):
        result.refresh()
        [error] = result.errors
        assert (result.status, error.exception_class) == ("FAILED", error_class)


def check_values_that_django_allows():
    values = [mark_safe("<b>"), {mark_safe("k"): TaskResultStatus.READY, 1: b"x"}, 2**70]
    result = echo.using(priority=-100).enqueue(values)
    yield
    result.refresh()
    assert result.return_value[0] == ["<b>", {"k": "READY", "1": "x"}, 2**70]


def check_pickling():
    configured = count_orders.using(priority=100, max_attempts=2)
    result = pickle.loads(pickle.dumps(configured.enqueue("nobody@example.com")))
    assert result.task == configured
    yield
    result.refresh()
    assert result.return_value == 0


def check_retries_context_and_signals():
    recovered, failed = flaky.enqueue(2), flaky.using(max_attempts=2).enqueue(3)
    yield
    for result, status in [(recovered, "SUCCESSFUL"), (failed, "FAILED")]:
        result.refresh()
        events = [entry.event for entry in log.get_entries("signal", id=result.id)]
        assert events == [
            "enqueued READY",
            "started RUNNING",
            "started RUNNING",
            f"finished {status}",
        ]
    assert recovered.return_value == [recovered.id, [2], 1]
    assert failed.errors[1].exception_class_path == "shop.models.Order.DoesNotExist"
    assert "attempt 2" in failed.errors[1].traceback


def check_timeouts():
    results = hang.enqueue(), ahang.enqueue()
    yield
    for result in results:
        result.refresh()
        assert result.errors[0].exception_class is TimeoutError
        assert log.get_entries("signal", id=result.id)[-1].event == "finished FAILED"


def check_task_defined_in_urls():
    result = task_in_urls.enqueue()
    yield
    assert task_in_urls.get_result(result.id).return_value == "found"


def check_async_tasks_under_limits():
    counts = [asyncio.run(count_orders.aenqueue("ada@example.com")) for _ in range(4)]
    yield
    assert [count_orders.get_result(result.id).return_value for result in counts] == [1] * 4
    assert log.get_peak_cost("count") == 1


def check_unique_keys():
    first, again = (echo.using(unique_key="k").enqueue(n) for n in ("first", "again"))
    assert (again.id, again.args) == (first.id, ["first"])
    yield


def check_stale_connections():
    results = [break_connection.enqueue() for _ in range(2)]
    yield
    assert [break_connection.get_result(result.id).status for result in results] == [
        "SUCCESSFUL"
    ] * 2


def undecorated(n): ...


def check_invalid_options():
    with pytest.raises(InvalidTask, match="cost_units"):
        task(cost_units=-1)(undecorated)
    with pytest.raises(InvalidTask, match="twice"):
        task(max_attempts=7)(echo.func)
    with pytest.raises(TypeError, match="max_atempts"):
        task(max_atempts=1)(undecorated)
    if connection.vendor == "sqlite":
        assert run_checks() == []
        with patch.dict(connection.settings_dict["OPTIONS"], clear=True):
            assert [message.id for message in run_checks()] == ["headrace.W001"]
    with pytest.raises(ValueError, match='Did you mean "unique_key"'):
        echo.using(unique_kye="k")
    with pytest.raises(ValueError, match="not declared"):
        echo.using(concurrency_group="typo").enqueue(1)
    yield


def main():
    """Each scenario enqueues, pauses at its `yield` while a worker runs, and then asserts."""
    scenarios = [
        *(
            check_transactions(),
            check_priorities_and_deferral(),
            check_results(),
            check_retries_context_and_signals(),
        ),
        *(
            check_async_tasks_under_limits(),
            check_unique_keys(),
            check_stale_connections(),
            check_invalid_options(),
        ),
        *(
            check_timeouts(),
            check_task_defined_in_urls(),
            check_values_that_django_allows(),
            check_pickling(),
        ),
        check_fetched_result_equals_enqueued_result(),
        check_results_that_are_not_json(),
    ]
    for scenario in scenarios:
        next(scenario)
    run_worker()
    for scenario in scenarios:
        next(scenario, None)
    print(f"{len(scenarios)} scenarios passed")
