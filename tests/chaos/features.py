"""The part of the campaign's load that is not plain jobs: runs, messages and schedules."""

import asyncio
import secrets
from contextlib import suppress

from chaos.workloads import Workload, get_returned_tokens, group_entries
from headrace import BudgetExceeded, HeadraceError, current_job

BRANCHES, RUN_BUDGET, STEP_COST, STEP_LIMIT = 3, 31, 2, 10
CONSUMERS = 3


class RunTrees(Workload):
    """Runs whose children race to spend their root's budget, one step after another."""

    share = 0.002
    groups = (("steps", STEP_LIMIT, STEP_COST),)

    def __init__(self, app, log):
        super().__init__(app, log)

        @app.task(concurrency_group="steps", concurrency_limit=STEP_LIMIT, cost_units=STEP_COST)
        async def spend_budget(n: int, position: str, after: list[str]) -> str:
            token = secrets.token_hex(4)
            with (
                log.hold_slots("steps", STEP_LIMIT),
                log.record_span("step", n=n, position=position, token=token, after=after),
            ):
                await asyncio.sleep(0.01)
                return token

        @app.workflow
        async def run_branch(wf, n: int, number: int) -> list[str]:
            tokens = []
            with suppress(BudgetExceeded):
                while True:
                    tokens.append(
                        await wf.step(spend_budget, n, f"{number}.{len(tokens)}", tokens[-1:])
                    )
            return tokens

        @app.workflow(max_cost_units=RUN_BUDGET)
        async def run_tree(wf, n: int) -> list[list[str]]:
            return await wf.gather(*[wf.call(run_branch, n, number) for number in range(BRANCHES)])

        self.run_tree = run_tree

    def submit_work(self, rng, count):
        for _ in range(count):
            n = next(self.numbers)
            self.acknowledged[n] = self.run_tree.dispatch(n)

    def is_busy(self):
        return any(self.app.runs(state=state, limit=1) for state in ("waiting", "running"))

    def find_violations(self, entries):
        trees = group_entries(entries["step"], "n")
        for n, steps in trees.items():
            if (spent := STEP_COST * len(steps)) > RUN_BUDGET:
                yield f"overspent: tree({n}) started steps that cost {spent} of {RUN_BUDGET}"
        for n, run in self.acknowledged.items():
            try:
                results = [token for tokens in run.result(timeout=30) for token in tokens]
            except (HeadraceError, TimeoutError) as error:
                yield f"lost: run {run.id} ended with {error!r}"
                continue
            # A result that anyone has seen was recorded, so nothing may have run after it.
            recorded = {*results, *(token for step in trees[n] for token in step.after)}
            last = {steps[-1].token for steps in group_entries(trees[n], "position").values()}
            if recorded - last:
                yield f"repeated: run {run.id} ran a step again after recording it"


class Messages(Workload):
    share = 0.25

    def __init__(self, app, log):
        super().__init__(app, log)
        self.queue = app.queue("messages")

        @app.consumer(
            "messages",
            max_batch_size=20,
            max_batch_timeout=0.1,
            max_concurrency=CONSUMERS,
            max_retries=20,
            retry_delay="50ms",
        )
        async def consume_batch(batch):
            acknowledged_messages = []
            for message in batch.messages:
                if message.body % 50 == 0 and message.attempts == 1:
                    message.retry()
                else:
                    acknowledged_messages.append((message.body, message.id))
            token = secrets.token_hex(8)
            with (
                log.hold_slots("consumers", CONSUMERS),
                self.record_execution("batch", token, acknowledged_messages=acknowledged_messages),
            ):
                await asyncio.sleep(0.01)

    def submit_work(self, rng, count):
        bodies = [next(self.numbers) for _ in range(count)]
        self.acknowledged.update(zip(bodies, self.queue.send_batch(bodies), strict=True))

    def is_busy(self):
        return self.queue.status().backlog

    def find_leaks(self):
        if in_use := self.queue.status().concurrency:
            yield f"leaked: the consumer's concurrency is {in_use} with nothing to do"

    def find_violations(self, entries):
        returned_tokens = get_returned_tokens(entries)
        handled = {
            (n, id)
            for item in entries["batch"]
            if item.token in returned_tokens
            for n, id in item.acknowledged_messages
        }
        for n, id in self.acknowledged.items() - handled:
            yield f"lost: message {id} with the body {n} was never handled to the end"
        if duplicate_count := len(handled) - len(dict(handled)):
            yield f"duplicated: {duplicate_count} messages were sent more than once"


class Schedule(Workload):
    """A schedule, which every supervisor would like to fire."""

    def __init__(self, app, log):
        super().__init__(app, log)

        @app.task
        async def tick() -> None:
            log.record_event(
                "tick", id=current_job().id, at=current_job().scheduled_for.isoformat()
            )

        app.schedule(tick, every="1s")

    def find_violations(self, entries):
        ticks = self.acknowledged = group_entries(entries["tick"], "at")
        if not ticks:
            yield "lost: the schedule never fired"
        for at, firings in ticks.items():
            if len({firing.id for firing in firings}) > 1:
                yield f"duplicated: the schedule fired more than once for {at}"
