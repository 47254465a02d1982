"""The gradients of the CUDA branches in bf16, over real collectives, against the oracle."""

import pytest
import torch
from support import oracle
from support.device import on_device
from support.parity import OVERLAPPED
from support.rounding import LOSSES

from benchmarks.gpu_check.parity import CASES, error_of, gradients_of, samples_for
from megatron_rl import Engine
from megatron_rl.base import compat

CP = {"context_parallel_size": 2, "share_prefixes": False}
QUICK = ["packed rows", "sinks, shared", "sinks, padded"]


def assert_right(model, results):
    for gradients in results:
        error, tolerance = error_of(model, gradients)
        assert error <= tolerance


@pytest.mark.parametrize(
    ("name", "with_te"),
    [
        pytest.param(name, with_te, marks=() if name in QUICK and not with_te else pytest.mark.slow)
        for name in CASES
        for with_te in (False, True)
    ],
)
def test_on_one_rank(model, name, with_te):
    kind, options = CASES[name]
    assert_right(model(kind), on_device(1, gradients_of, model(kind), with_te=with_te, **options))


@pytest.mark.parametrize(
    ("kind", "options", "with_te"),
    [
        ("sinks", CP, True),
        ("dense", CP, False),
        pytest.param("window", CP | {"packing": False}, True, marks=pytest.mark.slow),
        pytest.param("gemma", CP, True, marks=pytest.mark.slow),
        pytest.param("dense", CP, True, marks=pytest.mark.slow),
        pytest.param("sinks", {"tensor_model_parallel_size": 2}, False, marks=pytest.mark.slow),
        pytest.param("dense", {"pipeline_model_parallel_size": 2}, False, marks=pytest.mark.slow),
        pytest.param("moe", {"expert_model_parallel_size": 2, **OVERLAPPED}, True, marks=pytest.mark.slow),
    ],
)
def test_on_two_ranks(model, kind, options, with_te):
    assert_right(model(kind), on_device(2, gradients_of, model(kind), with_te=with_te, **options))


@pytest.mark.skipif(compat.megatron_minor() < 21, reason="needs megatron-core 0.21")
@pytest.mark.slow
@pytest.mark.parametrize("with_te", [False, True])
def test_a_hybrid_model(model, with_te):
    assert_right(model("nemotron"), on_device(1, gradients_of, model("nemotron"), with_te=with_te))


def with_the_addmm_of_torch_2_9(model):
    from support.device import kernels
    from support.device.ledger import LEDGER

    kernels.CUDA_ONLY[torch.ops.aten.addmm.dtype_out] = kernels.addmm_of_torch_2_9
    gradients = gradients_of(model)
    assert any(where.startswith("mm @ megatron_rl.base.compat") for where in LEDGER.counts.launches)
    return gradients


def test_where_addmm_refuses_a_float32_total(model):
    assert_right(model("dense"), on_device(1, with_the_addmm_of_torch_2_9, model("dense")))


def in_two_passes(model, **options):
    """Return the gradients, whether each weight's went straight to `main_grad`, and the second pass's extra bytes."""
    from support.device.ledger import LEDGER

    from megatron_rl import Objective

    engine = Engine(model, micro_batch_size=1, **options)
    samples, peaks = samples_for(model), []
    tokens = sum(sum(sample["loss_mask"]) for sample in samples)
    losses = {name: options | {"weight": options.get("weight", 1) / tokens} for name, options in LOSSES.items()}
    for half in (samples[: len(samples) // 2], samples[len(samples) // 2 :]):
        LEDGER.reset_peak()
        engine.forward_backward(half, Objective(losses, aggregation="token-sum"))
        peaks.append(LEDGER.peak_bytes)
    layers = engine._policy.unwrapped_chunks()[0].decoder
    fused = {weight.grad_added_to_main_grad for weight in layers.parameters() if weight.ndim == 2}
    return engine.gradients(), fused, peaks[1] / peaks[0]


@pytest.mark.parametrize("options", [{}, {"fp8": "hybrid"}], ids=["bf16", "fp8"])
def test_a_second_pass_takes_no_more_memory_and_needs_no_apex(model, options):
    [(gradients, fused, growth)] = on_device(1, in_two_passes, model("dense"), with_te=True, **options)
    assert_right(model("dense"), [gradients])
    assert fused == {True}
    # Under fp8 the first pass's gradients come back from the host in pieces, of which so small a model has one.
    assert growth < (2 if options else 1.02)


def updated_weights(model, folder, **options):
    from support.device import patches
    from support.device.ledger import LEDGER

    patches.skip_the_interpreter()
    options |= {"lr": 1e-2, "adam_eps": 1e-3, "clip_grad": 0.5, "weight_decay": 0.1}
    engine = Engine(model, **options)
    for step in range(3):
        engine.forward_backward(samples_for(model)[:4], LOSSES)
        engine.optim_step()
        if step == 0:
            held = LEDGER.live_bytes
        if step == 1:
            engine.save_state(folder / "state")
            engine = Engine(model, **options)
            engine.load_state(folder / "state")
    engine.export(folder / "export")
    return held


def test_an_offloaded_optimizer_makes_the_same_updates_across_a_checkpoint(model, tmp_path):
    held, updates = {}, {}
    before = oracle.load(model("dense"), torch.bfloat16).float().state_dict()
    for offloads in (True, False):
        folder = tmp_path / str(offloads)
        [held[offloads]] = on_device(1, updated_weights, model("dense"), folder, optimizer_cpu_offload=offloads)
        after = oracle.load(folder / "export").state_dict()
        updates[offloads] = torch.cat([(after[name] - before[name]).flatten() for name in before])
    assert (updates[True] - updates[False]).norm() < 0.01 * updates[False].norm()
    assert held[True] / held[False] == pytest.approx(6 / 18, abs=0.02)  # bytes a parameter


def test_in_float32_it_follows_adam_or_is_refused(model, tmp_path):
    arguments = (2, updated_weights, model("dense"), tmp_path)
    if not compat.offloads_float32_weights():
        with pytest.raises(AssertionError, match="with float32 weights it needs megatron-core 0.21"):
            on_device(*arguments, optimizer_cpu_offload=True, bf16=False)
        return
    on_device(*arguments, optimizer_cpu_offload=True, bf16=False)
    reference = oracle.load(model("dense"))
    groups = [[p for p in reference.parameters() if p.ndim == ndim] for ndim in (2, 1)]
    adam = torch.optim.AdamW(
        [{"params": groups[0]}, {"params": groups[1], "weight_decay": 0}], 1e-2, eps=1e-3, weight_decay=0.1
    )
    for _ in range(3):
        oracle.expected(reference, samples_for(model("dense"))[:4], LOSSES)
        torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.5)
        adam.step()
    torch.testing.assert_close(oracle.load(tmp_path / "export").state_dict(), reference.state_dict(), atol=1e-5, rtol=0)
