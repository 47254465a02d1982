"""Sampling from snapshots, the base model and teachers, with each sampler, against transformers and PEFT."""

import threading
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
import yaml
from support import oracle, ranks
from support.own_servers import OwnServers
from support.real_servers import command_of
from support.sampling_server import SamplingServer
from support.service import (
    BASE,
    PLAIN_STEP,
    Client,
    datum,
    distribution,
    exported,
    generate,
    gradient_of,
    peft_model,
    serve,
    step_between,
    weighted_data,
    write_config,
)

from megatron_rl import InputError
from megatron_rl.decoding.decoder import Decoder
from megatron_rl.service import calls

DATA = weighted_data()
PROMPT = [(7 * position) % oracle.VOCAB for position in range(36)]  # It fills pages that a prefix cache would keep.
TARGETS = np.arange(70).reshape(35, 2) % 9 - 1
SCORED = {"prompt_logprobs": True, "topk_prompt_logprobs": 3, "target_ids": TARGETS}


def from_every_source(service):
    wide, narrow = Client(service, "wide").create(), Client(service, "narrow").create(rank=2, train_unembed=False)
    sources = {BASE: BASE, "teacher": "deep"}
    for name, client in (("early", wide), ("other", narrow), ("late", wide)):
        client.train(DATA)
        sources[client.save(name, "sampler_weights")] = client.call(calls.TakeSnapshot)
    wide.train(DATA)
    asked = [
        (key, generate(service, source, PROMPT, num_samples=count, **options))
        for count, options in ((18, {}), (1, SCORED))
        for key, source in sources.items()
    ]
    return [(key, future.result(80)) for key, future in asked]


def assert_drawn_from(model, result):
    for sequence in result.sequences[:: len(result.sequences) - 1 or 1]:
        rows = distribution(model, PROMPT + sequence.tokens[:-1])[len(PROMPT) - 1 :]
        wanted = rows.gather(1, torch.tensor(sequence.tokens)[:, None])[:, 0]
        torch.testing.assert_close(torch.tensor(sequence.logprobs), wanted.float())
        assert (len(sequence.tokens), sequence.stop_reason) == (6, "length")
    if result.prompt_logprobs is None:
        assert len({tuple(sequence.tokens) for sequence in result.sequences}) == 18
        return
    rows = distribution(model, PROMPT[:-1]).detach().float()
    assert np.isnan(result.prompt_logprobs[0]) and np.isnan(result.prompt_top_k.logprobs[0]).all()
    torch.testing.assert_close(torch.tensor(result.prompt_logprobs[1:]), rows[range(35), PROMPT[1:]])
    torch.testing.assert_close(torch.tensor(result.prompt_top_k.logprobs[1:]), rows.topk(3).values)
    assert result.prompt_top_k.ids[1:].tolist() == rows.topk(3).indices.tolist()
    wanted = rows.gather(1, torch.tensor(TARGETS).clamp(min=0)) * torch.tensor(TARGETS >= 0)
    torch.testing.assert_close(torch.tensor(result.target_logprobs), wanted)


def check_every_source(models, tmp_path, size, sampler, **settings):
    rl = {"sampler": sampler, "teachers": {"deep": {"hf_model": models["narrow_teacher"]}}}
    results = serve(size, write_config(tmp_path, models["qwen2"], rl=rl, **settings), from_every_source)
    references = {BASE: oracle.load(models["qwen2"]), "teacher": oracle.load(models["narrow_teacher"])}
    for key, result in results:
        if key not in references:
            references[key] = peft_model(models["qwen2"], exported(tmp_path / "run", key))
        assert_drawn_from(references[key], result)


@pytest.mark.parametrize(
    ("size", "sampler", "settings"),
    [
        (1, "sharded", {}),
        pytest.param(4, "sharded", {"tensor_model_parallel_size": 2}, marks=pytest.mark.slow),
        pytest.param(2, "embedded", {"pipeline_model_parallel_size": 2}, marks=pytest.mark.slow),
    ],
)
def test_each_source_samples_and_scores_with_its_own_weights(models, tmp_path, size, sampler, settings):
    check_every_source(models, tmp_path, size, sampler, **settings)


@pytest.mark.slow
def test_so_does_a_server_at_a_url(models, tmp_path):
    with SamplingServer("sglang", models["qwen2"]) as server:
        check_every_source(models, tmp_path, 1, {"sglang": {"urls": [server.url], "weights": "disk"}})


@pytest.mark.slow
def test_so_does_the_runs_own_server(models, tmp_path):
    with OwnServers("vllm") as servers:
        check_every_source(models, tmp_path, 1, yaml.safe_load(servers.setting().partition("=")[2]))


def requests_of_all_kinds(service):
    client = Client(service, "a").create()
    snapshots = [client.call(calls.TakeSnapshot) for _ in range(2)]
    tokens = generate(service, snapshots[0], seed=5).result(60).sequences[0].tokens
    client.call(calls.TakeSnapshot)
    with pytest.raises(calls.NotFoundError, match="max_snapshots"):
        generate(service, snapshots[1]).result(60)
    (stopped,) = generate(service, snapshots[0], seed=5, stop=[tokens[2]]).result(60).sequences
    assert (stopped.tokens, stopped.stop_reason) == (tokens[: tokens.index(tokens[2]) + 1], "stop")
    (by_text,) = generate(service, BASE, seed=5, stop=[f"{tokens[1]} {tokens[2]}"]).result(60).sequences
    assert by_text.tokens == tokens[:3]
    assert len(generate(service, BASE, PROMPT, max_tokens=None, stop=[]).result(60).sequences[0].tokens) == 64 - 36
    last = generate(service, BASE, prompt_logprobs=True, prompt_logprobs_last_n=1).result(60).prompt_logprobs
    assert np.isnan(last).tolist() == [True, True, False]
    assert np.isnan(generate(service, BASE, [1], prompt_logprobs=True).result(60).prompt_logprobs).tolist() == [True]

    bad = [{"prompt": []}, {"prompt": [37]}, {"max_tokens": 62}, {"max_tokens": 0}, {"num_samples": 10**9}]
    bad += [{"temperature": np.nan}, {"top_p": 0.0}, {"top_k": 0}, {"stop": [""]}, {"stop": ["\ud800"]}, {"stop": [-1]}]
    bad += [{"topk_prompt_logprobs": 38}, {"prompt_logprobs_last_n": 3}, {"target_ids": np.full((2, 1), 37)}]
    futures = [generate(service, BASE, **options) for options in bad] + [generate(service, "unknown")]
    assert generate(service, BASE, seed=-(10**30), top_k=10**400).result(60).sequences
    assert all(isinstance(future.exception(60), InputError) for future in futures)

    # A call that comes during another's first step is decoded beside it.
    real, late, together = Decoder.step, [], []

    def step(decoder):
        if not late:
            late.append(generate(service, BASE, max_tokens=2))
            while not late[0].running():
                threading.Event().wait(0.001)
        together.append(len(decoder._scheduler))
        return real(decoder)

    Decoder.step = step
    try:
        generate(service, BASE, max_tokens=50, stop=[]).result(60)
    finally:
        Decoder.step = real
    assert late[0].done() and max(together) == 2


def test_stops_limits_and_calls_that_join(models, tmp_path):
    tokenizer = {"tokenizer_type": "NullTokenizer", "vocab_size": oracle.VOCAB}
    serve(1, write_config(tmp_path, models["llama"], serve={"max_snapshots": 2}, **tokenizer), requests_of_all_kinds)


def stale_samples(service):
    client = Client(service, "a").create()
    client.train(DATA)
    sampler = client.save("sampler", "sampler_weights")
    options = {"num_samples": 2, "record_as": ["x", "y"], "topk_sample_logprobs": 2, "seed": 0}
    sequences = generate(service, sampler, **options).result(60).sequences
    generate(service, sampler, record_as=["cut"], top_k=3).result(60)
    client.train(DATA)
    before, data = client.save("before"), []
    for name, sequence, advantage in zip("xy", sequences, (1.0, -0.5), strict=True):
        tokens = [1, 2, 3, *sequence.tokens]
        one = datum(tokens[:-1], target_tokens=[0, 0, *sequence.tokens], advantages=[0, 0, *[advantage] * 6])
        spans = [calls.Span(length=2), *(calls.Span(length=3, sequence_id=name, offset=offset) for offset in (0, 3))]
        data.append(replace(one, spans=spans))
    for spans, message in (
        ([calls.Span(length=2), calls.Span(length=6, sequence_id="y")], "not the tokens"),
        ([calls.Span(length=2), calls.Span(length=6, sequence_id="cut")], "nothing is recorded"),
        ([calls.Span(length=8)], "0 for those that were not sampled"),
    ):
        with pytest.raises(InputError, match=message):
            client.backward([replace(data[0], spans=spans)], "stable_reinforce")
    client.backward(data, "stable_reinforce", loss_fn_config={"min_ratio": 0.0, "max_ratio": 1e6})
    client.step(PLAIN_STEP)
    return sequences, (sampler, before, client.save("after"))


def test_stable_reinforce_centres_on_what_the_sampler_recorded(models, tmp_path):
    sequences, saved = serve(1, write_config(tmp_path, models["llama"]), stale_samples)
    sampler, before, after = (exported(tmp_path / "run", checkpoint) for checkpoint in saved)
    policy, sampler, loss = peft_model(models["llama"], before), peft_model(models["llama"], sampler), 0
    for sequence, advantage in zip(sequences, (1.0, -0.5), strict=True):
        log_p, log_q = (distribution(model, [1, 2, 3, *sequence.tokens[:-1]])[2:] for model in (policy, sampler))
        assert sequence.top_k.ids.tolist() == log_q.topk(2).indices.tolist()
        # With unbounded importance weights the expected score is 0, so the importance-sampled gradient is left.
        loss = loss - advantage * (log_p - log_q.detach())[range(6), sequence.tokens].exp().sum()
    oracle.assert_tensors_match(step_between(before, after), gradient_of(policy, loss))


def from_two_snapshots(service):
    client, sources = Client(service, "a").create(), []
    for name in ("early", "late"):
        client.train(DATA)
        sources.append(client.save(name, "sampler_weights"))
    return [(source, generate(service, source, PROMPT, record_as=["x"], **SCORED).result(600)) for source in sources]


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_a_real_server_takes_an_adapter_on_a_tied_output_layer(tmp_path, kind, monkeypatch):
    monkeypatch.setattr(ranks, "_PATIENCE_SECONDS", 900)
    shape = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.Qwen3Config(
        vocab_size=64, num_key_value_heads=2, head_dim=32, tie_word_embeddings=True, **shape
    )
    torch.manual_seed(0)
    transformers.Qwen3ForCausalLM(config).save_pretrained(tmp_path / "model")
    model, settings = str(tmp_path / "model"), {"rl": {"sampler": {kind: {"command": command_of(kind)}}}}
    results = serve(1, write_config(tmp_path, model, serve={"max_rank": 8}, **settings), from_two_snapshots)
    for source, result in results:
        assert_drawn_from(peft_model(model, exported(tmp_path / "run", source)), result)
