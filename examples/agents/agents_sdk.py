"""Trains the agent in adder.py, which is on the OpenAI Agents SDK and uses that SDK's default client."""

from contextlib import suppress
from contextvars import ContextVar

import agents
from adder import solve
from openai import AsyncOpenAI, DefaultAsyncHttpxClient

agents.set_default_openai_api("chat_completions")  # The endpoint doesn't serve the Responses API.
agents.set_tracing_disabled(True)  # Or each run would be sent to OpenAI.
CHAT = ContextVar("chat")


async def add_key(request):  # All episodes share the default client, so each request gets its own episode's key.
    request.headers["x-api-key"] = CHAT.get().api_key


HTTP = DefaultAsyncHttpxClient(trust_env=False, event_hooks={"request": [add_key]})


async def episode(chat):
    CHAT.set(chat)
    agents.set_default_openai_client(AsyncOpenAI(base_url=chat.base_url, api_key="unused", http_client=HTTP))
    with suppress(agents.MaxTurnsExceeded, agents.ModelBehaviorError):  # The rewards judge the model's own mistakes.
        await solve(chat.prompt.content)
