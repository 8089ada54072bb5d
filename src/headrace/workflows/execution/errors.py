"""The exceptions that end a body, and that `except Exception` does not catch."""

from msgspec.structs import replace

from headrace.domain.failure import ErrorCode, Failure
from headrace.workflows.policy.activation import Mismatch


class ContinueAsNew(BaseException):
    """Unwinds a body that has called `wf.continue_as_new`."""

    def __init__(self, input_json: str) -> None:
        super().__init__("wf.continue_as_new was called in a task that the body does not await.")
        self.input_json = input_json


class BrokenBody(BaseException):
    """The body broke a rule of replay. Its run fails, even if the body catches this."""

    code: ErrorCode | None = None
    mismatch = Mismatch.BROKEN

    def to_failure(self) -> Failure:
        return replace(Failure.from_exception(self), code=self.code)


class BodyChanged(BrokenBody):
    """The body does not make the calls that its journal holds."""

    code = ErrorCode.BODY_CHANGED
    mismatch = Mismatch.DIVERGED


class ForeignAwait(BrokenBody):
    """The body waits for something that its journal does not record."""

    def __init__(self, awaited: str) -> None:
        super().__init__(
            "A workflow's body may await only `wf` calls and asyncio's tasks, timers and locks, "
            f"but this one uses {awaited}, which a replay cannot repeat. Move that into a step."
        )
