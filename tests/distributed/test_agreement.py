"""Ranks that were given different batches."""

import pytest
import torch
from support.ranks import new_engine, on_ranks

from megatron_rl import InputError

FIRST = {"tokens": [1, 2, 3], "loss_mask": [0, 0, 1], "sampling_logprobs": [0, -1, -2], "reward": 1.0, "group": "a"}
SECOND = FIRST | {"tokens": [1, 2, 4], "reward": 0.0}


def with_own_batch(model, batches, **options):
    engine = new_engine(model, **options)
    try:
        return engine.forward_backward(batches[torch.distributed.get_rank()], ["ppo", "kl"])["loss"]
    except InputError as error:
        return str(error)


@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"tokens": [1, 2, 5]}, "differ in tokens"),
        ({"loss_mask": [0, 1, 1]}, "differ in loss_mask"),
        ({"loss_mask": [0, 0, 0.5]}, "differ in loss_mask"),
        ({"reward": -1.0}, "differ in advantages"),
        ({"sampling_logprobs": [0, -1, -2.01]}, "differ in old_logprobs"),
        ({"teacher_prompt_tokens": [4]}, "differ in teacher_prompt_tokens"),
        ({"tokens": [1, 2, 99]}, "holds the id 99"),
        ({"group": "b"}, "no other sample is in its group"),
    ],
    ids=str,
)
def test_all_ranks_refuse_and_name_the_field(models, change, named, tp):
    batches = [[FIRST, SECOND], [FIRST | change, SECOND]]
    messages = on_ranks(2, with_own_batch, models["llama"], batches, tensor_model_parallel_size=tp)
    assert all(named in message for message in messages)


def test_a_pass_that_only_one_rank_would_run_is_refused(models):
    batches = [[FIRST, SECOND], [sample | {"reference_logprobs": [0, -1, -1]} for sample in (FIRST, SECOND)]]
    assert all("differ in reference_logprobs" in text for text in on_ranks(2, with_own_batch, models["llama"], batches))


def test_differences_that_change_no_gradient_pass(models):
    """Junk under the mask, rounding, other names for the same groups, and fields that nothing reads."""
    change = {"sampling_logprobs": [9, 9, -2 - 2**-22], "group": "b", "note": 3}
    first, second = on_ranks(2, with_own_batch, models["llama"], [[FIRST, SECOND], [FIRST | change, SECOND | change]])
    assert isinstance(first, float)
    assert first == second
