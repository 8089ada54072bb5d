"""An in-process worker beside a synchronous test, where real processes would prove nothing more."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from support.waiting import POLL_INTERVAL


@contextmanager
def run_inline_worker(app, **options):
    done = threading.Event()

    async def serve():
        async with app.worker(**options):
            while not done.is_set():
                await asyncio.sleep(POLL_INTERVAL)

    with ThreadPoolExecutor(1) as pool:
        serving = pool.submit(asyncio.run, serve())
        try:
            yield
        finally:
            done.set()
            serving.result()


def drain_and_get_result(app, run):
    app.work(once=True)
    return run.result(timeout=0)
