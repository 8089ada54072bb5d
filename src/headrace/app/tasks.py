"""The `app.task` decorator."""

from collections.abc import Callable, Coroutine
from typing import Any, Protocol, Unpack, overload

from headrace.domain.errors import InvalidValue
from headrace.domain.validation import format_value
from headrace.serialization.annotations import is_async
from headrace.tasks.app_core import AppCore
from headrace.tasks.options import TaskOptions
from headrace.tasks.task import AsyncTask, SyncTask


class TaskDecorator(Protocol):
    @overload
    def __call__[**P, R](self, fn: Callable[P, Coroutine[Any, Any, R]], /) -> AsyncTask[P, R]: ...  # type: ignore[overload-overlap]
    @overload
    def __call__[**P, R](self, fn: Callable[P, R], /) -> SyncTask[P, R]: ...


class Tasks(AppCore):
    @overload
    def task[**P, R](  # type: ignore[overload-overlap]
        self, fn: Callable[P, Coroutine[Any, Any, R]], /, **options: Unpack[TaskOptions]
    ) -> AsyncTask[P, R]: ...
    @overload
    def task[**P, R](
        self, fn: Callable[P, R], /, **options: Unpack[TaskOptions]
    ) -> SyncTask[P, R]: ...
    @overload
    def task(self, /, **options: Unpack[TaskOptions]) -> TaskDecorator: ...

    def task(self, fn: Any = None, /, **options: Unpack[TaskOptions]) -> Any:
        """Declare a function as a task. Use it as `@app.task` or `@app.task(**options)`."""
        if fn is None:
            return lambda fn: self.task(fn, **options)
        if not callable(fn):
            raise InvalidValue(
                f"app.task takes a function, not {format_value(fn)}. Options are keywords, such "
                "as name=."
            )
        return (AsyncTask if is_async(fn) else SyncTask)(self, fn, options)
