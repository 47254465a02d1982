"""The service's CUDA paths: an idle client's memory, snapshots on the host, and a rank that waits off the device."""

import time
from unittest import mock

import numpy as np
import pytest
from support.device import on_device
from support.device_models import count_resized_storages
from support.service import BASE, Client, generate, run_service, weighted_data, write_config

from megatron_rl import InputError
from megatron_rl.samplers.servers.colocated import sizes
from megatron_rl.service import calls

DATA = weighted_data(lengths=(9, 4)) + weighted_data(1, (5,), width=2)


def idle_and_busy(service):
    from support.device.ledger import LEDGER

    def settled_bytes():
        for _ in range(2):  # The ranks look for idle clients before each call.
            service.submit(calls.OptimStep(model="none", adam=calls.AdamParams())).exception(60)
        return LEDGER.live_bytes

    empty = LEDGER.live_bytes
    client = Client(service, "a").create(rank=16)
    client.train(DATA[:2])
    snapshot, saved = client.call(calls.TakeSnapshot), client.save("state")
    client.backward(DATA)
    busy = LEDGER.live_bytes
    client.step()
    wanted = client.logprobs(DATA[:2])

    client.load(saved).backward(DATA)
    time.sleep(service.options.idle_seconds)
    idle = settled_bytes()
    options = {"max_tokens": 2, "prompt_logprobs": True, "topk_prompt_logprobs": 2, "record_as": ["x"]}
    assert len(generate(service, snapshot, **options).result(60).sequences[0].tokens) == 2
    client.step()
    np.testing.assert_array_equal(client.logprobs(DATA[:2]), wanted)
    client.call(calls.UnloadModel)
    return [found - empty for found in (busy, idle, settled_bytes())]


def serve_on_device(config):
    from support.device import patches

    patches.skip_the_interpreter()
    count_resized_storages()
    return run_service(config, idle_and_busy)


@pytest.mark.slow
def test_an_idle_client_frees_the_device_and_loses_no_bit(tmp_path, model):
    settings = {"bf16": True, "tensor_model_parallel_size": 2, "serve": {"idle_seconds": 1}}
    busy, idle, ended = on_device(2, serve_on_device, write_config(tmp_path, model("dense"), **settings))[0]
    assert max(idle, ended) < 0.15 * busy  # Of 18 bytes for each parameter, its 2 in bf16 stay.


def beside_a_server_that_cannot_start(service):
    client = Client(service, "a").create()
    wanted = client.logprobs(DATA[:2])
    assert isinstance(generate(service, BASE).exception(60), InputError)
    np.testing.assert_array_equal(client.logprobs(DATA[:2]), wanted)


def serve_on_a_small_device(config):
    from support.device import patches

    patches.skip_the_interpreter()
    count_resized_storages()
    with mock.patch.object(sizes, "offloads_weights", return_value=True):
        run_service(config, beside_a_server_that_cannot_start)


@pytest.mark.slow
def test_the_base_comes_back_to_the_device_when_a_server_fails(tmp_path, model):
    rl = {"sampler": {"vllm": {"command": ["false"]}}}
    on_device(1, serve_on_a_small_device, write_config(tmp_path, model("dense"), rl=rl))
