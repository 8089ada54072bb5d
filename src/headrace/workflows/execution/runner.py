"""The runnables that execute an activation of a workflow or a machine in a worker."""

import asyncio
import os
import time
from abc import abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from contextvars import copy_context
from functools import cached_property, partial
from inspect import unwrap
from typing import TYPE_CHECKING, Any

from msgspec import Raw
from msgspec.structs import replace

from headrace.database.client import Client
from headrace.database.group_commit import GroupCommitter
from headrace.domain.errors import DatabaseUnavailable, InvalidState
from headrace.domain.failure import ErrorCode, Failure
from headrace.domain.records import Outcome
from headrace.serialization import BadArguments, Codec, Signature
from headrace.serialization.rows import to_json
from headrace.tasks.app_core import AppCore
from headrace.tasks.code_identity import compute_code_digest
from headrace.tasks.current_job import JobContext
from headrace.tasks.registry import Runnable
from headrace.tasks.source import Source, read_source
from headrace.workflows.execution.body_thread import BodyThread, WorkItem
from headrace.workflows.execution.cache import BodyCache, CachedBody
from headrace.workflows.execution.errors import BrokenBody
from headrace.workflows.execution.futures import Body
from headrace.workflows.execution.replay import Replay
from headrace.workflows.persistence.repository import CatchUpRequest, load_missed_entries
from headrace.workflows.policy.activation import (
    Activation,
    Mismatch,
    Progress,
    decode_activation,
    make_patch_capability,
)
from headrace.workflows.policy.arguments import GENERATED_SOURCE
from headrace.workflows.policy.journal import JournalEntry, Problem, RunRecord
from headrace.workflows.policy.machine_definition import MachineDefinition
from headrace.workflows.policy.machine_interpreter import MachineInterpreter
from headrace.workflows.policy.results import PredictedProgress, decode_awaited_step

if TYPE_CHECKING:
    from headrace.workflows.run import Run

_thread, _cache = BodyThread(), BodyCache()


def _reset_after_fork() -> None:
    global _thread, _cache
    _thread, _cache = BodyThread(), BodyCache()


os.register_at_fork(after_in_child=_reset_after_fork)


def _create_journal_reader(client: Client) -> GroupCommitter[CatchUpRequest, list[JournalEntry]]:
    """Create the reader that batches the journal reads of concurrent activations."""
    return GroupCommitter(lambda request: client.run_read(load_missed_entries, request))


class RunRunner(Runnable):
    is_async = True
    prefetch_count = 300  # Activations are short but queue for one thread, which inflates timings.
    uses_middleware = False  # A replayed body has no effects to wrap.
    stall_timeout = 10.0  # Seconds that the user's code may run without making progress.
    signature: Signature | None = None
    make_handle: Callable[[int], Run[Any]]

    def __init__(self, name: str) -> None:
        super().__init__(f"run:{name}")

    @property
    def result_codec(self) -> Codec:
        return self.signature.result_codec if self.signature else Codec()

    def get_retry_delay(self, error: BaseException | None, attempt: int) -> float | None:
        return 1.0 if isinstance(error, DatabaseUnavailable) else None

    @abstractmethod
    def check_run(
        self, record: RunRecord, entries: Sequence[JournalEntry], job: JobContext
    ) -> Future[str]:
        """Return an encoded `Progress` that has a problem if this code cannot continue the run."""

    def _submit_activation(
        self,
        record: RunRecord,
        function: Callable[[WorkItem], str],
        on_end: Callable[[str | BaseException], None],
    ) -> None:
        """Call `function` on the body thread. It returns the encoded `Progress`."""

        def encode_stall(failure: Failure) -> str:
            return to_json(Progress(record.epoch, record.seen_position, problem=Problem(failure)))

        _thread.submit_item(WorkItem(function, self.stall_timeout, encode_stall, on_end))

    def _run_activation(
        self, record: RunRecord, function: Callable[[WorkItem], str]
    ) -> asyncio.Future[str]:
        """`asyncio.wrap_future` would add a second future and its locks to each activation."""
        future: asyncio.Future[str] = asyncio.get_running_loop().create_future()

        def notify_loop(result: str | BaseException) -> None:
            with suppress(RuntimeError):  # The loop has closed.
                future.get_loop().call_soon_threadsafe(_resolve_future, future, result)

        self._submit_activation(record, function, notify_loop)
        return future

    def _submit_check(self, record: RunRecord, function: Callable[[WorkItem], str]) -> Future[str]:
        future = Future[str]()
        self._submit_activation(record, function, partial(_resolve_future, future))
        return future


def _resolve_future(future: Future[str] | asyncio.Future[str], result: str | BaseException) -> None:
    if future.cancelled():
        return
    if isinstance(result, BaseException):
        future.set_exception(result)
    else:
        future.set_result(result)


class BodyRunner(RunRunner):
    caches_state = matches_arguments = True

    def __init__(
        self,
        app: AppCore,
        name: str,
        create_body: Callable[[Replay, str], Body],
        function: Callable[..., Any] | None = None,
    ) -> None:
        """`function` is the user's body. A pipeline has none."""
        super().__init__(name)
        self._app, self._create_body, self._function = app, create_body, function
        self._scope = getattr(function and unwrap(function), "__globals__", {})
        # Read the source as a worker starts, before a deploy can replace the imported files.
        app.registry.start_hooks.insert(0, lambda: self._source)

    def get_code_version(self) -> str:
        return self._source.digest

    def list_capabilities(self) -> list[str]:
        return sorted(map(make_patch_capability, self._source.patch_names))

    @cached_property
    def _source(self) -> Source:
        return read_source(self._app.registry, self._function)

    def _create_cached_body(self, record: RunRecord, job: JobContext) -> CachedBody:
        digest = self._source.digest if self._function else GENERATED_SOURCE
        replay = Replay(
            record,
            self._create_body,
            digest if self.matches_arguments else None,
            self._source.patch_names,
        )
        return CachedBody(replay, self.stall_timeout, job, self._scope)

    async def execute_job(self, job: JobContext, args: str) -> str:
        activation = decode_activation(args)
        record, key = activation.record, _make_cache_key(self._app, activation.record.id)
        body = _cache.pop_body(key)
        if (
            body is None
            or (entries := await self._load_missed_entries(body.replay, activation)) is None
        ):
            if body:
                _discard_body(body)
            body = self._create_cached_body(record, job)
            entries = await self._load_missed_entries(body.replay, activation)
        function = partial(self._advance_body, key, body, record, entries or [])
        return await self._run_activation(record, function)

    def start_continuation(
        self, args: str, outcome: Outcome, on_result: Callable[[str], None]
    ) -> bool:
        """Deliver a step's result, if this process has the run's body and that is up to date."""
        step = decode_awaited_step(args)
        record, entry, key = step.record, step.entry, _make_cache_key(self._app, step.record.id)
        if (body := _cache.pop_body(key)) is None:
            return False
        replay = body.replay
        if (
            not replay.is_consistent_with(record)
            or _lacks_entries(replay, record)
            or replay.has_uncommitted_call([entry])
        ):
            _cache_body(key, body)
            return False
        step.apply_outcome(outcome, time.monotonic())

        def advance_body(item: WorkItem) -> str:
            progress = self._advance_body(key, body, record, [entry], item)
            return to_json(PredictedProgress(record, entry.ended_at, Raw(progress)))

        def report_result(result: str | BaseException) -> None:
            on_result(result if isinstance(result, str) else "")

        # A stalled body gives no result, and stalls again in the ordinary activation.
        _thread.submit_item(WorkItem(advance_body, self.stall_timeout, lambda _: "", report_result))
        return True

    def check_run(
        self, record: RunRecord, entries: Sequence[JournalEntry], job: JobContext
    ) -> Future[str]:
        body = self._create_cached_body(record, job)

        def replay_body(item: WorkItem) -> str:
            progress = self._call_body(body, record, entries, item)
            _discard_body(body)
            # An error after the replayed part, as from a failed step, is not the deploy's.
            problem = progress.problem if progress.mismatch else None
            return to_json(Progress(record.epoch, record.seen_position, problem=problem))

        return self._submit_check(record, replay_body)

    def _advance_body(
        self,
        key: object,
        body: CachedBody,
        record: RunRecord,
        entries: Sequence[JournalEntry],
        item: WorkItem,
    ) -> str:
        """Advance `body`, then cache it if it is unfinished, or else close it."""
        started_at = time.thread_time()
        progress = self._call_body(body, record, entries, item)
        encoded_progress = to_json(progress)
        if progress.problem:
            _discard_body(body)
        elif progress.result is None:
            for command in progress.commands:
                command.release_arguments()
            body.update_size(time.thread_time() - started_at)
            _cache_body(key, body)
        else:
            body.replay.close()  # It has returned, so none of the user's code is left to run.
        return encoded_progress

    def _call_body(
        self, body: CachedBody, record: RunRecord, entries: Sequence[JournalEntry], item: WorkItem
    ) -> Progress:
        """Deliver `entries` to `body`, on the body thread and under the stall watchdog."""
        replay, progress = body.replay, Progress(record.epoch, record.seen_position)
        item.get_progress = lambda: replay.progress_counter
        try:
            progress = body.context.run(replay.deliver_results, record, entries)
        except BrokenBody as error:
            progress.problem, progress.mismatch = Problem(error.to_failure()), error.mismatch
        except BadArguments as rejection:  # The run's input does not fit the body's parameters.
            failure = replace(Failure.from_exception(rejection), code=ErrorCode.BODY_CHANGED)
            progress.problem, progress.mismatch = Problem(failure), Mismatch.UNSUPPORTED
        item.get_progress = None
        if progress.mismatch is Mismatch.DIVERGED:
            self._report_unknown_patches(replay, progress)
        return progress

    def _report_unknown_patches(self, replay: Replay, progress: Progress) -> None:
        """If the diverged run has patches that this code lacks, make it wait for code with them."""
        assert progress.problem is not None
        failure = progress.problem.failure
        if names := [f'"{name}"' for name in replay.matcher.list_unknown_patches()]:
            message = f"This code lacks the run's patch {', '.join(names)}. {failure.message}"
            progress.problem = replace(progress.problem, failure=replace(failure, message=message))
            progress.mismatch = Mismatch.UNSUPPORTED

    async def _load_missed_entries(
        self, replay: Replay, activation: Activation
    ) -> list[JournalEntry] | None:
        """Return the entries that `replay` lacks, or `None` if it has diverged from the journal."""
        record = activation.record
        if not replay.is_consistent_with(record):
            return None
        entries, last_call_number = activation.results, replay.matcher.last_call_number
        if _lacks_entries(replay, record):
            reader = self._app.client.get_singleton(_create_journal_reader)
            [entries] = await reader.submit_items(
                [(record.id, last_call_number, replay.awaited_calls)]
            )
        return None if replay.has_uncommitted_call(entries) else entries


def _lacks_entries(replay: Replay, record: RunRecord) -> bool:
    """Return whether another body has advanced the run since `replay` did."""
    return (
        record.last_call_number > max(replay.matcher.last_call_number, 0)
        or replay.position != record.seen_position
    )


def _make_cache_key(app: AppCore, run_id: int) -> object:
    return app.registry, app.client.database.url, run_id


def _cache_body(key: object, body: CachedBody) -> None:
    for evicted in _cache.add_body(key, body):
        _discard_body(evicted)


def _discard_body(body: CachedBody) -> None:
    """Close `body` on the body thread, because its `finally` blocks are user code and may stall."""

    def close_body(item: WorkItem) -> str:
        item.get_progress = lambda: 0  # Starts the stall timeout, which nothing then extends.
        body.context.run(body.replay.close)
        return ""

    _thread.submit_item(WorkItem(close_body, body.stall_timeout, lambda _: "", lambda _: None))


class MachineRunner(RunRunner):
    def __init__(self, definition: MachineDefinition) -> None:
        super().__init__(definition.name)
        self._definition = definition

    def get_code_version(self) -> str:
        return compute_code_digest(set(self._definition.states))

    async def execute_job(self, job: JobContext, args: str) -> str:
        activation = decode_activation(args)
        context = copy_context()
        return await self._run_activation(
            activation.record, lambda item: context.run(self._run_interpreter, activation, item)
        )

    def check_run(
        self, record: RunRecord, entries: Sequence[JournalEntry], job: JobContext
    ) -> Future[str]:
        def check_state(item: WorkItem) -> str:
            assert record.machine_state is not None
            progress = Progress(record.epoch, record.seen_position)
            try:
                self._definition.get_state(record.machine_state.current)
            except InvalidState as error:
                progress.problem = Problem.from_exception(error)
            return to_json(progress)

        return self._submit_check(record, check_state)

    def _run_interpreter(self, activation: Activation, item: WorkItem) -> str:
        interpreter = MachineInterpreter(self._definition, activation)
        item.get_progress = lambda: len(interpreter.progress.commands)
        interpreter.apply_results()
        try:
            interpreter.finish_progress(starts_action=True)
        except Exception as error:
            interpreter.progress.problem = Problem.from_exception(error)
        item.get_progress = None
        if interpreter.machine.current not in self._definition.states:
            interpreter.progress.mismatch = Mismatch.DIVERGED
        return to_json(interpreter.progress)
