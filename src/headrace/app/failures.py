"""`app.on_failure`: declares a handler, which runs as a job of a generated task."""

from collections.abc import Callable
from contextlib import suppress
from inspect import signature
from typing import Any, Final, TypedDict, Unpack, overload

import msgspec

from headrace.domain.errors import InvalidValue, NotFound
from headrace.domain.records import JobStatus
from headrace.domain.units import Duration
from headrace.domain.validation import format_value, validate_options
from headrace.engine.repositories import jobs
from headrace.serialization.annotations import is_async
from headrace.tasks.app_core import AppCore, make_async
from headrace.tasks.task import Task
from headrace.workflows.persistence.views import RunStatus

FEATURE: Final = "on_failure"  # In `AppManifest.features`: each handler's options, by task name.
TASK_PREFIX: Final = "on_failure:"

type Handler = Callable[[Any], object]


class HandlerOptions(TypedDict, total=False):
    name: str
    queue: str
    max_attempts: int
    retry_delay: Duration | Callable[[int], Duration] | None
    timeout: Duration | None


class Failures(AppCore):
    @overload
    def on_failure[F: Handler](self, fn: F, /, **options: Unpack[HandlerOptions]) -> F: ...
    @overload
    def on_failure[F: Handler](self, /, **options: Unpack[HandlerOptions]) -> Callable[[F], F]: ...

    def on_failure(self, fn: Any = None, /, **options: Unpack[HandlerOptions]) -> Any:
        """Call `fn`, in a job, with the status of each final failure that no workflow handled."""
        validate_options(options, sorted(HandlerOptions.__optional_keys__), "app.on_failure")
        if fn is None:
            return lambda fn: self.on_failure(fn, **options)
        try:
            signature(fn).bind(None)
        except TypeError:
            raise InvalidValue(
                "app.on_failure takes a function of one argument, the JobStatus or RunStatus. "
                f"{format_value(getattr(fn, '__name__', fn))} is not one."
            ) from None

        def call_handler(kind: str, status: str) -> None:
            fn(self._decode_status(kind, status))

        async def acall_handler(kind: str, status: str) -> None:
            await fn(await make_async(Failures._decode_status)(self, kind, status))

        name = f"{TASK_PREFIX}{options.get('name', getattr(fn, '__name__', 'handler'))}"
        task = Task[..., None](
            self, acall_handler if is_async(fn) else call_handler, {**options, "name": name}
        )
        handlers = self.registry.features.setdefault(FEATURE, {})
        handlers[name] = [task.options.queue, task.options.max_attempts, task.options.timeout]
        return fn

    def _decode_status(self, kind: str, text: str) -> JobStatus | RunStatus:
        """Decode a status as it was at the failure. A job's `args` are read from the job."""
        if kind == "run":
            return msgspec.json.decode(text, type=RunStatus)
        status = msgspec.json.decode(text, type=JobStatus)
        with suppress(NotFound):
            args = self.client.run_read(jobs.get_status, int(status.id)).args
            return msgspec.structs.replace(status, args=args)
        return status
