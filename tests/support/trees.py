"""Samples that share prefixes."""

import functools

import torch

from support import oracle

SYSTEM, FIRST, SECOND = [3, 1, 4, 1, 5, 9], [2, 6, 5, 3, 5, 8, 9, 7, 9, 3, 2], [30, 8, 4, 6, 26, 4, 33]
TURN = [11, 12, 13, 14, 15]
# A system prompt, two groups' prompts, then branching turns; twins; a beginning of another; and a stranger.
FOREST = (
    (*SYSTEM, *FIRST, 20, 21, 22),
    (*SYSTEM, *SECOND, 7),
    (*SYSTEM, *FIRST, *TURN, 1, 2, 3, 4),
    (36, 35, 34, 33, 32),
    (*SYSTEM, *FIRST, *TURN, 5, 6),
    (*SYSTEM, *SECOND, 8, 9, 10, 11, 12, 13),
    (*SYSTEM, *FIRST, *TURN),
    (*SYSTEM, *FIRST, 20, 21, 22),
    (*SYSTEM, *FIRST, 23),
    (*SYSTEM, *SECOND, 8, 9, 0),
    (*SYSTEM, *FIRST, *TURN, 5, 7, 9),
    (*SYSTEM, *SECOND, 14, 15),
)


@functools.cache
def samples_of(folder, sequences=FOREST):
    """Shared tokens carry losses too, with another mask and other advantages in each sample."""
    model, generator, samples = oracle.load(folder), torch.Generator().manual_seed(0), []
    for tokens in map(list, sequences):
        mask = (torch.rand(len(tokens), generator=generator) < 0.5) & (torch.arange(len(tokens)) > 0)
        mask[-1] = True
        true = oracle.logprobs(model, tokens).detach()
        sample = {"tokens": tokens, "loss_mask": mask.int().tolist()}
        for name, spread in {"sampling": 0.9, "old": 0.3, "reference": 0.5, "teacher": 0.5}.items():
            noisy = true + spread * torch.randn(len(tokens), generator=generator)
            sample[f"{name}_logprobs"] = noisy.clamp(max=-0.01).float().tolist()
        samples.append(sample | {"advantages": torch.randn(len(tokens), generator=generator).tolist()})
    return samples


def assert_shared(results):
    for metrics, _ in results:
        assert metrics["tokens/computed"] < 0.8 * metrics["tokens/given"]
