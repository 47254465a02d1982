"""What the head costs inside the schedule."""

import pytest
import torch
from support.ranks import new_engine, on_ranks, recorded_collectives
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megatron_rl import Objective


class Watch(TorchDispatchMode):
    """Records the operations that touch the vocabulary's axis, and those that would make a GPU's host wait."""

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
    """Run the loss hook and its backward, detached from the layers below."""
    engine = new_engine(None, chunk_size=8, tensor_model_parallel_size=2, **SMALL, **options)
    batch = engine._runner.read([{"tokens": list(range(25)), "advantages": 1.0}])
    step = engine._runner.step(batch, Objective(losses), on_policy=True)
    hidden, loss_func = step.forward_step_func(step.data_iterator, engine._policy.chunks[0])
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
        teachers_states = [("_allgather_base_.default", 24 * 8)] * ("teacher" in options)  # once a micro-batch
        assert forward == teachers_states + [("allreduce_.default", 8 * 2 * numbers)] * 3
        assert backward == [("allreduce_.default", 24 * 8)]
        assert syncs == []
