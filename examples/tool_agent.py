"""An agent with a calculator: the model may write a sum, the tool works it out, and the model goes on.

    megatron-rl train quickstart rl.episode=examples/tool_agent.py:episode save=runs/agent

Each episode runs at its own pace. Only the model's turns are trained, with the ids that were drawn.
"""

import re

SUM = re.compile(r"(\d{1,9})\s*\+\s*(\d{1,9})")
MOST_CALLS = 2


async def calculator(first, second):
    """A real tool would await a sandbox or a search here, while the other episodes go on."""
    return int(first) + int(second)


async def episode(chat):
    reply = await chat.reply()
    for _ in range(MOST_CALLS):
        call = SUM.search(reply.text)
        if call is None:
            break
        chat.add_tool(await calculator(*call.groups()), name="calculator")
        reply = await chat.reply()
