"""The real SGLang and vLLM, on a CPU and on loopback. `make test-all` installs them."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import pytest
import torch
import transformers

from megatron_rl.config.load import load_config
from megatron_rl.text.tokenizer import load_tokenizer
from support import ROOT
from support.ranks import free_port

HOME = Path(os.environ.get("MEGATRON_RL_TEST_SERVERS", Path(sys.prefix) / "servers"))
# For the trainer too.
ENVIRONMENT = {"SGLANG_ADMIN_API_KEY": "test-admin-key", "VLLM_API_KEY": "test-key", "GLOO_SOCKET_IFNAME": "lo"}
_READY = {"sglang": "/model_info", "vllm": "/health"}
_FLAGS = {
    "sglang": "--context-length 1024 --model-path",
    "vllm": "--max-model-len 1024 --logprobs-mode processed_logprobs --middleware vllm_auth.RequireKey",
}
_SERVER_ENVIRONMENT = {
    "SGLANG_HOST_IP": "127.0.0.1", "VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1", "VLLM_SERVER_DEV_MODE": "1",
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(ROOT / "launch"),
}  # fmt: skip


# Reports the largest difference between the sampler's log-probs and the trainer's, over each token and its top k.
TOP_K_GAP = """
    import torch
    from megatron_rl import Metric
    from megatron_rl.objectives.losses.score_centered import ScoreCentered


    class Checked(ScoreCentered):
        def metrics(self, tokens):
            sampled = torch.cat([tokens.sampling_logprobs[:, None], tokens.sampling_topk_logprobs], 1)
            trained = torch.cat([tokens.logprobs[:, None], tokens.logprobs_at_sampling_topk], 1)
            slots = (sampled[:, 1:] > -9999).sum(1)
            return {
                "gap": Metric((sampled - trained).abs() * (sampled > -9999), "max"),
                "missing": Metric((tokens.kept_counts.clamp(max=self.top_k) - slots).abs(), "max"),
            }
"""


def assert_recorded(lines, vocab_size):
    """Check the lines of a run with `TOP_K_GAP` and a cut."""
    print([(line["gap"], line["kept_ids_mean"], line["kept_ids_max"]) for line in lines])
    assert all(line["gap"] < 1e-4 and line["missing"] == 0 for line in lines)
    assert 1 < lines[0]["kept_ids_mean"] <= lines[0]["kept_ids_max"] < vocab_size


def save_model(folder, kind, **sizes):
    """Like `tiny`'s model, but with heads as wide as the servers need."""
    sizes |= {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = kind(vocab_size=8, bos_token_id=None, eos_token_id=7, **sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    load_tokenizer(load_config("tiny").config).save_pretrained(folder)
    return folder


def command_of(kind):
    """Return the words that start a real server on a CPU, before its model and address."""
    if not (HOME / kind / ".installed").exists():
        pytest.skip(f"{kind} is not in {HOME}. `make test-all` installs it.")
    return [str(ROOT / "tests/servers/serve.sh"), kind, str(HOME / kind)]


class RealServer:
    """A server as a user would start it, for `urls`."""

    def __init__(self, kind, model, folder, *flags):
        self.kind, self.folder, port = kind, folder, free_port()
        self.url, self.log = f"http://127.0.0.1:{port}", folder / f"{kind}-{port}.log"
        address = ["--host", "127.0.0.1", "--port", str(port)]
        self._command = [*command_of(kind), *_FLAGS[kind].split(), model, *address, "--dtype", "float32", *flags]

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        self._scratch = tempfile.mkdtemp(dir="/tmp")  # A socket's path there must be short.
        environment = os.environ | ENVIRONMENT | _SERVER_ENVIRONMENT | {"TMPDIR": self._scratch}
        # Its TCP store would listen on every interface.
        environment["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{self._scratch}/store"
        with self.log.open("a") as log:
            self._process = subprocess.Popen(
                self._command, env=environment, stdout=log, stderr=log, start_new_session=True
            )

    def wait(self):
        while True:
            assert self._process.poll() is None, self.log.read_text()[-4000:]
            with contextlib.suppress(httpx.TransportError):
                if httpx.get(self.url + _READY[self.kind], trust_env=False).status_code == 200:
                    return
            time.sleep(0.5)

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        shutil.rmtree(self._scratch, ignore_errors=True)
