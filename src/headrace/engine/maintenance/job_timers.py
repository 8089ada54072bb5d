"""Queues delayed jobs at their `due_at`, and fails waiting jobs at their `deadline`."""

from headrace.domain.failure import Failure
from headrace.domain.records import JobTransition, State
from headrace.engine.hooks import DeadlineHook, RequeueHook
from headrace.engine.repositories import timers
from headrace.engine.transaction import AdmissionTransaction


def queue_due_jobs(transaction: AdmissionTransaction) -> bool:
    """Add a batch of due jobs to their partitions, and return whether more may remain."""
    jobs = timers.load_due_jobs(transaction.tx)
    for hook in transaction.hooks.select_hooks(RequeueHook):
        hook.on_due(jobs)
    for job in jobs:
        job.due_at = None
    transaction.jobs.requeue(jobs)
    return len(jobs) == timers.BATCH_SIZE


def expire_overdue_jobs(transaction: AdmissionTransaction) -> bool:
    """Fail a batch of jobs that are waiting past their deadline. Return whether more may remain."""
    jobs = timers.load_overdue_jobs(transaction.tx)
    running = transaction.supervisors.get_running_jobs()
    # A running job must not match again in every cycle. Its supervisor has the real deadline, and
    # stores it again if the job is retried.
    timers.suspend_deadlines(transaction.tx, [job.id for job in jobs if job.id in running])
    expired = [job for job in jobs if job.id not in running]
    transaction.jobs.dequeue(expired)
    failure = Failure("DeadlineExceeded", "It was still waiting when its deadline passed.")
    failures: dict[int, Failure] = {}
    for hook in transaction.hooks.select_hooks(DeadlineHook):
        failures |= hook.get_deadline_failures(expired)
    transaction.jobs.apply_transitions(
        [JobTransition(job, State.FAILED, failure=failures.get(job.id, failure)) for job in expired]
    )
    return len(jobs) == timers.BATCH_SIZE
