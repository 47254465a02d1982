"""Trains on an environment of verifiers, by its id. Run this file to print its tasks, as rows for rl.prompts."""

import json

import verifiers.v1 as vf

# By default verifiers runs the agent in a cloud sandbox. The harness "null" is a plain chat loop, which runs no code.
AGENT = {"harness": {"id": "null"}, "runtime": {"type": "subprocess"}}
CONFIG = vf.resolve_env_config({"taskset": {"id": "running_sum"}, "agent": AGENT})
TASKS = list(vf.load_environment(CONFIG).taskset)


async def episode(chat):
    # verifiers reads a key only from a variable, which all episodes would share. So ours goes in a header.
    client = vf.EvalClientConfig(base_url=chat.base_url, api_key_var="UNUSED", headers={"x-api-key": chat.api_key})
    env = vf.load_environment(CONFIG)
    async with env.serving():
        result = await env.run_episode(TASKS[chat.prompt.columns["task"]], vf.ModelContext("policy", client))
    if not result.ok:
        raise RuntimeError([*result.errors, *(error for trace in result.traces for error in trace.errors)])
    chat.reward = sum(trace.reward for trace in result.traces)


if __name__ == "__main__":
    for number, task in enumerate(TASKS):
        print(json.dumps({"prompt": task.data.prompt_text, "task": number}))
