"""The hooks on a user's own model and loop, and what the head costs there."""

import sys
from pathlib import Path

import oracle
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import assert_matches, expected, make_samples
from ranks import layout, new_engine, on_ranks, recorded_collectives, use_layout
from test_parity import ALL_TERMS
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megatron_rl import Hooks, InputError
from megatron_rl.schedule.plan import plan_micro_batches

EXAMPLES = Path(__file__).parent.parent / "examples"
sys.path.append(str(EXAMPLES))


def through_the_schedule(engine, step, **changes):
    from megatron.core.pipeline_parallel import get_forward_backward_func

    with engine._optimizer.accumulating():
        return get_forward_backward_func()(**step.schedule_arguments | changes)


def own_logprobs(model, batch):
    """Megatron's own cross-entropy gives the log-probs."""
    output = model(batch.input_ids, batch.position_ids, None, labels=batch.targets())
    return -output if model.module.post_process else output


def with_hooks(model, samples, losses, hook_options, fixed_shapes, **options):
    engine = new_engine(model, **options)
    chunks = engine._optimizer.chunks
    chunks[0].config.variable_seq_lengths = not fixed_shapes
    step = Hooks(chunks, micro_batch_size=3, vocab_size=engine.vocab_size, **hook_options).step(
        samples, losses, num_microbatches=4
    )
    through_the_schedule(engine, step)
    return step.metrics(), engine.gradients()


@pytest.mark.parametrize("hook_options", [{}, {"packing": True}, {"fused": False}, {"one_pass": False}], ids=str)
@pytest.mark.parametrize(
    "shape", [layout(tp=2, pp=2, sequence_parallel=True), layout(pp=2, cp=2, num_layers_per_virtual_pipeline_stage=1)]
)
def test_every_kind_of_head_with_fixed_pipeline_shapes(models, shape, hook_options):
    samples = make_samples(models["qwen3"])
    results = on_ranks(shape[0], with_hooks, models["qwen3"], samples, ALL_TERMS, hook_options, True, **shape[1])
    assert_matches(results, expected(models["qwen3"], samples, ALL_TERMS))


def test_a_model_that_returns_logprobs(models):
    samples, (size, options) = make_samples(models["wide"]), layout(tp=2, pp=2)
    results = on_ranks(size, with_hooks, models["wide"], samples, "ppo", {"forward": own_logprobs}, False, **options)
    metrics, gradients = expected(models["wide"], samples, {"ppo": {}}, vocab=48)
    del metrics["entropy"]
    assert_matches(results, (metrics, gradients))


def with_changed_logits(model, samples):
    engine = new_engine(model)
    core = engine._optimizer.chunks[0].module
    core.register_forward_hook(lambda module, args, logits: logits / 0.7)
    result = engine.forward_backward(samples, ALL_TERMS), engine.gradients()
    core.register_forward_hook(lambda module, args, logits: 30 * (logits / 30).tanh())
    with pytest.raises(InputError, match="fused=False"):
        engine.forward(samples)
    return result


def test_logit_scaling_is_followed_and_soft_capping_refused(models):
    samples = make_samples(models["llama"])
    assert_matches(
        on_ranks(1, with_changed_logits, models["llama"], samples),
        expected(models["llama"], samples, ALL_TERMS, temperature=0.7),
    )


def rescaled(model, samples):
    engine = new_engine(model)
    step = engine._hooks.step(samples, "cross_entropy")

    def forward_step(iterator, model):
        output, loss_func = step.forward_step_func(iterator, model)
        return output, lambda tensor: (lambda loss, report: (loss * 2, report))(*loss_func(tensor))

    with pytest.raises(RuntimeError) as error:
        through_the_schedule(engine, step, forward_step_func=forward_step)
    return str(error.value)


@pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU the check ends the process")
def test_rescaling_the_loss_behind_the_one_pass_head_is_an_error(models):
    assert "one_pass=False" in on_ranks(1, rescaled, models["llama"], make_samples(models["llama"]))[0]


class Watch(TorchDispatchMode):
    """Notes what touches the vocabulary's axis, and what would make a GPU's host wait."""

    def __init__(self, vocab):
        super().__init__()
        self.vocab, self.rows, self.product_rows, self.syncs = vocab, 0, 0, []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        tensors = [t for t in tree_leaves((args, result)) if torch.is_tensor(t)]
        self.rows = max([self.rows, *(n for t in tensors if t.shape[-1:] == (self.vocab,) for n in t.shape[:-1])])
        if "mm" in op.__name__ and any(self.vocab in t.shape for t in tensors):
            left, right = [t for t in args if torch.is_tensor(t)][-2:]
            self.product_rows += left.shape[0] * left.shape[1] * right.shape[1] // (self.vocab * 8)
        if op.__name__.startswith(("_local_scalar_dense", "nonzero", "masked_select", "unique")):
            self.syncs.append(op.__name__)
        return result


SMALL = {"num_layers": 1, "hidden_size": 8, "ffn_hidden_size": 16, "num_attention_heads": 2, "vocab_size": 2048}
SMALL |= {"normalization": "RMSNorm", "swiglu": True, "add_bias_linear": False, "position_embedding_type": "rope"}


def cost(count, losses, **options):
    engine = new_engine(None, chunk_size=16, micro_batch_size=100, **SMALL, **options)
    sample = {"tokens": list(range(41)), "loss_mask": [0] * 21 + [1] * 20, "advantages": 1.0}
    samples, saved = [sample] * count + [sample | {"advantages": 0.0}], []

    def note(tensor):
        saved.append(tensor.numel() * (2048 in tensor.shape))
        return tensor

    with Watch(2048) as watch, torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        engine.forward_backward(samples, losses, on_policy=True)
    return watch.rows, sum(saved), watch.product_rows


@pytest.mark.parametrize(
    ("losses", "options", "products", "idle_products"),
    [
        ("ppo", {}, 3, 1),
        (["ppo", "entropy"], {}, 3, 3),
        ("gspo", {}, 4, 1),
        ("distill", {"teacher": {"kind": "ema"}}, 4, 4),
    ],
)
def test_logits_are_never_held_whole_nor_computed_without_need(losses, options, products, idle_products):
    few, many = (on_ranks(1, cost, count, losses, **options)[0] for count in (4, 40))
    assert few[0] == many[0] == 16
    assert few[1] == many[1] <= 2048 * 8
    assert [few[2], many[2]] == [20 * (products * count + idle_products) for count in (4, 40)]


def head_alone(losses, **options):
    """The loss hook and its backward, cut off from the layers below."""
    engine = new_engine(None, chunk_size=8, tensor_model_parallel_size=2, **SMALL, **options)
    step = engine._hooks.step(
        [{"tokens": list(range(25)), "advantages": 1.0}], losses, teacher=engine._teacher, on_policy=True
    )
    hidden, loss_func = step.forward_step_func(step.data_iterator, engine._optimizer.chunks[0])
    with recorded_collectives() as forward, Watch(1024) as watch:
        loss, _ = loss_func(hidden)
    with recorded_collectives() as backward, watch:
        torch.autograd.grad(loss, hidden)
    return forward, backward, watch.syncs


@pytest.mark.parametrize(
    ("losses", "options", "numbers"),
    [(["ppo", "entropy"], {}, 4), ("gspo", {}, 4), ("distill", {"teacher": {"kind": "ema"}}, 310)],
)
def test_one_collective_a_chunk_and_no_host_synchronisation(losses, options, numbers):
    for forward, backward, syncs in on_ranks(2, head_alone, losses, **options):
        assert forward == [("allreduce_.default", 8 * 2 * numbers)] * 3
        assert backward == [("allreduce_.default", 24 * 8)]
        assert syncs == []


@given(
    st.lists(st.integers(1, 60), max_size=30),
    st.integers(1, 4),
    st.integers(1, 3),
    st.sampled_from(["padded", "count", "budget"]),
)
def test_plans_hold_each_sample_once_within_their_limits(lengths, dp, multiple, mode):
    options = {"packing": mode != "padded", "max_tokens": 50 if mode == "budget" else None}
    plan = plan_micro_batches(dict(enumerate(lengths)), dp_size=dp, micro_batch_size=3, multiple_of=multiple, **options)
    bins = [indices for share in plan for indices in share]
    assert sorted(index for indices in bins for index in indices) == list(range(len(lengths)))
    assert [len(share) for share in plan] == [len(plan[0])] * dp
    assert len(plan[0]) % multiple == 0 < len(plan[0])
    sizes = [sum(lengths[index] for index in indices) for indices in bins]
    assert all(
        (size <= 50 or len(b) == 1) if mode == "budget" else len(b) <= 3 for size, b in zip(sizes, bins, strict=True)
    )
    loads = [sum(lengths[index] for indices in share for index in indices) for share in plan]
    assert max(loads) - min(loads) <= max(sizes)


def example(name):
    use_layout({f"{name}_parallel_size": 2})
    return __import__(name).train()


def test_the_plain_loop_example_learns():
    rewards = on_ranks(2, example, "plain_loop")[0]
    assert rewards[0] < 0.3
    assert rewards[-1] > 0.8


def test_the_flow_example_learns():
    rewards = on_ranks(2, example, "flow")[0]
    assert sum(rewards[-5:]) / 5 > sum(rewards[:5]) / 5 + 0.7


def dpo_example(model, samples, **options):
    import dpo

    engine = new_engine(model, lr=1e-2, **options)
    reference = [torch.tensor(s["reference_logprobs"]) * torch.tensor(s["loss_mask"]) for s in samples]
    first = engine.forward_backward_custom(samples, dpo.dpo_loss(reference)), engine.gradients()
    return first, dpo.train(engine, samples, 3)


def test_the_dpo_example_has_the_exact_gradient(models):
    samples, model, (size, options) = (
        make_samples(models["llama"])[:6],
        oracle.load(models["llama"]),
        layout(pp=2, cp=2),
    )
    gains = [
        (
            (oracle.logprobs(model, s["tokens"]) - torch.tensor(s["reference_logprobs"])) * torch.tensor(s["loss_mask"])
        ).sum()
        for s in samples
    ]
    margins = 0.1 * (torch.stack(gains[::2]) - torch.stack(gains[1::2]))
    loss = torch.log1p(torch.exp(-margins)).mean()
    loss.backward()
    first, history = on_ranks(size, dpo_example, models["llama"], samples, **options)[0]
    assert_matches([first], ({"loss": loss.item(), "margin": margins.mean().item()}, oracle.named(model)))
    assert history[-1]["margin"] > history[0]["margin"] == 0
