"""The `wf` object through which a body makes durable calls."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property, lru_cache
from inspect import isawaitable
from random import Random
from typing import Any, Concatenate, Final, Literal, NoReturn, overload
from uuid import UUID

from headrace.domain.errors import BadSignal, Cancelled, InvalidValue, JobFailed
from headrace.domain.records import NewJob
from headrace.domain.units import Duration, parse_duration, to_datetime
from headrace.domain.validation import format_value, validate_name
from headrace.serialization import Codec, Signature, decode_json
from headrace.serialization.json_schema import build_schema
from headrace.serialization.rows import parse_id
from headrace.tasks.app_core import AppCore
from headrace.tasks.events import encode_event
from headrace.tasks.group_template import AnyOf
from headrace.tasks.task import Task
from headrace.workflows.definition import Definition, validate_callee
from headrace.workflows.execution.errors import ContinueAsNew
from headrace.workflows.execution.fork import gather_branches
from headrace.workflows.execution.randomness import ReplayRandom
from headrace.workflows.execution.replay import Replay
from headrace.workflows.fan_out import ItemEncoder, build_thresholds
from headrace.workflows.hold import HoldBlock, prepare_acquisition
from headrace.workflows.policy.activation import Command
from headrace.workflows.policy.budget import Spending, find_overrun
from headrace.workflows.policy.journal import (
    CallKind,
    CallStatus,
    ItemResult,
    JournalEntry,
    count_bytes,
    decode_items,
)
from headrace.workflows.run import Run

type Data = dict[str, Any]

MAX_METADATA_BYTES: Final = 16 << 10  # The run's record holds it, and each step rewrites that.
_NO_DEFAULT: Final[Any] = object()


@dataclass(frozen=True)
class Child[R]:
    """A run that `wf.start` has started, for `wf.join`."""

    id: str
    codec: Codec


class TypedDefinition[**P, R](Definition[Run[R]]):
    """The base of `WorkflowDefinition`, from which `wf.call` infers parameters and a result."""


class Workflow:
    """The `wf` argument of a body. Each call's result is journaled, and is the same on a replay."""

    def __init__(self, app: AppCore, replay: Replay, signature: Signature) -> None:
        self._app, self._replay, self._signature = app, replay, signature

    @property
    def id(self) -> str:
        return str(self._replay.run_id)

    @property
    def budget(self) -> dict[str, dict[str, Any]]:
        """The run's limits and usage, as of the latest result."""
        return self._replay.get_budget_report()

    def now(self) -> datetime:
        """Return the time at which the latest result arrived."""
        return to_datetime(self._replay.get_time())

    @cached_property
    def random(self) -> Random:
        """A `random.Random` whose values are the same on every replay. They are not secret."""
        return self._create_random("random")

    def generate_uuid(self) -> UUID:
        """Return a version 4 UUID that is the same on every replay. It is not secret."""
        return UUID(int=self._uuid_random.getrandbits(128), version=4)

    @cached_property
    def _uuid_random(self) -> Random:
        return self._create_random("uuid")

    def _create_random(self, stream: str) -> Random:
        # The creation time keeps runs with the same id in different databases apart.
        record, matcher = self._replay.record, self._replay.matcher
        key = f"{stream} {record.workflow} {record.id} {record.created_at!r}"
        key += f" generation {record.generation}" if record.generation else ""
        return ReplayRandom(key, lambda: matcher.position)

    def publish_event(self, value: object) -> None:
        """Append `value` to the run's event stream, once, however often the body is replayed."""
        self._replay.matcher.add_event(encode_event(value))

    def patched(self, name: str) -> bool:
        """Return `True`, unless this run passed this point before the patch `name` existed."""
        return self._replay.matcher.is_patched(validate_name(name, "The name of a patch"))

    def set_metadata(self, metadata: Mapping[str, Any]) -> None:
        """Replace the run's `status().metadata`. It is stored when the body next waits or ends."""
        if not isinstance(metadata, Mapping):
            raise InvalidValue(f"wf.set_metadata takes a dict, not {format_value(metadata)}.")
        encoded = Codec().encode(dict(metadata), "The metadata")
        if (size := count_bytes(encoded)) > MAX_METADATA_BYTES:
            raise InvalidValue(
                f"The metadata is {size:,} bytes as JSON; the maximum is {MAX_METADATA_BYTES:,}. "
                "Store the content in a step, and put its id in the metadata."
            )
        self._replay.metadata = encoded

    async def step[**P, R](self, task: Task[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Run a job, and return its result. Raises `JobFailed` after its last attempt."""
        validate_callee(self._app, task, Task, "wf.step")
        entry = await self._execute_call(CallKind.STEP, task, args, kwargs)
        result: R = _decode_result(task.runner.signature.result_codec, entry, task.name)
        return result

    @overload
    async def for_each[T, R](
        self,
        task: Task[Concatenate[T, ...], R],
        items: Sequence[T],
        kwargs: Mapping[str, Any] | None = None,
        on_error: Literal["raise"] = "raise",
    ) -> list[R]: ...
    @overload
    async def for_each[T, R](
        self,
        task: Task[Concatenate[T, ...], R],
        items: Sequence[T],
        kwargs: Mapping[str, Any] | None = None,
        *,
        on_error: Literal["raise", "collect"] = ...,
        max_failures: int | None = None,
    ) -> list[R | JobFailed]: ...
    @overload
    async def for_each[T, R](
        self,
        task: Task[Concatenate[T, ...], R],
        items: Sequence[T],
        kwargs: Mapping[str, Any] | None = None,
        *,
        on_error: Literal["raise", "collect"] = ...,
        max_failures: int | None = None,
        min_successes: int | None,
    ) -> list[R | JobFailed | Cancelled]: ...

    async def for_each(
        self,
        task: Task[..., Any],
        items: Sequence[Any],
        kwargs: Mapping[str, Any] | None = None,
        on_error: str = "raise",
        *,
        max_failures: int | None = None,
        min_successes: int | None = None,
    ) -> list[Any]:
        """Run a job for each item, all or none, and return their results in item order.

        Up to `max_failures` failures are returned in the list. After `min_successes` successes, the
        unfinished items are cancelled.
        """
        validate_callee(self._app, task, Task, "wf.for_each")
        if not isinstance(items, list | tuple | range):
            raise InvalidValue(
                f"The items of wf.for_each must be a list, not {format_value(items)}."
            )
        if on_error not in ("raise", "collect"):
            raise InvalidValue(
                f'on_error must be "raise" or "collect", not {format_value(on_error)}.'
            )
        command = Command(CallKind.FOR_EACH, task.name, collects_errors=on_error == "collect")
        command.thresholds = build_thresholds(len(items), max_failures, min_successes)
        encoder = ItemEncoder(task, kwargs or {}, command)
        results = await execute_for_each(self._replay, command, items, encoder.prepare_job)
        codec = task.runner.signature.result_codec
        values: list[Any] = []
        for item in results:
            if item.problem is None:
                values.append(_decode_result(codec, item, task.name))
            elif min_successes and item.problem.status is CallStatus.CANCELLED:
                values.append(item.problem.to_exception())
            else:
                values.append(item.problem.to_job_failed())
        return values

    @overload
    async def gather[A, B](self, a: Awaitable[A], b: Awaitable[B], /) -> tuple[A, B]: ...
    @overload
    async def gather[A, B, C](
        self, a: Awaitable[A], b: Awaitable[B], c: Awaitable[C], /
    ) -> tuple[A, B, C]: ...
    @overload
    async def gather[T](self, *calls: Awaitable[T]) -> list[T]: ...

    async def gather(self, *calls: Awaitable[Any]) -> Sequence[Any]:
        """Await `calls` concurrently, and return a list. The first error cancels the others."""
        for call in calls:
            if not isawaitable(call):
                raise InvalidValue(
                    f"wf.gather takes calls that are not yet awaited, not {format_value(call)}."
                )
        if len({id(call) for call in calls}) < len(calls):
            raise InvalidValue("wf.gather was given one call twice. Create a new call each time.")
        return await gather_branches(self._replay.loop, calls) if calls else []

    @overload
    async def call[**P, R](
        self, workflow: TypedDefinition[P, R], /, *args: P.args, **kwargs: P.kwargs
    ) -> R: ...
    @overload
    async def call(self, workflow: Definition[Any], data: Data | None = None, /) -> Data: ...

    async def call(self, workflow: Definition[Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run a child, and return its result."""
        validate_callee(self._app, workflow, Definition, "wf.call")
        entry = await self._execute_call(CallKind.CALL, workflow, args, kwargs)
        return _decode_result(workflow.runner.result_codec, entry, workflow.name)

    @overload
    async def start[**P, R](
        self, workflow: TypedDefinition[P, R], /, *args: P.args, **kwargs: P.kwargs
    ) -> Child[R]: ...
    @overload
    async def start(
        self, workflow: Definition[Any], data: Data | None = None, /
    ) -> Child[Data]: ...

    async def start(self, workflow: Definition[Any], /, *args: Any, **kwargs: Any) -> Child[Any]:
        """Start a child, which may outlive this run."""
        validate_callee(self._app, workflow, Definition, "wf.start")
        entry = await self._execute_call(CallKind.START, workflow, args, kwargs)
        return Child(decode_json(bytes(entry.value)), workflow.runner.result_codec)

    async def join[R](self, *children: Child[R]) -> list[R]:
        """Return the results of `children`, or raise the first failure. The others continue."""
        for child in children:
            if not isinstance(child, Child):
                raise InvalidValue(
                    f"wf.join takes what wf.start returns, not {format_value(child)}."
                )
        if not children:
            return []
        ids = [parse_id(child.id, "run") for child in children]
        entry = await execute_command(
            self._replay, Command(CallKind.JOIN, "", size=len(ids), joined_run_ids=ids)
        )
        return [
            _decode_result(child.codec, item, f"run {child.id}")
            for child, item in zip(children, decode_items(entry.value), strict=True)
        ]

    def hold_limits(
        self, *groups: str | AnyOf, cost_units: int | Mapping[str, int] = 1
    ) -> HoldBlock:
        """Return an `async with` block that holds `groups` through steps, waits and restarts."""
        workflow = self._replay.record.workflow
        job = prepare_acquisition(self._app.registry, workflow, groups, cost_units)
        return HoldBlock(self._replay, job)

    def add_cleanup[**P](self, task: Task[P, Any], /, *args: P.args, **kwargs: P.kwargs) -> None:
        """Run a job when the enclosing `hold_limits` block, or else the run, ends in any way."""
        self._register_job(CallKind.CLEANUP, task, args, kwargs)

    def add_compensation[**P](
        self, task: Task[P, Any], /, *args: P.args, **kwargs: P.kwargs
    ) -> None:
        """Like `add_cleanup`, but skip the job if the block or the run succeeds."""
        self._register_job(CallKind.COMPENSATION, task, args, kwargs)

    def _register_job(
        self, kind: CallKind, task: Task[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        validate_callee(self._app, task, Task, f"wf.add_{kind}")
        self._replay.post_command(Command(kind, task.name, [task.prepare_job(args, kwargs)]))

    async def sleep(self, duration: Duration) -> None:
        sleep_seconds = parse_duration(duration, "The time of wf.sleep")
        await execute_command(self._replay, Command(CallKind.SLEEP, "", seconds=sleep_seconds))

    @overload
    async def wait_for[T](
        self, name: str, timeout: Duration | None = None, *, type: type[T]
    ) -> T: ...
    @overload
    async def wait_for[T, D](
        self, name: str, timeout: Duration | None = None, *, default: D, type: type[T]
    ) -> T | D: ...
    @overload
    async def wait_for(
        self, name: str, timeout: Duration | None = None, default: Any = ..., type: Any = ...
    ) -> Any: ...

    async def wait_for(
        self,
        name: str,
        timeout: Duration | None = None,
        default: Any = _NO_DEFAULT,
        type: Any = Any,
    ) -> Any:
        """Return the signal's value. At `timeout`, return `default` or raise `TimeoutError`."""
        name = validate_name(name, "The name of a signal")
        timeout_seconds = (
            None if timeout is None else parse_duration(timeout, "The timeout of wf.wait_for")
        )
        entry = await self._replay.start_call(
            Command(
                CallKind.WAIT_FOR, name, seconds=timeout_seconds, signal_schema=build_schema(type)
            )
        )
        if entry.problem:
            if entry.problem.status is CallStatus.TIMED_OUT and default is not _NO_DEFAULT:
                return default
            raise entry.problem.to_exception()
        try:
            return _get_codec(type).decode(entry.value, f'The signal "{name}"')
        except InvalidValue as error:
            raise BadSignal(str(error)) from None

    async def continue_as_new(self, /, *args: Any, **kwargs: Any) -> NoReturn:
        """Unwind the body, run its cleanups, and start it with these arguments and no history."""
        record, signature = self._replay.record, self._signature
        input_json = signature.encode_arguments(signature.bind_arguments(args, kwargs))
        requested = Spending(state_bytes=count_bytes(input_json))
        budgets = record.get_budgets_at(self._replay.position)
        if exceeded := find_overrun(budgets, Spending(), requested):
            raise exceeded.build_error("The input of wf.continue_as_new", str(record), record.id)
        await asyncio.sleep(0)  # Lets tasks that were just created make their calls.
        self._replay.validate_restart()
        raise ContinueAsNew(input_json)

    def _execute_call(
        self,
        kind: CallKind,
        callee: Task[..., Any] | Definition[Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Awaitable[JournalEntry]:
        job = callee.prepare_job(args, kwargs)
        return execute_command(self._replay, Command(kind, callee.name, [job]))


async def execute_command(replay: Replay, command: Command) -> JournalEntry:
    """Suspend the body until `command` is resolved. Return its entry, or raise its problem."""
    entry = await replay.start_call(command)
    if entry.problem:
        raise entry.problem.to_exception()
    return entry


async def execute_for_each(
    replay: Replay, command: Command, items: Sequence[Any], prepare: Callable[[Any], NewJob]
) -> list[ItemResult]:
    """Execute `command` with the job `prepare(item)` for each item, and return their results."""
    budgets = replay.record.budgets
    command.size = len(items)
    # Above `max_for_each_items` the call will be refused, so skip encoding the items.
    if command.kind is not CallKind.FOR_EACH or command.size <= budgets.max_for_each_items:
        initial_progress = replay.progress_counter
        try:
            for item in items:
                command.jobs.append(prepare(item))
                replay.progress_counter += 1
        except InvalidValue as error:
            raise InvalidValue(f"Item {len(command.jobs)} of the {command}: {error}") from error
        finally:
            # Otherwise a body that catches the error in a loop would never count as stalled.
            if len(command.jobs) < command.size:
                replay.progress_counter = initial_progress
    return decode_items((await execute_command(replay, command)).value)


def _decode_result(codec: Codec, result: JournalEntry | ItemResult, name: str) -> Any:
    return codec.decode(result.value, f'The result of "{name}"')


_get_codec: Final[Callable[[Any], Codec]] = lru_cache(maxsize=256)(Codec)
