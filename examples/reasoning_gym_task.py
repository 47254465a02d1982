"""Any task of the reasoning-gym package, judged by that task's own verifier.

pip install reasoning-gym
python examples/reasoning_gym_task.py chain_sum 512 > gym.jsonl
megatron-rl train grpo rl.prompts=gym.jsonl rl.rewards=examples/reasoning_gym_task.py:verified save=runs/gym
"""

import argparse
import functools
import json
import re

import reasoning_gym

INSTRUCTION = "Put your final answer between <answer> and </answer>."


def rows(task, count, seed=0):
    """The verifier needs a problem's whole entry, which travels as JSON text in a column."""
    for entry in reasoning_gym.create_dataset(task, size=count, seed=seed):
        yield {"prompt": f"{entry['question']}\n{INSTRUCTION}", "data_source": task, "entry": json.dumps(entry)}


@functools.cache
def verifier(task):
    return reasoning_gym.get_score_answer_fn(task)


def verified(completion, data_source, entry):
    answers = re.findall(r"<answer>(.*?)</answer>", completion, re.DOTALL)
    return verifier(data_source)((answers[-1] if answers else completion).strip(), json.loads(entry))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Print a task's prompts as JSON lines.")
    parser.add_argument("task")
    parser.add_argument("count", type=int)
    parser.add_argument("--seed", type=int, default=0, help="problem i has seed + i, so start held-out ones past count")
    for row in rows(**vars(parser.parse_args())):
        print(json.dumps(row))
