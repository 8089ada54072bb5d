"""Looks up a model's prices, and converts its usage to meters."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal, InvalidOperation
from fractions import Fraction
from typing import Final

from genai_prices import Usage
from genai_prices.data_snapshot import get_snapshot
from genai_prices.types import ClauseEquals, ModelInfo, ModelPrice

from headrace.domain.errors import InvalidValue
from headrace.domain.permits import MICRODOLLARS
from headrace.domain.validation import format_value, suggest_name, validate_integer
from headrace.tasks.charges import Amount

INPUT_TOKENS: Final = "input_tokens"
OUTPUT_TOKENS: Final = "output_tokens"
TOKENS: Final = "tokens"

CONTEXT_WINDOW: Final = "context_window"
PRICE_KEYS: Final = (
    "input_mtok",
    "output_mtok",
    "cache_read_mtok",
    "cache_write_mtok",
    "cache_write_1h_mtok",
    "input_audio_mtok",
    "output_audio_mtok",
    "web_searches_kcount",
    "storage_searches_kcount",
)

# By model name, in dollars: {"my-model": {"input_mtok": 0.5, "output_mtok": 2}}.
type Prices = Mapping[str, Mapping[str, float | Decimal | str] | ModelPrice]
# Counts by the usage keys of genai-prices, in which `input_tokens` includes cached tokens.
type UsageCounts = Mapping[str, int]


@dataclass(frozen=True)
class ModelPricing:
    model: ModelInfo
    context_window: int | None

    def compute_microdollars(
        self, usage: UsageCounts, variant: Mapping[str, str] | None = None
    ) -> Fraction:
        """`variant` selects other prices than the standard ones: {"service_tier": "priority"}."""
        prices = self.model.get_prices(datetime.now(UTC), variant)
        return Fraction(prices.calc_price(Usage(**usage))["total_price"]) * 1_000_000


class PriceList:
    """The prices of genai-prices, overridden by `prices`. Raises `InvalidValue`."""

    def __init__(self, prices: Prices | None = None) -> None:
        if not isinstance(prices, Mapping | None):
            raise InvalidValue(f"prices must be a dict by model name, not {format_value(prices)}.")
        self._overrides = {
            name: _parse_model(name, entry) for name, entry in (prices or {}).items()
        }
        get_snapshot()  # Load the data now, so that no request blocks an event loop for it.

    def find_pricing(self, model: str, api_url: str | None = None) -> ModelPricing | None:
        """Return `None` if `model` has no known price."""
        listed = _find_listed_model(model, api_url)
        listed_window = listed.context_window if listed else None
        if override := self._overrides.get(model):
            return ModelPricing(override, override.context_window or listed_window)
        return ModelPricing(listed, listed_window) if listed else None


def compute_meters(
    usage: UsageCounts, pricing: ModelPricing | None, variant: Mapping[str, str] | None = None
) -> dict[str, Amount]:
    """Return what to charge for `usage`. Without `pricing`, it omits microdollars."""
    input_tokens, output_tokens = usage.get(INPUT_TOKENS, 0), usage.get(OUTPUT_TOKENS, 0)
    meters: dict[str, Amount] = {
        INPUT_TOKENS: input_tokens,
        OUTPUT_TOKENS: output_tokens,
        TOKENS: input_tokens + output_tokens,
    }
    if pricing:
        meters[MICRODOLLARS] = pricing.compute_microdollars(usage, variant)
    return meters


def _find_listed_model(model: str, api_url: str | None) -> ModelInfo | None:
    snapshot = get_snapshot()
    try:
        provider_ids: list[str | None] = [snapshot.find_provider(None, None, api_url).id]
    except LookupError:  # A proxy's URL names no provider, so the model's name decides.
        provider_ids = [None, "openai"]  # No pattern matches the names of its embedding models.
    for provider_id in provider_ids:
        with suppress(LookupError):
            return snapshot.find_provider_model(model, None, provider_id, None)[1]
    return None


def _parse_model(name: str, entry: Mapping[str, object] | ModelPrice) -> ModelInfo:
    label = f"prices[{format_value(name)}]"
    if isinstance(entry, ModelPrice):
        return ModelInfo(name, ClauseEquals(name), prices=entry)
    if not isinstance(entry, Mapping):
        raise InvalidValue(
            f'{label} must be such as {{"input_mtok": 0.5, "output_mtok": 2}}, in dollars for a '
            f"million tokens, not {format_value(entry)}."
        )
    amounts = {key: _parse_price(label, key, entry[key]) for key in entry if key != CONTEXT_WINDOW}
    if missing := [key for key in PRICE_KEYS[:2] if key not in amounts]:
        raise InvalidValue(f'{label} has no "{missing[0]}". Set it to 0 if those tokens are free.')
    if "cache_write_1h_mtok" in amounts and "cache_write_mtok" not in amounts:
        raise InvalidValue(f'{label} has "cache_write_1h_mtok", so it needs "cache_write_mtok".')
    window = entry.get(CONTEXT_WINDOW)
    return ModelInfo(
        name,
        ClauseEquals(name),
        context_window=(
            None
            if window is None
            else validate_integer(window, f"The context_window of {label}", 1)
        ),
        prices=ModelPrice(**amounts),
    )


def _parse_price(label: str, key: str, value: object) -> Decimal:
    if key not in PRICE_KEYS:
        hint = suggest_name(key, [*PRICE_KEYS, CONTEXT_WINDOW])
        raise InvalidValue(
            f"{label} has the unknown key {format_value(key)}."
            + (hint or f" The keys are {', '.join(PRICE_KEYS)} and {CONTEXT_WINDOW}.")
        )
    with suppress(InvalidOperation):
        if (price := Decimal(str(value))).is_finite() and price >= 0:
            return price
    raise InvalidValue(
        f'The "{key}" of {label} must be a number of at least 0, not {format_value(value)}.'
    )
