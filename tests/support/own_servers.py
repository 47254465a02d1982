"""Stand-ins for the servers that a run starts itself, which cost no import and which a test can inspect and break.

The run's `command` is a small program that hands its flags and environment to the test's process, and then waits. The
server runs there for as long as that program lives. It refuses any call that the real servers would not survive.
"""

import base64
import contextlib
import json
import os
import pickle
import signal
import socket
import sys
import tempfile
import threading
import types
from pathlib import Path
from unittest import mock

import torch
import transformers
from safetensors.torch import load_file
from torch.multiprocessing import reductions

from support.sampling_server import BUILDING, GENERATE, SamplingServer

GPU_UUID = "the-only-gpu"  # as in servers/gpu_stand_ins.py

_PROGRAM = """
import json, os, socket, sys
host = socket.socket(socket.AF_UNIX)
host.connect(sys.argv[1])
host.sendall(json.dumps([os.getpid(), sys.argv[2:], dict(os.environ)]).encode() + b"\\n")
print("The stand-in has started.", flush=True)
sys.exit(host.recv(4096).decode())
"""


class OwnServers:
    """Runs the servers of all that start `command`, and lists them in `started`."""

    def __init__(self, kind):
        self.kind, self.started = kind, []
        self.on_start = lambda server: None  # may set knobs
        self._folder = tempfile.TemporaryDirectory(dir="/tmp")  # A socket's path must be short.
        self._listener = socket.create_server(f"{self._folder.name}/host", family=socket.AF_UNIX)
        self.command = [sys.executable, "-IS", "-c", _PROGRAM, f"{self._folder.name}/host"]

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, error, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self._folder.cleanup()
        assert error or not [fault for server in self.started for fault in server.faults]

    def setting(self, **options):
        """Return the override that has a run start these servers."""
        return "rl.sampler=" + json.dumps({self.kind: {"command": self.command} | options})

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=(self._listener.accept()[0],), daemon=True).start()

    def _serve(self, program):
        with program:
            server = SleepingServer(self.kind, *json.loads(program.makefile().readline()))
            self.on_start(server)
            self.started.append(server)
            with server:
                program.recv(1)


class SleepingServer(SamplingServer):
    """Adds sleep, which fills discarded weights with NaN, and the routes for CUDA IPC and for adapters."""

    def __init__(self, kind, pid, argv, environment):
        self.pid, self.argv, self.environment = pid, argv, environment
        super().__init__(kind, argv[-1])
        self._port = int(self.flag("--port"))
        self.calls, self.faults = [], []  # the paths of all calls, and what was wrong with any
        self.dies_at = None  # a path, and how many calls of it come first
        self._awake = {"weights", "cache"}
        self._is_updating = False
        self._is_blank = self.flag("--load-format") == "dummy"
        self._adapters = {}
        key = environment.get("VLLM_API_KEY") if kind == "vllm" else environment["SGLANG_ADMIN_API_KEY"]
        self.keys = {"/sleep": key, "/release_memory_occupation": key, GENERATE[kind]: key}
        self.key = key

    def flag(self, name):
        return self.argv[self.argv.index(name) + 1] if name in self.argv else None

    def kill(self):
        self.stop()
        os.kill(self.pid, signal.SIGKILL)

    def answer(self, connection, path, body):
        if self.dies_at == (path, self.calls.count(path)):
            self.dies_at = None
            return self.kill()
        self.calls.append(path)
        self._expect(path != GENERATE[self.protocol] or len(self._awake) == 2, "a request while it sleeps")
        return super().answer(connection, path, body)

    def _read_model(self):
        with BUILDING:
            config = transformers.AutoConfig.from_pretrained(self.model_dir)
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
        self._model = model
        self._discard()
        if not self._is_blank:
            self._read_files(self.model_dir)
        return model

    def _sglang(self, path, body):
        if path == "/generate":
            self._use_adapter(body["lora_path"])
        elif path == "/release_memory_occupation":
            self._expect(self.calls[-2] == "/pause_generation", "a release without a pause")
            self._sleep(discards="--enable-weights-cpu-backup" not in self.argv)
        elif path == "/resume_memory_occupation":
            self._awake |= {tag.removeprefix("kv_") for tag in body["tags"]} - {"cuda_graph"}
        elif path in ("/begin_weight_update", "/end_weight_update"):
            self._is_updating = "begin" in path
        elif path == "/update_weights_from_tensor":
            (payload, *_) = payloads = body["serialized_named_tensors"]
            self._expect(len(payloads) == int(self.flag("--tp-size")), "not one payload for each rank")
            with mock.patch.object(reductions, "rebuild_cuda_tensor", _rebuild):
                self._receive(dict(pickle.loads(base64.b64decode(payload))))
        elif path == "/update_weights_from_disk":
            self._is_blank = body["load_format"] != "auto"
        return super()._sglang(path, body) or self._common(path, body)

    def _vllm(self, path, body):
        if path == GENERATE["vllm"]:
            self._use_adapter(body["model"])
        elif path == "/sleep":
            self._sleep(discards=body["level"] == "2")
        elif path == "/wake_up":
            self._awake |= {"weights"} if body.get("tags") == "weights" else {"weights", "cache"}
        elif path in ("/start_weight_update", "/finish_weight_update"):
            self._is_updating = "start" in path
        elif path == "/update_weights":
            update = body["update_info"]
            by_gpu = pickle.loads(base64.b64decode(update["ipc_handles_pickled"]))
            self._receive({name: _rebuild(*of[GPU_UUID]) for name, of in zip(update["names"], by_gpu, strict=True)})
        elif path == "/collective_rpc" and body["method"] == "update_config":
            self._is_blank = False
        return super()._vllm(path, body) or self._common(path, body)

    def _common(self, path, body):
        if path.endswith("/load_lora_adapter"):
            self._expect("weights" in self._awake, "an adapter while the weights sleep")
            folder = Path(body["lora_path"])
            config = json.loads((folder / "adapter_config.json").read_text())
            scale = config["lora_alpha"] / config["r"]
            self._adapters[body["lora_name"]] = load_file(folder / "adapter_model.safetensors"), scale
        elif path.endswith("/unload_lora_adapter"):
            del self._adapters[body["lora_name"]]
        return {"data": [{"id": name} for name in ("model", *self._adapters)]}

    def _use_adapter(self, name):
        if name is None:
            return
        if not hasattr(self, "_base"):
            self._base = {key: weight.clone() for key, weight in self._model.state_dict().items()}
        (tensors, scale), merged = self._adapters[name], dict(self._base)
        for key in (key for key in tensors if "lora_A" in key):
            target = key.removeprefix("base_model.model.").replace("lora_A.", "")
            merged[target] = merged[target] + scale * tensors[key.replace("lora_A", "lora_B")] @ tensors[key]
        self._model.load_state_dict(merged)

    def _sleep(self, *, discards):
        self._expect(not self._active, "sleep with requests in flight")
        self._awake = set()
        self._flush()
        if discards:
            self._discard()

    def _discard(self):
        for weight in self._model.parameters():
            weight.detach().fill_(torch.nan)

    def _load(self, folder):
        self._expect(not self._is_blank, "a reload in the dummy format")
        self._expect(self._awake == {"weights"}, "a reload outside its turn")
        self._read_files(folder)

    def _read_files(self, folder):
        for file in Path(folder).glob("*.safetensors"):
            self._model.load_state_dict(load_file(file), strict=False)

    def _receive(self, tensors):
        self._expect(self._is_updating and self._awake == {"weights"}, "tensors outside their turn")
        self._expect(not self._model.load_state_dict(tensors, strict=False).unexpected_keys, "unknown tensors")

    def _expect(self, condition, fault):
        if not condition:
            self.faults.append(fault)


def reduce_tensor(tensor):
    """Give the arguments that torch's function gives for a GPU's tensor, with the bytes themselves as the handle."""
    raw = tensor.detach().cpu().flatten().view(torch.uint8).numpy().tobytes()
    view = (torch.Tensor, tensor.size(), tensor.stride(), 0, torch.storage.TypedStorage, tensor.dtype)
    return reductions.rebuild_cuda_tensor, (*view, 0, raw, len(raw), 0, False, b"counter", 0, b"event", True)


def _rebuild(kind, size, stride, offset, storage_kind, dtype, device, handle, *_):
    return torch.frombuffer(bytearray(handle), dtype=dtype).view(size)


def with_ipc_handles():
    """Return a context in which a trainer without a GPU sends weights by IPC."""
    from megatron_rl.samplers.servers.colocated import transfer

    patches = contextlib.ExitStack()
    properties = types.SimpleNamespace(uuid=GPU_UUID, major=9, minor=0, multi_processor_count=132, total_memory=2**36)
    patches.enter_context(mock.patch.object(reductions, "reduce_tensor", reduce_tensor))
    patches.enter_context(mock.patch.object(transfer, "can_use_ipc", lambda: True))
    patches.enter_context(mock.patch.object(torch.cuda, "ipc_collect", lambda: None))
    patches.enter_context(mock.patch.object(torch.cuda, "get_device_properties", lambda *_: properties))
    return patches
