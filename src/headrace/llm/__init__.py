"""HTTP clients that admit and charge each request of the OpenAI and Anthropic SDKs."""

from headrace.domain.errors import format_missing_extra

try:
    from headrace.llm.clients import create_async_client, create_client
    from headrace.llm.errors import OutputTruncated, UnboundedCall
except ModuleNotFoundError as error:
    error.add_note(format_missing_extra("headrace.llm", "llm", error))
    raise

__all__ = ["OutputTruncated", "UnboundedCall", "create_async_client", "create_client"]
