"""Following `dead_letter_queue` from queue to queue, and detecting cycles."""

from collections.abc import Callable

from headrace.domain.errors import InvalidValue
from headrace.domain.validation import format_value

# Returns the `dead_letter_queue` of a queue.
type TargetLookup = Callable[[str], str | None]


def list_dead_letter_chain(name: str, get_target: TargetLookup) -> list[str]:
    """Return the queues that a failing message of `name` would enter, in order, each once."""
    chain: list[str] = []
    while (target := get_target(name)) is not None and target not in chain:
        chain.append(name := target)
    return chain


def require_no_cycle(name: str, get_target: TargetLookup) -> None:
    """Raise `InvalidValue` if the dead letters of `name` would return to it."""
    if name in (chain := list_dead_letter_chain(name, get_target)):
        path = " -> ".join(map(format_value, [name, *chain]))
        raise InvalidValue(
            f"The dead_letter_queue settings form a cycle, {path}, so a failing message would be "
            "redelivered indefinitely. Remove one of them, or name another queue."
        )
