"""What a server is told and asked at the start: stop strings, its layout, NCCL's settings, and vLLM's key."""

import asyncio
import os
import runpy
import subprocess
from unittest import mock

import httpx
import pytest
from support import ROOT
from support.commands import ONE_RANK, Command, snapshot
from support.sampling_server import SamplingServer

from megatron_rl.base.errors import InputError
from megatron_rl.distributed import event_loop
from megatron_rl.samplers.servers.options import ServerOptions
from megatron_rl.samplers.servers.remote import SERVERS, ServerSampler
from megatron_rl.training.prepare import prepare_run
from megatron_rl.training.setup import match_nccl_to_servers
from megatron_rl.types.sampling import SamplingRequest


class Letters:
    def decode(self, ids):
        return "".join(chr(ord("A") + token) for token in ids)


def sampler_for(server, folder, **options):
    sampler = ServerSampler(
        SERVERS[server.protocol], ServerOptions(urls=[server.url], **options), folder, 16, Letters()
    )
    sampler.update_weights(mock.Mock(export=lambda folder: server._model.save_pretrained(folder)))
    return sampler


def sample(sampler, requests):
    return sampler.run_until(event_loop.submit(sampler.generate(requests)))


def request(*stop):
    return SamplingRequest(tokens=[1], max_new_tokens=4, stop_ids=(), seed=0, stop=stop)


@pytest.mark.parametrize("kind", SERVERS)
def test_a_request_holds_the_stop_strings_that_the_server_takes(models, tmp_path, kind):
    with SamplingServer(kind, models["llama"]) as server:
        sampler = sampler_for(server, tmp_path)
        (whole,) = sample(sampler, [request()])
        stop = ("1", "2", "3", "4", Letters().decode(whole.tokens[:2]))
        (cut,) = sample(sampler, [request(*stop)])
    assert cut.tokens == whole.tokens[:2]
    assert [asked["stop"] for asked in server.asked] == [[], list(stop if kind == "sglang" else stop[:4])]
    if kind == "vllm":
        assert [asked["detokenize"] for asked in server.asked] == [False, True]


def test_an_sglang_without_a_tokenizer_gets_no_stop_strings(models, tmp_path):
    with SamplingServer("sglang", models["llama"]) as server:
        server.info = {"skip_tokenizer_init": True}
        sample(sampler_for(server, tmp_path), [request("1")])
    assert server.asked[0]["stop"] == []


@pytest.mark.parametrize(
    ("info", "message"),
    [({"dp_size": 2}, "--dp-size 1"), ({"pp_size": 2}, "--pp-size 1"), ({"enable_symm_mem": True}, "CUMEM_ENABLE=1")],
)
def test_an_sglang_that_cannot_join_a_broadcast_takes_weights_from_disk_alone(
    models, tmp_path, monkeypatch, info, message
):
    monkeypatch.setenv("NCCL_CUMEM_ENABLE", "0")
    with SamplingServer("sglang", models["llama"]) as server:
        server.info = info
        with pytest.raises(InputError, match=message):
            sampler_for(server, tmp_path, weights="broadcast")
        sampler_for(server, tmp_path, weights="disk")
    assert server.counts["loads"] == 1


@pytest.mark.parametrize(
    ("weights", "given", "wanted"), [("broadcast", None, "0"), ("broadcast", "1", "1"), ("disk", None, None)]
)
def test_a_broadcast_to_sglang_uses_its_nccl_setting_unless_the_user_has_one(weights, given, wanted):
    prepared = prepare_run("tiny", [f"rl.sampler.sglang={{urls: ['http://127.0.0.1:1'], weights: {weights}}}"])
    with mock.patch.dict(os.environ, {"NCCL_CUMEM_ENABLE": given} if given else {}, clear=True):
        match_nccl_to_servers(prepared.config.rl)
        assert os.environ.get("NCCL_CUMEM_ENABLE") == wanted


def test_eval_leaves_a_training_runs_weights_alone(models, tmp_path):
    trainings = tmp_path / "weights" / f"megatron-rl-policy-{'0' * 32}-7"
    trainings.mkdir(parents=True)
    (trainings / "config.json").write_text("{}")
    before = snapshot(tmp_path / "weights")
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "1 2"}\n')
    with SamplingServer("sglang", models["llama"]) as server:
        options = [f"hf_model={models['llama']}", "tokenizer_type=NullTokenizer", "vocab_size=37", "seq_length=16"]
        options += ["rl.prompts=prompts.jsonl", "rl.eval_prompts=prompts.jsonl", "rl.rewards={regex: {pattern: '1'}}"]
        options += ["rl.max_new_tokens=2", f"rl.sampler.sglang={{urls: ['{server.url}'], weights_dir: weights}}"]
        Command(tmp_path, "eval", "base", *ONE_RANK, *options).wait()
    assert server.counts["loads"] == 1
    assert list((tmp_path / "weights").iterdir()) == [trainings]
    assert snapshot(tmp_path / "weights") == before


def test_the_middleware_asks_for_vllms_key_on_every_route_but_health(monkeypatch):
    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body"})

    def status(path, key=None):
        client = httpx.AsyncClient(transport=httpx.ASGITransport(middleware(app)), base_url="http://127.0.0.1")
        return asyncio.run(client.post(path, headers={"Authorization": f"Bearer {key}"} if key else {})).status_code

    middleware = runpy.run_path(str(ROOT / "launch/vllm_auth.py"))["RequireKey"]
    monkeypatch.setenv("VLLM_API_KEY", "right")
    assert [status("/collective_rpc", key) for key in (None, "wrong", "right")] == [401, 401, 200]
    assert status("/health") == 200
    monkeypatch.delenv("VLLM_API_KEY")
    with pytest.raises(RuntimeError, match="VLLM_API_KEY is not set"):
        middleware(app)


SCONTROL = f"""#!/usr/bin/env bash
case "$2" in
    hostnames) printf 'node1\\nnode2\\n' ;;
    node) echo "   NodeAddr=address-of-$3" ;;
    job) echo "   Command={ROOT}/launch/slurm.sbatch train tiny" ;;
esac
"""
SRUN = """#!/usr/bin/env bash
if [[ $* == *"-m megatron_rl"* ]]; then
    echo "$VLLM_API_KEY" >trainers.log
    until [[ -s servers.log ]]; do sleep 0.01; done
    exit
fi
echo "$VLLM_API_KEY $*" >servers.log
exec sleep 50
"""


def test_sbatch_starts_vllm_behind_a_key_that_the_trainers_have(tmp_path):
    scripts = {"scontrol": SCONTROL, "srun": SRUN, "spooled": (ROOT / "launch/slurm.sbatch").read_text()}
    for name, text in scripts.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "node[1-2]", "SLURM_NTASKS_PER_NODE": "1", "SERVER_NODES": "1"}
    job |= {"SERVER_KIND": "vllm", "SERVER_MODEL": "m", "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    subprocess.run(["./spooled", "train", "tiny"], cwd=tmp_path, env=job, check=True, timeout=60)
    key, command = (tmp_path / "servers.log").read_text().split(" ", 1)
    assert len(key) == 32 and key == (tmp_path / "trainers.log").read_text().strip() and key not in command
    assert "--middleware vllm_auth.RequireKey" in command and f"PYTHONPATH={ROOT.resolve()}/launch " in command


def test_a_server_on_quantized_files_is_refused(models, tmp_path):
    (tmp_path / "config.json").write_text('{"quantization_config": {"quant_method": "mxfp4"}}')
    with SamplingServer("sglang", models["llama"]) as server:
        server.info = {"model_path": str(tmp_path)}
        with pytest.raises(InputError, match="quantized weights"):
            sampler_for(server, tmp_path)
