"""Random asyncio bodies make the same calls whether they stay in memory or are replayed."""

import asyncio
import random
from contextlib import suppress

import anyio
import pytest

from headrace import App, JobFailed
from headrace.testing import sandbox

MAX_DELAY = 4
BODIES_PER_SEED = 4


class RandomBody:
    """Interprets a random tree, whose nodes are the `run_` methods. A node's name is its seed."""

    def __init__(self, wf, task):
        self.wf, self.task, self.trace = wf, task, []
        self.semaphore = asyncio.Semaphore(2)

    async def run_node(self, name, depth):
        rng = random.Random(name)
        try:
            if depth:
                calls = [
                    lambda index=index: self.run_node(f"{name}.{index}", depth - 1)
                    for index in range(rng.randint(2, 3))
                ]
                await getattr(self, f"run_{rng.choice(COMBINATORS)}")(calls, rng)
            elif rng.random() < 0.2:
                await asyncio.sleep(rng.randint(0, MAX_DELAY))
            else:
                async with self.semaphore:
                    task = self.task.using(delay=rng.randint(0, MAX_DELAY))
                    await self.wf.step(task, name, rng.random() < 0.15)
        except asyncio.CancelledError:
            self.trace.append(f"cancelled {name}")
            if rng.random() < 0.5:
                with anyio.CancelScope(shield=True):
                    await self.wf.step(self.task, f"cleanup {name}", False)
            raise
        except (JobFailed, ExceptionGroup, TimeoutError) as error:
            self.trace.append(f"{type(error).__name__} {name}")
            if depth < 2 and rng.random() < 0.7:
                raise
        self.trace.append(name)

    async def run_sequence(self, calls, rng):
        for call in calls:
            await call()

    async def run_wf_gather(self, calls, rng):
        await self.wf.gather(*[call() for call in calls])

    async def run_gather(self, calls, rng):
        await asyncio.gather(*[call() for call in calls], return_exceptions=rng.random() < 0.5)

    async def run_task_group(self, calls, rng):
        async with asyncio.TaskGroup() as group:
            for call in calls:
                group.create_task(call())

    async def run_anyio_group(self, calls, rng):
        with anyio.move_on_after(rng.randint(1, MAX_DELAY)):
            async with anyio.create_task_group() as group:
                for call in calls:
                    group.start_soon(call)

    async def run_wait(self, calls, rng):
        done, pending = await asyncio.wait(
            {asyncio.create_task(call()) for call in calls},
            timeout=rng.choice([None, 2]),
            return_when=rng.choice([asyncio.FIRST_COMPLETED, asyncio.ALL_COMPLETED]),
        )
        for task in done | pending:
            self.trace.append(task.get_name())
            task.cancel()

    async def run_as_completed(self, calls, rng):
        for result in asyncio.as_completed([call() for call in calls]):
            await result

    async def run_timeout(self, calls, rng):
        async with asyncio.timeout(rng.randint(0, MAX_DELAY)):
            await self.run_task_group(calls, rng)

    async def run_lock(self, calls, rng):
        lock, event = asyncio.Lock(), asyncio.Event()

        async def run_exclusively(call):
            await event.wait()
            async with lock:
                await call()

        asyncio.get_running_loop().call_later(1, event.set)
        await asyncio.gather(*map(run_exclusively, calls))

    async def run_queue(self, calls, rng):
        queue = asyncio.Queue(1)

        async def consume_calls():
            with suppress(asyncio.QueueShutDown):
                while True:
                    await (await queue.get())()

        async with asyncio.TaskGroup() as group:
            group.create_task(consume_calls())
            group.create_task(consume_calls())
            for call in calls:
                await queue.put(call)
            queue.shutdown()


COMBINATORS = [name[4:] for name in vars(RandomBody) if name[:4] == "run_" and name != "run_node"]


def run_bodies(url, seed):
    """Return how often the bodies started, and each run's result, calls and executed steps."""
    app, executed, starts = App(url), [], []

    @app.task(max_attempts=1)
    def note(name, fails):
        executed.append(name)
        assert not fails

    @app.workflow(stall_timeout=3)
    async def flow(wf, name):
        starts.append(name)
        body = RandomBody(wf, note)
        await body.run_node(name, 3)
        return body.trace

    with sandbox(app) as box:
        runs = [flow.dispatch(f"{seed}-{index}") for index in range(BODIES_PER_SEED)]
        for _ in range(200):
            box.drain()
            if all(run.status().finished_at for run in runs):
                break
            box.advance(1)
        outcomes = [
            (run.result(timeout=0), [(call.kind, call.state) for call in run.history()])
            for run in runs
        ]
    app.close()
    return len(starts), (outcomes, executed)


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.parametrize("seed", range(4))
def test_eviction_at_every_point_changes_no_result_and_no_call(tmp_path, monkeypatch, seed):
    url = f"sqlite:///{tmp_path}/unused.db"
    start_count, expected = run_bodies(url, seed)
    assert start_count == BODIES_PER_SEED
    monkeypatch.setattr("headrace.workflows.execution.cache.MAX_BODIES", 0)
    start_count, actual = run_bodies(url, seed)
    assert start_count > 3 * BODIES_PER_SEED
    assert actual == expected
