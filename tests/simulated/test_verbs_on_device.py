"""The Engine's verbs and the hooks take their CUDA branches, in bf16, and meet nothing that CUDA or NCCL refuses."""

import math
import runpy

import pytest
import torch
from support import ROOT
from support.device import on_device
from support.device_models import rollout
from support.parity import OVERLAPPED, RECOMPUTED, VIRTUAL

from megatron_rl import Engine, Objective, SamplingRequest
from megatron_rl.distributed import ranks
from megatron_rl.models.spec import read_model_spec
from megatron_rl.samplers.embedded import EmbeddedSampler

CORRECTED = {"losses": {"gspo": {}, "kl": {}}, "rollout_correction": {"rollout_is": "token"}}
SET_UPS = {
    "shared": ("dense", {}, {"losses": "ppo"}),
    "packed": ("dense", {"share_prefixes": False}, CORRECTED),
    "padded": ("dense", {"share_prefixes": False, "packing": False, **RECOMPUTED}, {"losses": "cispo"}),
    "teacher": ("dense", {"teacher": "deep"}, {"losses": {"distill": {"top_k": 4}}}),
    "ema": ("dense", {"teacher": {"kind": "ema"}}, {"losses": {"distill": {"support": "full"}}}),
    "lora": ("dense", {"lora": {"rank": 4}}, {"losses": "dpo"}),
    "critic": ("dense", {"critic": {"kind": "model"}}, {"losses": ["ppo", "value"], "advantage": "gae"}),
    "moe": ("moe", {"moe_aux_loss_coeff": 0.01}, {"losses": "ppo"}),
    "replay": ("moe", {"router_replay": True}, {"losses": "ppo"}),
    "sinks": ("sinks", {}, {"losses": "ppo"}),
    "latent": ("latent", {}, {"losses": "ppo"}),
    "fp16": ("dense", {"fp16": True, "initial_loss_scale": 256}, {"losses": "ppo"}),
    "offloaded": ("dense", {"optimizer_cpu_offload": True}, {"losses": "ppo"}),
}
WITH_TE = ["shared", "packed", "lora", "moe"]


def every_verb(folder, path, options, objective):
    engine = Engine(path, lr=1e-3, micro_batch_size=4, **options)
    objective = Objective(**objective)
    drawn = engine.sample([[5, 17, 9, 3], [5, 17, 2]], num_samples=2, max_new_tokens=3, stop_ids=[])
    engine.sample([[5]], max_new_tokens=1, top_p=0.9, top_k=5, stop_ids=[])
    samples = rollout(1)
    if options.get("router_replay"):
        samples = [sample | {"reward": number} for number, sample in enumerate(drawn)]
    before = torch.cat(engine.forward(samples))
    loss = engine.forward_backward(samples, objective)["loss"]
    assert math.isfinite(loss) and not engine.optim_step()["skipped"]
    after = torch.cat(engine.forward(samples))
    assert not torch.equal(before, after)

    engine.save_state(folder / "state")
    engine.forward_backward(samples, objective)
    assert all(gradient.is_cpu for gradient in engine.gradients().values())
    engine.optim_step()
    engine.load_state(folder / "state")
    assert torch.equal(after, torch.cat(engine.forward(samples)))
    engine.export(folder / "export")
    config = engine._policy.config
    return config.params_dtype, config.transformer_impl


@pytest.mark.parametrize(
    ("name", "with_te"),
    [(name, False) for name in SET_UPS]
    + [pytest.param(name, True, marks=() if name in WITH_TE else pytest.mark.slow) for name in SET_UPS],
)
def test_every_verb(model, tmp_path, name, with_te):
    kind, options, objective = SET_UPS[name]
    if name == "teacher":
        options = {"teacher": {"hf_model": model("deep")}}
    [found] = on_device(1, every_verb, tmp_path, model(kind), options, objective, with_te=with_te)
    assert found == (torch.float16 if name == "fp16" else torch.bfloat16, "transformer_engine" if with_te else "local")
    assert (tmp_path / "export" / "config.json").exists()


TP = {"tensor_model_parallel_size": 2, "sequence_parallel": True}
LAYOUTS = {
    "tp2-dp4": ("deep", TP | OVERLAPPED, CORRECTED),
    "tp2-cp2-dp2-teacher": ("deep", TP | {"context_parallel_size": 2}, {"losses": {"distill": {"top_k": 4}}}),
    "tp2-pp2-dp2-virtual": ("deep", TP | {"pipeline_model_parallel_size": 2} | VIRTUAL | OVERLAPPED, CORRECTED),
    "tp2-ep2": ("moe", TP | {"expert_model_parallel_size": 2, "moe_aux_loss_coeff": 0.01}, {"losses": "ppo"}),
}


def as_one_of_many(path, options, objective):
    from support.device.ledger import LEDGER

    engine = Engine(path, lr=1e-4, micro_batch_size=4, make_vocab_size_divisible_by=1, **options)
    if not options.keys() & {"context_parallel_size", "expert_model_parallel_size"}:  # There, echoes would never end.
        engine.decode([SamplingRequest(tokens=[5, 17, 9], seed=0, max_new_tokens=2, stop_ids=())], local=True)

    def update():
        engine.forward_backward(rollout(), Objective(**objective), local=True)
        engine.optim_step()

    update()
    return LEDGER.count(update).waits


@pytest.mark.parametrize("with_te", [False, True], ids=["local", "te"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_one_rank_of_eight_sends_no_object_over_nccl(model, name, with_te):
    kind, options, objective = LAYOUTS[name]
    if "teacher" in name:
        options = options | {"teacher": {"hf_model": model(kind)}}
    for rank in (0, 7) if "pp2" in name else (7,):
        [waits] = on_device(8, as_one_of_many, model(kind), options, objective, with_te=with_te, as_rank=rank)
        ours = {where: count for where, count in waits.items() if "@ megatron_rl" in where}
        assert not [where for where in ours if "megatron_rl.distributed.ranks" in where]
        assert sum(ours.values()) <= 12, ours


def both_samplers(path):
    engine = Engine(path)
    embedded = EmbeddedSampler(read_model_spec(path), torch.bfloat16, engine.vocab_size, 4)
    embedded.update_weights(engine)
    prompts = ([5, 17, 9, 3], [7, 2])
    requests = [SamplingRequest(tokens=ids, seed=0, max_new_tokens=3, temperature=0, stop_ids=()) for ids in prompts]
    return engine.decode(requests), embedded.decode(requests)


def test_the_samplers_agree(model):
    [(sharded, embedded)] = on_device(1, both_samplers, model("dense"))
    for ours, theirs in zip(sharded, embedded, strict=True):
        assert ours.tokens == theirs.tokens
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=0.03)


def plain_loop():
    from support.device.ledger import LEDGER

    runpy.run_path(str(ROOT / "examples" / "plain_loop.py"))["train"](steps=1)
    return ranks.device().type, any("triton" in where for where in LEDGER.counts.launches)


def test_the_hooks_in_a_plain_loop():
    assert on_device(1, plain_loop) == [("cuda", True)]
