"""Plain HTTP requests to a chat's endpoint, and what a scripted Qwen3 says in them."""

import asyncio

import httpx

THOUGHT = "<think>\nHm.\n</think>\n\n"
CALL = '<tool_call>\n{"name": "forecast", "arguments": {"city": "Rome", "days": 2}}\n</tool_call>'


async def post(chat, path="/chat/completions", *, method="POST", headers=None, content=None, **body):
    headers = {"authorization": f"Bearer {chat.api_key}"} | (headers or {})
    async with httpx.AsyncClient(
        verify=False, timeout=60
    ) as client:  # Loading certificates would take most of the time.
        return await client.request(method, chat.base_url + path, headers=headers, content=content, json=body or None)


async def ask(chat, messages, **options):
    response = await post(chat, messages=messages, **options)
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["message"]


def result_of(message, content="warm"):
    return {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": content}


async def until(condition):
    while not condition():
        await asyncio.sleep(0.002)
