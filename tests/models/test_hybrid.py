"""`HybridModel` from Megatron's arguments: its pattern, its stages, its scripts, and its relation to `GPTModel`."""

import contextlib
import importlib
import os
import pkgutil
import sys
from unittest import mock

import pytest
import torch
from support import oracle, published
from support.commands import Command, history
from support.parity import ALL_TERMS, EP2, RECOMPUTED, VIRTUAL, check, train
from support.ranks import context, layout, new_engine, on_ranks, use_layout
from support.released import copy_of
from support.trees import assert_shared, samples_of

from megatron_rl import Hooks, InputError, local_layer_spec
from megatron_rl.base import compat
from megatron_rl.base.errors import MissingHereError, SetupWarning
from megatron_rl.commands.verify.compare import compare
from megatron_rl.distributed import ranks
from megatron_rl.learner.plan import ModelPlan
from megatron_rl.models.arguments import as_arguments
from megatron_rl.models.layers import Norm
from megatron_rl.training.prepare import check_machine, prepare_run

slow = pytest.mark.slow
needs_hybrid_model = pytest.mark.skipif(compat.megatron_minor() < 21, reason="needs megatron-core 0.21")

SMALL = {"hidden_size": 16, "num_attention_heads": 2, "vocab_size": oracle.VOCAB}
RL = "train_iters: 2\nrl: {prompts: 'generated:successors', rewards: last_number, group_size: 4, max_new_tokens: 2}"
TOKENS = [{"tokens": [3, 1, 4, 1, 5, 9, 2, 6]}]


def plan_of(pattern, **options):
    return ModelPlan.resolve(as_arguments(SMALL | {"hybrid_layer_pattern": pattern} | options))


def prepared_run_of(tmp_path, flags, *overrides):
    (tmp_path / "rl.yaml").write_text(RL)
    tokenizer = f"--tokenizer-type NullTokenizer --vocab-size {oracle.VOCAB}"
    return prepare_run(str(tmp_path / "rl.yaml"), [*overrides, "--", *flags.split(), *tokenizer.split()])


@pytest.mark.parametrize(
    ("pattern", "options", "message"),
    [
        ("M*K-", {}, "'K' is Kimi delta attention"),
        ("D-", {}, "'D' is DeepSeek's sparse attention"),
        *((f"{symbol}E", {}, f"'{symbol}' is DeepSeek-V4's") for symbol in "CHW"),
        ("*x", {}, "'x' is no kind of layer"),
        ("|", {}, "it has no layers"),
        ("*-+-", {}, "both '\\*' and '\\+'"),
        ("*E", {}, "num_experts: the 'E' layers"),
        ("*-", {"multi_latent_attention": True}, "latent attention is '\\+'"),
        ("G-", {"experimental_attention_variant": "gdn2"}, "gdn2.? is not supported"),
        ("*-", {"use_rope_scaling": True}, "HybridModel ignores it"),
        ("*-|*-", {"pipeline_model_parallel_size": 2, "decoder_first_pipeline_num_layers": 1}, "Remove one"),
        (
            None,
            {"num_layers": 2, "spec": ["megatron.core.models.mamba.mamba_layer_specs", "mamba_stack_spec"]},
            "Set it",
        ),
    ],
)
def test_a_pattern_that_cannot_be_built_is_refused_by_name(pattern, options, message):
    with pytest.raises(InputError, match=message):
        plan_of(pattern, **options)


def test_stages_follow_the_pattern_and_mtp_layers_are_left_out():
    pattern = "*-*||-*|-/*-/*-"
    assert plan_of(pattern, pipeline_model_parallel_size=2, num_layers=99).stage_layers == [3, 0, 2, 1]
    assert plan_of(pattern).stage_layers == [6]
    assert plan_of("*-*-", pipeline_model_parallel_size=2, decoder_first_pipeline_num_layers=1).stage_layers == [1, 3]
    with pytest.warns(SetupWarning, match="4 stages don't fit 3 ranks"):
        assert plan_of(pattern, pipeline_model_parallel_size=3).stage_layers == [2, 2, 2]


def test_an_old_megatron_says_which_version_is_needed(tmp_path):
    flags = "--hybrid-layer-pattern *- --hidden-size 16 --num-attention-heads 2 --lr 1 --global-batch-size 8"
    run = prepared_run_of(tmp_path, flags)
    with mock.patch.object(compat, "megatron_minor", lambda: 20), pytest.raises(MissingHereError, match=r"core 0\.21"):
        check_machine(run.config, run.plan)


# The flags of Megatron-LM's examples and functional tests that concern the model, its layout and its kernels.
COMMON = """--untie-embeddings-and-output-weights --disable-bias-linear --normalization RMSNorm --use-mcore-models
    --bf16 --group-query-attention --num-attention-heads 32 --hidden-size 4096 --seq-length 4096
    --attention-dropout 0.0 --hidden-dropout 0.0 --max-position-embeddings 8192 --lr 1e-4 --global-batch-size 32"""
MAMBA_8B = """--hybrid-override-pattern M-M-M--M-M*-M-M-M-M--M*-M-M-M-M-M*--M-M-M-M-M*-M--M-M-M- --num-layers 56
    --tensor-model-parallel-size 4 --sequence-parallel --num-query-groups 8 --position-embedding-type none
    --spec megatron.core.models.mamba.mamba_layer_specs mamba_stack_spec --no-create-attention-mask-in-dataloader"""
NEMOTRON_3_SUPER = """--spec megatron.core.models.hybrid.hybrid_layer_specs hybrid_stack_spec --is-hybrid-model
    --hybrid-layer-pattern
    MEMEMEM*EMEMEMEM*EMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEM*EMEMEMEME/*E/*E --num-layers 88
    --tensor-model-parallel-size 2 --expert-model-parallel-size 64 --expert-tensor-parallel-size 1 --sequence-parallel
    --mamba-num-heads 128 --ffn-hidden-size 2688 --num-query-groups 2 --kv-channels 128 --position-embedding-type none
    --squared-relu --use-fused-weighted-squared-relu --num-experts 512 --moe-router-topk 22 --moe-latent-size 1024
    --moe-router-topk-scaling-factor 5.0 --moe-router-score-function sigmoid --moe-router-enable-expert-bias
    --moe-router-dtype fp32 --moe-router-load-balancing-type seq_aux_loss --moe-aux-loss-coeff 1e-4 --moe-grouped-gemm
    --moe-token-dispatcher-type flex --moe-flex-dispatcher-backend hybridep --moe-shared-expert-intermediate-size 5376
    --mtp-num-layers 2 --mtp-loss-scaling-factor 0.3 --calculate-per-token-loss --cuda-graph-impl transformer_engine
    --cuda-graph-modules attn mamba moe_router moe_preprocess --fp8-format e4m3 --fp8-recipe mxfp8
    --keep-mtp-in-bf16 --gdn-gated-output-norm-fusion"""


@needs_hybrid_model
@pytest.mark.parametrize(
    ("flags", "kind", "billions"), [(MAMBA_8B, None, 7), (NEMOTRON_3_SUPER, "nemotron_h", 120)], ids=["8b", "super"]
)
def test_megatrons_scripts_describe_their_models(tmp_path, flags, kind, billions):
    spec = prepared_run_of(tmp_path, f"{COMMON} {flags}").plan.spec
    assert (spec.family and spec.kind) == kind and round(spec.parameters() / 1e9) == billions


@pytest.mark.parametrize("flags", ["--is-hybrid-model", "--hybrid-attention-ratio 0.08"])
def test_a_hybrid_script_without_a_pattern_is_not_taken_for_a_gpt(tmp_path, flags):
    with pytest.raises(InputError, match="hybrid_layer_pattern"):
        prepared_run_of(tmp_path, f"{COMMON} --num-layers 4 {flags}")


@needs_hybrid_model
@pytest.mark.parametrize(
    ("name", "pattern", "shape"),
    [
        ("llama", "*-*-*-*-", layout()),
        ("deepseek_v3", "+-+|E+||E+E", layout(pp=2)),
        pytest.param("gpt_oss", "*E" * 4, layout(cp=2, **EP2, **RECOMPUTED), marks=slow),
        pytest.param("qwen3_5", "G-*|-G-*-", layout(tp=2, pp=2, sequence_parallel=True), marks=slow),
    ],
)
def test_a_family_in_pairs_has_transformers_gradients(models, name, pattern, shape):
    options = {"hybrid_layer_pattern": pattern, "micro_batch_size": 6}
    assert_shared(check(models[name], samples_of(models[name]), ALL_TERMS, shape, **options))


@needs_hybrid_model
def test_check_refuses_a_symbol_by_name_and_estimates_a_model_that_it_can_build(tmp_path):
    (tmp_path / "rl.yaml").write_text(RL)
    flags = f"{COMMON} {MAMBA_8B} --tokenizer-type NullTokenizer --vocab-size 256000".split()
    command = ("check", "rl.yaml", "--nproc", "8", "--gpu-memory", "80")
    assert "Kimi delta attention" in Command(tmp_path, *command, "hybrid_layer_pattern=MK", "--", *flags).wait(2)
    assert "8,654,517,248 parameters" in Command(tmp_path, *command, "--", *flags).wait()


def test_a_pattern_in_pairs_finds_its_family_and_must_agree_with_a_folder(models):
    llama = {"swiglu": True, "normalization": "RMSNorm", "add_bias_linear": False, "position_embedding_type": "rope"}
    spec = plan_of("*-*-", ffn_hidden_size=24, **llama).spec
    assert (spec.kind, spec.shape.num_layers, spec.hf_config.num_hidden_layers) == ("llama", 4, 2)
    assert plan_of("*--*", ffn_hidden_size=24, **llama).spec.family is None
    with pytest.raises(InputError, match="hybrid_layer_pattern: it is 'M-', but hf_model"):
        ModelPlan.resolve(as_arguments({"hf_model": models["llama"], "hybrid_layer_pattern": "M-"}))


def across_the_classes(model, pattern, folder):
    """Log-probs of a changed GPT, of the hybrid that loads its checkpoint, and of the GPT that loads the hybrid's."""
    engines = [new_engine(model, lr=0.1)]
    engines[0].forward_backward(TOKENS, "cross_entropy")
    engines[0].optim_step()
    for number, options in enumerate([{"hybrid_layer_pattern": pattern}, {}]):
        engines[-1].save_state(folder / str(number))
        engines.append(new_engine(model, load=folder / str(number), **options))
    with pytest.raises(InputError, match="it holds a GPT"):
        new_engine(None, **SMALL, hybrid_layer_pattern="**-", load=folder / "0")
    return [engine.forward(TOKENS)[0] for engine in engines]


@needs_hybrid_model
@pytest.mark.parametrize(("name", "pattern"), [("llama", "*-" * 4), ("glm4_moe", "*-*E*E*E")])
def test_each_class_loads_the_others_checkpoint(models, tmp_path, name, pattern):
    first, *loaded = on_ranks(1, across_the_classes, models[name], pattern, tmp_path)[0]
    torch.testing.assert_close(loaded, [first, first], atol=1e-5, rtol=0)


MAMBA = {"mamba_head_dim": 4, "mamba_num_groups": 2, "mamba_state_dim": 4}
NEMOTRON = {"hybrid_layer_pattern": "M*-/M-", "normalization": "RMSNorm", "add_bias_linear": False, **MAMBA}


def megatrons_model_with_mtp():
    """A `HybridModel` with random weights, as a user builds it."""
    from megatron.core.activations import squared_relu
    from megatron.core.models.hybrid.hybrid_model import HybridModel
    from megatron.core.tensor_parallel import ColumnParallelLinear
    from megatron.core.transformer import ModuleSpec, TransformerConfig
    from megatron.core.transformer import multi_token_prediction as mtp

    # Without Transformer Engine, 0.21 asks here whether a layer is an instance of what is no class.
    mtp.is_inference_column_parallel_linear = lambda _: False
    options = {"normalization": "RMSNorm", "add_bias_linear": False, "activation_func": squared_relu, **MAMBA}
    config = TransformerConfig(num_layers=3, hidden_size=16, num_attention_heads=2, is_hybrid_model=True, **options)
    stack = local_layer_spec(config)
    parts = mtp.MultiTokenPredictionLayerSubmodules(
        enorm=Norm, hnorm=Norm, eh_proj=ColumnParallelLinear, layer_norm=Norm
    )
    layers = mtp.MultiTokenPredictionBlockSubmodules([ModuleSpec(mtp.MultiTokenPredictionLayer, submodules=parts)])
    stack.submodules.mtp_block_spec = ModuleSpec(mtp.MultiTokenPredictionBlock, submodules=layers)
    model = HybridModel(config, stack, 40, 16, NEMOTRON["hybrid_layer_pattern"]).to(ranks.device()).eval()
    for parameter in model.parameters():
        parameter.data.normal_(std=0.3)
    return model


def from_megatron_and_back(folder):
    from megatron.core import dist_checkpointing

    options = {"position_embedding_type": "none", "squared_relu": True, "untie_embeddings_and_output_weights": True}
    options |= SMALL | NEMOTRON
    new_engine(None, **options)  # for the groups
    before, after = megatrons_model_with_mtp(), megatrons_model_with_mtp()
    (folder / "pretrained").mkdir()
    dist_checkpointing.save(before.sharded_state_dict(), str(folder / "pretrained"))
    engine = new_engine(None, **options, load=folder / "pretrained")
    engine.save_state(folder / "ours")
    engine.export(folder / "exported")
    loaded = dist_checkpointing.load(after.sharded_state_dict(), str(folder / "ours"))
    after.load_state_dict({name: loaded[name] for name in after.state_dict() if name in loaded}, strict=False)
    weights = [{name: weight.detach().cpu() for name, weight in one.named_parameters()} for one in (before, after)]
    return *weights, Hooks(before, vocab_size=oracle.VOCAB).logprobs(TOKENS)[0], engine.forward(TOKENS)[0]


@needs_hybrid_model
def test_mtp_layers_pass_through_and_the_export_has_the_published_names(tmp_path):
    before, after, theirs, ours = on_ranks(1, from_megatron_and_back, tmp_path)[0]
    assert any(name.startswith("mtp.") and "conv1d" in name for name in before)
    torch.testing.assert_close(after, before, atol=0, rtol=0)
    exported = oracle.logprobs(oracle.load(tmp_path / "exported"), TOKENS[0]["tokens"]).detach().float()
    torch.testing.assert_close([ours, exported], [theirs, theirs], atol=1e-5, rtol=0)
    assert {name.partition(".")[0] for name in published.tensors_in(tmp_path / "exported")} == {"backbone", "lm_head"}


def compared(prepared):
    use_layout({"verify_parallel_size": 2})
    errors, _ = compare(prepared.config, prepared.plan, torch.float32)
    use_layout(prepared.config.engine_options | {"verify_parallel_size": 3})
    return errors


PROVIDER = """
from megatron.core.models.hybrid.hybrid_model import HybridModel

class Halved(HybridModel):
    def forward(self, *args, **kwargs):
        output = super().forward(*args, **kwargs)
        return output.tanh() / 2 if self.post_process else output

def build(**arguments):
    return Halved(**arguments)
"""
LLAMA = "--swiglu --ffn-hidden-size 24 --normalization RMSNorm --position-embedding-type rope"


@needs_hybrid_model
@pytest.mark.parametrize(
    ("pattern", "flags", "kind"),
    [
        ("M*|-G|E|M", "--mamba-head-dim 8 --mamba-num-groups 2", None),
        pytest.param("*E|*E", f"{LLAMA} --qk-layernorm", "qwen3_moe", marks=slow),
        pytest.param("*-|E", "rl.model_provider", None, marks=slow),
    ],
)
def test_verify(tmp_path, pattern, flags, kind):
    (tmp_path / "mine.py").write_text(PROVIDER)
    overrides = ["rl.router_replay=true"]
    if flags == "rl.model_provider":
        flags, overrides = "", [f"{flags}={tmp_path}/mine.py:build"]
    flags += f" --hybrid-layer-pattern {pattern} --hidden-size 16 --num-attention-heads 2 --num-experts 4 --lr 1"
    flags += " --disable-bias-linear --pipeline-model-parallel-size 2 --global-batch-size 8 --moe-aux-loss-coeff 0.1"
    prepared = prepared_run_of(tmp_path, flags, *overrides)
    assert (prepared.plan.spec.family and prepared.plan.spec.kind) == kind
    errors = on_ranks(2, compared, prepared)[0]
    assert len(errors) > 10 and max(errors.values()) < 1e-5


def refusals_of_hooks():
    from megatron.core.models.hybrid.hybrid_model import HybridModel
    from megatron.core.transformer import TransformerConfig

    new_engine(None, **SMALL, num_layers=1, context_parallel_size=2)  # for the groups
    sizes = {"num_layers": 1, "hidden_size": 16, "num_attention_heads": 2, "mamba_head_dim": 4}
    config = TransformerConfig(**sizes, context_parallel_size=2, is_hybrid_model=True, use_cpu_initialization=True)
    hooks = Hooks(HybridModel(config, local_layer_spec(config), 40, 16, "M"), manual_grad_sync=True)
    with pytest.raises(InputError, match="The model has dropout"):
        hooks.step([{"tokens": [1, 2], "advantages": 1.0, "sampling_logprobs": [0.0, -1.0]}], "ppo")
    config.attention_cp_layout = "contiguous"
    with pytest.raises(InputError, match="attention_cp_layout"):
        Hooks(HybridModel(config, local_layer_spec(config), 40, 16, "*"))


@needs_hybrid_model
def test_hooks_refuse_dropout_after_mamba_and_another_order_of_tokens():
    on_ranks(2, refusals_of_hooks)


@contextlib.contextmanager
def without_gpt_model():
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr("megatron.core.models.gpt.gpt_model.GPTModel")
        yield


def trained_without_gpt_model(*args, **options):
    with without_gpt_model():
        return train(*args, **options)


@needs_hybrid_model
@pytest.mark.parametrize(
    ("name", "shape"),
    [("deepseek_v3", layout(pp=2, **VIRTUAL, **RECOMPUTED)), ("gpt_oss", layout(pp=2)), ("gemma4", layout(pp=2))],
)
def test_families_train_without_gpt_model(models, name, shape):
    samples = samples_of(models[name])
    results = on_ranks(2, trained_without_gpt_model, models[name], samples, ALL_TERMS, **shape[1], micro_batch_size=6)
    oracle.assert_matches(results, oracle.expected(models[name], samples, ALL_TERMS))


def scored_with_and_without_gpt_model(**options):
    before = new_engine(None, **options).forward(TOKENS)
    with without_gpt_model():
        engine = new_engine(None, **options)
    return before, engine.forward(TOKENS), type(engine._policy.unwrapped_chunks()[0]).__name__


@needs_hybrid_model
def test_the_rope_that_hybrid_model_lacks_is_kept_without_gpt_model():
    rope = {"position_embedding_type": "rope", "use_rope_scaling": True, "rotary_interleaved": True, "rotary_base": 1e5}
    before, after, kind = on_ranks(
        1, scored_with_and_without_gpt_model, **SMALL, **rope, num_layers=2, init_method_std=0.5
    )[0]
    assert kind == "HybridModel"
    torch.testing.assert_close(after, before, atol=0, rtol=0)


def main_without_gpt_model(folder, command):
    """Import the whole package afresh, as if megatron-core had no `GPTModel`, and run a command."""
    from megatron.core.models import gpt

    del gpt.GPTModel, gpt.gpt_model
    sys.modules["megatron.core.models.gpt.gpt_model"] = None
    for name in [name for name in sys.modules if name.partition(".")[0] == "megatron_rl"]:
        del sys.modules[name]
    package = importlib.import_module("megatron_rl")
    for found in pkgutil.walk_packages(package.__path__, "megatron_rl."):
        if "triton" not in found.name:
            importlib.import_module(found.name)
    os.chdir(folder)
    sys.exit(package.cli.main(command))


@slow
@needs_hybrid_model
def test_a_released_run_resumes_without_gpt_model(tmp_path):
    folder = copy_of("format-2", tmp_path)
    expected = history(folder, "expected.jsonl")
    command = ["train", "run.yaml", "save=run", f"train_iters={len(expected)}", "tensor_model_parallel_size=1"]
    process = context.Process(target=main_without_gpt_model, args=(folder, command))
    process.start()
    process.join()
    assert process.exitcode == 0
    for line, wanted in zip(history(folder / "run"), expected, strict=True):
        assert {key: line[key] for key in wanted} == pytest.approx(wanted, rel=1e-4, abs=1e-6)
