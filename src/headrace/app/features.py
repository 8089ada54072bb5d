"""Wires the features' hooks into the engine, which imports no feature.

The imports are inside functions so that a program that only enqueues does not load the features.
"""

from collections.abc import Sequence
from typing import Final

from headrace.database.client import Client
from headrace.database.transaction import Transaction
from headrace.domain.records import NewJob
from headrace.engine.features import Features
from headrace.engine.hooks import Explanation
from headrace.tasks.current_job import JobContext
from headrace.tasks.events import EventSource
from headrace.tasks.submit import StepSubmitter


def _load_hook_classes() -> list[type]:
    from headrace.app.failure_hooks import FailureHooks
    from headrace.engine.backlog_hooks import BacklogHooks
    from headrace.engine.ordering import OrderingHooks
    from headrace.engine.quota_accounting import QuotaHooks
    from headrace.engine.replacement import SuccessorHooks
    from headrace.engine.unique_key_hooks import UniqueKeyHooks
    from headrace.messaging.persistence.hooks import ConsumerHooks
    from headrace.schedules.hooks import ScheduleHooks
    from headrace.streams.hooks import StreamHooks
    from headrace.usage.hooks import UsageHooks
    from headrace.workflows.persistence.hooks import RunHooks

    return [
        ConsumerHooks,
        UniqueKeyHooks,
        RunHooks,
        ScheduleHooks,
        QuotaHooks,
        UsageHooks,
        OrderingHooks,
        SuccessorHooks,
        BacklogHooks,
        FailureHooks,
        StreamHooks,
    ]


def _insert_runs(tx: Transaction, jobs: Sequence[tuple[int, NewJob, float]]) -> None:
    from headrace.workflows.persistence.repository import insert_runs

    insert_runs(tx, jobs)


def _post_signal(tx: Transaction, job: NewJob, owner_id: int, created: bool) -> None:
    from headrace.workflows.persistence.signal_dispatch import post_dispatch_signal

    post_dispatch_signal(tx, job, owner_id, created)


def _explain_run(tx: Transaction, job_id: int) -> Explanation | None:
    from headrace.workflows.persistence.explain import explain_suspended_run

    return explain_suspended_run(tx, job_id)


def create_event_source(client: Client, job_id: int, after_id: int | None) -> EventSource:
    from headrace.streams.cursor import EventCursor

    return EventCursor(client, job_id, after_id)


def create_step_submitter(
    client: Client, step: JobContext, jobs: Sequence[NewJob]
) -> StepSubmitter:
    from headrace.workflows.step_submission import StepSubmission

    return StepSubmission(client, step, jobs)


FEATURES: Final = Features(
    _load_hook_classes,
    insert_hooks={"run": _insert_runs},
    explain_hooks={"run": _explain_run},
    signal_hook=_post_signal,
)
