"""The options that the HTTP clients and the pydantic-ai capability share."""

from dataclasses import dataclass, field

from headrace.domain.errors import InvalidValue
from headrace.domain.validation import validate_integer, validate_name
from headrace.llm.pricing import PriceList, Prices
from headrace.llm.prompt_history import PromptHistory
from headrace.tasks.group_template import AnyOf


@dataclass(frozen=True)
class ClientSettings:
    groups: tuple[str, ...]
    price_list: PriceList
    default_max_output_tokens: int
    history: PromptHistory = field(default_factory=PromptHistory)


def parse_settings(group: object, prices: Prices | None, default_maximum: int) -> ClientSettings:
    if isinstance(group, AnyOf):
        raise InvalidValue(
            "The concurrency_group of a client cannot be AnyOf, because a client has one key. "
            "Create a client for each key, and select one by current_job().groups."
        )
    return ClientSettings(
        () if group is None else (validate_name(group, "The concurrency_group of a client"),),
        PriceList(prices),
        validate_integer(default_maximum, "default_max_output_tokens", 1),
    )
