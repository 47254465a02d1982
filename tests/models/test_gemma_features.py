"""Gemma with teachers, LoRA, a critic, router replay, checkpoints, Transformer Engine and the commands."""

import json

import peft
import pytest
import torch
from support import adapters, oracle, published
from support.commands import Command, gain, train
from support.gemma import folder_of
from support.parity import EP2, OVERLAPPED, RECOMPUTED
from support.parity import train as one_step
from support.ranks import layout, new_engine, on_ranks, use_layout
from support.te import ON_GPU, close_te_worlds, on_te_ranks

from megatron_rl.commands.verify.compare import compare
from megatron_rl.training.prepare import prepare_run

slow = pytest.mark.slow
SP = {"sequence_parallel": True}


def of_text_model(tensors):
    kept = {name: tensor for name, tensor in tensors.items() if ".language_model." in name or "lm_head" in name}
    return {name.replace(".language_model.", "."): tensor for name, tensor in kept.items()}


def samples():
    return [{"tokens": one["tokens"], "loss_mask": [0] + [1] * len(one["tokens"][1:])} for one in published.samples()]


@pytest.mark.parametrize(
    ("distill", "shape"), [({"top_k": 5}, layout()), pytest.param({"support": "full"}, layout(pp=2), marks=slow)]
)
def test_distillation_at_a_temperature_from_a_teacher_with_another_cap(distill, shape):
    student, teacher = folder_of("4-31B"), folder_of("4-E4B", final_logit_softcapping=0.7)
    losses, options = {"distill": distill, "entropy": {}}, {"teacher": {"hf_model": teacher}, "temperature": 0.6}
    results = on_ranks(shape[0], one_step, student, samples(), losses, micro_batch_size=6, **shape[1], **options)
    teachers = [(1, published.load(teacher))]
    metrics, gradients = oracle.expected(published.load(student), samples(), losses, temperature=0.6, teacher=teachers)
    oracle.assert_matches(results, (metrics, of_text_model(gradients)))


def with_own_forward(**arguments):
    from megatron.core.models.gpt import GPTModel

    class Own(GPTModel):
        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs)

    return Own(**arguments)


def test_a_model_that_computes_its_own_logits_has_the_cap_too():
    published.check(folder_of("4-31B"), layout(), model_provider=with_own_forward)


def adapted_step(folder, adapter, out, **options):
    engine = new_engine(folder, lora={"adapter": adapter}, micro_batch_size=6, **options)
    metrics, gradients = engine.forward_backward(samples(), "cross_entropy"), engine.gradients()
    engine.export(out)
    return metrics, gradients


def test_lora_on_every_linear_layer_matches_peft(tmp_path):
    folder = folder_of("4-E4B")
    torch.manual_seed(0)
    targets = r"lm_head|.*language_model.*(_proj|_projection|_gate)"
    config = peft.LoraConfig(r=3, lora_alpha=1, target_modules=targets, init_lora_weights=False)
    model = peft.get_peft_model(published.load(folder), config).eval()
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    options = layout(tp=2, **SP, **RECOMPUTED)[1]
    results = on_ranks(2, adapted_step, folder, str(tmp_path / "adapter"), tmp_path / "out", **options)
    metrics, gradients = adapters.expected(model, samples(), {"cross_entropy": {}})
    assert sum("per_layer" in name for name in gradients) == 2 * (1 + 2 * 6)
    oracle.assert_matches(results, (metrics, of_text_model(gradients)))
    tokens = samples()[0]["tokens"]
    merged = oracle.logprobs(published.load(tmp_path / "out"), tokens)
    torch.testing.assert_close(merged, oracle.logprobs(model, tokens), atol=1e-5, rtol=0)


def write_config(folder, name, rl, **top):
    rl = {"prompts": "generated:successors", "rewards": {"regex": {"pattern": "^1"}}, "max_new_tokens": 2} | rl
    config = {"hf_model": folder_of(name), "tokenizer_type": "NullTokenizer", "vocab_size": oracle.VOCAB, "lr": 1e-2}
    config |= {"train_iters": 2, "global_batch_size": 8, "micro_batch_size": 4, "seq_length": 16, "save": "run"}
    (folder / "run.yaml").write_text(json.dumps(config | top | {"rl": {"group_size": 2} | rl}))
    return str(folder / "run.yaml")


def errors_of_verify(config, dtype=torch.float32):
    prepared = prepare_run(config)
    use_layout(prepared.config.engine_options)
    return compare(prepared.config, prepared.plan, dtype)[0]


@slow
@pytest.mark.parametrize(
    ("name", "rl", "top"),
    [
        ("4-26B-A4B", {"router_replay": True}, EP2 | {"moe_aux_loss_coeff": 0.1}),
        ("4-26B-A4B", {"router_replay": True, "lora": {"rank": 4}}, {"tensor_model_parallel_size": 2}),
        ("4-E2B", {"lora": {"rank": 4}}, {"pipeline_model_parallel_size": 2}),
        ("4-12B", {}, {"tensor_model_parallel_size": 2}),
        ("3-27b", {"critic": {"kind": "head"}}, {"context_parallel_size": 2}),
    ],
)
def test_verify_with_a_critic_and_teachers(tmp_path, name, rl, top):
    teachers = {teacher: {"hf_model": folder_of(teacher)} for teacher in ("3-1b", "4-E4B")}
    common = {"critic": True, "advantage": "gae", "teachers": teachers, "losses": ["ppo", "value", "distill"]}
    errors = on_ranks(2, errors_of_verify, write_config(tmp_path, name, common | rl, **top))[0]
    assert "critic.value_head" in errors and max(errors.values()) < 1e-5


@slow
def test_verify_takes_no_rounding_for_a_mistake_in_bf16(tmp_path):
    config = write_config(tmp_path, "4-E2B", {}, hf_model=folder_of("4-E2B", global_head_dim=512))
    assert max(on_ranks(1, errors_of_verify, config, torch.bfloat16)[0].values()) < 0.1


def steps(folder, count, load=None, save=None, **options):
    engine, history = new_engine(folder, lr=1e-2, adam_eps=1e-3, teacher={"kind": "ema", "tau": 0.3}, **options), []
    if load:
        engine.load_state(load)
    for step in range(count):
        history.append(engine.forward_backward(samples()[:4], ["cross_entropy", "kl", "distill"]) | engine.optim_step())
        if save and step == 0:
            engine.save_state(save)
    return history


@slow
@pytest.mark.parametrize(
    ("name", "loader"), [("4-E2B", layout(pp=2)), ("4-26B-A4B", layout(dp=2, **EP2, **OVERLAPPED))]
)
def test_a_checkpoint_resumes_under_another_layout(tmp_path, name, loader):
    wanted = on_ranks(2, steps, folder_of(name), 3, save=tmp_path / "state", **layout(tp=2, **SP)[1])[0]
    found = on_ranks(2, steps, folder_of(name), 2, load=tmp_path / "state", **loader[1])[0]
    assert found == [pytest.approx(metrics, rel=1e-5, abs=1e-6) for metrics in wanted[1:]]


@slow
@pytest.mark.skipif(ON_GPU, reason="the real fused attention has no float32")
def test_with_transformer_engine():
    options = {"run": on_te_ranks, "transformer_impl": "transformer_engine", "share_prefixes": False}
    try:
        published.check(folder_of("3-27b"), layout(tp=2, **SP), **options)
        published.check(folder_of("4-E2B"), layout(tp=2, **SP, **RECOMPUTED), **options)
        published.check(folder_of("4-26B-A4B"), layout(dp=2, moe_grouped_gemm=True, **EP2), **options)
    finally:
        close_te_worlds()


@slow
@pytest.mark.parametrize(("name", "sampler"), [("4-E2B", "sharded"), ("4-26B-A4B", "embedded")])
def test_an_online_run_is_checked_learns_and_exports(tmp_path, name, sampler):
    rl = {"group_size": 32, "sampler": sampler, "router_replay": sampler == "embedded"}
    top = {"train_iters": 12, "global_batch_size": 128, "micro_batch_size": 128, "lr_decay_style": "constant"}
    write_config(tmp_path, name, rl, **top)
    assert "gemma4_text" in Command(tmp_path, "check", "run.yaml").wait()
    lines = train(tmp_path, config="run.yaml")
    assert gain(lines) > 0.2 and max(line["policy_drift_abs_p_mean"] for line in lines) < 1e-5
    Command(tmp_path, "export", "run", "out").wait()
    published.load(tmp_path / "out")
    before, after = published.tensors_in(folder_of(name)), published.tensors_in(tmp_path / "out")
    frozen = ("layer_scalar", "5.self_attn.k_", "5.self_attn.v_")
    trained = {key for key in before if ".language_model." in key and not any(part in key for part in frozen)}
    assert {key for key in before if not torch.equal(before[key], after[key])} == trained
