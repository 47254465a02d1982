"""local=True, with uneven DP shards and an empty rank, against the oracle on the whole batch."""

import math

import pytest
import torch
import torch.distributed as dist
from support import oracle
from support.oracle import assert_matches, expected, make_samples
from support.parity import AGGREGATIONS, ALL_TERMS, EP2, OVERLAPPED, VIRTUAL
from support.ranks import layout, new_engine, on_ranks, recorded_collectives
from support.trees import assert_shared, samples_of

from megatron_rl import Advantage, InputError, Metric, Objective, compute_advantages
from megatron_rl.distributed.data_parallel import DataParallelGroup
from megatron_rl.objectives.loss import LOSSES
from megatron_rl.objectives.metrics import reduce_metrics

DP4 = layout(dp=4)
PP2_DP2 = layout(pp=2, dp=2, **VIRTUAL, **OVERLAPPED)
OTHERS = {
    "pp2-dp2": PP2_DP2,
    "cp2-dp2": layout(cp=2, dp=2, calculate_per_token_loss=True, packing=False),
    "tp2-dp2": layout(tp=2, dp=2, sequence_parallel=True, max_tokens_per_micro_batch=24),
}


def own_part(engine, samples, empty=False):
    """Divide samples unevenly: of four ranks the second gets none, and of two the first gets one or none."""
    bounds = [0, 1, 1, 3, len(samples)] if engine.data_parallel_size == 4 else [0, int(not empty), len(samples)]
    return samples[bounds[engine.data_parallel_rank] : bounds[engine.data_parallel_rank + 1]]


def train_each(model, samples, objectives, *, local=True, empty=False, **options):
    engine, results = new_engine(model, lr=0.0, **options), []
    own = own_part(engine, samples, empty) if local else samples
    for objective in objectives:
        results.append((engine.forward_backward(own, objective, local=local), engine.gradients()))
        engine.optim_step()
    return results


def by_case(shape, *args, **options):
    return list(zip(*on_ranks(shape[0], train_each, *args, **shape[1] | options), strict=True))


def without(samples, *names):
    return [{key: value for key, value in sample.items() if key not in names} for sample in samples]


@pytest.mark.parametrize("every", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_every_loss_and_aggregation(models, every):
    # The manual's examples register further losses in this process, which the ranks can't import.
    importable = [name for name, loss in LOSSES.items() if loss.__module__.startswith(("megatron_rl.", "support."))]
    names = [name for name in importable if name not in ("gaussian_kl", "value", "dpo")]
    losses = {name: {"top_k": 5} if name == "distill" else {} for name in names}
    cases = [(losses, aggregation) for aggregation in AGGREGATIONS]
    if every:
        cases = [({name: losses[name]}, AGGREGATIONS[number % 5]) for number, name in enumerate(names)]
    samples = oracle.with_sampler_top_k(make_samples(models["llama"]), models["llama"])
    objectives = [Objective(chosen, aggregation=aggregation) for chosen, aggregation in cases]
    results = by_case(DP4, models["llama"], samples, objectives, teacher={"hf_model": models["teacher"]})
    for (chosen, aggregation), found in zip(cases, results, strict=True):
        teacher = [(1, oracle.load(models["teacher"]))] * ("distill" in chosen)
        assert_matches(found, expected(models["llama"], samples, chosen, aggregation, teacher=teacher))


@pytest.mark.parametrize("empty", [False, True])
@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.slow] * (n != "pp2-dp2")) for n in OTHERS])
def test_shared_prefixes_and_a_teacher_with_its_own_prompt(models, name, empty):
    samples = without(samples_of(models["llama"]), "teacher_logprobs")
    samples[-1] |= {"teacher_prompt_tokens": [9, 8, 7]}
    losses = ALL_TERMS | {"gspo": {}, "distill": {"support": "full"}}
    options = {"teacher": {"hf_model": models["teacher"]}, "micro_batch_size": 6, "empty": empty}
    (found,) = by_case(OTHERS[name], models["llama"], samples, [losses], **options)
    assert_matches(found, expected(models["llama"], samples, losses, teacher=[(1, oracle.load(models["teacher"]))]))
    if name == "pp2-dp2":
        assert_shared(found)


def test_moe_with_its_balancing_loss(models):
    samples = samples_of(models["moe"])
    balanced = {"moe_router_load_balancing_type": "seq_aux_loss", "moe_aux_loss_coeff": 0.5, "micro_batch_size": 6}
    (found,) = by_case(layout(dp=4, **EP2), models["moe"], samples, [ALL_TERMS], **balanced)
    assert_matches(found, expected(models["moe"], samples, ALL_TERMS, aux=0.5))


class ByLength(Advantage):
    """An advantage that reads the tokens, which no built-in one does."""

    needs = ()

    def per_sample(self, samples):
        lengths = torch.tensor([float(len(sample["tokens"])) for sample in samples])
        return (lengths - lengths.mean()).unbind(), {"longest": lengths.max().item()}


def test_corrections_advantages_and_passes_that_only_some_ranks_need(models):
    """Compare with one rank that has the whole batch, which other tests hold to the oracle."""
    samples = without(make_samples(models["llama"]), "advantages", "old_logprobs")
    samples = [sample | {"reward": math.sin(number), "group": number % 2} for number, sample in enumerate(samples)]
    samples[0] = without(samples, "reference_logprobs")[0] | {"rollout_is_weights": 0.5}
    rejecting = {"rollout_rs": "token_k2,seq_mean_k3", "rollout_rs_threshold": "0.8,0.6"}
    objectives = [
        Objective(
            ["ppo", "kl"], rollout_correction=rejecting | {"rollout_is": level, "rollout_is_batch_normalize": True}
        )
        for level in ("token", "sequence")
    ]
    objectives.append(Objective("ppo", rollout_correction=rejecting | {"bypass_mode": True}, advantage="rloo"))
    objectives += [Objective("ppo", advantage=advantage) for advantage in ("jsd", ByLength())]
    whole = by_case(layout(), models["llama"], samples, objectives, local=False)
    for found, ((metrics, gradients),) in zip(by_case(DP4, models["llama"], samples, objectives), whole, strict=True):
        assert found[0][0]["tokens/given"] == metrics.pop("tokens/given")
        del metrics["tokens/computed"]
        assert_matches(found, (metrics, gradients))


def scores(model, samples, **options):
    engine = new_engine(model, **options)
    own = own_part(engine, samples)
    completed = engine.complete(own, "kl", local=True)
    estimated, _ = compute_advantages(own, "centered", local=True)
    found = [engine.forward(own, local=True), [s["reference_logprobs"] for s in completed]]
    return own, found, [s["advantages"].item() for s in estimated], engine.evaluate(own, "cross_entropy", local=True)


@pytest.mark.parametrize("shape", [DP4, OTHERS["cp2-dp2"]])
def test_each_rank_gets_the_scores_of_its_own_samples(models, shape):
    model = oracle.load(models["llama"])
    samples = without(make_samples(models["llama"]), "reference_logprobs", "advantages")
    samples = [sample | {"reward": number, "group": "all"} for number, sample in enumerate(samples)]
    loss = expected(model, without(samples, "group"), {"cross_entropy": {}})[0]["loss"]
    for own, found, advantages, metrics in on_ranks(shape[0], scores, models["llama"], samples, **shape[1]):
        wanted = [oracle.logprobs(model, s["tokens"]).float() * torch.tensor(s["loss_mask"]) for s in own]
        torch.testing.assert_close(found, [wanted, wanted])
        assert advantages == [sample["reward"] - 3 for sample in own]
        assert metrics["loss"] == pytest.approx(loss, rel=1e-5)


def refusal(model, batches, **options):
    engine = new_engine(model, **options)
    with pytest.raises(InputError, match="one function of the whole batch"):
        engine.forward_backward_custom([], None, local=True)
    with pytest.raises(InputError) as caught:
        engine.forward_backward(batches[dist.get_rank()], "ppo", local=True)
    return str(caught.value)


GOOD = {"tokens": [1, 2, 3], "sampling_logprobs": [0, -1, -2], "reward": 1.0, "group": 0}


@pytest.mark.parametrize(
    ("change", "both", "message"),
    [
        ({"tokens": [1, 2, 99]}, True, "sample 0 of data-parallel rank 1: tokens holds the id 99"),
        ({"sampling_logprobs": [0, -1, math.nan]}, True, "sample 0 of data-parallel rank 1: sampling_logprobs[2]"),
        ({"reward": None}, True, "sample 0 of data-parallel rank 1: no 'advantages'"),
        ({"advantages": 1.0}, True, "sample 0 of data-parallel rank 0: no 'advantages'"),
        ({"group": 1}, True, "no other sample is in its group"),
        ({"tokens": [1, 2, 4]}, False, "Ranks 2 and 3 were given different samples"),
    ],
)
def test_one_ranks_mistake_is_raised_on_all(models, change, both, message):
    batches = [[GOOD], [GOOD], [GOOD | change if both else GOOD], [GOOD | change]]
    found = on_ranks(4, refusal, models["llama"], batches, tensor_model_parallel_size=2)
    assert all(message in text for text in found), found


def reduced(parts):
    values = parts[dist.get_rank()].to("cuda" if torch.cuda.is_available() else "cpu")
    metrics = {q: Metric(values, "quantile", q=q) for q in (0, 0.37, 0.9, 1)}
    with recorded_collectives() as calls:
        found = reduce_metrics(
            metrics | {kind: Metric(values, kind) for kind in ("min", "max")}, DataParallelGroup(dist.group.WORLD)
        )
    return found, max(size for _, size in calls)


def test_the_quantile_is_exact_and_no_token_travels():
    values = torch.randn(30_000, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    values[::3] = values[::3].round()  # Ties, and both zeros.
    for found, largest in on_ranks(4, reduced, values.split([1, 0, 20_000, 9_999])):
        wanted = {q: values.quantile(q).item() for q in (0, 0.37, 0.9, 1)}
        assert found == pytest.approx(wanted | {"min": wanted[0], "max": wanted[1]}, rel=1e-14, abs=0)
        assert largest <= 512
