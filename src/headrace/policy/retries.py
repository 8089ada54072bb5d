"""Whether a job is retried after an attempt, and the default backoff.

The worker applies a task's `retry_on` and `retry_delay` (`tasks.runner`), and reports the result as
`Outcome.retry_after`. `decide_transition` then applies `max_attempts` and the crash limit.
"""

from typing import Final

from headrace.domain.failure import Failure
from headrace.domain.records import ExitReason, JobTransition, Outcome, State, StoredJob

MAX_CRASHES: Final = 4  # A job fails once this many workers have crashed while running it.


def compute_backoff(attempt: int, jitter: float) -> float:
    """Return the seconds to wait after `attempt`: 2, 10, 50 and so on, up to an hour.

    `jitter`, from 0 to 1, shortens the delay by up to 25%.
    """
    return min(2.0 * 5.0 ** min(attempt - 1, 6), 3600.0) * (1 - jitter / 4)


def decide_transition(
    job: StoredJob, outcome: Outcome, started_at: float | None, now: float
) -> JobTransition:
    """Return the transition for `outcome`, and update the counters, spec and `due_at` of `job`.

    An attempt that was throttled, interrupted or never started does not count toward
    `max_attempts`.
    """
    exit_reason = outcome.exit_reason
    if exit_reason is ExitReason.RETURNED:
        job.attempts += 1
        return JobTransition(job, State.SUCCEEDED, outcome.result, None, outcome, started_at)
    transition = JobTransition(job, State.WAITING, None, None, outcome, started_at)
    if exit_reason is ExitReason.RAISED:
        job.attempts += 1
        transition.failure = outcome.failure
        if (
            outcome.retry_after is None
            or job.attempts - job.attempt_offset >= job.spec.max_attempts
        ):
            transition.state = State.FAILED
    elif exit_reason in (ExitReason.INTERRUPTED, ExitReason.CRASHED):
        _handle_interruption(transition, outcome)
    if transition.state is State.WAITING and outcome.retry_after:
        job.due_at = now + outcome.retry_after
    return transition


def _handle_interruption(transition: JobTransition, outcome: Outcome) -> None:
    """Isolate the job if it may be the cause, and fail it if it must not start again."""
    job, partition = transition.job, transition.job.spec.partition
    cause = outcome.failure.message if outcome.failure else "It was interrupted"
    if outcome.exit_reason is ExitReason.CRASHED:
        # Another job in the worker may have caused the first crash. Isolation attributes the next.
        # A lost supervisor was more likely killed from outside, so that takes one more crash.
        job.crash_count += 1
        if job.crash_count > 1 or not outcome.supervisor_lost:
            job.spec = job.spec.replace_partition(isolated=True)
    elif outcome.memory:
        # Isolate it from the second time on, so that other jobs do not distort its measured size.
        isolated = partition.isolated or partition.memory > 0
        memory = max(partition.memory, outcome.memory)
        if partition.isolated and memory == partition.memory:
            # That reservation was not enough, as when the job's output grows the supervisor too.
            # Without a larger one the job would be killed indefinitely.
            memory = memory * 5 // 4
        job.spec = job.spec.replace_partition(isolated=isolated, memory=memory)
    if partition.at_most_once:
        message = f"{cause}, and a job with max_attempts=1 never starts twice."
    elif job.crash_count >= MAX_CRASHES:
        message = (
            f"{cause}. {job.crash_count} workers were lost while running this job, the maximum."
        )
    else:
        return
    job.attempts += 1
    transition.state, transition.failure = State.FAILED, Failure("WorkerLost", message)
