"""The part of the campaign's load that acquires limits for single calls inside a job."""

import asyncio

from chaos.workloads import Jobs
from headrace import current_job

PROVIDER_LIMIT, CALL_COUNT = 4, 3


class PermitCalls(Jobs):
    """Jobs with concurrent permits. Every third job also holds their group, and lends its slot."""

    share = 0.005
    groups = (("provider", PROVIDER_LIMIT, 1),)

    def __init__(self, app, log):
        super().__init__(app, log)
        app.group("provider", concurrency_limit=PROVIDER_LIMIT)

        async def call_provider(n):
            async with current_job().acquire_limits("provider"):
                with log.hold_slots("provider", PROVIDER_LIMIT):
                    await asyncio.sleep(0.01 * (1 + n % 4))

        @app.task
        async def make_calls(n: int) -> str:
            token, span = self.create_execution(n)
            with span:
                async with asyncio.TaskGroup() as tasks:
                    for _ in range(CALL_COUNT):
                        tasks.create_task(call_provider(n))
                return token

        self.task = make_calls

    def submit_work(self, rng, count):
        for _ in range(count):
            n = next(self.numbers)
            task = self.task if n % 3 else self.task.using(concurrency_group="provider")
            self.acknowledged[n] = task.enqueue(n)
