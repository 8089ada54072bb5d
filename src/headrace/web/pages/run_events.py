"""Turns the end of an event stream into blocks of text."""

from collections.abc import Sequence
from itertools import groupby
from typing import Final, NamedTuple

from headrace.domain.events import Event
from headrace.web.filters import format_json

MAX_BLOCKS: Final = 50
MAX_BLOCK_LENGTH: Final = 20_000


class EventBlock(NamedTuple):
    job_id: str
    text: str


def build_event_blocks(events: Sequence[Event]) -> list[EventBlock]:
    """Return a block for each job that published, without what a later reset discarded.

    Steps publish concurrently, so a job's events are gathered at the position of its first one.
    """
    values_by_job: dict[str, list[object]] = {}
    for event in events:
        if event.type == "reset":
            values_by_job.pop(event.job_id, None)
        elif event.type == "data":
            values_by_job.setdefault(event.job_id, []).append(event.value)
    return [
        EventBlock(job_id, _join_values(values))
        for job_id, values in list(values_by_job.items())[-MAX_BLOCKS:]
    ]


def _join_values(values: Sequence[object]) -> str:
    """Concatenate consecutive fragments of text, and put any other value on its own line."""
    lines = []
    for is_text, group in groupby(values, lambda value: _get_fragment(value) is not None):
        if is_text:
            lines.append("".join(_get_fragment(value) or "" for value in group))
        else:
            lines += [format_json(value, 1_000, 0) for value in group]
    text = "\n".join(lines)
    return text if len(text) <= MAX_BLOCK_LENGTH else f"…{text[-MAX_BLOCK_LENGTH:]}"


def _get_fragment(value: object) -> str | None:
    """Return the text of `"text"` or of `{"delta": "text"}`."""
    if isinstance(value, dict) and value.keys() == {"delta"}:
        value = value["delta"]
    return value if isinstance(value, str) else None
