"""Two Learners, each with its own adapters and optimizer, over one frozen base."""

from dataclasses import replace

import pytest
import torch
from support.oracle import make_samples
from support.parity import OVERLAPPED, RECOMPUTED
from support.ranks import layout, on_ranks, use_layout

from megatron_rl import Objective
from megatron_rl.learner.learner import Learner
from megatron_rl.learner.lora.plan import LoraOptions
from megatron_rl.learner.plan import ModelPlan
from megatron_rl.models.arguments import Arguments
from megatron_rl.schedule.batching.planner import PassOptions

ADAPTERS = {
    "small": (LoraOptions(rank=2, targets=["q_proj", "down_proj"]), {"lr": 1e-2}),
    "large": (LoraOptions(rank=4), {"lr": 3e-2, "adam_beta1": 0.5, "seed": 7}),
}


def train(model, samples, names, options, folder):
    """Take three updates of two passes each. The Learners take turns at every pass, update, save and load."""
    arguments = Arguments(hf_model=model, bf16=False, make_vocab_size_divisible_by=4, adam_eps=1e-3, **options)
    base = ModelPlan.resolve(arguments)
    base.initialize()
    policy = base.build_policy(PassOptions(micro_batch_size=2, vocab_size=base.vocab_size))
    learners = {}
    for name in names:
        lora, settings = ADAPTERS[name]
        learners[name] = Learner(ModelPlan.resolve(replace(arguments, **settings), lora=lora), policy)

    objective = Objective({"cross_entropy": {}, "kl": {}})
    seen = {name: [] for name in names}
    for update in range(3):
        for part in (samples[:3], samples[3:]):
            for learner in learners.values():
                step = learner.runner.step(learner.runner.read(part), objective)
                with learner.optimizer.accumulating():
                    step.run()
        for name, learner in learners.items():
            seen[name].append(learner.gradients())
        for name, learner in learners.items():
            seen[name].append(learner.step())
        if update == 1:
            for name, learner in learners.items():
                learner.save(folder / name)
    for name, learner in learners.items():
        seen[name].append(learner.runner.logprobs(samples))
    for name, learner in learners.items():
        learner.load(folder / name)
    for name, learner in learners.items():
        assert learner.version == 2
        seen[name].append(learner.runner.logprobs(samples))

    frozen = [{p.data_ptr() for p in one.model.parameters() if not p.requires_grad} for one in learners.values()]
    assert frozen[0] and frozen[0] == frozen[-1]
    return seen


def together_and_alone(model, samples, options, folder):
    use_layout(options)
    together = train(model, samples, list(ADAPTERS), options, folder / "together")
    alone = {name: train(model, samples, [name], options, folder / "alone")[name] for name in ADAPTERS}
    return together, alone


@pytest.mark.parametrize(
    "shape",
    [
        pytest.param(layout(tp=2, sequence_parallel=True, **RECOMPUTED), id="tp2"),
        pytest.param(layout(dp=2, **OVERLAPPED), id="dp2"),
    ],
)
def test_interleaved_adapters_train_as_each_does_alone(models, tmp_path, shape):
    model = models["qwen3"]
    samples = [{"tokens": sample["tokens"]} for sample in make_samples(model)]
    for together, alone in on_ranks(shape[0], together_and_alone, model, samples, shape[1], tmp_path):
        torch.testing.assert_close(together, alone, atol=0, rtol=0)
        small, large = (torch.cat(together[name][-2]) for name in ADAPTERS)
        assert not torch.allclose(small, large, atol=1e-2)
        assert not torch.allclose(small, torch.cat(together["small"][-1]), atol=1e-4)  # The third update counted.
