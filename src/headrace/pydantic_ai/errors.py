"""Carries pydantic-ai's errors from a step to the body, whose hooks and fallbacks match on type.

The step must fail, so that `run.retry()` repeats it. A failure stores only text, so the error's
class and attributes travel in a note, which is the last line of its traceback.
"""

import json
from typing import Final

from pydantic_ai import ModelHTTPError, exceptions
from pydantic_ai.durable_exec import is_non_retryable

from headrace.domain.errors import Fail, JobFailed

NOTE_PREFIX: Final = "\npydantic-ai error: "
MAX_ATTRIBUTE_LENGTH: Final = 700  # As JSON. A failure truncates a note of 4,000 characters.
TRANSIENT_STATUS_CODES: Final = frozenset({408, 409})  # A 429 is retried under its permit.

_CLASS_NAMES: Final = {
    value: name
    for name, value in vars(exceptions).items()
    if isinstance(value, type)
    and issubclass(value, exceptions.AgentRunError | exceptions.UserError)
}


def encode_error(error: Exception) -> Exception:
    """Return what the step must raise for `error`: a `Fail` if a retry would not help."""
    raised = Fail(str(error)) if _is_permanent(error) else error
    if name := next(filter(None, map(_CLASS_NAMES.get, type(error).__mro__)), None):
        attributes = {
            key: None if key == "headers" else _limit_size(value)
            for key, value in vars(error).items()
            if not key.startswith("_")
        }
        raised.add_note(NOTE_PREFIX.lstrip() + json.dumps([name, attributes]))
    return raised


def decode_error(failure: JobFailed) -> Exception | None:
    """Return the error of pydantic-ai that `failure` describes, if it does."""
    try:
        name, attributes = json.loads(failure.traceback.rpartition(NOTE_PREFIX)[2])
        error_type = next(key for key, value in _CLASS_NAMES.items() if value == name)
    except ValueError, TypeError, StopIteration:
        return None
    error: Exception = error_type.__new__(error_type, failure.message)
    vars(error).update(attributes, message=attributes.get("message") or failure.message)
    return error


def _is_permanent(error: Exception) -> bool:
    if isinstance(error, ModelHTTPError) and 400 <= error.status_code < 500:
        return error.status_code not in TRANSIENT_STATUS_CODES
    return is_non_retryable(error)


def _limit_size(value: object) -> object:
    text = json.dumps(value, default=str)
    return json.loads(text) if len(text) <= MAX_ATTRIBUTE_LENGTH else None
