"""The sharded sampler on the simulated device: its Triton kernel, its launches and its memory."""

import pytest
import torch
from support.device import on_device
from support.device.ledger import LEDGER

from megatron_rl import Engine

PROMPTS = [[5, 17, 9, 3] * 5, [7, 2]]


def with_the_real_kernel(path):
    from megatron_rl.attention import paged_triton

    paged_triton.attend = paged_triton.interpreted
    engine, drawn = Engine(path, fp16=True), []
    counts = LEDGER.count(lambda: drawn.extend(engine.sample(PROMPTS, num_samples=2, max_new_tokens=3, stop_ids=[])))
    launches = sum(n for where, n in counts.launches.items() if where.startswith("triton @"))
    return drawn, engine.forward(drawn), launches


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sinks", "latent"])
def test_the_triton_kernel_draws_with_the_trainers_log_probs(model, kind):
    [(drawn, scored, launches)] = on_device(1, with_the_real_kernel, model(kind))
    assert launches >= 2 * 3  # It was not replaced by torch's.
    for sample, logprobs in zip(drawn, scored, strict=True):
        torch.testing.assert_close(torch.tensor(sample["sampling_logprobs"]), logprobs.cpu(), atol=5e-3, rtol=0)


def launches_of_a_step(path):
    engine = Engine(path)

    def count(steps):
        return LEDGER.count(lambda: engine.sample(PROMPTS, num_samples=3, max_new_tokens=steps, stop_ids=[]))

    count(1)
    return (count(3) - count(2)).launches


def launches_of_a_layer(two_layers, four_layers):
    return {where: n / 2 for where, n in (launches_of_a_step(four_layers) - launches_of_a_step(two_layers)).items()}


def test_a_dense_layer_takes_one_attention_call_and_at_most_22_launches(model):
    [launches] = on_device(1, launches_of_a_layer, model("dense"), model("deep"), with_te=True)
    assert [n for where, n in launches.items() if "paged attention" in where] == [1]
    assert sum(launches.values()) <= 22, launches


def peaks_of_sampling(path):
    """Return the bytes that sampling adds at its peak, and afterwards, in each case."""
    engine = Engine(path)

    def sample(prompts=PROMPTS, **options):
        before = LEDGER.live_bytes
        LEDGER.reset_peak()
        drawn = engine.sample(prompts, temperature=0, **options)
        return LEDGER.peak_bytes - before, LEDGER.live_bytes - before, drawn

    stop_ids = [sample["tokens"][-1] for sample in sample(max_new_tokens=3, stop_ids=[])[2]]
    found = {limit: sample(max_new_tokens=limit, stop_ids=stop_ids)[:2] for limit in (3, 16384)}
    many = {"prompts": [[first, *PROMPTS[0]] * 3 for first in range(24)], "max_new_tokens": 2, "batch_size": 1}
    found["roomy"] = sample(**many, stop_ids=[])[:2]
    LEDGER.capacity = LEDGER.live_bytes + found["roomy"][0] // 2
    found["tight"] = sample(**many, stop_ids=[])[:2]
    return found


def test_memory_follows_the_tokens_stays_within_what_is_free_and_is_free_again_afterwards(model):
    [found] = on_device(1, peaks_of_sampling, model("dense"))
    assert found[16384] == found[3]
    assert found["tight"][0] <= found["roomy"][0] // 2
    assert found[3][1] == found["tight"][1] == 0
