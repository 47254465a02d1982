"""An agent on the openai package, with a tool and streaming. Only `episode` knows of training."""

import json

from openai import AsyncOpenAI, DefaultAsyncHttpxClient

HTTP = DefaultAsyncHttpxClient(trust_env=False)  # shared, since making one is slow
NUMBERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds two numbers.", "parameters": NUMBERS}}]


async def agent(client, messages):
    for _ in range(4):
        async with client.chat.completions.stream(model="policy", messages=messages, tools=TOOLS) as stream:
            await stream.until_done()
            message = stream.current_completion_snapshot.choices[0].message
        if not message.tool_calls:
            return
        messages.append(message)
        for call in message.tool_calls:
            numbers = json.loads(call.function.arguments).values()
            total = sum(numbers) if all(isinstance(number, int) for number in numbers) else "Give whole numbers."
            messages.append({"role": "tool", "tool_call_id": call.id, "content": str(total)})


async def episode(chat):
    client = AsyncOpenAI(base_url=chat.base_url, api_key=chat.api_key, http_client=HTTP)
    await agent(client, [{"role": "user", "content": chat.prompt.content}])
