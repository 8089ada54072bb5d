"""The part of the campaign's load that charges, and the comparison of its log with the totals."""

import asyncio
import itertools
import os
import secrets
import signal
import time
from contextlib import suppress

from chaos.workloads import Workload, group_entries
from headrace import BudgetExceeded, current_job

RUN_BUDGET = 20
RECOVERY_TIMEOUT = 20  # Seconds in which a host records the spend logs of its dead supervisor.


class ChargingRuns(Workload):
    """Runs whose steps declare no cost, and charge until they have overdrawn the budget."""

    share = 0.001

    def __init__(self, app, log):
        super().__init__(app, log)
        self.directory = log.latch("any").path.parent
        app.group("billed", cost_rate={"cents": "1000000000/day"})

        @app.task(concurrency_group="billed", cost_units={"cents": 0})
        async def pay(n: int, position: int, kills_worker: bool) -> None:
            token, cents = secrets.token_hex(8), 4 + (n + position) % 7
            log.record_event("charging", n=n, position=position, token=token, cents=cents)
            current_job().charge(cents=cents)
            log.record_event("charged", token=token)
            if kills_worker and not (killed := log.latch(f"killed-{n}")).is_open():
                killed.open()
                os.kill(os.getpid(), signal.SIGKILL)
            await asyncio.sleep(0.02)

        @app.workflow(max_cost_units={"cents": RUN_BUDGET})
        async def spend_cents(wf, n: int, kill_position: int | None) -> None:
            with suppress(BudgetExceeded):
                for position in itertools.count():
                    await wf.step(pay, n, position, position == kill_position)

        self.spend_cents = spend_cents

    def submit_work(self, rng, count, kill_position=None):
        for _ in range(count):
            n = next(self.numbers)
            self.acknowledged[n] = self.spend_cents.dispatch(n, kill_position)

    def is_busy(self):
        """Return whether a spend log may still be waiting to be recorded."""
        for path in self.directory.glob("*/headrace-spend-*/*/*"):
            with suppress(FileNotFoundError):
                if time.time() - path.stat().st_mtime < RECOVERY_TIMEOUT:
                    return True
        return False

    def find_violations(self, entries):
        charged_tokens = {entry.token for entry in entries["charged"]}

        def compare_total(subject, counted, attempts):
            # An attempt that was killed inside `charge` may count or not.
            spent = sum(attempt.cents for attempt in attempts if attempt.token in charged_tokens)
            if counted < spent:
                yield f"uncounted: {subject} has {counted} cents, and jobs charged {spent}"
            elif counted > sum(attempt.cents for attempt in attempts):
                yield f"overcounted: {subject} has {counted} cents, and jobs charged {spent}"

        usage = self.app.usage().get("pay")
        window = self.app.limits("group:billed").caps[0].used
        yield from compare_total("usage", usage.cost["cents"] if usage else 0, entries["charging"])
        yield from compare_total("the rate window", window, entries["charging"])
        attempts_by_run = group_entries(entries["charging"], "n")
        for n, run in self.acknowledged.items():
            status, attempts = run.status(), attempts_by_run[n]
            if status.state != "succeeded":
                yield f"lost: run {run.id} ended as {status.state}"
            counted = status.budget["usage"]["cost_units"]["cents"]
            yield from compare_total(f"the budget of run {run.id}", counted, attempts)
            if (spent := self._sum_known_charges(attempts, charged_tokens)) > RUN_BUDGET:
                yield f"overspent: run {run.id} started a step with {spent} cents spent"

    def _sum_known_charges(self, attempts, charged_tokens):
        """Return what must have been recorded before the last of a run's `attempts` started.

        On PostgreSQL, another host may repeat a lost attempt before its charge is recorded.
        """
        is_single_host = not self.app.client.database.uses_leases
        return sum(
            attempt.cents
            for attempt, successor in itertools.pairwise(attempts)
            if attempt.token in charged_tokens
            and (is_single_host or successor.position > attempt.position)
        )
