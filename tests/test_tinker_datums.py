"""All that a Tinker datum, loss config or optimizer's parameters hold is either read or named."""

import math
import warnings
from types import SimpleNamespace

import pytest
import torch
from support import oracle
from support.plain import plain_model
from support.ranks import layout, new_engine, on_ranks

from megatron_rl import Hooks, InputError
from megatron_rl.base.errors import SetupWarning
from megatron_rl.distributed.data_parallel import ALONE
from megatron_rl.objectives.losses.tinker import objective_for, tinker_objective
from megatron_rl.types.tinker import AdamParams, as_adam_params

tinker = pytest.importorskip("tinker")

TOKENS = [3, 9, 4, 20, 7, 1, 30, 12]
WIDE = {"clip_low_threshold": 0.5, "clip_high_threshold": 2.0}


def datum_of(folder, log_ratios, **inputs):
    """Seven targets with advantages of 1, whose log-probs exceed the sampler's by `log_ratios`."""
    sampled = oracle.logprobs(oracle.load(folder), TOKENS)[1:].detach() - torch.tensor(log_ratios)
    inputs = {"target_tokens": TOKENS[1:], "logprobs": sampled.tolist(), "advantages": [1.0] * 7} | inputs
    return tinker.Datum(model_input=tinker.ModelInput.from_ints(TOKENS[:-1]), loss_fn_inputs=inputs)


def losses_of(folder, calls):
    engine = new_engine(folder)
    return [engine.forward_backward(*arguments, **keywords)["loss"] for arguments, keywords in calls]


def test_losses_have_tinkers_values(models):
    folder = models["llama"]
    marked = datum_of(folder, [0.1] * 3 + [-0.5] * 4, sequence_ratio_mask=[1, 1, 1, 0, 0, 0, 0])
    bounded = datum_of(folder, [math.log(1.5)] * 7, **{key: [value] * 7 for key, value in WIDE.items()})
    plain, moved = datum_of(folder, [0.0] * 7), datum_of(folder, [math.log(1.5)] * 7)
    calls = [
        (([marked],), {"loss_fn": "gspo", "loss_fn_config": WIDE}),
        (([bounded],), {"loss_fn": "ppo"}),
        (([plain], "ppo"), {}),
        (([moved], "ppo", WIDE), {}),
        (([moved], "gspo"), {}),
    ]
    wanted = [-7 * math.exp(0.1), -10.5, -7, -10.5, -7 * 1.0004]
    assert on_ranks(1, losses_of, folder, calls)[0] == pytest.approx(wanted, rel=1e-5)


def formula(model, datum, loss_fn):
    given = {key: value.to_torch() for key, value in datum.loss_fn_inputs.items()}
    logprobs = oracle.logprobs(model, TOKENS)[1:]
    log_ratio, advantages = logprobs - given["logprobs"], given["advantages"]
    if loss_fn == "gspo":
        marked = given.get("sequence_ratio_mask", torch.ones(7)) != 0
        log_ratio = log_ratio[marked].mean().detach() + logprobs - logprobs.detach()
    low, high = (given.get(key, torch.tensor(value)) for key, value in WIDE.items())
    ratio = log_ratio.exp()
    clipped = torch.minimum(torch.maximum(ratio, low), high)
    gain = torch.minimum(ratio * advantages, clipped * advantages)
    if loss_fn == "cispo":
        gain = clipped.detach() * logprobs * advantages
    return -(gain * given.get("weights", 1)).sum()


def gradients_of(folder, data, **options):
    engine, results = new_engine(folder, lr=0.0, **options), {}
    for loss_fn in ("ppo", "gspo", "cispo"):
        results[loss_fn] = engine.forward_backward(data, loss_fn, WIDE)["loss"], engine.gradients()
        engine.optim_step()
    return results


def test_gradients_where_only_some_datums_have_thresholds_and_a_ratio_mask(models):
    folder, model = models["llama"], oracle.load(models["llama"])
    log_ratios, signs = [0.3, -0.4, 0.9, -0.9, 0.2, 0.05, -0.1], [1.0, -1.0, 1.0, -1.0, 1.0, 1.0, -1.0]
    own = {"clip_low_threshold": [0.9, 0.9, 0.1, 0.1, 1, 1, 0.95], "clip_high_threshold": [1.1, 1.1, 3, 3, 1.3, 1, 1]}
    marked = {"sequence_ratio_mask": [1, 0, 2, 0, 0, 1, 1], "weights": [2.0, 1.0, -0.5, 0.0, 1.0, 3.0, 1.0]}
    data = [datum_of(folder, log_ratios, advantages=signs, **inputs) for inputs in (own, {}, marked, own | marked)]
    size, options = layout(cp=2)
    for loss_fn, (loss, gradients) in on_ranks(size, gradients_of, folder, data, **options)[0].items():
        model.zero_grad()
        wanted = sum(formula(model, datum, loss_fn) for datum in data)
        wanted.backward()
        assert loss == pytest.approx(wanted.item(), rel=1e-5)
        oracle.assert_tensors_match(gradients, oracle.named(model))


def on_one_of_two_ranks(folder, datum):
    engine = new_engine(folder)
    own = [datum] * engine.data_parallel_rank
    losses = [verb(own, "ppo", local=True)["loss"] for verb in (engine.forward_backward, engine.evaluate)]
    odd = {"model_input": [1], "loss_fn_inputs": {"target_tokens": [2], "weight": [0.0]}}
    for step in (engine.forward_backward, Hooks(plain_model()).step):
        with pytest.raises(InputError, match="sample 0 of data-parallel rank 1: .* Did you mean 'weights'"):
            step([odd] * engine.data_parallel_rank, "cross_entropy", local=True)
    return losses


def test_a_rank_without_datums_sums_and_refuses_as_the_others_do(models):
    found = on_ranks(2, on_one_of_two_ranks, models["llama"], datum_of(models["llama"], [0.0] * 7))
    assert found == [pytest.approx([-7, -7], rel=1e-5)] * 2


def small_datum(**inputs):
    given = {"target_tokens": [2, 3], "logprobs": [-1.0, -1.0], "advantages": [1.0, 1.0]}
    return {"model_input": [1, 2], "loss_fn_inputs": given | inputs}


IMAGE = tinker.ModelInput(chunks=[tinker.types.ImageChunk(data=b"0", format="png", expected_tokens=2)])


@pytest.mark.parametrize(
    ("datum", "message"),
    [
        (small_datum(loss_mask=[0, 1]), "no loss here reads 'loss_mask'"),
        (small_datum(reward=1.0), "no loss here reads 'reward'"),
        (small_datum() | {"weights": [0, 1]}, "nothing reads a datum's 'weights'"),
        (small_datum(rollout_is_weights=[1.0]), "rollout_is_weights must have one number for each token"),
        (small_datum(sequence_ratio_mask=[1]), "sequence_ratio_mask must have one number for each token"),
        (small_datum(sequence_ratio_mask=[0, 0]), "marks no token"),
        (small_datum(sequence_ratio_mask=[1, 1], weights=[0, 1]), "marks a token whose weight is 0"),
        (small_datum(clip_high_threshold=[0.2, 0.2]), "clip_high_threshold must be 1 or more"),
        (small_datum(clip_low_threshold=1.2), "clip_low_threshold must lie between 0 and 1"),
        (small_datum() | {"model_input": IMAGE}, "an image or audio chunk"),
        (small_datum() | {"loss_fn_inputs": [2, 3]}, "loss_fn_inputs is a list"),
    ],
)
def test_a_datum_that_would_be_misread_is_refused(datum, message):
    with pytest.raises(InputError, match=f"sample 0: .*{message}"):
        objective_for([datum], "gspo", ALONE)


def test_datums_and_samples_together_need_an_aggregation():
    with pytest.raises(InputError, match="mixes Tinker's datums"):
        objective_for([small_datum(), {"tokens": [1, 2]}], "ppo", ALONE)


def test_only_a_key_that_goes_unused_gets_a_warning():
    with pytest.warns(SetupWarning, match="'sequence_ratio_mask' in loss_fn_inputs"):
        objective_for([small_datum(sequence_ratio_mask=[1, 1])], "ppo", ALONE)
    with warnings.catch_warnings(action="error"):
        objective_for([small_datum(reference_logprobs=[-1, -1], clip_high_threshold=2)], ["ppo", "kl"], ALONE)


@pytest.mark.parametrize(
    ("loss_fn", "config", "message"),
    [
        ("stable_reinforce", None, "stable_reinforce"),
        ("ppo", {"clip_eps": 0.2}, "clip_eps: unknown option"),
        ("cross_entropy", WIDE, "clip_low_threshold: unknown option"),
        ("ppo", True, "expected keys and values"),
        (["ppo"], WIDE, "name its loss too"),
    ],
)
def test_a_loss_config_that_is_not_understood_is_refused(loss_fn, config, message):
    with pytest.raises(InputError, match=message):
        tinker_objective(loss_fn, config)


def test_adam_params_have_tinkers_fields_and_defaults():
    assert vars(AdamParams()) == tinker.AdamParams().model_dump()
    assert as_adam_params(tinker.AdamParams(beta1=0.5)) == AdamParams(beta1=0.5)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (tinker.DimuonParams(learning_rate=1e-3), "'dimuon' is not supported"),
        (tinker.DimuonParams(learning_rate=1e-3).model_dump(), "'dimuon' is not supported"),
        (tinker.types.optimizer.OptimParamsBase(type="adamw", learning_rate=1e-3, amsgrad=True), "amsgrad: unknown"),
        (SimpleNamespace(learning_rate=1e-3, momentum=0.9), "momentum: unknown option"),
        (tinker.AdamParams(beta2=1.0), "beta2: must be below 1"),
        (tinker.AdamParams(eps=0.0), "eps: must be above 0"),
    ],
)
def test_other_optimizer_parameters_are_refused(given, message):
    with pytest.raises(InputError, match=message):
        as_adam_params(given)
