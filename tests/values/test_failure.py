import asyncio

import msgspec
import pytest

from headrace.domain.failure import MAX_MESSAGE_LENGTH, MAX_TRACEBACK_LENGTH, Failure
from headrace.tasks.group_template import GroupTemplate


class NeedsArguments(Exception):
    def __init__(self, code, reason):
        super().__init__(f"{code} {reason}")


class StrRaises(Exception):
    def __str__(self):
        raise SystemExit


class StrReturnsInt(Exception):
    def __str__(self):
        return 7


def capture_failure(error):
    try:
        raise error
    except BaseException as caught:
        return Failure.from_exception(caught)


@pytest.mark.parametrize(
    ("error", "text"),
    [
        (NeedsArguments(503, "busy"), "NeedsArguments: 503 busy"),
        (StrRaises(), "StrRaises: (its message cannot be shown: str() raised SystemExit)"),
        (StrReturnsInt(), "StrReturnsInt: (its message cannot be shown: str() raised TypeError)"),
        (SystemExit(3), "SystemExit: 3"),
        (asyncio.CancelledError(), "CancelledError"),
        (ValueError("a\0b\ud800\x1b[2J\nc"), "ValueError: a\\x00b\\ud800\\x1b[2J\nc"),
        (
            ExceptionGroup("tasks", [KeyError("k"), OSError()]),
            "ExceptionGroup: tasks (2 sub-exceptions): KeyError: 'k'; OSError",
        ),
    ],
    ids=range(7),
)
def test_unusual_exception_produces_a_readable_failure(error, text):
    failure = capture_failure(error)
    assert str(failure) == text
    assert "in capture_failure" in failure.traceback
    assert "\0" not in failure.traceback
    assert msgspec.json.decode(msgspec.json.encode(failure), type=Failure) == failure


def test_failure_path_is_the_qualified_exception_name():
    assert capture_failure(asyncio.CancelledError()).path == "asyncio.exceptions.CancelledError"


@pytest.mark.parametrize("filler", ["x", "\0"], ids=["text", "NUL"])
def test_huge_message_is_truncated_and_keeps_both_ends(filler):
    failure = capture_failure(ValueError("start" + filler * 50_000_000 + "end"))
    assert (
        len(failure.message) <= MAX_MESSAGE_LENGTH
        and len(failure.traceback) <= MAX_TRACEBACK_LENGTH
    )
    assert failure.message.startswith("start") and failure.message.endswith("end")
    assert "in capture_failure" in failure.traceback


def test_long_chain_of_causes_is_truncated_and_ends_with_the_last():
    error = None
    for number in range(2000):
        cause, error = error, ValueError(number)
        error.__cause__ = cause
    failure = capture_failure(error)
    assert len(failure.traceback) <= MAX_TRACEBACK_LENGTH
    assert failure.traceback.endswith("ValueError: 1999\n")


def test_traceback_starts_at_the_users_code():
    class Tenant:
        @property
        def id(self):
            raise OSError("no id")

    with pytest.raises(OSError) as caught:
        GroupTemplate("{x.id}", ["x"], "It").render_name({"x": Tenant()})
    # As in a worker, the first frames belong to headrace.
    failure = Failure.from_exception(caught.value.with_traceback(caught.tb.tb_next))
    assert "in id" in failure.traceback and "template.py" not in failure.traceback
