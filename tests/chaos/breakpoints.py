"""Stops a supervisor in an admission cycle that has claimed jobs, just before its COMMIT."""

import os
import signal
import time
from contextlib import suppress

import psutil

from support.waiting import wait_until

CLAIM_TIMEOUT = 2  # Seconds to wait for a cycle that claims a job.


def install_breakpoint(log):
    """Call it in a supervisor. Whichever process renames the latch first has taken it."""
    from headrace.engine.transaction import AdmissionTransaction

    run_operation, requested = AdmissionTransaction.run_operation, log.latch("breakpoint")

    def run_operation_and_stop(transaction, *args, **kwargs):
        reply = run_operation(transaction, *args, **kwargs)
        if transaction.supervisor_id and reply.jobs and requested.is_open():
            transaction.tx.fetch_rows("SELECT 1")  # The database now has the lock and the writes.
            with suppress(FileNotFoundError):
                requested.path.rename(log.latch(f"breakpoint-{os.getpid()}").path)
                signal.raise_signal(signal.SIGSTOP)
        return reply

    AdmissionTransaction.run_operation = run_operation_and_stop


def stop_lock_holder(log, machines):
    """Return the machine whose supervisor has stopped, or `None` if no cycle claimed in time."""
    requested, deadline = log.latch("breakpoint"), time.monotonic() + CLAIM_TIMEOUT
    requested.open()
    wait_until(lambda: not requested.is_open() or time.monotonic() > deadline)
    requested.path.unlink(missing_ok=True)
    for machine in machines:
        if (taken := log.latch(f"breakpoint-{machine.supervisor.pid}")).is_open():
            taken.path.unlink()
            return machine if _wait_for_stop(machine.supervisor) else None
    return None


def _wait_for_stop(supervisor):
    """Return whether `supervisor` has stopped, rather than exited."""
    process = psutil.Process(supervisor.pid)
    wait_until(lambda: not supervisor.alive or process.status() == psutil.STATUS_STOPPED)
    return supervisor.alive
