"""The simulated device must notice faults that a plain CPU lets pass."""

import types
from unittest import mock

import numpy as np
import torch
from support.device import on_device
from support.device.ledger import LEDGER
from support.device_models import rollout

from megatron_rl import Engine
from megatron_rl.attention import kernels, kv_cache
from megatron_rl.distributed import ranks
from megatron_rl.head import chunk, draw
from megatron_rl.objectives import metrics
from megatron_rl.schedule import loss_hook, scores


def planted(path):
    """Return, for each planted fault, what the device noticed: faults, and waits beyond the usual ones."""
    engine = Engine(path, micro_batch_size=4)
    score, in_one_call = chunk.Head.score, kernels.in_one_call
    host = types.SimpleNamespace(device=lambda: torch.device("cpu"))

    def train():
        engine.forward_backward(rollout(1), "ppo")

    def sample():
        engine.sample([[5, 17, 9]], num_samples=2, max_new_tokens=2, stop_ids=[])

    def forward():
        engine.forward(rollout(1))

    def unmoved(tensor):
        return tensor

    def score_with_item(head, rows, logits):
        logits["student"].sum().item()
        return score(head, rows, logits)

    def draw_with_host_generator(logits_NW, *arguments):
        torch.empty_like(logits_NW).uniform_(generator=torch.Generator())
        return draw.draw(logits_NW, *arguments)

    def misaligned(query, *arguments):
        return in_one_call(torch.nn.functional.pad(query, (1, 0))[..., 1:], *arguments)

    faults = {
        "loss fields on the host": (mock.patch.object(loss_hook, "to_device", unmoved), train),
        "bounds on the host": (mock.patch.object(kernels, "to_device", unmoved), train),
        "temperatures on the host": (mock.patch.object(draw, "to_device", unmoved), sample),
        "cache on the host": (mock.patch.object(kv_cache, "ranks", host), sample),
        "numpy": (mock.patch.object(metrics, "quantile", lambda values, q, *_: np.quantile(values.numpy(), q)), train),
        "all-reduce of a host tensor": (mock.patch.object(scores, "ranks", host), forward),
        "item": (mock.patch.object(chunk.Head, "score", score_with_item), train),
        "blocking copy": (mock.patch.object(loss_hook, "to_device", lambda tensor: tensor.to(ranks.device())), train),
        "generator": (mock.patch("megatron_rl.decoding.decoder.draw", draw_with_host_generator), sample),
        "misaligned rows": (mock.patch.object(kernels, "in_one_call", misaligned), train),
    }
    noticed = {}
    for name, (patch, work) in faults.items():
        work()
        usual = LEDGER.count(work)
        with patch, LEDGER.expecting_faults() as found:
            waits = (LEDGER.count(work) - usual).waits
        noticed[name] = " ".join([*found, *waits])
    return noticed


def test_each_is_noticed(model):
    [noticed] = on_device(1, planted, model("dense"))
    wanted = {
        "loss fields on the host": "host and device tensors",
        "bounds on the host": "_flash_attention_forward: host and device tensors",
        "temperatures on the host": "host and device tensors",
        "cache on the host": "index_copy_: host and device tensors",
        "numpy": "numpy() of a device tensor",
        "all-reduce of a host tensor": "NCCL allreduce_: a host tensor",
        "item": "_local_scalar_dense",
        "blocking copy": "a blocking copy to the device",
        "generator": "a host generator",
        "misaligned rows": "not aligned",
    }
    for name, text in wanted.items():
        assert text in noticed[name], name


def stale_fp8_copies(path):
    from megatron.core.transformer import MegatronModule

    engine = Engine(path, lr=1e-2, fp8="hybrid")

    def update_and_sample(patch):
        engine.forward_backward(rollout(1), "ppo")
        engine.optim_step()
        with patch, LEDGER.expecting_faults() as found:
            engine.sample([[5, 17, 9]], max_new_tokens=2, stop_ids=[])
        return len(found)

    without_refresh = mock.patch.object(MegatronModule, "set_is_first_microbatch")
    return update_and_sample(mock.MagicMock()), update_and_sample(without_refresh)


def test_the_sampler_refreshes_fp8_weights_and_the_device_would_notice_if_not(model):
    [(as_it_is, without_refresh)] = on_device(1, stale_fp8_copies, model("dense"), with_te=True)
    assert as_it_is == 0 < without_refresh
