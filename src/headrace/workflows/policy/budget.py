"""A run's budgets, its usage, and the check of a request against both."""

from collections.abc import Mapping
from typing import Any, Self

import msgspec

from headrace.domain.errors import BudgetExceeded, InvalidValue, Shortfall
from headrace.domain.failure import Failure
from headrace.domain.records import UNITS, Meters, add_meters
from headrace.domain.units import parse_size
from headrace.domain.validation import validate_integer, validate_options
from headrace.policy.limits.caps import validate_meter


class Budgets(msgspec.Struct, frozen=True, array_like=True):
    """A run's limits. Cost and started workflows include its descendants' usage."""

    max_transitions: int = 10_000
    max_for_each_items: int = 10_000
    max_state_bytes: int = 16 * 2**20
    max_cost_units: int | dict[str, int] | None = None
    max_started_workflows: int = 1_000

    def apply_overrides(self, overrides: Mapping[str, Any], owner: str) -> Self:
        """Return a copy with `overrides` validated and applied. `owner` is for error messages."""
        validate_options(overrides, BUDGET_NAMES, owner)
        return msgspec.structs.replace(
            self, **{name: _parse_budget(name, value, owner) for name, value in overrides.items()}
        )

    def apply_retry_overrides(self, overrides: Mapping[str, Any], run_label: str) -> Self:
        """Apply a retry's `overrides`. An omitted or misspelt meter must not become unlimited."""
        merged = self.apply_overrides(overrides, "retry()")
        if not self.meters or merged.max_cost_units is None:
            return merged
        for meter in merged.meters.keys() - self.meters.keys():
            raise InvalidValue(
                f'The max_cost_units of {run_label} has no meter "{meter}". '
                f"Its meters are: {', '.join(self.meters)}."
            )
        if merged.meters.keys() == self.meters.keys():
            return merged
        return msgspec.structs.replace(merged, max_cost_units={**self.meters, **merged.meters})

    @property
    def meters(self) -> Mapping[str, int]:
        limit = self.max_cost_units
        return {UNITS: limit} if isinstance(limit, int) else limit or {}


BUDGET_NAMES: tuple[str, ...] = Budgets.__struct_fields__


class Spending(msgspec.Struct, array_like=True):
    """What a run has spent, or what one call would spend."""

    transitions: int = 0
    for_each_items: int = 0  # Of the largest `for_each`.
    state_bytes: int = 0
    cost: dict[str, int] = {}
    started_workflows: int = 0

    def add_usage(self, usage: Spending) -> None:
        self.transitions += usage.transitions
        self.for_each_items = max(self.for_each_items, usage.for_each_items)
        self.state_bytes += usage.state_bytes
        self.add_shared_usage(usage)

    def add_shared_usage(self, usage: Spending) -> None:
        """Add the part of `usage` that also counts against a run's ancestors."""
        self.started_workflows += usage.started_workflows
        add_meters(self.cost, usage.cost)

    def copy(self) -> Spending:
        return msgspec.structs.replace(self, cost=dict(self.cost))


class Overrun(msgspec.Struct, frozen=True):
    """The budget `limit`, which `spent` plus `requested` would exceed."""

    limit: str
    allowed: int
    spent: int
    requested: int
    meter: str = UNITS

    def build_error(self, subject: str, run_label: str, run_id: int | None) -> BudgetExceeded:
        """Build the error that refuses `subject`. `run_id` is `None` before the run exists."""
        advice = f" To continue, retry that run with a higher {self.limit}." if run_id else ""
        meter = "" if self.meter == UNITS else f' for "{self.meter}"'
        if self.limit == "max_for_each_items":
            detail = f"it has {self.requested:,} items"
        elif self.requested:
            detail = f"{self.spent:,} are spent and it needs {self.requested:,}"
        else:
            detail = f"{self.spent:,} are spent"
        error = BudgetExceeded(
            self.limit,
            f"{subject} would pass the {self.limit} of {run_label}, which is "
            f"{self.allowed:,}{meter}: {detail}.{advice}",
            str(run_id) if run_id else None,
        )
        error.shortfall = Shortfall(self.meter, self.spent, self.requested)
        return error


def is_refusal(failure: Failure | None) -> bool:
    """Return whether `failure` is a refusal by one of a run's budgets."""
    return failure is not None and failure.budget in BUDGET_NAMES


def find_overrun(budgets: Budgets, spent: Spending, requested: Spending) -> Overrun | None:
    """Return the first per-run budget that `requested` would exceed, or `None`."""
    if (
        requested.transitions
        and spent.transitions + requested.transitions > budgets.max_transitions
    ):
        return Overrun(
            "max_transitions", budgets.max_transitions, spent.transitions, requested.transitions
        )
    if requested.for_each_items > budgets.max_for_each_items:
        return Overrun(
            "max_for_each_items", budgets.max_for_each_items, 0, requested.for_each_items
        )
    if spent.state_bytes + requested.state_bytes > budgets.max_state_bytes:
        return Overrun(
            "max_state_bytes", budgets.max_state_bytes, spent.state_bytes, requested.state_bytes
        )
    return None


def find_shared_overrun(budgets: Budgets, spent: Spending, requested: Spending) -> Overrun | None:
    """Return the first budget shared with descendants that `requested` would exceed.

    A meter that a charge has overdrawn refuses all work, even work that costs 0 in that meter.
    """
    started, max_started = requested.started_workflows, budgets.max_started_workflows
    if started and spent.started_workflows + started > max_started:
        return Overrun("max_started_workflows", max_started, spent.started_workflows, started)
    for meter, allowed in budgets.meters.items():
        used, cost = spent.cost.get(meter, 0), requested.cost.get(meter, 0)
        if used + cost > allowed:
            return Overrun("max_cost_units", allowed, used, cost, meter)
    return None


def validate_cost_meters(budgets: Budgets, task: str, cost: Meters, run_label: str) -> None:
    """Raise `InvalidValue` if a plain-number cost budget would ignore the `cost` of a job."""
    limit = budgets.max_cost_units
    # A task that declares and charges only other meters has the default cost of 1 unit.
    if isinstance(limit, int) and cost.get(UNITS) == 1 and len(cost) > 1:
        meters = ", ".join(f'"{meter}": ...' for meter in cost if meter != UNITS)
        raise InvalidValue(
            f'The max_cost_units={limit} of {run_label} limits the meter "{UNITS}", but '
            f'"{task}" has its cost in other meters. Name the meter to limit: '
            f'max_cost_units={{{meters}}}, or {{"{UNITS}": {limit}}} to count only attempts.'
        )


def build_budget_report(budgets: Budgets, spent: Spending) -> dict[str, dict[str, Any]]:
    """Build the public `budget` dict of a run."""
    limit = budgets.max_cost_units
    cost = (
        {meter: spent.cost.get(meter, 0) for meter in limit}
        if isinstance(limit, dict)
        else spent.cost.get(UNITS, 0)
    )
    return {
        "limits": msgspec.to_builtins(msgspec.structs.asdict(budgets)),
        "usage": {
            "transitions": spent.transitions,
            "for_each_items": spent.for_each_items,
            "state_bytes": spent.state_bytes,
            "cost_units": cost,
            "started_workflows": spent.started_workflows,
        },
    }


def _parse_budget(name: str, value: Any, owner: str) -> Any:
    label = f"{owner}: {name}"
    if name == "max_state_bytes":
        return parse_size(value, label)
    if name == "max_cost_units" and value is None:
        return None
    if name == "max_cost_units" and isinstance(value, Mapping):
        return {
            validate_meter(meter, label): validate_integer(amount, f'{label} for "{meter}"')
            for meter, amount in value.items()
        }
    return validate_integer(value, label)
