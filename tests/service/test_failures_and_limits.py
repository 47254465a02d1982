"""What one call's failure or size may do to the calls of others."""

from unittest import mock

import numpy as np
import pytest
from support.ranks import on_ranks
from support.sampling_server import SamplingServer
from support.service import BASE, Client, generate, run_service, serve, weighted_data, write_config

from megatron_rl import InputError
from megatron_rl.schedule.runner import Runner
from megatron_rl.service import base_models, calls, generation

LOAD, REFUSAL = "/update_weights_from_disk", (400, {"error": {"message": "No room."}})


def after_refused_weights(service, server):
    def drawn(source):
        return generate(service, source, seed=0).result(60).sequences

    wanted, client = drawn(BASE), Client(service, "a").create()
    client.train(weighted_data())
    server.replies[LOAD] = [REFUSAL]
    with pytest.raises(InputError, match="No room"):
        drawn(client.call(calls.TakeSnapshot))
    assert drawn(BASE) == wanted

    server.replies[LOAD] = [REFUSAL]
    server.restart()
    with pytest.raises(InputError, match="No room"):
        drawn(BASE)
    assert drawn(BASE) == wanted
    server.restart()
    assert drawn(BASE) == wanted


def serve_with_a_server(folder, model):
    with SamplingServer("sglang", model) as server:
        rl = {"sampler": {"sglang": {"urls": [server.url], "weights": "disk"}}}
        run_service(write_config(folder, model, rl=rl), after_refused_weights, server)


@pytest.mark.slow
def test_weights_that_a_server_refused_reach_no_other_call_and_stop_none(models, tmp_path):
    on_ranks(1, serve_with_a_server, tmp_path, models["llama"])


def large_calls(service):
    def scored():
        with service._changed:  # The ranks then take all of them at once.
            futures = [generate(service, BASE, [k, 5, 6], topk_prompt_logprobs=k) for k in (1, 1, 3, 2)]
        return np.concatenate([future.result(60).prompt_top_k.logprobs for future in futures], 1)

    with mock.patch.object(Runner, "score", autospec=True, side_effect=Runner.score) as score:
        together = scored()
        with mock.patch.object(generation, "_MOST_SCORES", 12):
            np.testing.assert_allclose(scored(), together, rtol=1e-6)
    assert [len(call.args[2]) for call in score.call_args_list] == [4, 2, 1, 1]

    with mock.patch.object(base_models, "_MOST_LOGPROBS", 24):
        generate(service, BASE, num_samples=2, topk_sample_logprobs=1).result(60)
        with pytest.raises(InputError, match="split num_samples"):
            generate(service, BASE, num_samples=2, topk_sample_logprobs=2).result(60)


def test_prompts_are_scored_in_passes_of_limited_size_and_results_are_limited(models, tmp_path):
    serve(1, write_config(tmp_path, models["llama"]), large_calls)


def steps_behind_failed_passes(service):
    data, too_long = weighted_data(), weighted_data(lengths=(65,))
    wanted = Client(service, "wanted").create()
    wanted.train(data)
    client = Client(service, "a").create()
    untrained = client.logprobs(data)

    # These fail in the queue, on the ranks and in the server, each before a good call that was sent with it.
    for fields, cause in (
        ({"data": too_long}, "seq_length"),
        ({"data": data, "loss_fn_config": {"clip": 1.0}}, "unknown option"),
        ({"data": [], "problem": "Images."}, "Images"),
    ):
        with service._changed:
            service.submit(calls.ForwardBackward(model="a", loss_fn="cross_entropy", **fields))
            service.submit(calls.ForwardBackward(model="a", loss_fn="cross_entropy", data=[]))
        with pytest.raises(InputError, match=f"did not run.*{cause}"):
            client.step()

    client.backward(data)
    with pytest.raises(InputError, match="seq_length"):
        client.backward(too_long)
    with pytest.raises(InputError, match="did not run"):
        client.step()
    np.testing.assert_array_equal(client.logprobs(data), untrained)
    client.step()
    np.testing.assert_array_equal(client.logprobs(data), wanted.logprobs(data))

    with pytest.raises(InputError, match="seq_length"):
        client.backward(too_long)
    assert not client.train(data)["skipped"]  # It has corrected its call.


def test_a_step_behind_a_failed_backward_fails_and_keeps_the_gradient(models, tmp_path):
    serve(1, write_config(tmp_path, models["llama"]), steps_behind_failed_passes)
