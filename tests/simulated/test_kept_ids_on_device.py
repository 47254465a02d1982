"""Kept ids and the sampler's top-k on the CUDA branches: gradients in bf16, host waits, and sampling."""

import pytest
import torch
from support import oracle
from support.device import on_device
from support.device.ledger import LEDGER
from support.rounding import distances, expected_in

from megatron_rl import Engine

# None of these clips, so that bf16's rounding can't switch a token's gradient off.
KEPT_ROWS = {"importance_sampling": {}, "score_centered": {"importance_weights": False}}
WHOLE_TOO = KEPT_ROWS | {"entropy": {}}


def sample_and_score(engine):
    samples = engine.sample([[5, 17, 9], [7]], max_new_tokens=2, top_p=0.5, top_logprobs=3, stop_ids=[])
    for sample, trained in zip(samples, engine.forward(samples), strict=True):
        assert 1 < len(sample["kept_ids"][-1]) < oracle.VOCAB
        torch.testing.assert_close(trained, torch.tensor(sample["sampling_logprobs"]), atol=0.05, rtol=0)


def train(path, samples):
    from support.device import patches

    engine, gradients = Engine(path, tensor_model_parallel_size=2, chunk_size=3, lr=0.0), []
    for losses in (KEPT_ROWS, WHOLE_TOO):
        engine.forward_backward(samples, losses)
        gradients.append(engine.gradients())
        engine.optim_step()
    sample_and_score(engine)
    patches.skip_the_interpreter()
    waits = []
    for losses in (KEPT_ROWS, WHOLE_TOO):
        one, two = (LEDGER.count(lambda n=n, of=losses: engine.evaluate(samples * n, of)) for n in (1, 2))
        waits.append((two - one).waits)
        one, two = (LEDGER.count(lambda n=n, of=losses: engine.forward_backward(samples * n, of)) for n in (1, 2))
        waits.append((two - one).waits)
    return gradients, waits


@pytest.mark.slow
def test_gradients_at_tp_2_and_no_wait_in_a_micro_batch(model):
    path = model("dense")
    samples = oracle.with_kept_ids(oracle.make_samples(path, (9, 14)), path)
    (gradients, waits), _ = on_device(2, train, path, samples)
    assert not any(waits)
    for losses, found in zip((KEPT_ROWS, WHOLE_TOO), gradients, strict=True):
        _, wanted, tolerance = expected_in(torch.bfloat16, path, samples, losses)
        assert max(distances(found, wanted).values()) <= tolerance


def through_two_stages(path):
    sample_and_score(Engine(path, pipeline_model_parallel_size=2))


@pytest.mark.slow
def test_the_last_stage_tells_the_first_what_it_kept(model):
    on_device(2, through_two_stages, model("dense"))
