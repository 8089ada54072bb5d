"""One way to call each API through its official SDK, sync or async, streamed or not."""

import inspect
from operator import attrgetter

import anthropic
import openai

from headrace.llm import create_async_client, create_client

MODELS = {"chat": "gpt-4o", "responses": "gpt-4o", "messages": "claude-haiku-4-5"}
METHODS = {"chat": "chat.completions.create", "responses": "responses.create"}


class ModelCaller:
    """Build it with a `FakeProvider`. `options` go to `create_client`."""

    def __init__(self, provider, api="chat", is_async=True, stream=False, **options):
        self.api, self.is_async, self.stream = api, is_async, stream
        self.events = []  # Of the last stream, as far as it was read.
        http_client = (create_async_client if is_async else create_client)(**options)
        if api == "messages":
            sdk_type = anthropic.AsyncAnthropic if is_async else anthropic.Anthropic
            url = provider.anthropic_url
        else:
            sdk_type, url = openai.AsyncOpenAI if is_async else openai.OpenAI, provider.openai_url
        self.sdk = sdk_type(base_url=url, api_key="secret-key", http_client=http_client)

    async def call_model(self, text="secret prompt", max_tokens=100, **parameters):
        """With a sync SDK, this never suspends."""
        prompt_name = "input" if self.api == "responses" else "messages"
        maximum = {"max_output_tokens" if self.api == "responses" else "max_tokens": max_tokens}
        defaults = {"model": MODELS[self.api], prompt_name: [{"role": "user", "content": text}]}
        create = attrgetter(METHODS.get(self.api, "messages.create"))(self.sdk)
        arguments = defaults | (maximum if max_tokens else {}) | parameters
        response = create(stream=self.stream, timeout=20, **arguments)
        response = await response if inspect.isawaitable(response) else response
        self.events = []
        if self.stream and self.is_async:
            async for event in response:
                self.events.append(event)
        elif self.stream:
            for event in response:
                self.events.append(event)
        return response

    def build_task_function(self, function):
        """Return the coroutine function `function` as a function of the SDK's kind."""

        async def run_async():
            await function()

        def run_sync():
            next(function().__await__(), None)

        return run_async if self.is_async else run_sync
