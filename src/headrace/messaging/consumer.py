"""`Consumer`, which runs a consumer function on one batch in a worker."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial
from inspect import iscoroutine
from typing import Any, Final, TypeAliasType, TypedDict, cast, get_args, get_origin

import msgspec

from headrace.domain.errors import Fail, InvalidValue
from headrace.domain.records import JobSpec, Partition
from headrace.domain.units import Duration, Size
from headrace.domain.validation import validate_options
from headrace.messaging.batch import Batch, DecisionRecorder, Message
from headrace.messaging.policy.batching import ACK, Decision
from headrace.messaging.policy.delivery import FEATURE, VALIDATORS, validate_setting
from headrace.messaging.policy.dispositions import MAX_ERROR_LENGTH, Decisions, RangeHeader
from headrace.serialization import Codec
from headrace.serialization.annotations import build_codec, get_signature
from headrace.serialization.rows import decode_spec, to_json
from headrace.tasks import tracing
from headrace.tasks.current_job import JobContext
from headrace.tasks.group_template import Groups, render_entries
from headrace.tasks.options import JobOptions
from headrace.tasks.registry import Registry
from headrace.tasks.runner import FunctionRunner, RetryDelay

_decode_headers: Final = msgspec.json.Decoder(list[RangeHeader]).decode


class ConsumerOptions(TypedDict, total=False):
    max_batch_size: int
    max_batch_timeout: Duration
    max_retries: int
    retry_delay: Duration | Callable[[int], Duration] | None
    dead_letter_queue: str | None
    max_concurrency: int | None
    concurrency_group: Groups | None
    cost_units: int | Mapping[str, int]
    memory: Size | None
    timeout: Duration | None


class Consumer(FunctionRunner):
    def __init__(
        self,
        registry: Registry,
        queue: str,
        fn: Callable[..., Any],
        declared_options: Mapping[str, Any],
    ) -> None:
        self.queue = queue
        self._subject = subject = f'The consumer of "{queue}"'
        validate_options(declared_options, ConsumerOptions.__annotations__, subject)
        self.name: str = getattr(fn, "__name__", queue)
        if f"batch:{self.name}" in registry.runnables:
            self.name += f":{queue}"
        super().__init__(f"batch:{self.name}", fn, declared_options.get("memory"), subject)
        try:
            get_signature(fn).bind(None)
        except TypeError:
            raise InvalidValue(f"{subject} must take one argument, the batch.") from None
        delay = declared_options.get("retry_delay")
        self._retry_delay = RetryDelay(delay, self.name) if callable(delay) else None
        self.spec = self._build_spec(declared_options)
        self.settings = {"spec": to_json(self.spec)} | {
            key: validate_setting(queue, key, value, f'The {key} of "{self.name}"')
            for key, value in declared_options.items()
            if key in VALIDATORS
            and value is not None
            and not (key == "retry_delay" and self._retry_delay)
        }

    def _build_spec(self, declared_options: Mapping[str, Any]) -> JobSpec:
        """Build the job spec that every invocation of this consumer has."""
        cost, groups = declared_options.get("cost_units"), declared_options.get("concurrency_group")
        costs = cost.values() if isinstance(cost, Mapping) else [cost]
        if any(map(callable, costs)) or "{" in str(groups).replace("{{", ""):
            raise InvalidValue(
                f"{self._subject} needs fixed cost_units and groups, because an invocation is "
                "admitted before it has messages. Use current_job().charge() for what it cost."
            )
        options = JobOptions().merge_options(declared_options, (), self.name)
        partition = Partition(self.name, self.queue, kind="batch")
        partition = partition.replace_groups(render_entries(options.groups, {}))
        return JobSpec(partition, options.compute_cost({}), timeout=options.timeout)

    @cached_property
    def codec(self) -> Codec:
        """The codec of one body. It is built at first use, when forward references resolve."""
        first = next(iter(get_signature(self.fn).parameters.values()))
        annotation = build_codec(self.fn, first.annotation).annotation
        while isinstance(annotation, TypeAliasType):
            annotation = annotation.__value__
        return Codec(get_args(annotation)[0] if get_origin(annotation) is Batch else Any)

    def validate_references(self) -> None:
        self.registry.validate_spec(self.spec, self._subject)
        try:
            self.codec.decoder  # noqa: B018
        except Exception as error:
            raise InvalidValue(
                f"{self._subject} takes bodies that JSON cannot carry: {error}"
            ) from error

    def get_retry_delay(self, error: BaseException | None, attempt: int) -> float | None:
        """Return 0 to retry or None to fail. The actual delay is set per message."""
        return None if isinstance(error, Fail) else 0.0

    def execute_job(self, job: JobContext, args: str) -> Any:
        return self._run_async(job, args) if self.is_async else self._run_sync(job, args)

    def _run_sync(self, job: JobContext, args: str) -> str | None:
        with self._open_batch(job, args) as batch:
            if batch.messages and iscoroutine(result := self.fn(batch)):
                result.close()
                raise InvalidValue(
                    f"{self._subject} returned a coroutine, so its code did not run. Make it, and "
                    "any decorator around it, an `async def`."
                )
        return job.partial_result

    async def _run_async(self, job: JobContext, args: str) -> str | None:
        with self._open_batch(job, args) as batch:
            if batch.messages:
                await self.fn(batch)
        return job.partial_result

    @contextmanager
    def _open_batch(self, job: JobContext, args: str) -> Iterator[Batch[Any]]:
        """Decode `args` into a `Batch`, and report its decisions even if the block raises."""
        header_json, *bodies = args.split("\n")
        range_headers = _decode_headers(header_json)
        tracing.link_message_spans(
            sum([header.message_count for header in range_headers]),
            [header.trace_headers for header in range_headers],
        )
        recorder = DecisionRecorder(partial(job.on_spend, job))
        decisions = recorder.decisions
        returned = False
        try:
            yield Batch(self.queue, self._decode_messages(range_headers, iter(bodies), recorder))
            returned = True
        finally:
            report = Decisions(
                acked=[id for id, decision in decisions.items() if decision is ACK],
                others={id: decision for id, decision in decisions.items() if decision is not ACK},
            )
            if self._retry_delay and (report.others or not returned):
                report.delays = {
                    attempt: self._retry_delay(attempt)
                    for attempt in {header.attempt for header in range_headers}
                }
            job.partial_result = to_json(report)

    def _decode_messages(
        self,
        range_headers: list[RangeHeader],
        bodies: Iterator[str],
        recorder: DecisionRecorder,
    ) -> list[Message[Any]]:
        """Decode `bodies`. For an invalid one, record a "fail" and omit the message."""
        messages, decode = [], self.codec.decode
        for first_id, count, attempts, sent_at, _ in range_headers:
            for message_id, text in zip(range(first_id, first_id + count), bodies, strict=False):
                try:
                    body = decode(text, "The body")
                except InvalidValue as error:
                    failure = Decision("fail", error=str(error)[:MAX_ERROR_LENGTH])
                    recorder.record_decision([message_id], failure)
                else:
                    messages.append(Message(message_id, body, attempts, sent_at, recorder))
        return messages


def find_consumer(registry: Registry, queue: str) -> Consumer | None:
    """Return the consumer that `registry` declares for `queue`, if there is one."""
    spec_json = registry.features.get(FEATURE, {}).get(queue, {}).get("spec")
    if spec_json is None:
        return None
    return cast(Consumer, registry.runnables[decode_spec(spec_json).partition.runnable_key])
