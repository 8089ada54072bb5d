"""The part of the campaign's app that changes between versions, which faults deploy at random.

Version 2 adds a parameter, a group and a patch. Version 3 renames a queue and rewords an argument.
"""

import asyncio
import os
import time
from contextlib import nullcontext, suppress
from functools import cached_property

from chaos.workloads import LEASE, Workload
from headrace import App, HeadraceError
from support.project import is_alive

VERSIONS = (1, 2, 3)
PARTNER_LIMIT, CRM_LIMIT = 6, 2
PROMPTS = {1: "Summarize", 2: "Summarize", 3: "Briefly summarize"}


def has_established_crm_worker(log):
    """Whether code that declares the group "crm" was live before any current job was claimed."""
    for path in log.latch("").path.parent.glob("latch-crm-worker-*"):
        if time.time() - path.stat().st_mtime > 2 * LEASE:
            if is_alive(int(path.name.rpartition("-")[2])):
                return True
            with suppress(FileNotFoundError):
                path.unlink()
    return False


def declare_version(app, log, version, is_audited=None):
    """Declare one version on `app`, and return its task and its workflow.

    `is_audited(wf)` checks the patch. It is a parameter because the source of version 1 must not
    contain that check.
    """
    queue = "reports" if version == 3 else "exports"
    app.queue(queue)
    app.group("partner", concurrency_limit=PARTNER_LIMIT)
    if version > 1:
        app.group("crm", concurrency_limit=CRM_LIMIT)
        app.on_worker_start(lambda: log.latch(f"crm-worker-{os.getpid()}").open())
    groups = ["partner", "crm"] if version > 1 else ["partner"]
    declare_task = app.task(name="scale", queue=queue, concurrency_group=groups)

    async def call_partner(value):
        is_limited = version > 1
        with suppress(FileNotFoundError):
            is_limited = is_limited or has_established_crm_worker(log)
        crm_slot = log.hold_slots("crm", CRM_LIMIT) if is_limited else nullcontext()
        with log.hold_slots("partner", PARTNER_LIMIT), crm_slot:
            await asyncio.sleep(0.01)
            return value

    if version == 1:

        @declare_task
        async def scale(n: int) -> int:
            return await call_partner(2 * n)
    else:

        @declare_task
        async def scale(n: int, factor: int = 2) -> int:
            return await call_partner(factor * n)

    @app.task(queue=queue)
    async def summarize(prompt: str, total: int) -> str:
        return f"{prompt} {total}"

    @app.workflow(queue=queue)
    async def export(wf, n: int) -> list:
        # A call of the same task, before one that version 1 may have recorded.
        audit = await wf.step(scale, n, factor=-1) if is_audited and is_audited(wf) else None
        total = await wf.step(scale, n)
        summary = await wf.step(summarize, PROMPTS[version], total)
        await wf.sleep(0.5)
        return [audit, total, summary]

    return scale, export


class Rollouts(Workload):
    """Jobs and runs from the producers of every version."""

    share = 0.01

    def __init__(self, app, log, version, is_audited):
        super().__init__(app, log)
        declare_version(app, log, version, is_audited)

    @cached_property
    def producers(self):
        url = self.app.client.database.url
        return {v: declare_version(App(url, name="project"), self.log, v) for v in VERSIONS}

    def deploy_earlier_versions(self):
        """Otherwise their work waits for its queue, as that of a producer deployed first does."""
        for version in VERSIONS[:-1]:
            self.producers[version][0].app.work(once=True)

    def submit_work(self, rng, count):
        for _ in range(count):
            n, version = next(self.numbers), rng.choice(VERSIONS)
            scale, export = self.producers[version]
            if rng.random() < 0.3:
                summaries = [f"{prompt} {2 * n}" for prompt in PROMPTS.values()]
                expected = [[audit, 2 * n, text] for audit in (None, -n) for text in summaries]
                self.acknowledged[n] = export.dispatch(n), expected
            elif version > 1:
                self.acknowledged[n] = scale.enqueue(n, factor=3), [3 * n]
            else:
                self.acknowledged[n] = scale.enqueue(n), [2 * n]

    def find_violations(self, entries):
        for handle, expected in self.acknowledged.values():
            try:
                if (result := handle.result(timeout=30)) not in expected:
                    yield f"wrong result: {handle!r} returned {result!r} through a deploy"
            except (HeadraceError, TimeoutError) as error:
                yield f"lost: {handle!r} ended with {error!r}"
