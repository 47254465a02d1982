"""Training on samples with kept ids and the sampler's top-k, through the real schedule against the oracle."""

import json

import pytest
import torch
from support import oracle
from support.oracle import assert_matches, expected, with_kept_ids
from support.parity import LAYOUTS
from support.ranks import layout, new_engine, on_ranks, use_layout
from support.trees import assert_shared, samples_of
from transformers import TopKLogitsWarper, TopPLogitsWarper

from megatron_rl import Hooks, InputError, Objective
from megatron_rl.samplers.embedded import EmbeddedSampler
from megatron_rl.types.samples import as_sample
from megatron_rl.types.sampling import ABSENT

TP2_CP2 = layout(tp=2, cp=2, sequence_parallel=True)
PP2_DP2 = LAYOUTS["pp2-dp2-virtual-overlapped"]
OBJECTIVES = [
    {"ppo": {}, "kl": {"estimator": "k1"}},
    {"score_centered": {}},
    {"score_centered": {"importance_weights": False}, "gspo": {}},
    {"ppo": {}, "entropy": {"weight": 0.2}, "cross_entropy": {}},
    {"score_centered": {}, "distill": {"top_k": 5, "is_clip": 2.0}},
    {"distill": {"support": "sampled", "alpha": 1}},
]


def train_each(model, teacher, samples, **options):
    engine, results = new_engine(model, teacher={"hf_model": teacher}, lr=0.0, chunk_size=2, **options), []
    for losses in OBJECTIVES:
        results.append((engine.forward_backward(samples, Objective(losses)), engine.gradients()))
        engine.optim_step()
    engine.forward_backward_custom(samples, lambda _, logprobs: (torch.cat(logprobs).square().sum(), {}))
    return results, engine.gradients()


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        (TP2_CP2, {"micro_batch_size": 12}),
        pytest.param(PP2_DP2, {"packing": False, "share_prefixes": False}, marks=pytest.mark.slow),
    ],
    ids=["tp2-cp2-shared", "pp2-dp2-padded"],
)
def test_every_kind_of_term(models, shape, options):
    folder, model, teacher = models["qwen3"], oracle.load(models["qwen3"]), [(1, oracle.load(models["teacher"]))]
    samples = with_kept_ids(samples_of(folder), folder)
    if shape is PP2_DP2:  # Samples without a cut may stand beside the others, and so may single tokens.
        del samples[3]["kept_ids"]
        samples[5]["kept_ids"][-1] = []
    given = [{k: v for k, v in s.items() if k not in ("reference_logprobs", "teacher_logprobs")} for s in samples]
    results = on_ranks(shape[0], train_each, folder, models["teacher"], given, **shape[1] | options)

    # The reference has the policy's weights, and must be renormalised as the policy is.
    for sample in samples:
        sample["reference_logprobs"] = oracle.kept_logprobs(model, sample).tolist()
    for number, losses in enumerate(OBJECTIVES):
        found = [of_rank[number] for of_rank, _ in results]
        assert_matches(found, expected(model, samples, losses, teacher=teacher * ("distill" in losses)))
        if shape is TP2_CP2:
            assert_shared(found)
    model.zero_grad()
    sum((oracle.kept_logprobs(model, s) * torch.tensor(s["loss_mask"])).square().sum() for s in samples).backward()
    oracle.assert_tensors_match(results[0][1], oracle.named(model))


CUT = {"top_p": 0.8, "top_k": 9}


def sample_and_train(model, **options):
    engine = new_engine(model, temperature=0.4, **options)
    embedded = EmbeddedSampler(engine._spec, torch.float32, engine.vocab_size, 4)
    embedded.update_weights(engine)
    asked = {"max_new_tokens": 5, "num_samples": 3, "stop_ids": [0, 1, 2], "seed": 0, "top_logprobs": 7}
    found = []
    for sampler, cut in ((None, CUT), (embedded.decode, CUT), (None, {"top_p": 0.5}), (None, {})):
        samples = engine.sample([[4, 5, 6], [9]], sampler=sampler, **asked, **cut)
        samples = [sample | {"advantages": 1.0} for sample in json.loads(json.dumps(samples))]
        found.append((cut, samples, engine.forward(samples), engine.evaluate(samples, ["ppo", "score_centered"])))
    return found


def test_both_local_samplers_record_what_transformers_keeps_and_the_first_ratio_is_one(models):
    shape = layout(tp=2, pp=2)
    model, results = oracle.load(models["qwen3"]), on_ranks(shape[0], sample_and_train, models["qwen3"], **shape[1])
    assert all([one[1] for one in of_rank] == [one[1] for one in results[0]] for of_rank in results)
    for cut, samples, logprobs, metrics in results[0]:
        assert metrics["mean_ratio"] == pytest.approx(1, abs=1e-5)
        for sample, trained in zip(samples, logprobs, strict=True):
            torch.testing.assert_close(trained, torch.tensor(sample["sampling_logprobs"]), atol=1e-5, rtol=0)
            start = sample["loss_mask"].index(1)
            scores = oracle.log_distribution(model, sample["tokens"], 0.4)[start - 1 :].detach()
            scores = TopPLogitsWarper(cut.get("top_p", 1.0))(None, TopKLogitsWarper(cut.get("top_k", 37))(None, scores))
            kept = [row.isfinite().nonzero()[:, 0].tolist() for row in scores]
            assert sample.get("kept_ids") == ([[]] * start + kept if cut else None)
            top = scores.log_softmax(1).float().topk(7)
            assert sample["sampling_topk_ids"][start:] == (top.indices * top.values.isfinite()).tolist()
            found = torch.tensor(sample["sampling_topk_logprobs"][start:])
            torch.testing.assert_close(found, top.values.clamp(min=ABSENT), atol=2e-5, rtol=0)


def through_hooks(samples, fused):
    import plain_loop

    use_layout({f"hooks_{fused}_parallel_size": 2})  # The example makes its own groups.
    hooks = Hooks(plain_loop.build()[0], fused=fused)
    whole = hooks.logprobs([{"tokens": [3, token]} for token in (4, 6)])
    step = hooks.step(samples, "score_centered", forward_only=True)
    step.run()
    return torch.stack(whole)[:, 1], hooks.logprobs(samples)[0][1], step.metrics()


@pytest.mark.parametrize("fused", [True, False])
def test_the_hooks_renormalise_too(fused):
    sample = {"tokens": [3, 4], "kept_ids": [[], [6, 4]], "sampling_logprobs": [0, -0.7], "advantages": 1}
    sample |= {"sampling_topk_ids": [[], [4]], "sampling_topk_logprobs": [[], [-0.7]]}
    ((whole, kept, metrics),) = on_ranks(1, through_hooks, [sample], fused)
    assert kept.item() == pytest.approx(whole.log_softmax(0)[0].item(), abs=1e-6)
    assert metrics["mean_ratio"] == pytest.approx((kept + 0.7).exp().item(), abs=1e-6)


SAMPLE = {"tokens": [3, 4, 5], "loss_mask": [0, 1, 1], "kept_ids": [None, [9, 4], [5]]}


def test_kept_ids_are_stored_without_padding_and_survive_a_file():
    sample = as_sample(SAMPLE, "row 1")
    assert (sample["kept_ids"].tolist(), sample["kept_counts"].tolist()) == ([4, 9, 5], [0, 2, 1])
    for again in (json.loads(json.dumps(sample.to_json())), dict(sample)):
        assert as_sample(again, "row 1").kept.as_lists() == [[], [4, 9], [5]]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"kept_ids": [[9, 4], [5]]}, "has 2 entries but tokens has 3"),
        ({"kept_ids": [[9, 4], [5], []]}, r"kept_ids\[1\] lacks the id 4"),
        ({"kept_ids": [[], [4, 4], [5]]}, "an id twice"),
        ({"kept_ids": [[], [4, -1], [5]]}, "a list of ids for each token"),
        ({"kept_ids": [3, 4, 5]}, "a list of ids for each token"),
        ({"kept_ids": [4, 5], "kept_counts": [0, 2, 1]}, "must add up"),
        ({"sampling_topk_ids": [[], [1, 2], [1, 2]]}, "together"),
        ({"sampling_topk_ids": [[], [1, 1], [1, 2]], "sampling_topk_logprobs": [[], [-1, -2], [-1, -2]]}, "differ"),
        (
            {"sampling_topk_ids": [[], [1, 2], [1, 2]], "sampling_topk_logprobs": [[], [0.6, 0.3], [-1, -2]]},
            "log-probs",
        ),
    ],
)
def test_bad_fields_are_named(fields, message):
    with pytest.raises(InputError, match=f"row 1: .*{message}"):
        as_sample(SAMPLE | fields, "row 1")


@pytest.mark.parametrize(("loss", "message"), [("dpo", "dpo compares"), ("score_centered", "top_logprobs=8")])
def test_a_loss_that_cannot_use_a_sample_says_why(loss, message):
    sample = as_sample(SAMPLE | {"sampling_logprobs": [0, -1, 0], "advantages": 1.0}, "row 1")
    with pytest.raises(InputError, match=message):
        Objective(loss).inputs(["reference"]).check(sample)
