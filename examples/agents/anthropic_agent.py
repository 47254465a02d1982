"""An agent on the anthropic package. Its client blocks, so it gets a thread. Only `episode` knows of training."""

import asyncio

from anthropic import Anthropic, DefaultHttpxClient, beta_tool

HTTP = DefaultHttpxClient(trust_env=False)  # shared, since making one is slow


@beta_tool
def add(a: int, b: int) -> str:
    """Adds two numbers."""
    return str(a + b)


def agent(client, question):
    messages = [{"role": "user", "content": question}]
    client.beta.messages.tool_runner(
        model="policy", max_tokens=1024, messages=messages, tools=[add], max_iterations=4
    ).until_done()


async def episode(chat):
    client = Anthropic(base_url=chat.base_url, api_key=chat.api_key, http_client=HTTP)
    await asyncio.to_thread(agent, client, chat.prompt.content)
