"""A stand-in for OpenAI and Anthropic on loopback, for tests and demos that use the real SDKs."""

from headrace.llm.fake_provider.records import BilledCall, Prompt, Reply
from headrace.llm.fake_provider.server import FakeProvider

__all__ = ["BilledCall", "FakeProvider", "Prompt", "Reply"]
