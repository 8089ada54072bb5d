"""Interrupts a `def` job, and detects what an interrupted job left running."""

import signal
import threading
import time
from contextlib import suppress

from headrace.tasks.current_job import job_context
from headrace.worker.attempt import Attempt, Stopped
from headrace.worker.threads import has_busy_threads, has_live_threads

STOP_SIGNAL = signal.SIGUSR2


def handle_stop_signal(signal_number: int, frame: object) -> None:
    attempt = job_context.get()
    if isinstance(attempt, Attempt) and attempt.cancelled and attempt.interruptible:
        attempt.interruptible = False
        raise Stopped


def interrupt_sync_job(attempt: Attempt) -> None:
    """Only the main thread can take a signal, which also interrupts a blocking system call."""
    main_thread_id = threading.main_thread().ident
    if attempt.interruptible and attempt.thread_id == main_thread_id:
        signal.pthread_kill(main_thread_id, STOP_SIGNAL)
    else:
        attempt.interrupt_thread()


def has_background_work(attempt: Attempt) -> bool:
    """Return whether a thread or subprocess that `attempt` may have started is still running."""
    import psutil  # Deferred: most workers never stop a job, and the import costs memory.

    # Beside an `async def` job, a busy thread is more likely to be working for one of the others.
    if has_live_threads(attempt) or (not attempt.runnable.is_async and has_busy_threads()):
        return True
    # The operating system may round a process's creation time down by one second.
    started_at = time.time() - (time.monotonic() - attempt.started_at) - 1.1
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if child.create_time() >= started_at and child.status() != psutil.STATUS_ZOMBIE:
                return True
    return False
