"""An agent on the OpenAI Agents SDK. Only `episode` knows of training."""

from contextlib import suppress

from agents import Agent, MaxTurnsExceeded, ModelBehaviorError, OpenAIProvider, RunConfig, Runner, function_tool
from openai import AsyncOpenAI, DefaultAsyncHttpxClient


@function_tool
def add(a: int, b: int) -> int:
    """Adds two numbers."""
    return a + b


AGENT = Agent(name="Adder", instructions="Use the tool for sums.", tools=[add])
HTTP = DefaultAsyncHttpxClient(trust_env=False)  # shared, since making one is slow


async def episode(chat):
    client = AsyncOpenAI(base_url=chat.base_url, api_key=chat.api_key, http_client=HTTP)
    # By default the SDK speaks the Responses API, and sends traces of each run to OpenAI.
    provider = OpenAIProvider(openai_client=client, use_responses=False)
    config = RunConfig(model="policy", model_provider=provider, tracing_disabled=True)
    with suppress(MaxTurnsExceeded, ModelBehaviorError):  # The rewards judge the model's own mistakes.
        await Runner.run(AGENT, chat.prompt.content, run_config=config, max_turns=4)
