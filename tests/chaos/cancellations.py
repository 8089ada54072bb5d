"""The part of the campaign's load that is cancelled while supervisors have it cached."""

import asyncio
import time

from chaos.workloads import Jobs, group_entries

CANCELLABLE_LIMIT = 2
BACKLOG_SIZE = 30


class Cancellations(Jobs):
    """Short jobs under a limit, so that the next ones are read ahead or claimed as successors."""

    groups = (("cancellable", CANCELLABLE_LIMIT, 1),)

    def __init__(self, app, log):
        super().__init__(app, log)

        @app.task(concurrency_group="cancellable", concurrency_limit=CANCELLABLE_LIMIT)
        async def cancellable(n: int) -> str:
            token, span = self.create_execution(n)
            with log.hold_slots("cancellable", CANCELLABLE_LIMIT), span:
                await asyncio.sleep(0.01)
                return token

        self.task = cancellable

    def cancel_backlog(self, rng):
        """Submit a backlog, and cancel every second job from its front while it drains."""
        known_numbers = set(self.acknowledged)
        self.submit_work(rng, BACKLOG_SIZE)
        for n in sorted(self.acknowledged.keys() - known_numbers)[::2]:
            job = self.acknowledged.pop(n)  # If `cancel` raises, either outcome is correct.
            if job.cancel():
                self.log.record_event("cancelled", n=n, id=job.id, at=time.time())
            else:
                self.acknowledged[n] = job
            time.sleep(rng.uniform(0, 0.01))

    def find_violations(self, entries):
        yield from super().find_violations(entries)
        executions = group_entries(entries["cancellable"], "n")
        for cancel in entries["cancelled"]:
            if any(execution.claimed_at > cancel.at for execution in executions[cancel.n]):
                yield f"uncancelled: job {cancel.id} was claimed after it was cancelled"
            if (state := self.app.job(cancel.id).status().state) != "cancelled":
                yield f"uncancelled: job {cancel.id} ended as {state}"
