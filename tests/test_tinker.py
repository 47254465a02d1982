"""Tinker's own objects and loss functions."""

import pytest
import torch
from support import oracle
from support.oracle import assert_tensors_match, make_samples
from support.ranks import layout, new_engine, on_ranks

from megatron_rl import Objective


def tinker_loss(data, logprobs_list):
    terms = [
        (logprobs * datum.loss_fn_inputs["weights"].to_torch().float()).sum()
        for datum, logprobs in zip(data, logprobs_list, strict=True)
    ]
    loss = torch.stack(terms).prod() / 100 + logprobs_list[0].square().sum()
    return loss, {"first": terms[0].item()}


def with_tinker(model, data, **options):
    engine, results = new_engine(model, lr=0.0, **options), []
    for objective in (
        tinker_loss,
        Objective("cross_entropy", aggregation="token-sum"),
        Objective("importance_sampling", aggregation="token-sum"),
    ):
        (engine.forward_backward_custom if objective is tinker_loss else engine.forward_backward)(data, objective)
        results.append(engine.gradients())
        engine.optim_step()
    return results


def test_tinker_data_and_loss_functions_run_unchanged(models):
    tinker = pytest.importorskip("tinker")
    model, data = oracle.load(models["llama"]), []
    for s in make_samples(models["llama"], (9, 14)):
        fields = {
            "target_tokens": [*s["tokens"][1:-2], 30, 31],
            "logprobs": s["sampling_logprobs"][1:],
            "advantages": s["advantages"][1:],
        }
        fields["weights"] = [m * (1.5 - i % 3) for i, m in enumerate(s["loss_mask"][1:])]
        fields["mask"] = [1.0] * len(fields["weights"])
        inputs = {key: tinker.TensorData.from_torch(torch.tensor(value)) for key, value in fields.items()}
        data.append(tinker.Datum(model_input=tinker.ModelInput.from_ints(s["tokens"][:-1]), loss_fn_inputs=inputs))
    size, options = layout(cp=2)
    for kind, found in enumerate(on_ranks(size, with_tinker, models["llama"], data, **options)[0]):
        given = [{key: value.to_torch() for key, value in datum.loss_fn_inputs.items()} for datum in data]
        everything = [oracle.log_distribution(model, [*datum.model_input.to_ints(), 0]) for datum in data]
        logprobs = [e.gather(1, g["target_tokens"][:, None])[:, 0] for e, g in zip(everything, given, strict=True)]
        terms = [
            -g["weights"] * (lp if kind == 1 else (lp - g["logprobs"]).exp() * g["advantages"])
            for g, lp in zip(given, logprobs, strict=True)
        ]
        model.zero_grad()
        (torch.cat(terms).sum() if kind else tinker_loss(data, logprobs)[0]).backward()
        assert_tensors_match(found, oracle.named(model))


def with_objective(model, data):
    engine = new_engine(model)
    return engine.forward_backward(data, {"ppo": {}, "kl": {}}), engine.gradients()


def test_a_datum_without_a_mask_trains_its_response_alone(models):
    """As Tinker's cookbook builds one: targets, log-probs and advantages are 0 over the prompt."""
    tinker = pytest.importorskip("tinker")
    model, data, samples = oracle.load(models["llama"]), [], []
    for s, advantage in zip(make_samples(models["llama"], (9, 14, 12)), (1.0, -0.5, 0.0), strict=True):
        response = s["tokens"][6:]
        fields = {"target_tokens": response, "logprobs": s["sampling_logprobs"][6:]}
        fields["advantages"] = [advantage] * len(response)
        inputs = {key: tinker.TensorData.from_torch(torch.tensor([0] * 5 + value)) for key, value in fields.items()}
        data.append(tinker.Datum(model_input=tinker.ModelInput.from_ints(s["tokens"][:-1]), loss_fn_inputs=inputs))
        sample = {"tokens": s["tokens"], "loss_mask": [0] * 6 + [1] * len(response)}
        sample |= {"sampling_logprobs": s["sampling_logprobs"], "advantages": [advantage] * len(s["tokens"])}
        samples.append(sample | {"reference_logprobs": oracle.logprobs(model, s["tokens"]).tolist()})
    wanted = oracle.expected(model, samples, {"ppo": {}, "kl": {}})
    oracle.assert_matches(on_ranks(1, with_objective, models["llama"], data), wanted)


def in_tinkers_words(model, samples, adam):
    engine = new_engine(model, context_parallel_size=2, lr=1.0)
    config = {"clip_high_threshold": 1.1}
    first = engine.forward_backward(samples, loss_fn="ppo", loss_fn_config=config, return_logprobs=True)
    gradients = engine.gradients()
    engine.optim_step(adam)
    engine.forward_backward(samples, loss_fn="ppo", loss_fn_config=config)
    engine.optim_step(adam)
    return first, gradients, engine.forward(samples)


def test_loss_fn_adam_params_and_the_logprobs_of_the_training_pass(models):
    tinker = pytest.importorskip("tinker")
    model, samples = oracle.load(models["llama"]), make_samples(models["llama"])
    adam = tinker.AdamParams(learning_rate=0.01, beta1=0.5, beta2=0.6, eps=0.1)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, betas=(0.5, 0.6), eps=0.1)

    def logprobs():
        return [oracle.logprobs(model, s["tokens"]).detach().float() * torch.tensor(s["loss_mask"]) for s in samples]

    before, wanted = logprobs(), []
    for _ in range(2):
        wanted.append(oracle.expected(model, samples, {"ppo": {"clip_high_threshold": 1.1}}, "token-sum"))
        optimizer.step()
    for metrics, gradients, after in on_ranks(2, in_tinkers_words, models["llama"], samples, adam):
        torch.testing.assert_close([metrics.pop("logprobs"), after], [before, logprobs()], rtol=1e-5, atol=1e-5)
        oracle.assert_matches([(metrics, gradients)], wanted[0])


def with_rows(model, rows):
    engine = new_engine(model, tokenizer_type="NullTokenizer", vocab_size=oracle.VOCAB)
    return [(s["tokens"].tolist(), s["loss_mask"].tolist()) for s in engine.complete(rows, "cross_entropy")]


def test_rows_of_text_are_tokenized(models):
    rows = [{"prompt": "1 2", "completion": " 3"}, {"tokens": [4, 5], "prompt": "6"}]
    rows.append({"prompt": "7", "chosen": " 8", "rejected": " 9 9"})
    end = oracle.VOCAB - 1
    assert on_ranks(1, with_rows, models["llama"], rows)[0] == [
        ([1, 2, 3, end], [0, 0, 1, 1]),
        ([4, 5], [0, 1]),
        ([7, 8, end], [0, 1, 1]),
        ([7, 9, 9, end], [0, 1, 1, 1]),
    ]
