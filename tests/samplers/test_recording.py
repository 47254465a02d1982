"""The flags that servers need to return kept ids and top log-probs, and the refusal of a server that lacks them."""

import pytest
from support.sampling_server import GENERATE, SamplingServer

from megatron_rl import InputError, SamplingRequest
from megatron_rl.distributed import event_loop
from megatron_rl.samplers.servers.http_sampler import check_reply
from megatron_rl.samplers.servers.recording import Recording
from megatron_rl.samplers.servers.remote import SERVERS

VOCAB = 150_000


def test_the_runs_own_servers_get_limits_that_cut_nothing():
    assert not any(Recording(vocab_size=VOCAB, top_logprobs=8).vllm_flags().values())
    nucleus = Recording(vocab_size=VOCAB, top_p=0.9, top_logprobs=32)
    assert nucleus.vllm_flags() == {"--return-sampling-mask": True, "--max-logprobs": 32}
    assert nucleus.sglang_flags() == {"--sampling-mask-max-tokens": VOCAB}
    assert Recording(vocab_size=VOCAB, top_k=4000).sglang_flags() == {"--sampling-mask-max-tokens": 8000}
    assert Recording(vocab_size=VOCAB, top_k=50).sglang_flags() == Recording(vocab_size=VOCAB).sglang_flags() == {}


@pytest.mark.parametrize(
    ("kind", "asked", "remedy"),
    [
        ("vllm", {"top_p": 0.9}, "Start it with --return-sampling-mask"),
        ("vllm", {"top_logprobs": 21}, "Start it with --max-logprobs 21"),
        ("sglang", {"top_p": 0.9}, "Set rl.top_k .* --sampling-mask-max-tokens 150000"),
        ("sglang", {"top_k": 5000}, "--sampling-mask-max-tokens"),
    ],
)
def test_a_users_server_that_lacks_a_flag_is_refused(models, kind, asked, remedy):
    with SamplingServer(kind, models["llama"]) as running:
        server = SERVERS[kind](running.url, 10)
        server.recording = Recording(vocab_size=VOCAB, **asked)
        with pytest.raises(InputError, match=remedy):
            event_loop.run(server.info())


def test_a_vllm_that_always_returns_kept_ids_is_refused_without_a_cut():
    with pytest.raises(InputError, match="Start it without that"):
        Recording().check_vllm("", returns_mask=True, max_logprobs=20)


@pytest.mark.parametrize(("mask", "problem"), [(None, "missing"), ([[1, 2]], "token 3 is not among")])
def test_a_reply_without_its_kept_ids_is_refused(models, mask, problem):
    choice = {"token_ids": [3], "logprobs": {"content": [{"logprob": -1.0}]}, "finish_reason": "length"}
    request = SamplingRequest(tokens=[1], max_new_tokens=1, stop_ids=(), seed=0, top_p=0.9, return_kept_ids=True)
    with SamplingServer("vllm", models["llama"]) as running:
        body = {"choices": [choice | {"weight_versions": [], "sampling_mask": mask}]}
        running.replies[GENERATE["vllm"]] = [(200, body)]
        reply = event_loop.run(SERVERS["vllm"](running.url, 10).generate(request, None))
    with pytest.raises(ValueError, match=problem):
        check_reply(running.url, reply, request)
