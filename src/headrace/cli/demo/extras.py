"""More for the dashboard to show: a consumer, runs that wait for approval, and some failures."""

import asyncio
import math
import random
import time
from typing import Any, Final

from headrace import App, Batch, Task, Workflow

TOPICS: Final = ("solar", "tides", "geothermal", "wind", "fusion")
RUN_INTERVAL_SECONDS: Final = 15


class Extras:
    def __init__(self, app: App, complete: Task[Any, None]) -> None:
        self._clicks = app.queue("clicks")
        self._next_run = 0.0
        app.queue("clicks-dead")
        app.queue("exports", concurrency_limit=2)

        @app.consumer("clicks", max_batch_size=50, max_retries=1, dead_letter_queue="clicks-dead")
        async def store_clicks(batch: Batch[dict[str, int]]) -> None:
            await asyncio.sleep(1)
            for message in batch.messages:
                if message.body["page"] == 0:
                    message.retry()

        @app.task(queue="exports", max_attempts=2)
        async def export(topic: str) -> str:
            await asyncio.sleep(2)
            if random.random() < 0.6:
                raise TimeoutError("The storage bucket did not answer.")
            return f"{topic}.pdf"

        @app.task
        async def plan(topic: str) -> list[int]:
            return [300] * (len(topic) // 2)

        @app.workflow(max_transitions=10, max_cost_units=2_500)
        async def research(wf: Workflow, topic: str) -> str:
            await wf.gather(
                *[wf.step(complete, "research", tokens) for tokens in await wf.step(plan, topic)]
            )
            if await wf.wait_for("approved", timeout="2m", default=False):
                return await wf.step(export, topic)
            return "not approved"

        self._export, self._research = export, research

    def generate_traffic(self) -> None:
        now = time.monotonic()
        count = round(25 + 20 * math.sin(now / 10))
        self._clicks.send_batch([{"page": random.randrange(2_000)} for _ in range(count)])
        if now >= self._next_run:
            self._next_run = now + RUN_INTERVAL_SECONDS
            self._research.dispatch(random.choice(TOPICS))
            self._export.enqueue(random.choice(TOPICS))
