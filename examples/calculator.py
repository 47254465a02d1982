"""A rollout of two turns: the model writes a sum, a tool works it out, and the model answers.

    megatron-rl train quickstart rl.rollout=examples/calculator.py:rollout save=runs/calculator

The tool's tokens carry no loss. Ids are only ever appended, so the ids that are trained are those that were drawn.
"""

import re


def calculate(text):
    found = re.search(r"(\d{1,9})\s*\+\s*(\d{1,9})", text)
    return str(int(found[1]) + int(found[2])) if found else "0"


def extend(sample, tokens, logprobs=None):
    sample["tokens"] += tokens
    sample["loss_mask"] += [int(logprobs is not None)] * len(tokens)
    sample["sampling_logprobs"] += logprobs or [0.0] * len(tokens)


def rollout(prompts, sample, tokenizer):
    samples = [{"tokens": [], "loss_mask": [], "sampling_logprobs": []} for _ in prompts]
    for one, prompt, call in zip(samples, prompts, sample([prompt.tokens for prompt in prompts]), strict=True):
        extend(one, prompt.tokens)
        extend(one, call.tokens, call.logprobs)
        result = calculate(tokenizer.decode(call.tokens))
        # ChatML, as SmolLM2 and Qwen use it. Write your own model's turn here.
        turn = f"\n<|im_start|>user\nCalculator: {result}<|im_end|>\n<|im_start|>assistant\n"
        extend(one, tokenizer.encode(turn if tokenizer.chat_template else result, add_special_tokens=False))
    for one, answer in zip(samples, sample([one["tokens"] for one in samples]), strict=True):
        extend(one, answer.tokens, answer.logprobs)
    return samples
