"""Runs a pydantic-ai agent in a workflow, with each model request and tool call as a step."""

from headrace.domain.errors import format_missing_extra

try:
    from headrace.pydantic_ai.durability import HeadraceDurability
except ModuleNotFoundError as error:
    error.add_note(format_missing_extra("headrace.pydantic_ai", "pydantic-ai", error))
    raise

__all__ = ["HeadraceDurability"]
