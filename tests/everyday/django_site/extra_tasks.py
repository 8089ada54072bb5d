"""More tasks for the Django example, imported through the backend's OPTIONS."""

import asyncio
import time

from django.db import connection
from django.dispatch import receiver
from django.tasks import task
from django.tasks.signals import task_enqueued, task_finished, task_started
from shop.models import Order

from headrace.django import get_app, native
from support.joblog import JobLog

log = JobLog(".")


@task
def echo(first, /, second=0, *args, **kwargs):
    log.record_event("echo", first=first)
    return (first, second, args, kwargs)


@task(takes_context=True, retry_delay=0)
def flaky(context, required_attempts):
    if context.attempt < required_attempts:
        raise Order.DoesNotExist(f"attempt {context.attempt}")
    return [context.task_result.id, context.task_result.args, len(context.task_result.errors)]


@task(concurrency_group="customer:{email}", cost_units=lambda email: 1)
async def count_orders(email):
    with log.record_span("count"):
        await asyncio.sleep(0.03)
        return await Order.objects.filter(email=email).acount()


@task(max_attempts=1)
def break_connection():
    Order.objects.count()
    connection.connection.close()


@task(timeout="200ms", max_attempts=1)
def hang():
    time.sleep(600)


@task(timeout="200ms", max_attempts=1)
async def ahang():
    await asyncio.sleep(600)


@task
def return_invalid(is_bytes):
    return b"\xff" if is_bytes else object()


@task
def tick():
    log.record_event("tick", orders=Order.objects.count())


get_app().schedule(native(tick), every="1s")


@receiver([task_enqueued, task_started, task_finished])
def record_signal(signal, task_result, **_):
    name = {task_enqueued: "enqueued", task_started: "started", task_finished: "finished"}[signal]
    log.record_event("signal", id=task_result.id, event=f"{name} {task_result.status}")
