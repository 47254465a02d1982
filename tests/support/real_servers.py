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

from support import ROOT
from support.ranks import free_port

HOME = Path(os.environ.get("MEGATRON_RL_TEST_SERVERS", Path(sys.prefix) / "servers"))
# For the trainer too.
ENVIRONMENT = {"SGLANG_ADMIN_API_KEY": "test-admin-key", "VLLM_API_KEY": "test-key", "GLOO_SOCKET_IFNAME": "lo"}
_READY = {"sglang": "/model_info", "vllm": "/health"}


class RealServer:
    def __init__(self, kind, model, folder, *flags):
        if not (HOME / kind / ".installed").exists():
            pytest.skip(f"{kind} is not in {HOME}. `make test-all` installs it.")
        self.kind, self.folder, port = kind, folder, free_port()
        self.url, self.log = f"http://127.0.0.1:{port}", folder / f"{kind}-{port}.log"
        self._command = [ROOT / "tests/servers/serve.sh", kind, HOME / kind, model, str(port), *flags]

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        self._scratch = tempfile.mkdtemp(dir="/tmp")  # A socket's path there must be short.
        environment = os.environ | ENVIRONMENT | {"TMPDIR": self._scratch}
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
