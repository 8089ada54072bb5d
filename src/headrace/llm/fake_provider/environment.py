"""The environment variables that direct the SDKs to a fake provider."""

from headrace.llm.fake_provider.server import FakeProvider


def build_sdk_environment(provider: FakeProvider) -> dict[str, str]:
    return {
        "OPENAI_BASE_URL": provider.openai_url,
        "OPENAI_API_KEY": "fake",
        "OPENAI_AGENTS_DISABLE_TRACING": "1",  # Traces ignore the base URL.
        "ANTHROPIC_BASE_URL": provider.anthropic_url,
        "ANTHROPIC_API_KEY": "fake",
    }
