"""Django tasks. Import this after `django.setup()`."""

from django.tasks import task

from bench import job_log


@task
def plain(number: int) -> None:
    job_log.record_start(number)


@task(concurrency_group="customer:{customer}", cost_units={"cents": 3})
def billed(number: int, customer: int) -> None:
    job_log.record_start(number)
