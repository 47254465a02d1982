"""An agent on the OpenAI Agents SDK, with the SDK's defaults. It knows nothing of megatron_rl."""

from agents import Agent, Runner, function_tool


@function_tool
def add(a: int, b: int) -> int:
    """Adds two numbers."""
    return a + b


AGENT = Agent(name="Adder", instructions="Use the tool for sums.", model="gpt-5", tools=[add])


async def solve(question):
    return (await Runner.run(AGENT, question, max_turns=4)).final_output
