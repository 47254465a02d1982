"""A PEFT folder gives PEFT's own log-probs or is refused, and an exported one gives the trained model's."""

import dataclasses
import json
import math
import re
import shutil
import warnings

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import adapters, oracle
from support.ranks import layout, new_engine, on_ranks, use_layout

from megatron_rl import InputError
from megatron_rl.commands.export import export
from megatron_rl.learner.lora.plan import LoraOptions, plan_lora
from megatron_rl.models.arguments import Arguments
from megatron_rl.models.mixers import gated_delta_net
from megatron_rl.models.spec import read_model_spec

TOKENS = [(7 * i * i + 3 * i + 5) % 30 for i in range(16)]
SAMPLES = [{"tokens": TOKENS}]


def save_trained(base, folder, **options):
    """Save an adapter in which all that PEFT would train has moved."""
    torch.manual_seed(0)
    options = {"task_type": "CAUSAL_LM", "r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "v_proj"]} | options
    model = peft.get_peft_model(base, peft.LoraConfig(**options))
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and "visual" not in name:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return str(folder)


def peft_logprobs(base, folder):
    return oracle.logprobs(peft.PeftModel.from_pretrained(base, folder), TOKENS).detach().float()


def assert_same(found, wanted):
    torch.testing.assert_close(found, wanted, atol=1e-5, rtol=0)


def logprobs_from(model, folder, **options):
    return new_engine(model, lora={"adapter": str(folder)}, **options).forward(SAMPLES)[0]


def plan_from(model, folder):
    return plan_lora(LoraOptions(adapter=str(folder)), Arguments(hf_model=model), read_model_spec(model))


@pytest.mark.parametrize(
    "options",
    [
        {"use_rslora": True, "lora_dropout": 0.1, "init_lora_weights": "gaussian"},
        {"target_modules": "all-linear", "exclude_modules": ["k_proj"], "init_lora_weights": "orthogonal"},
        {"layers_to_transform": [1, 3], "bias": "all", "init_lora_weights": "nora"},  # This model has no biases.
        {"target_modules": ["lm_head", "up_proj"], "task_type": None},
    ],
)
def test_plain_lora_gives_pefts_logprobs(models, tmp_path, options):
    model = models["llama"]
    folder = save_trained(oracle.load(model), tmp_path, **options)
    assert_same(on_ranks(1, logprobs_from, model, folder)[0], peft_logprobs(oracle.load(model), folder))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"init_lora_weights": "pissa"}, "sets init_lora_weights to 'pissa'"),
        ({"init_lora_weights": "pissa_niter_2"}, "sets init_lora_weights"),
        ({"init_lora_weights": "olora"}, "sets init_lora_weights"),
        ({"bias": "lora_only"}, "has a trained bias"),
        ({"bias": "all"}, "has a trained bias"),
        ({"alora_invocation_tokens": [4, 7]}, "sets alora_invocation_tokens"),
        ({"layer_replication": [(0, 2), (0, 2)]}, "sets layer_replication"),
        ({"trainable_token_indices": [0]}, "sets trainable_token_indices"),
        ({"target_modules": ["embed_tokens", "q_proj"]}, "has .*embed_tokens.lora_embedding_A"),
    ],
)
def test_other_methods_are_refused_by_name(models, tmp_path, options, message):
    folder = save_trained(oracle.load(models["qwen2"]), tmp_path, **options)
    with pytest.raises(InputError, match=message):
        plan_from(models["qwen2"], folder)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_every_variant_that_peft_declares_is_refused_and_so_are_unknown_settings(models, tmp_path):
    original = adapters.adapted(models["qwen2"])[1]
    variants = [field.name for field in dataclasses.fields(peft.LoraConfig) if field.metadata.get("is_lora_variant")]
    assert "use_dora" in variants
    changes = dict.fromkeys([*variants, "use_next_years_method"], True)
    for key, value in (
        changes | {"peft_type": "ADALORA", "task_type": "SEQ_CLS", "r": "four", "lora_alpha": 0}
    ).items():
        folder = shutil.copytree(original, tmp_path / key)
        edit_json(folder / "adapter_config.json", **{key: value})
        with pytest.raises(InputError, match=rf"\b{key}\b(?!/)[: ]"):
            plan_from(models["qwen2"], folder)


def refusal_on_ranks(model, folder, **options):
    with pytest.raises(InputError) as refusal:
        logprobs_from(model, folder, **options)
    return str(refusal.value)


def test_tensors_that_would_be_skipped_or_misread_are_refused(models, tmp_path):
    model = models["qwen2"]
    folder = shutil.copytree(adapters.adapted(model)[1], tmp_path / "adapter")
    file = folder / "adapter_model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    factor, head = "base_model.model.lm_head.lora_A.weight", "base_model.model.lm_head.base_layer.weight"
    for changes, message in [
        ({factor: tensors[factor].to(torch.float8_e4m3fn)}, "in torch.float8_e4m3fn"),
        ({"base_model.model.model.layers.0.mlp.up_proj.base_layer.weight": torch.ones(48, 32)}, "is no adapter"),
        ({head: torch.ones(oracle.VOCAB + 3, 32)}, "doesn't fit this model"),
    ]:
        save_file(tensors | changes, file)
        with pytest.raises(InputError, match=message):
            plan_from(model, folder)
    tensors[head][-1] += 0.1  # A new token's row, which only the last TP rank holds.
    save_file(tensors, file)
    refusals = on_ranks(2, refusal_on_ranks, model, folder, tensor_model_parallel_size=2)
    assert all("holds a lm_head.weight that is not this model's" in refusal for refusal in refusals)


def learn(engine, losses="cross_entropy", steps=2):
    for _ in range(steps):
        engine.forward_backward(SAMPLES, losses)
        engine.optim_step()
    return engine.forward(SAMPLES)[0]


def reference_of(engine):
    return engine.complete(SAMPLES, "kl")[0]["reference_logprobs"]


def train_from(model, folder, state, **options):
    engine = new_engine(model, lora={"adapter": folder}, lr=1e-2, **options)
    pair = [{"tokens": tokens, "reward": reward, "group": 0} for reward, tokens in enumerate((TOKENS, TOKENS[::-1]))]
    first_loss = engine.evaluate(pair, "dpo")["loss"]
    trained = learn(engine, ["cross_entropy", "kl"])
    engine.save_state(state)
    return first_loss, trained, reference_of(engine)


def resume(model, state, lora):
    engine = new_engine(model, lora=lora)
    engine.load_state(state)
    return engine.forward(SAMPLES)[0], reference_of(engine)


def test_the_starting_adapter_is_the_reference_and_a_checkpoint_keeps_it(models, tmp_path):
    model, targets = models["llama"], ["down_proj", "lm_head", "q_proj"]
    folder = save_trained(oracle.load(model), tmp_path / "sft", target_modules=targets)
    start = peft_logprobs(oracle.load(model), folder)
    size, options = layout(tp=2, use_distributed_optimizer=True)
    first_loss, trained, reference = on_ranks(size, train_from, model, folder, tmp_path / "state", **options)[0]
    assert first_loss == pytest.approx(math.log(2), abs=1e-6)
    assert not torch.allclose(trained, start, atol=1e-2)
    assert_same(reference, start)
    fresh = {"rank": 4, "alpha": 6, "targets": targets}
    assert_same(on_ranks(1, resume, model, tmp_path / "state", fresh)[0], (trained, start))
    # A run that began with the bare base as its reference keeps that.
    edit_json(tmp_path / "state/megatron_rl.json", reference_adapter=False)
    base = oracle.logprobs(oracle.load(model), TOKENS).detach().float()
    assert_same(on_ranks(1, resume, model, tmp_path / "state", {"adapter": folder})[0], (trained, base))


def warnings_of(function, *arguments, **keywords):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function(*arguments, **keywords)
    return " ".join(str(warning.message) for warning in caught)


def train_on_a_checkpoint(model, out):
    engine = new_engine(model, lr=1e-2)
    learn(engine)
    engine.save_state(out / "tuned")
    engine = new_engine(model, load=str(out / "tuned"), lora={"rank": 2}, lr=1e-2)
    trained = learn(engine)
    engine.save_state(out / "lora")
    said = [warnings_of(engine.export, out / "of-engine", adapter=True)]
    said.append(warnings_of(export, out / "lora", out / "of-command", adapter=True))
    export(out / "tuned", out / "base")
    with pytest.raises(InputError, match="trained on another base"):
        resume(model, out / "lora", {"rank": 2})
    return trained, said


def test_an_adapter_names_no_base_that_it_was_not_trained_on(models, tmp_path):
    trained, said = on_ranks(1, train_on_a_checkpoint, models["llama"], tmp_path)[0]
    for name, text in zip(("of-engine", "of-command"), said, strict=True):
        assert json.loads((tmp_path / name / "adapter_config.json").read_text())["base_model_name_or_path"] is None
        assert "names no base model" in text and "megatron-rl export" in text
        assert_same(peft_logprobs(oracle.load(tmp_path / "base"), tmp_path / name), trained)


def train_on_a_run_that_goes_on(model, out):
    tuning = new_engine(model, lr=1e-2)

    def save(step):
        learn(tuning, steps=1)
        tuning.save_state(out / f"run/iter_{step:07}")
        (out / "run/latest_checkpointed_iteration.txt").write_text(str(step))

    save(1)
    options = {"load": str(out / "run"), "lora": {"rank": 2}, "lr": 1e-2}
    engine = new_engine(model, **options)
    trained = learn(engine)
    save(2)
    engine.save_state(out / "lora")
    export(out / "lora", out / "merged")
    with pytest.raises(InputError, match="was trained on .*iter_0000001"):
        new_engine(model, **options).load_state(out / "lora")
    return trained


def test_adapters_stay_with_the_checkpoint_that_they_were_trained_on(models, tmp_path):
    trained = on_ranks(1, train_on_a_run_that_goes_on, models["llama"], tmp_path)[0]
    assert_same(oracle.logprobs(oracle.load(tmp_path / "merged"), TOKENS).detach().float(), trained)


def train_in_bf16(model, out):
    engine = new_engine(model, bf16=True, lora={"rank": 4}, lr=1e-4, tensor_model_parallel_size=2)
    learn(engine, steps=5)
    engine.save_state(out / "state")
    engine.export(out / "adapter", adapter=True)
    return warnings_of(engine.export, out / "engine16"), warnings_of(engine.export, out / "engine32", float32=True)


def export_both(out):
    use_layout({})
    rounded = warnings_of(export, out / "state", out / "command16")
    return rounded, warnings_of(export, out / "state", out / "command32", float32=True)


def test_a_merged_export_says_what_rounding_loses_and_float32_keeps_it(models, tmp_path):
    model = models["llama"]
    said = {"engine": on_ranks(2, train_in_bf16, model, tmp_path)[0], "command": on_ranks(1, export_both, tmp_path)[0]}

    def weights(module):
        return torch.cat([parameter.detach().flatten() for parameter in module.parameters()])

    base = oracle.load(model, torch.bfloat16).float()
    before = weights(base)
    exact = weights(peft.PeftModel.from_pretrained(base, tmp_path / "adapter").merge_and_unload())
    for name, (in_bf16, in_float32) in said.items():
        lost = (weights(oracle.load(tmp_path / f"{name}16")) - exact).norm() / (exact - before).norm()
        assert lost > 0.2
        assert int(re.search(r"loses (\d+)% of", in_bf16)[1]) == pytest.approx(100 * float(lost), abs=0.6)
        assert "loses" not in in_float32
        loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / f"{name}32", dtype="auto")
        assert loaded.dtype == torch.float32
        assert (weights(loaded) - exact).norm() < 1e-3 * (exact - before).norm()


def train_qwen35(model, theirs, out, **options):
    engine = new_engine(model, lora={"adapter": theirs}, lr=1e-2, **options)
    start = engine.forward(SAMPLES)[0]
    engine.forward_backward(SAMPLES, "cross_entropy")
    gradients = engine.gradients()
    trained = learn(engine, steps=1)
    engine.export(out / "adapter", adapter=True)
    engine.export(out / "merged")
    engine.save_state(out / "state")
    return start, gradients, trained


def export_adapter(out):
    use_layout({})
    export(out / "state", out / "of-command", adapter=True)


@pytest.mark.skipif(not gated_delta_net.is_in_megatron(), reason="needs megatron-core 0.21")
def test_qwen35_as_published_in_both_directions(models, tmp_path):
    text = transformers.AutoConfig.from_pretrained(models["qwen3_5"]).to_dict()
    text["rope_parameters"] |= {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = transformers.Qwen3_5Config(text_config=text | {"initializer_range": 0.12}, vision_config=vision)
    published, model = transformers.Qwen3_5ForConditionalGeneration, str(tmp_path / "model")
    torch.manual_seed(0)
    published(config).save_pretrained(model)
    theirs = save_trained(published.from_pretrained(model), tmp_path / "theirs", target_modules="all-linear")
    defaults, _ = plan_lora(LoraOptions(), Arguments(hf_model=model), read_model_spec(model))
    assert defaults.modules == plan_from(model, theirs)[0].modules

    size, options = layout(tp=2)
    start, gradients, trained = on_ranks(size, train_qwen35, model, theirs, tmp_path, **options)[0]
    reference = peft.PeftModel.from_pretrained(published.from_pretrained(model), theirs, is_trainable=True)
    logprobs = oracle.logprobs(reference, TOKENS)
    assert_same(start, logprobs.detach().float())
    (-logprobs[1:].mean()).backward()
    wanted = {name: p.grad for name, p in reference.named_parameters() if p.grad is not None}
    wanted = {name.replace(".default", "").replace(".language_model", ""): one for name, one in wanted.items()}
    oracle.assert_tensors_match(gradients, wanted)

    assert_same(on_ranks(1, resume, model, tmp_path / "state", {"adapter": theirs})[0], (trained, start))
    on_ranks(1, export_adapter, tmp_path)
    for name in ("adapter", "of-command"):
        assert_same(peft_logprobs(published.from_pretrained(model), tmp_path / name), trained)
    assert_same(oracle.logprobs(published.from_pretrained(tmp_path / "merged"), TOKENS).detach().float(), trained)
    with pytest.raises(ValueError, match="not found in the base model"):  # The wrong class is no silent no-op.
        peft.PeftModel.from_pretrained(oracle.load(model), tmp_path / "adapter")
