"""Shared prefixes against the oracle, which computes every sample alone."""

import random

import pytest
import torch
from support import oracle
from support.oracle import assert_matches, expected
from support.parity import ALL_TERMS, LAYOUTS, MOE_LAYOUTS, check, train
from support.plain import by_autograd, plain_model, through_the_schedule
from support.ranks import layout, new_engine, on_ranks
from support.trees import FOREST, assert_shared, samples_of

from megatron_rl import Hooks, InputError, Objective

ROOMY = {"micro_batch_size": 6}
BALANCED = {"moe_router_load_balancing_type": "seq_aux_loss", "moe_aux_loss_coeff": 0.5}


def by_size(layouts):
    """Eight ranks are slow on a small machine."""
    return [pytest.param(name, marks=[pytest.mark.slow] * (size > 4)) for name, (size, _) in layouts.items()]


@pytest.mark.parametrize("name", by_size(LAYOUTS))
def test_every_layout(models, name):
    for model, losses, options in (
        ("qwen3", ALL_TERMS, {"chunk_size": 5}),
        ("qwen2", {"gspo": {}}, {"calculate_per_token_loss": True, "packing": False}),
    ):
        assert_shared(check(models[model], samples_of(models[model]), losses, LAYOUTS[name], **ROOMY, **options))


@pytest.mark.parametrize("name", by_size(MOE_LAYOUTS))
def test_moe_with_its_balancing_loss(models, name):
    assert_shared(check(models["moe"], samples_of(models["moe"]), ALL_TERMS, MOE_LAYOUTS[name], **ROOMY, **BALANCED))


@pytest.mark.parametrize("support", ["student_top_k", "full", "sampled"])
@pytest.mark.parametrize("name", ["tp2-cp2-sp-recomputed", "pp2-dp2-virtual-overlapped"])
def test_distillation_with_and_without_the_teachers_own_prompt(models, name, support):
    samples = [
        sample | ({"teacher_prompt_tokens": [9, 8, 7, 6, 5, 4, 3, number % 4]} if number % 2 else {})
        for number, sample in enumerate(samples_of(models["llama"]))
    ]
    samples = [{key: value for key, value in sample.items() if key != "teacher_logprobs"} for sample in samples]
    losses = {"distill": {"support": support} | ({"top_k": 5} if "top" in support else {"alpha": 1})}
    size, options = LAYOUTS[name]
    results = on_ranks(
        size, train, models["llama"], samples, losses, teacher={"hf_model": models["teacher"]}, **options | ROOMY
    )
    assert_matches(results, expected(models["llama"], samples, losses, teacher=[(1, oracle.load(models["teacher"]))]))
    assert_shared(results)


def scores_and_positions(model, samples, **options):
    engine = new_engine(model, **options)
    bare = [{key: sample[key] for key in ("tokens", "loss_mask")} for sample in samples]
    positions = []

    def count(module, arguments):
        if isinstance(module, torch.nn.Module) and type(module).__name__ == "VocabParallelEmbedding":
            positions.append(arguments[0].numel())

    with torch.nn.modules.module.register_module_forward_pre_hook(count):
        completed = engine.complete(bare, {"kl": {}})
        return engine.forward(bare), [sample["reference_logprobs"] for sample in completed], sum(positions)


def test_scoring_passes_share_too(models):
    samples, model = samples_of(models["llama"]), oracle.load(models["llama"])
    alone = [oracle.logprobs(model, s["tokens"]).detach().float() * torch.tensor(s["loss_mask"]) for s in samples]
    for old, reference, positions in on_ranks(
        2, scores_and_positions, models["llama"], samples, **layout(tp=2)[1], **ROOMY
    ):
        torch.testing.assert_close([old, reference], [alone, alone], atol=1e-5, rtol=1e-5)
        assert positions < sum(map(len, FOREST))  # of two passes


@pytest.mark.parametrize("budget", [1, 24, 32, 48])
def test_a_tree_that_exceeds_the_budget_is_split(models, budget):
    model = models["llama"]
    metrics, _ = check(model, samples_of(model), ALL_TERMS, layout(), max_tokens_per_micro_batch=budget)[0]
    assert (metrics["tokens/computed"] < metrics["tokens/given"]) == (budget > 1)


def test_it_can_be_turned_off(models):
    model = models["llama"]
    metrics, _ = check(model, samples_of(model), ALL_TERMS, layout(), share_prefixes=False, **ROOMY)[0]
    assert metrics["tokens/computed"] == metrics["tokens/given"] == sum(len(tokens) - 1 for tokens in FOREST)


def random_tree(seed):
    """Each sequence is new, a twin, a beginning of an earlier one, or a branch of one."""
    generator = random.Random(seed)
    sequences = []
    for _ in range(generator.randint(2, 10)):
        stem = generator.choice(sequences) if sequences and seed % 6 and generator.random() < 0.9 else ()
        kept = len(stem) if generator.random() < 0.5 else generator.randint(0, len(stem))
        added = generator.choice([0, 0, 1, 3, 9]) if kept >= 2 else generator.randint(2, 20)
        sequences.append((*stem[:kept], *(generator.randrange(oracle.VOCAB) for _ in range(added))))
    return tuple(sequences)


@pytest.mark.parametrize("shape", [layout(), layout(cp=2, dp=2)], ids=["one", "cp2-dp2"])
def test_random_trees(models, shape):
    did_share = set()
    for seed in range(12):
        samples = samples_of(models["llama"], random_tree(seed))
        budget = random.Random(seed).choice([24, 48, 200])
        metrics, _ = check(models["llama"], samples, ALL_TERMS, shape, max_tokens_per_micro_batch=budget)[0]
        did_share.add(metrics["tokens/computed"] < metrics["tokens/given"])
    assert did_share == {True, False}


def through_hooks(settings, options):
    samples = [{"tokens": list(tokens), "advantages": (-1.0) ** number} for number, tokens in enumerate(FOREST)]
    wanted = by_autograd(samples, gpt=settings.get("gpt"))
    model = plain_model(**settings)
    step = Hooks(model, share_prefixes=True, **ROOMY, **options).step(
        samples, Objective("importance_sampling"), on_policy=True
    )
    return through_the_schedule(model, step), wanted, step.metrics()


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize(
    "positions", [{}, {"position_embedding_type": "rope", "rotary_percent": 0.5}], ids=["learned", "half-rope"]
)
def test_hooks_on_megatrons_own_block(positions, fused):
    found, wanted, metrics = on_ranks(1, through_hooks, {"gpt": positions}, {"fused": fused})[0]
    oracle.assert_tensors_match(found, wanted)
    assert_shared([(metrics, found)])


def refusal(settings, options, own_attention=False):
    model = plain_model(**settings)
    if own_attention:
        model.module.decoder.layers[1].self_attention.core_attention = torch.nn.Identity()
    with pytest.raises(InputError) as caught:
        Hooks(model, share_prefixes=True, **options)
    return str(caught.value)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (({"attention_dropout": 0.1}, {}), "attention_dropout"),
        (({"num_moe_experts": 2, "moe_aux_loss_coeff": 0.1}, {}), "moe_aux_loss_coeff"),
        (({}, {"forward": print}), "`forward`"),
        (({}, {}, True), "Identity"),
    ],
)
def test_hooks_refuse_what_sharing_would_change(arguments, named):
    assert named in on_ranks(1, refusal, *arguments)[0]
