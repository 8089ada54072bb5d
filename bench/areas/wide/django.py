"""Django's task interface. Its `get_app()` and commands are those that the other cases time."""

import os
from collections.abc import Iterator

from bench import harness
from bench.areas.wide import timing
from bench.areas.wide.timing import Case, Cost, time_async_calls, time_calls
from bench.processes import start_processes
from bench.systems import headrace


def measure_tasks(size: int) -> Iterator[Cost]:
    os.environ["DJANGO_SETTINGS_MODULE"] = "bench.systems.django.settings"
    import django

    django.setup()
    from bench.systems.django.tasks import billed, plain

    jobs, results = harness.allocate_numbers(4 * size), []
    customers = timing.draw_skewed(len(jobs), size)
    yield time_calls(lambda number: results.append(plain.enqueue(number)), jobs[0::4])
    yield time_async_calls(plain.aenqueue, jobs[1::4])
    yield time_calls(lambda number: billed.enqueue(number, customers[number]), jobs[2::4])
    debounced = [(plain.using(unique_key=str(n), debounce="0.01s"), n) for n in jobs[3::4]]
    yield time_calls(lambda call: call[0].enqueue(call[1]), debounced * 2)
    with start_processes([*harness.PYTHON, "django", "headrace", "work"]) as pool:
        yield timing.convert_drain(harness.measure_drain(pool, jobs, headrace.is_drained))
    yield time_calls(lambda result: result.refresh(), results)
    harness.assert_equal("statuses", {result.status for result in results}, {"SUCCESSFUL"})


CASES = {
    "django-tasks": Case(
        measure_tasks, 600, ["enqueue", "aenqueue", "quota", "debounce", "run", "refresh"]
    )
}
