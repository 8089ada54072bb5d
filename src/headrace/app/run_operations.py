"""An operator's actions on a run, which the CLI, the JSON API and the dashboard share.

Each returns a warning if it was accepted but may not have the effect that the operator expects.
"""

import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Final

from headrace.app import App
from headrace.domain.errors import InvalidEvent, InvalidState
from headrace.domain.events import Event
from headrace.engine.lock import run_locked
from headrace.streams import repository as stream_repository

if TYPE_CHECKING:
    from headrace.workflows.persistence.run_details import RunDetails

EVENT_TIMEOUT = 2.0  # Guards are user code, so only a worker can tell whether an event is accepted.
POLL_INTERVAL: Final = 0.02
NO_BUDGET: Final = "none"  # The value that removes a cost budget.


def get_run_details(app: App, id: str) -> RunDetails:
    from headrace.workflows.persistence.run_details import load_details

    return app.client.run_read(load_details, int(app.run(id).id))


def list_latest_events(app: App, id: str) -> list[Event]:
    """Return the end of the run's event stream, without waiting for more."""
    return app.client.run_read(stream_repository.load_tail, int(id))


def send_signal(
    app: App, id: str, name: str, value: Any, event_id: str | None, call: int | None
) -> str | None:
    """Send a signal or an event. Raise `InvalidEvent` if a machine rejects it.

    `call` is the number of the `wait_for` to resolve or, for a machine, of its latest call.
    """
    from headrace.workflows.persistence import operator_signals
    from headrace.workflows.run import build_signal

    signal = build_signal(int(app.run(id).id), name, value, event_id)
    receipt = run_locked(app.client, operator_signals.send_checked_signal, signal, value, call)
    if (number := receipt.event_number) is None:
        return receipt.warning
    deadline = time.monotonic() + EVENT_TIMEOUT
    while not (outcome := app.client.run_read(operator_signals.find_event_outcome, signal, number)):
        if time.monotonic() > deadline:
            return "The machine has not applied it yet, and may still reject it."
        time.sleep(POLL_INTERVAL)
    if outcome.kind == "rejected":
        raise InvalidEvent(outcome.value["state"], outcome.error or f'"{name}" was rejected.')
    if outcome.kind == "deferred":
        return f'The state "{outcome.value["state"]}" defers it, so it has no effect yet.'
    return None


def check_retry_budgets(app: App, id: str, overrides: Mapping[str, Any]) -> str | None:
    """Raise `InvalidState` if `overrides` set a budget too low for the work that it refused.

    An unchanged budget is only a warning, because a deploy may have made that work cheaper.
    """
    details = get_run_details(app, id)
    budgets = details.budgets.apply_retry_overrides(overrides, f"run {id}")
    requirements = []
    for refusal in details.refusals:
        if (shortfall := refusal.shortfall) is None or (name := refusal.budget) is None:
            return None
        allowed, spent, unit = getattr(budgets, name, None), shortfall.spent, ""
        if name == "max_cost_units":
            allowed = budgets.meters.get(shortfall.meter)
            spent = min(spent, details.cost.get(shortfall.meter, 0))  # Refunds may have followed.
            unit = f" {shortfall.meter}"
        if allowed is None or allowed >= spent + shortfall.requested:
            return None
        requirements.append((spent + shortfall.requested, name, allowed, unit))
    if not requirements:
        return None
    required, name, allowed, unit = min(requirements)
    problem = f"Run {id} needs a {name} of at least {required:,}{unit}"
    if name in overrides:
        raise InvalidState(f"{problem}, and {allowed:,} is too low. It was not retried.")
    return f"{problem} and has {allowed:,}, so it will fail again unless its code has changed."


def parse_budgets(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the overrides for `Run.retry`: `None` keeps a budget, and `NO_BUDGET` removes it."""
    return {
        name: None if name == "max_cost_units" and value == NO_BUDGET else value
        for name, value in values.items()
        if value is not None
    }
