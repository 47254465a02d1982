"""`Engine.sample`: prompts to requests, and their completions to samples that are ready for a reward."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from megatron_rl.base.errors import require
from megatron_rl.types.samples import as_numbers
from megatron_rl.types.sampling import Completion, SamplingRequest


def seed_of(*place: int) -> int:
    """Derive a request's seed from its place in the run, so that it doesn't depend on the rank that makes it."""
    return int(np.random.SeedSequence(place).generate_state(1)[0]) >> 1


def requests_for(
    prompts: Iterable[object], like: SamplingRequest, count: int, seed: Sequence[int]
) -> list[SamplingRequest]:
    """Make `count` requests for each prompt, each with a seed of its own."""
    require(count >= 1, f"num_samples: must be at least 1, got {count}.")
    requests: list[SamplingRequest] = []
    for number, prompt in enumerate(prompts):
        require(not isinstance(prompt, str), f"sample: prompt {number} is text. Give a list of token ids for each.")
        ids = as_numbers(prompt, "tokens", f"sample: prompt {number}")
        require(ids.ndim == 1, f"sample: prompt {number} is no list of ids. Give one list for each prompt.")
        for _ in range(count):
            requests.append(replace(like, tokens=ids.tolist(), seed=seed_of(*seed, len(requests))))
    return requests


def what_is_asked(requests: Sequence[SamplingRequest]) -> dict[str, Tensor]:
    """Turn requests into the columns on which all ranks must agree."""
    return {
        "prompts": torch.tensor([token for one in requests for token in (*one.tokens, -1)], dtype=torch.long),
        "seed or max_new_tokens": torch.tensor([(one.seed, one.max_new_tokens) for one in requests], dtype=torch.long),
    }


def check_requests(requests: Sequence[SamplingRequest], vocab_size: int, most_positions: int | None) -> None:
    for request in requests:
        require(
            most_positions is None or len(request.tokens) + request.max_new_tokens - 1 <= most_positions,
            f"sample: a prompt and max_new_tokens pass the model's {most_positions} positions. Shorten one.",
        )
        require(
            request.top_logprobs <= vocab_size,
            f"top_logprobs: {request.top_logprobs} is more than the vocabulary's {vocab_size} ids. Lower it.",
        )
        require(request.tokens, "sample: a prompt is empty. Give it a token at least.")
        require(
            min(request.tokens) >= 0 and max(request.tokens) < vocab_size,
            f"sample: a prompt has an id outside the vocabulary of {vocab_size}. Use this model's tokenizer.",
        )


def distribution_fields(prompt: Sequence[int], completion: Completion) -> dict[str, object]:
    """Make a sample's fields for the kept ids and the top-k that a completion has, as lists with an entry a token."""
    drawn: dict[str, Sequence[object] | None] = {
        "kept_ids": completion.kept_ids and [ids.tolist() for ids in completion.kept_ids],
        "sampling_topk_ids": completion.topk_ids,
        "sampling_topk_logprobs": completion.topk_logprobs,
    }
    return {name: [*([] for _ in prompt), *rows] for name, rows in drawn.items() if rows}


def as_fields(prompt: Sequence[int], completion: Completion) -> dict[str, object]:
    """Make the sample in which a completion is trained. Its ids are exactly those that were drawn."""
    routes = {} if completion.routed_experts is None else {"routed_experts": completion.routed_experts}
    return routes | {
        "tokens": [*prompt, *completion.tokens],
        "loss_mask": [0] * len(prompt) + [1] * len(completion.tokens),
        "sampling_logprobs": [0.0] * len(prompt) + completion.logprobs,
        "truncated": completion.truncated,
    }
