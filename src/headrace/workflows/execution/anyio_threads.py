"""Makes `anyio.to_thread` fail in a body before it calls its function.

anyio has its own threads, so the event loop would learn of one only from its result.
"""

import asyncio
import sys
from functools import cache
from typing import Any

from headrace.workflows.execution.errors import ForeignAwait
from headrace.workflows.execution.event_loop import BodyLoop


def reject_anyio_threads() -> None:
    """Call it before a body starts. It imports nothing for an app that does not use anyio."""
    if "anyio" in sys.modules:
        _wrap_backend()


@cache
def _wrap_backend() -> None:
    try:
        from anyio._backends._asyncio import AsyncIOBackend

        run_in_thread = AsyncIOBackend.run_sync_in_worker_thread
    except ImportError, AttributeError:  # The class is private. Without it, the run fails later.
        return

    def run_outside_body(*args: Any, **kwargs: Any) -> Any:
        if isinstance(loop := asyncio._get_running_loop(), BodyLoop):
            loop.abort(error := ForeignAwait("a thread"))
            raise error
        return run_in_thread(*args, **kwargs)

    AsyncIOBackend.run_sync_in_worker_thread = staticmethod(run_outside_body)  # type: ignore[method-assign]
