"""Executes a task's function in a worker, and applies its `retry_on` and `retry_delay`."""

from collections.abc import Callable, Mapping
from functools import cached_property
from inspect import isasyncgenfunction, iscoroutine, isgeneratorfunction
from typing import Any

from headrace.domain.errors import Fail, InvalidValue, QuotaExceeded
from headrace.domain.failure import mark_incompatible
from headrace.domain.units import Duration, Size, parse_duration, parse_size
from headrace.policy.retries import compute_backoff
from headrace.serialization import BadArguments, Signature
from headrace.serialization.annotations import is_async, reject_unbound_method
from headrace.tasks.code_identity import compute_code_digest
from headrace.tasks.current_job import JobContext
from headrace.tasks.registry import Runnable


class BadResult(InvalidValue):
    """The result cannot be stored. It is not retried, since that would only repeat the work."""


class RetryDelay:
    """A duration, a function of the attempt number, or `None` for the default backoff."""

    def __init__(self, delay: Duration | Callable[[int], Duration] | None, name: str) -> None:
        self._label = f'The retry_delay of "{name}"'
        self._delay = (
            delay if delay is None or callable(delay) else parse_duration(delay, self._label)
        )

    def __call__(self, attempt: int) -> float:
        import logging
        import random

        if isinstance(self._delay, float):
            return self._delay
        if callable(self._delay):
            try:
                return parse_duration(self._delay(attempt), self._label)
            except Exception:
                logging.getLogger("headrace").exception(
                    "%s failed; using the default.", self._label
                )
        return compute_backoff(attempt, random.random())


class FunctionRunner(Runnable):
    """The base of task and consumer runners. `subject` starts their error messages."""

    def __init__(self, key: str, fn: Callable[..., Any], memory: Size | None, subject: str) -> None:
        if not callable(fn) or isgeneratorfunction(fn) or isasyncgenfunction(fn):
            raise InvalidValue(f"{subject} must be a `def` or `async def` with no `yield`.")
        reject_unbound_method(fn, subject)
        super().__init__(key)
        self.fn, self.is_async = fn, is_async(fn)
        if memory is not None:
            self.memory = parse_size(memory, f'The memory of "{key.partition(":")[2]}"')


class TaskRunner(FunctionRunner):
    def __init__(self, fn: Callable[..., Any], name: str, options: Mapping[str, Any]) -> None:
        super().__init__(f"job:{name}", fn, options.get("memory"), f'The task "{name}"')
        self.signature = Signature(fn, name)
        self._declared_fn = fn  # A sandbox may replace `fn`.
        self._delay = RetryDelay(options.get("retry_delay"), name)
        self._label = f'The result of "{name}"'
        retry_on = options.get("retry_on", Exception)
        self._retry_on = tuple(retry_on) if isinstance(retry_on, list | tuple) else (retry_on,)
        if not all(
            isinstance(cls, type) and issubclass(cls, BaseException) for cls in self._retry_on
        ):
            raise InvalidValue(f'The retry_on of "{name}" must be exception classes.')

    def get_code_version(self) -> str:
        return self._code_version

    @cached_property
    def _code_version(self) -> str:
        from headrace.tasks.source import read_source  # A producer never needs it.

        source = read_source(self.registry, self._declared_fn)
        declaration = self.declaration and self.declaration.digest
        return compute_code_digest(source.digest, declaration, self.signature.parameters)

    def execute_job(self, job: JobContext, args: str) -> Any:
        try:
            positional, keywords = self.signature.decode_arguments(args)
            if job.spec.rejection and self.declaration:  # Its limits may be incomplete.
                self.declaration.build_spec(args, job.spec.call_options)
            if job.chosen_groups and len(job.spec.partition.code.declarations) > 1:
                self._reorder_groups(job, args)
        except InvalidValue as error:
            raise mark_incompatible(BadArguments(str(error))) from None
        value = self.fn(*positional, **keywords)
        return self._await_result(value) if self.is_async else self._encode_result(value)

    def _reorder_groups(self, job: JobContext, args: str) -> None:
        """During a deploy, list this version's groups first, since its code may index `groups`."""
        if self.declaration and "concurrency_group" not in job.spec.call_options:
            declared = self.declaration.build_spec(args, job.spec.call_options).partition.groups
            chosen = [group for group in declared if group in job.chosen_groups]
            job.chosen_groups = (*dict.fromkeys([*chosen, *job.chosen_groups]),)

    async def _await_result(self, coroutine: Any) -> str:
        return self._encode_result(await coroutine)

    def _encode_result(self, value: Any) -> str:
        try:
            return self.signature.result_codec.encode(value, self._label)
        except InvalidValue as error:
            if iscoroutine(value):
                value.close()
                raise BadResult(
                    f"{self._label} is a coroutine. Add the missing `await`, or make the task and "
                    "any decorator around it an `async def`."
                ) from None
            raise BadResult(str(error)) from None

    def get_retry_delay(self, error: BaseException | None, attempt: int) -> float | None:
        cause = TimeoutError() if error is None else error
        is_permanent = isinstance(cause, Fail | QuotaExceeded | BadArguments | BadResult)
        return (
            None if is_permanent or not isinstance(cause, self._retry_on) else self._delay(attempt)
        )
