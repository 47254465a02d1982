"""Transformer Engine's layers and optimizer against the oracle: in float32 on a CPU, and in bf16 on a GPU."""

import functools
from unittest import mock

import pytest
import torch
from support import oracle
from support.parity import EP2, OVERLAPPED, RECOMPUTED, VIRTUAL, train
from support.ranks import layout, new_engine, on_ranks, use_layout
from support.rounding import LOSSES, samples_without_ties
from support.te import close_te_worlds, on_te_ranks
from support.te.parity import DTYPE, Expected, check, options_for
from support.trees import assert_shared, samples_of

from megatron_rl import Hooks
from megatron_rl.base import compat
from megatron_rl.distributed import ranks
from megatron_rl.weights.torch_dist import stored_shapes

pytestmark = pytest.mark.slow

GROUPED = {"moe_grouped_gemm": True}
SP = {"sequence_parallel": True}


@pytest.fixture(scope="module", autouse=True)
def _close_te_worlds():
    yield
    close_te_worlds()


@pytest.mark.parametrize("packing", [False, True], ids=["padded", "packed"])
@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3"])
def test_dense_models(models, name, packing):
    check(models[name], layout(), packing=packing)


@pytest.mark.parametrize("name", ["gpt2", "mixtral", "qwen2_moe", "glm4_moe", "deepseek_v3", "qwen3_5", "mistral"])
def test_other_families(models, name):
    check(models[name], layout(tp=2, **SP, **GROUPED))


def test_gated_delta_net_recomputes_selectively(models):
    selective = {"recompute_granularity": "selective", "recompute_modules": ["gdn"]}
    check(models["qwen3_next"], layout(tp=2, **SP, **GROUPED), packing=False, **selective)


def saved(model, folder, **options):
    new_engine(model, **options).save_state(folder)
    return stored_shapes(folder)


@pytest.mark.skipif(compat.megatron_minor() < 21, reason="needs megatron-core 0.21")
def test_a_hybrid_model_has_the_gradients_and_checkpoint_keys_of_the_plain_layers(models, tmp_path):
    model, (size, options) = models["nemotron_h"], layout(tp=2, **GROUPED)
    check(model, (size, options))
    theirs = on_te_ranks(size, saved, model, tmp_path / "te", **options, transformer_impl="transformer_engine")[0]
    ours = on_ranks(size, saved, model, tmp_path / "local", **options)[0]
    assert ours == {key: shape for key, shape in theirs.items() if "_extra_state" not in key}


@pytest.mark.parametrize("packing", [False, True], ids=["padded", "packed"])
def test_sinks(models, packing):
    check(models["gpt_oss"], layout(tp=2, expert_tensor_parallel_size=1, **SP), packing=packing)


@pytest.mark.parametrize("name", ["cp2-packed", "tp2-cp2-sp-recomputed", "ep2-grouped"])
def test_shared_prefixes(models, name):
    model, (size, options) = LAYOUTS[name]
    samples, options = samples_of(models[model]), options | options_for(DTYPE) | {"micro_batch_size": 6}
    results = on_te_ranks(size, train, models[model], samples, LOSSES, **options)
    assert_shared(results)
    Expected(models[model], samples).assert_matches(results[0])


def sampled_and_scored(model, **options):
    engine = new_engine(model, **options)
    samples = engine.sample([[1, 2, 3, 4], [5]], max_new_tokens=5, num_samples=2)
    config = engine._policy.config
    return (
        [torch.tensor(one["sampling_logprobs"]) for one in samples],
        engine.forward(samples),
        config.attention_softmax_in_fp32,
    )


def test_the_sharded_sampler_and_a_speed_flag(models):
    options = layout(tp=2, **SP)[1] | options_for(DTYPE) | {"attention_softmax_in_fp32": False}
    drawn, scored, in_fp32 = on_te_ranks(2, sampled_and_scored, models["qwen3"], **options)[0]
    torch.testing.assert_close(drawn, scored, atol=1e-5 if torch.float32 == DTYPE else 5e-2, rtol=0)
    assert in_fp32 is False


LAYOUTS = {
    "cp2-packed": ("qwen2", layout(cp=2)),
    "cp2-padded": ("llama", layout(cp=2, packing=False)),
    "cp4-packed": ("qwen3", layout(cp=4)),
    "tp2": ("qwen2", layout(tp=2)),
    "tp2-pp2-sp-distributed": ("qwen3", layout(tp=2, pp=2, use_distributed_optimizer=True, **SP)),
    "pp2-dp2-virtual-overlapped": ("qwen3", layout(pp=2, dp=2, **VIRTUAL, **OVERLAPPED)),
    "tp2-cp2-sp-recomputed": ("qwen3", layout(tp=2, cp=2, **SP, **RECOMPUTED)),
    "tp2-cp2-sp-selective": ("qwen2", layout(tp=2, cp=2, recompute_granularity="selective", **SP)),
    "recomputed": ("llama", layout(**RECOMPUTED)),
    "moe-grouped": ("moe", layout(**GROUPED)),
    "ep2-grouped": ("moe", layout(dp=2, **EP2, **GROUPED)),
    "ep2-one-by-one": ("moe_unnormalized", layout(dp=2, moe_grouped_gemm=False, **EP2)),
    "ep2-grouped-recomputed-overlapped": ("moe", layout(dp=2, **EP2, **GROUPED, **RECOMPUTED, **OVERLAPPED)),
    "ep2-cp2-grouped": ("moe", layout(cp=2, **EP2, **GROUPED)),
    "ep2-folded-into-tp2": ("moe", layout(tp=2, expert_tensor_parallel_size=1, **SP, **EP2, **GROUPED)),
    "tp2-split-experts": ("moe", layout(tp=2, **SP, **GROUPED)),
    "tp2-whole-experts": ("moe", layout(tp=2, expert_tensor_parallel_size=1, **SP, **GROUPED)),
    "ep2-tp2-grouped": ("moe", layout(tp=2, dp=2, **SP, **EP2, **GROUPED)),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts(models, name):
    model, shape = LAYOUTS[name]
    check(models[model], shape)


@pytest.mark.parametrize("shape", [layout(), layout(tp=2, dp=2, **SP, **EP2)], ids=["one", "ep2-tp2"])
def test_the_balancing_loss(models, shape):
    check(models["moe"], shape, moe_router_load_balancing_type="seq_aux_loss", moe_aux_loss_coeff=0.5, **GROUPED)


@pytest.mark.parametrize("name", ["tp2-cp2-sp-recomputed", "ep2-grouped"])
def test_bf16(models, name):
    model, shape = LAYOUTS[name]
    check(models[model], shape, dtype=torch.bfloat16)


@pytest.mark.parametrize("shape", [layout(), layout(tp=2, pp=2, **SP)], ids=["one", "tp2-pp2-sp"])
def test_distillation_from_a_frozen_teacher(models, shape):
    check(models["qwen3"], shape, {"distill": {"support": "full", "alpha": 0.3}}, teacher=models["teacher"])


def fusions_in_a_step(model, samples, **options):
    """Whether each weight's gradient went straight to `main_grad`, whether tokens were permuted fused; the result."""
    from transformer_engine.pytorch import GroupedLinear, LayerNormLinear, Linear
    from transformer_engine.pytorch.triton import permutation

    weights = []

    def note(layer, _):
        if isinstance(layer, Linear | LayerNormLinear | GroupedLinear):
            weights.extend(weight for weight in layer.parameters() if weight.dim() == 2)

    with (
        torch.nn.modules.module.register_module_forward_pre_hook(note),
        mock.patch.object(permutation, "permute_with_mask_map", wraps=permutation.permute_with_mask_map) as permute,
    ):
        result = train(model, samples, LOSSES, **options)
    return {weight.grad_added_to_main_grad for weight in weights}, permute.called, result


@pytest.mark.parametrize("fused", [True, False], ids=["by-default", "turned-off"])
@pytest.mark.parametrize(
    ("name", "shape"),
    [("qwen3", layout()), ("qwen3", layout(dp=2, **OVERLAPPED)), ("moe", layout(dp=2, **EP2, **GROUPED, **OVERLAPPED))],
    ids=["tied", "tied-overlapped", "ep2-overlapped"],
)
def test_fusions(models, name, shape, fused):
    samples, options = samples_without_ties(models[name]), shape[1] | options_for(DTYPE)
    if not fused:
        options |= {"gradient_accumulation_fusion": False, "moe_permute_fusion": False}
    for accumulated, permuted, result in on_te_ranks(shape[0], fusions_in_a_step, models[name], samples, **options):
        assert accumulated == {fused}
        assert permuted == (fused and name == "moe")
        Expected(models[name], samples).assert_matches(result)


def test_bf16_alone_chooses_transformer_engine(models):
    samples = samples_without_ties(models["qwen3"])
    [(accumulated, _, result)] = on_te_ranks(1, fusions_in_a_step, models["qwen3"], samples, bf16=True)
    assert accumulated == {True}
    Expected(models["qwen3"], samples, dtype=torch.bfloat16).assert_matches(result)


def twice(model, samples, **options):
    engine = new_engine(model, **options)
    engine.forward_backward(samples, LOSSES)
    engine.forward(samples)
    return engine.forward_backward(samples, LOSSES), {name: total / 2 for name, total in engine.gradients().items()}


def test_a_second_backward_adds_to_the_first(models):
    """Transformer Engine overwrites `main_grad` in what it takes for a step's first micro-batch."""
    samples = samples_without_ties(models["qwen3"])
    [result] = on_te_ranks(1, twice, models["qwen3"], samples, **options_for(DTYPE))
    Expected(models["qwen3"], samples).assert_matches(result)


def test_experts_and_ranks_without_tokens(models):
    """The one sample has one input token."""
    samples, (size, options) = samples_without_ties(models["moe"])[:1], layout(dp=2, **EP2, **GROUPED, **OVERLAPPED)
    for result in on_te_ranks(size, train, models["moe"], samples, LOSSES, **options, **options_for(DTYPE)):
        Expected(models["moe"], samples).assert_matches(result)


ADAM = {"lr": 1e-2, "adam_eps": 1e-3, "weight_decay": 0.1, "clip_grad": 0.5}


def three_steps(model, samples, **options):
    from transformer_engine.pytorch.optimizers import FusedAdam

    engine, history = new_engine(model, **ADAM, **options), []
    with mock.patch.object(FusedAdam, "step", autospec=True, side_effect=FusedAdam.step) as fused_step:
        for _ in range(3):
            metrics = engine.forward_backward(samples, LOSSES)
            history.append((metrics, engine.gradients(), engine.optim_step()["grad_norm"]))
    assert fused_step.called
    trained = oracle.load(model)
    engine.copy_weights(trained.state_dict())
    return history, oracle.named(trained, lambda parameter: parameter)


@pytest.mark.parametrize("shape", [layout(), LAYOUTS["tp2-pp2-sp-distributed"][1], layout(dp=2, **OVERLAPPED)])
def test_fused_adam_follows_torchs_for_three_steps(models, shape):
    """Torch's Adam gets the Engine's gradients, once they are checked, so that bf16's noise doesn't add up."""
    folder, samples = models["qwen3"], samples_without_ties(models["qwen3"])
    history, weights = on_te_ranks(shape[0], three_steps, folder, samples, **shape[1], **options_for(DTYPE))[-1]
    model = oracle.load(folder, DTYPE).float()
    groups = [
        {"params": [p for p in model.parameters() if p.dim() == dims], "weight_decay": decay}
        for dims, decay in ((1, 0.0), (2, ADAM["weight_decay"]))
    ]
    adam = torch.optim.AdamW(groups, lr=ADAM["lr"], eps=ADAM["adam_eps"])
    for metrics, gradients, norm in history:
        Expected(model, samples).assert_matches((metrics, gradients))
        for name, parameter in model.named_parameters():
            parameter.grad = gradients[name]
        assert norm == pytest.approx(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item(), rel=1e-5)
        adam.step()
    wanted = oracle.named(model, lambda parameter: parameter)
    torch.testing.assert_close(weights, wanted, atol=1e-6, rtol=torch.finfo(DTYPE).eps)


def clipping_norm(model, samples, **options):
    engine = new_engine(model, **ADAM, **options)
    engine.forward_backward(samples, LOSSES)
    gradients = engine.gradients()
    return engine.optim_step()["grad_norm"], torch.nn.utils.get_total_norm(gradients.values()).item()


@pytest.mark.parametrize("name", ["ep2-folded-into-tp2", "tp2-split-experts", "tp2-whole-experts"])
def test_the_norm_counts_every_expert_once(models, name):
    """Transformer Engine's layers mark their weights as sharded or replicated in their own way."""
    model, (size, options) = LAYOUTS[name]
    options = options | options_for(DTYPE) | {"use_distributed_optimizer": True}
    for found, wanted in on_te_ranks(
        size, clipping_norm, models[model], samples_without_ties(models[model]), **options
    ):
        assert found == pytest.approx(wanted, rel=1e-5)


def as_megatrons(tensors, rank, size):
    """One TP rank's share of the qwen3 model's tensors, under the names that Transformer Engine's layers give them."""

    def shard(tensor, dim=0):
        return tensor.chunk(size, dim)[rank]

    embedding = torch.nn.functional.pad(tensors["model.embed_tokens.weight"], (0, 0, 0, 3))
    shards = {
        "embedding.word_embeddings.weight": shard(embedding),
        "decoder.final_layernorm.weight": tensors["model.norm.weight"],
    }
    for number in range(4):
        layer = {name.split(".")[-2]: tensor for name, tensor in tensors.items() if f".layers.{number}." in name}
        by_group = [layer[name].unflatten(0, (2, -1)) for name in ("q_proj", "k_proj", "v_proj")]
        own = {
            "self_attention.linear_qkv.layer_norm_weight": layer["input_layernorm"],
            "self_attention.linear_qkv.weight": shard(torch.cat(by_group, 1).flatten(0, 1)),
            "self_attention.q_layernorm.weight": layer["q_norm"],
            "self_attention.k_layernorm.weight": layer["k_norm"],
            "self_attention.linear_proj.weight": shard(layer["o_proj"], 1),
            "mlp.linear_fc1.layer_norm_weight": layer["post_attention_layernorm"],
            "mlp.linear_fc1.weight": torch.cat([shard(layer["gate_proj"]), shard(layer["up_proj"])]),
            "mlp.linear_fc2.weight": shard(layer["down_proj"], 1),
        }
        shards |= {f"decoder.layers.{number}.{name}": tensor for name, tensor in own.items()}
    return shards


def in_a_plain_loop(weights, samples, tp, cp, hook_options):
    """Megatron's own spec, model, DDP and schedule."""
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec
    from megatron.core.pipeline_parallel import get_forward_backward_func
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.module import Float16Module

    sizes = {"tensor_model_parallel_size": tp, "context_parallel_size": cp}
    use_layout(sizes)
    if not parallel_state.model_parallel_is_initialized():
        parallel_state.initialize_model_parallel(**sizes)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    shape = {"num_layers": 4, "hidden_size": 32, "ffn_hidden_size": 48, "kv_channels": 16}
    shape |= {"num_attention_heads": 4, "num_query_groups": 2, "qk_layernorm": True, "add_bias_linear": False}
    config = TransformerConfig(
        **sizes,
        **shape,
        sequence_parallel=tp > 1,
        normalization="RMSNorm",
        layernorm_epsilon=1e-6,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        params_dtype=DTYPE,
        bf16=torch.bfloat16 == DTYPE,
        finalize_model_grads_func=finalize_model_grads,
    )
    spec = get_gpt_layer_with_transformer_engine_spec(qk_layernorm=True)
    core = GPTModel(config, spec, 40, 128, position_embedding_type="rope", share_embeddings_and_output_weights=True)
    core.to(ranks.device())
    shards = as_megatrons(weights, parallel_state.get_tensor_model_parallel_rank(), tp)
    for name, parameter in core.named_parameters():
        parameter.data.copy_(shards[name])
    ddp_config = DistributedDataParallelConfig(grad_reduce_in_fp32=True, overlap_grad_reduce=True)
    model = DistributedDataParallel(config, ddp_config, Float16Module(config, core) if config.bf16 else core)
    config.no_sync_func = model.no_sync

    step = Hooks(model, micro_batch_size=3, vocab_size=oracle.VOCAB, **hook_options).step(samples, LOSSES)
    model.zero_grad_buffer()
    get_forward_backward_func()(**step.schedule_arguments)
    return step.metrics(), {name: parameter.main_grad.cpu() for name, parameter in core.named_parameters()}


@pytest.mark.parametrize("hook_options", [{}, {"packing": True}, {"fused": False}], ids=str)
@pytest.mark.parametrize(("tp", "cp"), [(1, 1), (2, 2)])
def test_hooks_on_a_model_that_no_engine_built(models, tp, cp, hook_options):
    samples, weights = (
        samples_without_ties(models["qwen3"]),
        oracle.named(oracle.load(models["qwen3"]), lambda weight: weight),
    )
    expected = Expected(models["qwen3"], samples)
    for rank, result in enumerate(on_te_ranks(tp * cp, in_a_plain_loop, weights, samples, tp, cp, hook_options)):
        expected.assert_matches(result, functools.partial(as_megatrons, rank=rank % tp, size=tp))


def to_step_four(model, samples, load, save, **options):
    """From the start, or from a checkpoint of step 2. Either way it saves at step 2, and returns the metrics since."""
    engine = new_engine(model, **ADAM, **options)

    def step():
        metrics = engine.forward_backward(samples, LOSSES) | engine.optim_step()
        return metrics | {"tokens/computed": 0}  # This cost does follow the layout.

    if load:
        engine.load_state(load)
    else:
        step()
        step()
    engine.save_state(save)
    return [step(), step()]


def stored_tensors(directory):
    from torch.distributed import checkpoint

    entries = checkpoint.FileSystemReader(directory).read_metadata().state_dict_metadata
    tensors = {
        name: torch.empty(entry.size, dtype=entry.properties.dtype)
        for name, entry in entries.items()
        if isinstance(entry, checkpoint.TensorStorageMetadata)
    }
    checkpoint.load(tensors, checkpoint_id=directory, no_dist=True)
    return tensors


@pytest.mark.parametrize("saver", ["local", "transformer_engine"])
@pytest.mark.parametrize(
    ("name", "shape", "optimizer"),
    [
        ("qwen2", layout(), "adam"),
        ("llama", layout(), "sgd"),
        ("qwen3", layout(tp=2, pp=2, use_distributed_optimizer=True, **SP), "adam"),
        ("moe", layout(**GROUPED), "adam"),
        ("moe", layout(dp=2, use_distributed_optimizer=True, **EP2, **GROUPED), "adam"),
    ],
    ids=["dense", "sgd", "tp2-pp2", "moe", "ep2"],
)
def test_a_checkpoint_crosses_between_the_specs(models, tmp_path, name, shape, optimizer, saver):
    """On a CPU, the local spec's rank has no Transformer Engine at all, and so has torch's optimizer."""
    samples, options = samples_without_ties(models[name]), options_for(DTYPE) | {"optimizer": optimizer}

    def run(spec, load, save):
        if spec == "local":
            local = options | {"transformer_impl": "local"}
            return on_ranks(1, to_step_four, models[name], samples, load, save, **local)[0]
        return on_te_ranks(shape[0], to_step_four, models[name], samples, load, save, **shape[1], **options)[0]

    wanted = run(saver, None, tmp_path / "first")
    found = run("local" if saver != "local" else "transformer_engine", tmp_path / "first", tmp_path / "again")
    first, again = stored_tensors(tmp_path / "first"), stored_tensors(tmp_path / "again")
    assert any(key.startswith("optimizer.state.") and "fp32_param" not in key for key in first)
    torch.testing.assert_close(again, first, atol=0, rtol=0)
    tolerance = Expected(models[name], samples).tolerance
    assert found == [pytest.approx(metrics, rel=tolerance, abs=tolerance / 10) for metrics in wanted]
