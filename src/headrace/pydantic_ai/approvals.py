"""Approvals and other external events, which a run receives as signals."""

from collections.abc import Awaitable, Callable
from datetime import timedelta

from pydantic import JsonValue
from pydantic_ai import DeferredToolRequests, DeferredToolResults, ToolCallPart, ToolDenied
from pydantic_ai.external_events import ExternalEventError, ExternalEventWaiter

from headrace.workflows.body import Workflow
from headrace.workflows.execution.cache import current_replay


async def collect_approvals(
    wf: Workflow, requests: DeferredToolRequests, timeout: float | None
) -> DeferredToolResults:
    """Publish each call that needs approval with the name of its signal, and wait for them all."""

    async def wait_for_decision(call: ToolCallPart, signal: str) -> bool | ToolDenied:
        request = {"signal": signal, "tool": call.tool_name, "args": call.args_as_dict()}
        wf.publish_event({"approval": request})
        expired = ToolDenied("Nobody approved this tool call before its timeout.")
        return await wf.wait_for(signal, timeout, default=expired, type=bool)

    calls = requests.approvals
    decisions = await wf.gather(
        *[
            wait_for_decision(call, _build_signal_name("approval", index))
            for index, call in enumerate(calls)
        ]
    )
    return requests.build_results(
        approvals={call.tool_call_id: each for call, each in zip(calls, decisions, strict=True)}
    )


class SignalWaiter(ExternalEventWaiter):
    """Its tokens are "RUN_ID:SIGNAL_NAME"."""

    def __init__(self, wf: Workflow) -> None:
        self._wf, self._wait_count = wf, 0

    async def wait(
        self, name: str, *, ask: Callable[[str], Awaitable[JsonValue]], timeout: timedelta | None
    ) -> JsonValue:
        signal = _build_signal_name(name, self._wait_count)
        self._wait_count += 1
        # A durable operation has `dispatch`, which makes it a step. Any other `ask` is a closure
        # over the run's objects, so it can only run in the body.
        value: JsonValue = await getattr(ask, "dispatch", ask)(f"{self._wf.id}:{signal}")
        if value is None:
            try:
                value = await self._wf.wait_for(signal, timeout)
            except TimeoutError:
                raise ExternalEventError(f"No signal arrived within {timeout}.") from None
        return value


def _build_signal_name(prefix: str, index: int) -> str:
    """The name is unique in the run, so that a duplicate signal cannot resolve a later request."""
    replay = current_replay.get()
    assert replay is not None
    return f"{prefix}:{replay.position}:{index}"
