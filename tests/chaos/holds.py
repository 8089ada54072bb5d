"""The part of the campaign's load that holds a limit between steps, and opens a resource in it."""

import asyncio
import math
from itertools import accumulate

from chaos.workloads import Workload, group_entries
from headrace import current_job

BROWSER_LIMIT = 2
ENDINGS = ("success", "cancel", "overdraft", "run timeout", "error", "delete", "block timeout")


class HeldResources(Workload):
    """Runs that open a resource under `hold_limits`, and end in every way while it is open."""

    share = 0.0035

    def __init__(self, app, log):
        super().__init__(app, log)
        app.group("browser", concurrency_limit=BROWSER_LIMIT)

        @app.task(concurrency_group="browser", cost_units={"cents": 0})
        async def use_browser(n: int, run_id: str, ending: str) -> None:
            log.record_event("browser used", n=n)
            try:
                if ending in ("cancel", "delete"):
                    run = await app.arun(run_id)
                    await (run.acancel() if ending == "cancel" else run.adelete())
                elif ending == "overdraft":
                    current_job().charge(cents=100)
                await asyncio.sleep(0.05 if ending in ("success", "error") else 60)
            finally:
                log.record_event("browser used", n=n)

        @app.task(cost_units={"cents": 1}, max_attempts=100)
        async def close_browser(n: int) -> None:
            await asyncio.sleep(0.02)
            log.record_event("browser closed", n=n)

        @app.workflow(max_cost_units={"cents": 10})
        async def browse(wf, n: int, ending: str) -> None:
            async with wf.hold_limits("browser"):
                wf.add_cleanup(close_browser, n)
                await wf.step(use_browser, n, wf.id, "success")
                await wf.sleep(0.05)
                async with asyncio.timeout(0.2 if ending == "block timeout" else None):
                    await wf.step(use_browser, n, wf.id, ending)
                if ending == "error":
                    raise ValueError(n)

        self.browse = browse

    def submit_work(self, rng, count):
        for _ in range(count):
            n = next(self.numbers)
            ending = ENDINGS[n % len(ENDINGS)]
            workflow = self.browse.using(timeout=3 if ending == "run timeout" else None)
            self.acknowledged[n] = workflow.dispatch(n, ending)

    def find_leaks(self):
        if any((in_use := self.app.limits("group:browser").in_use).values()):
            yield f"leaked: the group browser has {in_use} in use"

    def find_violations(self, entries):
        """A resource is open from its first use until the last time that it is closed."""
        closes, changes = group_entries(entries["browser closed"], "n"), []
        for n, uses in group_entries(entries["browser used"], "n").items():
            closed_at = closes[n][-1].start if closes[n] else math.inf
            if not uses[-1].start < closed_at < math.inf:
                yield f"unclosed: browser {n} was not closed after its last use"
            changes += [(uses[0].start, 1), (closed_at, -1)]
        peak = max(accumulate(change for _, change in sorted(changes)), default=0)
        if peak > BROWSER_LIMIT:
            yield f"limit passed: {peak} browsers were open at once"
