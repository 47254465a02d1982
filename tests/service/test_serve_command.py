"""`megatron-rl serve` in real processes, through the real SDK."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest
import tinker
import torch
from support import oracle
from support.commands import Command
from support.ranks import free_port
from support.service import (
    ADAM,
    BASE,
    KEY,
    PLAIN_STEP,
    gradient_of,
    peft_model,
    start_server,
    step_between,
    target_logprobs,
    weighted_data,
    write_config,
)

from megatron_rl import InputError
from megatron_rl.commands.serve import plan_service
from megatron_rl.config.serve import load_serve_config

DATA, SOFT = weighted_data(), weighted_data(1, width=3)
ADAPTERS = [{"rank": 3, "seed": 1}, {"rank": 2, "seed": 2, "train_attn": False, "train_unembed": False}]


def datums(data):
    return [
        tinker.Datum(
            tinker.ModelInput.from_ints(one.model_input.tolist()),
            {key: torch.tensor(values) for key, values in one.loss_fn_inputs.items()},
        )
        for one in data
    ]


def train(client, steps=1):
    """Send all calls before waiting for any, as Tinker's scripts do."""
    futures = []
    for _ in range(steps):
        futures.append(client.forward_backward(datums(DATA), "cross_entropy"))
        futures.append(client.optim_step(tinker.AdamParams(**ADAM)))
    futures.append(client.forward(datums(DATA), "cross_entropy"))
    outputs = [future.result() for future in futures][-1].loss_fn_outputs
    return torch.cat([output["logprobs"].to_torch() for output in outputs])


def export(folder, path):
    name = path.rpartition("/")[2]
    Command(folder, "export", f"run/models/{path.removeprefix('tinker://')}", name, "--adapter").wait()
    return folder / name


@contextmanager
def served(folder, config, *arguments, **options):
    command, url = start_server(folder, config, *arguments, **options)
    try:
        yield command, tinker.ServiceClient(base_url=url, api_key=KEY)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(command.process.pid, signal.SIGKILL)
        command.process.join()


@pytest.mark.slow
def test_clients_match_peft_keep_apart_and_resume_after_a_kill(models, tmp_path, monkeypatch):
    monkeypatch.setenv("TINKER_TELEMETRY", "0")
    config = write_config(tmp_path, models["qwen3"])
    layout = ["tensor_model_parallel_size=2", "pipeline_model_parallel_size=2", "sequence_parallel=true"]
    with served(tmp_path, config, *layout) as (_, service):
        clients = [service.create_lora_training_client(BASE, **options) for options in ADAPTERS * 2]
        alone = [train(client, 2) for client in clients[:2]]
        with ThreadPoolExecutor() as pool:
            together = list(pool.map(train, clients[2:], (2, 2)))
        torch.testing.assert_close(together, alone, atol=0, rtol=0)

        client = clients[0]
        before = client.save_state("before").result().path
        client.forward_backward(datums(SOFT), "cross_entropy")
        client.forward_backward_custom(datums(DATA), lambda _, values: (torch.cat(values).sin().sum(), {}))
        client.optim_step(tinker.AdamParams(**PLAIN_STEP))
        after = client.save_weights_for_sampler("after").result().path
        unbroken = train(clients[2], 2)
        state = clients[1].save_state("state").result().path
        unbroken_narrow = train(clients[1])

    before_folder = export(tmp_path, before)
    model = peft_model(models["qwen3"], before_folder)
    loss = sum(target_logprobs(model, one).sin().sum() for one in DATA)
    loss -= sum((target_logprobs(model, one) * torch.tensor(one.loss_fn_inputs["weights"])).sum() for one in SOFT)
    gradient, wanted = step_between(before_folder, export(tmp_path, after)), gradient_of(model, loss)
    oracle.assert_tensors_match(gradient, wanted)

    # Now a launcher starts two DP ranks.
    settings = ["use_distributed_optimizer=true", "rl.wait_timeout_minutes=0.15"]
    launcher = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "TINKER_API_KEY": KEY}
    other = Command(tmp_path, "serve", config, *settings, "--port", "0", environment=launcher | {"RANK": "1"})
    with served(tmp_path, config, *settings, environment=launcher | {"RANK": "0"}) as (command, service):
        second = Command(tmp_path, "serve", config, "--port", "0", environment={"TINKER_API_KEY": KEY})
        assert "another process" in second.wait(2)
        time.sleep(10)  # longer than the ranks wait for each other
        resumed = [service.create_training_client_from_state_with_optimizer(path) for path in (before, state)]
        ours = train(resumed[0], 2)
        torch.testing.assert_close(ours, unbroken)
        torch.testing.assert_close(train(resumed[1]), unbroken_narrow)
        prompt, settings = tinker.ModelInput.from_ints([1, 2]), tinker.SamplingParams(max_tokens=3)
        assert len(service.create_sampling_client(after).sample(prompt, 2, settings).result().sequences) == 2
        other.process.terminate()
        output = command.wait() + other.wait()
    assert "clients " in output and "Traceback" not in output
    assert len(list(tmp_path.glob("run/models/*/weights/unloaded"))) == 2


def test_a_training_config_can_be_served_and_says_what_it_leaves_out():
    config, unused, _ = load_serve_config("tiny", ["serve.max_rank=4"])
    assert {"lr", "rl.prompts", "global_batch_size"} <= set(unused) and "seq_length" not in unused
    with pytest.raises(InputError, match=r"serve\.model_name"):
        plan_service(config)
    assert plan_service(load_serve_config("tiny", ["serve.model_name=tiny"])[0]).plan.lora.rank == 128
    with pytest.raises(InputError, match="Did you mean 'max_rank'"):
        load_serve_config("tiny", ["serve.max_rnak=4"])
