"""The critic against transformers with a value head, and through the command line."""

import pytest
import torch
from support import oracle
from support.commands import ONE_RANK, gain, train
from support.critic import plain_gae, rewarded
from support.parity import OVERLAPPED, VIRTUAL
from support.ranks import layout, new_engine, on_ranks
from support.trees import samples_of

from megatron_rl import InputError, Objective
from megatron_rl.training.prepare import prepare_run

LAYOUTS = {
    "tp2-cp2": layout(tp=2, cp=2, sequence_parallel=True, calculate_per_token_loss=True),
    "pp2-dp2": layout(pp=2, dp=2, **VIRTUAL, **OVERLAPPED),
    "tp2-fp16": layout(tp=2, fp16=True, loss_scale=64.0),
}
GAE = {"gamma": 0.9, "lam": 0.8, "kl_coef": 0.1}
OBJECTIVE = Objective({"ppo": {}, "value": {"weight": 0.7, "clip": 0.3}}, advantage={"gae": GAE})
HEAD = torch.randn(33, generator=torch.Generator().manual_seed(0)) / 6


def one_step(model, samples, kind, **options):
    """Each DP rank passes its own samples. The first has no old values, so the critic supplies them."""
    engine = new_engine(model, critic={"kind": kind}, micro_batch_size=6, **options)
    engine.set_weights({"critic.value_head": HEAD})
    own = samples[engine.data_parallel_rank :: engine.data_parallel_size]
    return engine.forward_backward(own, OBJECTIVE, local=True), engine.gradients()


def expected(folder, samples, kind):
    policy, head = oracle.load(folder), HEAD.clone().requires_grad_()
    critic = oracle.load(folder) if kind == "model" else policy
    values = [
        critic.model(torch.tensor([s["tokens"][:-1]])).last_hidden_state[0] @ head[:-1] + head[-1] for s in samples
    ]
    samples = [{"old_values": [0, *v.tolist()]} | s for s, v in zip(samples, values, strict=True)]
    advantages, returns, explained = plain_gae(samples, **GAE)
    samples = [s | {"advantages": a, "returns": r} for s, a, r in zip(samples, advantages, returns, strict=True)]
    metrics, _ = oracle.expected(policy, samples, {"ppo": {}})

    tokens = [oracle.loss_tokens(s, {"values": v}) for s, v in zip(samples, values, strict=True)]
    now, old, wanted = (torch.cat([t[name] for t in tokens]) for name in ("values", "old_values", "returns"))
    plain, clipped = (now - wanted) ** 2, (old + (now - old).clamp(-0.3, 0.3) - wanted) ** 2
    loss = torch.maximum(plain, clipped).mean() / 2
    (0.7 * loss).backward()
    assert 0 < (clipped > plain + 1e-9).sum() < len(now)
    metrics["loss"] += 0.7 * loss.item()
    metrics |= {
        "loss/value": 0.7 * loss.item(),
        "loss/value/unweighted": loss.item(),
        "critic/value_mean": now.mean().item(),
        "critic/return_mean": wanted.mean().item(),
        "critic/clip_fraction": (clipped > plain + 1e-9).double().mean().item(),
        "critic/explained_variance": explained,
        "advantages/kl": torch.cat([t["old_logprobs"] - t["reference_logprobs"] for t in tokens]).mean().item(),
    }
    gradients = oracle.named(policy) | {"critic.value_head": head.grad}
    if kind == "model":
        gradients |= {f"critic.{name}": gradient for name, gradient in oracle.named(critic).items()}
    return metrics, gradients


@pytest.mark.parametrize("kind", ["model", "head"])
@pytest.mark.parametrize("name", ["tp2-cp2", "pp2-dp2", pytest.param("tp2-fp16", marks=pytest.mark.slow)])
def test_both_models_gradients(models, name, kind):
    folder = models["qwen3" if kind == "head" else "llama"]
    samples = rewarded(samples_of(folder))
    del samples[0]["old_values"]
    results = on_ranks(LAYOUTS[name][0], one_step, folder, samples, kind, **LAYOUTS[name][1])
    wanted = expected(folder, samples, kind)
    if "fp16" in name:  # It shows that the loss scale is undone, to what half precision allows.
        oracle.assert_tensors_match(results[0][1], wanted[1], 3e-2)
    else:
        oracle.assert_matches(results, wanted)


def warm_up(model, samples, kind):
    engine = new_engine(model, critic={"kind": kind, "lr": 0.001, "warmup_steps": 2}, lr=0.01)
    start, history = engine.forward(samples)[0], []
    for _ in range(3):
        metrics = engine.forward_backward(samples, OBJECTIVE) | engine.optim_step()
        history.append((metrics["loss/value"], torch.equal(engine.forward(samples)[0], start)))
    return history


@pytest.mark.parametrize("kind", ["model", "head"])
def test_only_the_critic_learns_in_its_warm_up(models, kind):
    samples = rewarded(samples_of(models["llama"]))
    losses, unmoved = zip(*on_ranks(1, warm_up, models["llama"], samples, kind)[0], strict=True)
    assert unmoved == (True, True, False)
    assert losses[0] > losses[1] > losses[2]


CRITIC = [
    "rl.critic.lr=5e-3",
    "rl.critic.warmup_steps=2",
    "rl.losses=[ppo, value]",
    "rl.advantage=gae",
    "rl.group_size=1",
]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["model", "head"])
def test_tiny_learns_without_groups_and_resumes_under_another_layout(tmp_path, kind):
    options = [*CRITIC, f"rl.critic.kind={kind}", "rl.epochs_per_rollout=2", "train_iters=60"]
    whole = train(tmp_path, *options, *ONE_RANK, save="whole")
    assert gain(whole) > 0.3
    # Before the first token, only the prompt's rate of success can be known, so little variance can be explained.
    assert whole[-1]["critic/value_mean"] == pytest.approx(whole[-1]["critic/return_mean"], abs=0.15)
    assert max(line["critic/explained_variance"] for line in whole) > 0
    train(tmp_path, *options, "pipeline_model_parallel_size=1", "train_iters=5")
    resumed = train(tmp_path, *options, "tensor_model_parallel_size=1", "train_iters=9")
    for line, wanted in zip(resumed, whole[:9], strict=True):
        assert line == pytest.approx(wanted, rel=1e-4, abs=1e-5)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["rl.critic.lr=0.1"], "rl.critic: nothing trains it"),
        (["rl.advantage=gae"], "rl.critic: the value loss and the gae advantage need one"),
        (["rl.critic.lr=0.1", "rl.losses=[ppo, value]"], "rl.advantage: the value loss learns the returns"),
    ],
)
def test_half_a_setup_is_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        prepare_run("tiny", overrides)
