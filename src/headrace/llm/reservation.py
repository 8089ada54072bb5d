"""Decides what a model call reserves, and how far its maximum output must be lowered. No I/O."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Final

from headrace.domain.errors import BudgetExceeded, HeadraceError, QuotaExceeded
from headrace.domain.permits import MICRODOLLARS
from headrace.domain.validation import format_value
from headrace.llm.errors import OutputTruncated, UnboundedCall
from headrace.llm.pricing import (
    INPUT_TOKENS,
    OUTPUT_TOKENS,
    TOKENS,
    ModelPricing,
    UsageCounts,
)
from headrace.tasks.permits import MeterCeiling, QuotaWait

DEFAULT_MAX_OUTPUT_TOKENS: Final = 4096
BYTES_PER_TOKEN: Final = 4  # In typical text. The bound assumes 1.


@dataclass(frozen=True, kw_only=True)
class CallBounds:
    """Upper bounds on the usage of one request."""

    model: str = ""
    input_tokens: int = 0  # Of the input in the request. No token is shorter than a byte of UTF-8.
    max_output_tokens: int | None = None  # As the caller set it.
    min_output_tokens: int = 1  # The lowest maximum that the provider accepts.
    output_count: int = 1  # How many outputs of that size: `n`, or 0 for embeddings.
    hidden_input: str | None = None  # The parameter that refers to input outside the request.
    context_count: int = 1  # How often hidden input can fill the context window.
    unbounded_feature: str | None = None  # What leaves its cost with no upper bound.
    # The usage keys under which input or output may be billed at a higher price.
    input_kinds: Sequence[tuple[str, ...]] = ()
    output_kinds: tuple[str, ...] = ()
    fees: UsageCounts = field(default_factory=dict)  # Such as {"web_searches": 3}.
    variant: Mapping[str, str] | None = None  # See `ModelPricing.compute_microdollars`.


@dataclass(frozen=True)
class Reservation:
    cost: dict[str, int]
    max_output_tokens: int | None = None  # What to send instead of the caller's value, if any.
    truncation_error: HeadraceError | None = None  # To raise if the reply reaches that maximum.


def plan_reservation(
    bounds: CallBounds,
    pricing: ModelPricing | None,
    ceilings: Mapping[str, MeterCeiling],
    default_max_output_tokens: int = DEFAULT_MAX_OUTPUT_TOKENS,
) -> Reservation:
    """Fit the call under `ceilings`. Raises `UnboundedCall`.

    If even its minimum does not fit, the cost exceeds a ceiling, so that the permit is refused.
    """
    if not (bounds.input_tokens or bounds.output_count or bounds.unbounded_feature):
        return Reservation({})  # The endpoint is free.
    if _has_money_limit(ceilings):
        _require_price_bound(bounds, pricing)
    costs = _compute_linear_costs(bounds, pricing)
    maximum = bounds.max_output_tokens or max(default_max_output_tokens, bounds.min_output_tokens)
    minimum = min(bounds.min_output_tokens, maximum)
    error: HeadraceError | None = None
    for meter in costs.keys() & ceilings.keys():
        costs[meter] = _relax_for_rate(meter, costs[meter], ceilings[meter], bounds, maximum)
    for meter, (fixed, per_token) in costs.items():
        if not per_token or not (ceiling := ceilings.get(meter)):
            continue
        affordable = max((ceiling.amount - fixed) // per_token, minimum)
        if affordable < maximum:
            maximum, error = affordable, _build_truncation_error(ceiling, affordable)
        elif bounds.max_output_tokens is None and error is None:
            error = OutputTruncated(
                f"The reply was cut off at default_max_output_tokens={maximum}, which applies "
                "under a limit when a request sets no maximum output. Set one in the request, or "
                "increase default_max_output_tokens."
            )
    cost = {meter: math.ceil(fixed + rate * maximum) for meter, (fixed, rate) in costs.items()}
    return Reservation(cost, maximum if error else None, error)


def _has_money_limit(ceilings: Mapping[str, MeterCeiling]) -> bool:
    """Raises `UnboundedCall` for a limit on money that model calls would not count against."""
    if "cents" in ceilings and MICRODOLLARS not in ceilings:
        raise UnboundedCall(
            'This job has a limit on "cents", but model calls are charged in "microdollars", so '
            'it would cap nothing. Add a limit on "microdollars": a cent is 10,000.'
        )
    return MICRODOLLARS in ceilings


def _require_price_bound(bounds: CallBounds, pricing: ModelPricing | None) -> None:
    model = format_value(bounds.model)
    if bounds.unbounded_feature:
        raise UnboundedCall(
            f"The cost of {bounds.unbounded_feature} has no known upper bound, so it cannot run "
            f'under a limit on "{MICRODOLLARS}". Remove it, or send this request with another '
            "client, inside current_job().acquire_limits(cost_units=...)."
        )
    if pricing is None:
        raise UnboundedCall(
            f'The model {model} has no known price, so a limit on "{MICRODOLLARS}" cannot be '
            f'enforced. Upgrade genai-prices, or pass prices={{{model}: {{"input_mtok": ..., '
            '"output_mtok": ...}}, in dollars for a million tokens.'
        )
    if bounds.hidden_input and pricing.context_window is None:
        raise UnboundedCall(
            f"A request with {bounds.hidden_input} reserves the context window, which is unknown "
            f'for the model {model}. Add "context_window" to its entry in prices=.'
        )


def _compute_linear_costs(
    bounds: CallBounds, pricing: ModelPricing | None
) -> dict[str, tuple[Fraction, Fraction]]:
    """Return each meter's cost with no output, and for each token of the maximum output."""
    input_tokens, output_count = bounds.input_tokens, Fraction(bounds.output_count)
    if bounds.hidden_input and pricing and pricing.context_window:
        input_tokens = pricing.context_window * bounds.context_count
    costs = {
        INPUT_TOKENS: (Fraction(input_tokens), Fraction(0)),
        OUTPUT_TOKENS: (Fraction(0), output_count),
        TOKENS: (Fraction(input_tokens), output_count),
    }
    if pricing:
        fixed, with_output = (
            max(
                pricing.compute_microdollars(
                    dict.fromkeys((INPUT_TOKENS, *kinds), input_tokens)
                    | dict.fromkeys((OUTPUT_TOKENS, *bounds.output_kinds), output_tokens)
                    | dict(bounds.fees),
                    variant,
                )
                for kinds in ((), *bounds.input_kinds)
                for variant in ((None, bounds.variant) if bounds.variant else (None,))
            )
            for output_tokens in (0, bounds.output_count)
        )
        costs[MICRODOLLARS] = (fixed, with_output - fixed)
    return costs


def _relax_for_rate(
    meter: str,
    cost: tuple[Fraction, Fraction],
    ceiling: MeterCeiling,
    bounds: CallBounds,
    maximum: int,
) -> tuple[Fraction, Fraction]:
    """Let a prompt whose bound does not fit in a token rate reserve at least half of that instead.

    Otherwise prompts of a quarter of the size that the provider accepts would be refused.
    """
    fixed, per_token = cost
    is_rate = not isinstance(ceiling.error, BudgetExceeded | QuotaExceeded)
    if not is_rate or meter == MICRODOLLARS:
        return cost
    estimate = Fraction(bounds.input_tokens // BYTES_PER_TOKEN)
    share = max(estimate, Fraction(ceiling.amount // 2), ceiling.amount - per_token * maximum)
    return min(fixed, share), per_token


def _build_truncation_error(ceiling: MeterCeiling, maximum: int) -> HeadraceError:
    if ceiling.is_awaited:  # The next attempt finds the quota spent, and waits for credit too.
        return QuotaWait(0)
    refusal = ceiling.error
    message = f"The reply was cut off at {maximum:,} output tokens, the most allowed. {refusal}"
    if not isinstance(refusal, BudgetExceeded | QuotaExceeded):
        return OutputTruncated(message)
    error = copy.copy(refusal)
    error.message = message
    return error
