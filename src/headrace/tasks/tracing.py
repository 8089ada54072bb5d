"""OpenTelemetry spans. The API is slow to import, so it is imported only when tracing is on."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import TYPE_CHECKING, Any, Final, Protocol

from msgspec.structs import replace

from headrace.domain.errors import Throttled
from headrace.domain.records import JobSpec, NewJob, TraceHeaders
from headrace.tasks.current_job import JobContext

if TYPE_CHECKING:
    from opentelemetry.trace import Span, Tracer

# Yields a callback that records the ids of what was stored.
type ProducerSpan = AbstractContextManager[Callable[[Sequence[object]], None]]

_UNTRACED: Final[ProducerSpan] = nullcontext(lambda ids: None)
# This variable is the only way to have a provider without any code importing the API.
_HAS_ENV_PROVIDER: Final = "OTEL_PYTHON_TRACER_PROVIDER" in os.environ


class OutgoingMessages(Protocol):
    queue: str
    headers: TraceHeaders | None

    @property
    def bodies(self) -> Sequence[object]: ...


def trace_enqueue(jobs: Sequence[NewJob]) -> ProducerSpan:
    """Return a producer span for storing `jobs`, which injects its context into their specs."""
    if not jobs or not _has_trace():
        return _UNTRACED

    def attach_headers(headers: TraceHeaders) -> None:
        spec = traced = None
        for job in jobs:
            if traced is None or job.spec is not spec:
                spec, traced = job.spec, replace(job.spec, headers=headers)
            job.spec = traced

    partition = jobs[0].spec.partition
    return _start_producer_span(partition.queue, {"headrace.task": partition.task}, attach_headers)


def trace_send(messages: OutgoingMessages) -> ProducerSpan:
    """Return a producer span for storing `messages`, which injects its context into them."""
    if not messages.bodies or not _has_trace():
        return _UNTRACED
    return _start_producer_span(
        messages.queue, {}, lambda headers: setattr(messages, "headers", headers)
    )


def is_traced(spec: JobSpec) -> bool:
    """Whether an attempt needs `trace_attempt`. With no provider, it only propagates."""
    return _is_installed() if spec.headers else _has_provider()


@contextmanager
def trace_attempt(job: JobContext) -> Iterator[None]:
    """Middleware that wraps an attempt in a consumer span."""
    from opentelemetry import context, propagate, trace

    # From an empty context, so that a job never joins a trace that its worker happens to be in.
    producer_context = propagate.extract(job.spec.headers or {}, context.Context())
    parent = trace.get_current_span(producer_context).get_span_context()
    links = [trace.Link(parent)] if parent.is_valid else []
    attributes: dict[str, object] = {"headrace.task": job.task}
    if job.spec.partition.kind != "batch":
        attributes |= {"messaging.message.id": job.id, "headrace.attempt": job.attempt}
    if job.run_id:
        attributes["headrace.run.id"] = job.run_id
    token = context.attach(producer_context)
    try:
        with _start_span(
            "process", job.queue, attributes, kind=trace.SpanKind.CONSUMER, links=links
        ):
            yield
    finally:
        context.detach(token)


def link_message_spans(message_count: int, origins: Iterable[TraceHeaders | None]) -> None:
    """Link a batch's span to its messages' producer spans. With many, none can be the parent."""
    if not _has_provider():
        return
    from opentelemetry import context, propagate, trace

    span = trace.get_current_span()
    span.set_attribute("messaging.batch.message_count", message_count)
    for items in dict.fromkeys(tuple(headers.items()) for headers in origins if headers):
        producer_context = propagate.extract(dict(items), context.Context())
        if (sender := trace.get_current_span(producer_context).get_span_context()).is_valid:
            span.add_link(sender)


@cache
def _is_installed() -> bool:
    try:
        import opentelemetry.trace  # noqa: F401
    except ImportError:
        return False
    return True


def _is_loaded() -> bool:
    # Test a name that the module defines late, since another thread may still be importing it.
    imported = hasattr(sys.modules.get("opentelemetry.trace"), "use_span")
    return imported or (_HAS_ENV_PROVIDER and _is_installed())


def _has_provider() -> bool:
    """Whether a provider is set. Many libraries import the API in programs that have none."""
    if not _is_loaded():
        return False
    trace = sys.modules["opentelemetry.trace"]
    return not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)


def _has_trace() -> bool:
    return _is_loaded() and bool(
        sys.modules["opentelemetry.context"].get_current() or _has_provider()
    )


@contextmanager
def _start_producer_span(
    queue: str, attributes: dict[str, Any], attach_headers: Callable[[TraceHeaders], None]
) -> Iterator[Callable[[Sequence[object]], None]]:
    from opentelemetry import propagate, trace

    with _start_span("send", queue, attributes, kind=trace.SpanKind.PRODUCER) as span:
        headers: TraceHeaders = {}
        propagate.inject(headers)
        if headers:
            attach_headers(headers)

        def record_ids(ids: Sequence[object]) -> None:
            if len(ids) > 1:
                span.set_attribute("messaging.batch.message_count", len(ids))
            else:
                span.set_attribute("messaging.message.id", str(ids[0]))

        yield record_ids


@contextmanager
def _start_span(
    operation: str, queue: str, attributes: dict[str, Any], **options: Any
) -> Iterator[Span]:
    from opentelemetry.trace import StatusCode

    with _get_tracer().start_as_current_span(
        f"{operation} {queue}",
        attributes={
            "messaging.system.name": "headrace",
            "messaging.system": "headrace",  # The older name, which most back ends read.
            "messaging.operation.name": operation,
            "messaging.operation.type": operation,
            "messaging.destination.name": queue,
            **attributes,
        },
        record_exception=False,
        set_status_on_exception=False,
        **options,
    ) as span:
        try:
            yield span
        except Throttled:
            span.add_event("throttled")
            raise
        except BaseException as error:
            from headrace.domain.failure import Failure

            # Not `record_exception`, which is unbounded, and raises if the error's `str` does.
            failure = Failure.from_exception(error)
            kind = failure.path.removeprefix("builtins.")
            details = {"type": kind, "message": failure.message, "stacktrace": failure.traceback}
            span.add_event("exception", {f"exception.{k}": v for k, v in details.items()})
            span.set_attribute("error.type", kind)
            span.set_status(StatusCode.ERROR, str(failure))
            raise


@cache
def _get_tracer() -> Tracer:
    from opentelemetry import trace

    return trace.get_tracer("headrace")
