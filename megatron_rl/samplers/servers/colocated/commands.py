"""The command line and the environment with which the run starts each kind of server."""

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from megatron_rl.base.errors import MissingHereError, brief, require
from megatron_rl.base.files import SHIPPED_ROOT
from megatron_rl.learner.plan import ModelPlan
from megatron_rl.samplers.servers.colocated import sizes
from megatron_rl.samplers.servers.colocated.process import HOST, ServerProcess
from megatron_rl.samplers.servers.model_support import vllm_settings
from megatron_rl.samplers.servers.options import ServerOptions
from megatron_rl.samplers.servers.recording import Recording

Flags = dict[str, object]  # True stands for a flag without a value, and False for none.

# A launcher's variables would have the server join the trainer's ranks. The others would break or slow it.
_NOT_INHERITED = re.compile(
    r"RANK|WORLD_SIZE|LOCAL_(RANK|WORLD_SIZE)|(MASTER|GROUP|ROLE|TORCHELASTIC|OMPI|PMI|PMIX)_\w+|MPI_LOCAL\w+"
    r"|CUDA_DEVICE_MAX_CONNECTIONS|PYTORCH_(CUDA_)?ALLOC_CONF|SGLANG_RETURN_ORIGINAL_LOGPROB"
)
_VLLM_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_SGLANG_OWN_TOKENS = 6


@dataclass(frozen=True, kw_only=True)
class GPUs:
    """The GPUs of one server."""

    names: list[str]  # as CUDA_VISIBLE_DEVICES takes them
    free_bytes: int  # on the fullest of them, with the trainer offloaded
    total_bytes: int


@dataclass(frozen=True, kw_only=True)
class Launch:
    """All that decides how one server is started."""

    process: ServerProcess
    model: Path  # its folder, which holds weights only if the server takes adapters
    plan: ModelPlan
    options: ServerOptions
    seq_length: int
    size: int  # of its tensor parallelism
    gpus: GPUs | None
    has_tokenizer: bool
    uses_ipc: bool
    recording: Recording = field(default_factory=Recording)

    @property
    def lora_rank(self) -> int | None:
        """The rank of the adapters that the server takes, or None if it takes whole weights."""
        return self.plan.lora.exported_rank if self.plan.lora and self.options.weights == "adapter" else None


def _vllm(launch: Launch) -> tuple[Flags, list[str], dict[str, str]]:
    scratch = launch.process.scratch
    flags, environment = vllm_settings(launch.plan.spec, takes_adapters=bool(launch.lora_rank))
    flags |= {
        "--max-model-len": launch.seq_length,
        "--logprobs-mode": "processed_logprobs",
        "--generation-config": "vllm",  # The model's own could limit the length of an answer.
        "--disable-uvicorn-access-log": True,
        **launch.recording.vllm_flags(),
    }
    plugins = scratch / "plugins"
    plugins.mkdir()
    shutil.copy(SHIPPED_ROOT / "launch/vllm_auth.py", plugins)
    environment |= {
        "VLLM_API_KEY": launch.process.key,
        "PYTHONPATH": _prepended(plugins, "PYTHONPATH"),
        "VLLM_SERVER_DEV_MODE": "1",
        "VLLM_HOST_IP": HOST,
        "VLLM_RPC_BASE_PATH": str(scratch),
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_DISABLE_COMPILE_CACHE": "1",  # It is kept by the model's path, which is new at every start.
    }
    if gpus := launch.gpus:
        fraction = sizes.server_bytes(gpus.free_bytes, gpus.total_bytes) / gpus.total_bytes
        flags |= {"--enable-sleep-mode": True, "--gpu-memory-utilization": f"{fraction:.3f}"}
    if launch.uses_ipc:
        flags["--weight-transfer-config"] = json.dumps({"backend": "ipc"})
        environment["VLLM_ALLOW_INSECURE_SERIALIZATION"] = "1"  # The key guards every route, and `scratch` the sockets.
    if rank := launch.lora_rank:
        flags |= {"--enable-lora": True, "--max-lora-rank": min(size for size in _VLLM_LORA_RANKS if size >= rank)}
        # Without this, vLLM drops an output layer's adapter with only a line in its log.
        flags["--enable-lora-embedding-modules"] = bool(launch.plan.lora and launch.plan.lora.adapts_output)
        environment["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
    always = ["--middleware", "vllm_auth.RequireKey", "--tensor-parallel-size", str(launch.size), str(launch.model)]
    return flags, always, environment


def _sglang(launch: Launch) -> tuple[Flags, list[str], dict[str, str]]:
    scratch, key = launch.process.scratch, launch.process.key
    flags: Flags = {"--context-length": launch.seq_length + _SGLANG_OWN_TOKENS, "--log-level-http": "warning"}
    flags |= launch.recording.sglang_flags()
    environment = {
        "SGLANG_ADMIN_API_KEY": key,
        "SGLANG_HOST_IP": HOST,
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{scratch}/store",  # A TCP store listens on every interface.
        "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1",  # Its own tokens never take a position.
    }
    if gpus := launch.gpus:
        # Its fraction is of the memory that is free at its start, and leaves out its activations.
        static = sizes.server_bytes(gpus.free_bytes, gpus.total_bytes) - sizes.ACTIVATIONS * gpus.total_bytes
        flags |= {"--enable-memory-saver": True, "--mem-fraction-static": f"{static / gpus.free_bytes:.3f}"}
    if rank := launch.lora_rank:
        flags |= {"--enable-lora": True, "--max-lora-rank": rank, "--lora-target-modules": "all"}
        flags |= {"--max-loras-per-batch": 2, "--enable-weights-cpu-backup": True}
    keys = scratch / "keys.yaml"  # Every user can read a command line.
    keys.write_text(json.dumps({"api-key": key}))
    return flags, ["--config", str(keys), "--tp-size", str(launch.size), "--model-path", str(launch.model)], environment


@dataclass(frozen=True)
class _Kind:
    entry: tuple[str, ...]  # what follows `python -m`
    version: str  # that is tested
    settings: Callable[[Launch], tuple[Flags, list[str], dict[str, str]]]  # default flags, fixed words, variables


_KINDS = {
    "vllm": _Kind(("vllm.entrypoints.cli.main", "serve"), "0.35.0", _vllm),
    "sglang": _Kind(("sglang.launch_server",), "1.0.1", _sglang),
}


def command_and_environment(kind: str, launch: Launch) -> tuple[list[str], dict[str, str]]:
    """Work out how to start a server, and write the files that it reads. A flag in `command` replaces our default."""
    plan, process = launch.plan, launch.process
    own_flags, always, own_environment = _KINDS[kind].settings(launch)
    flags: Flags = {
        "--host": HOST,
        "--port": process.port,
        "--dtype": str(plan.arguments.dtype).removeprefix("torch."),
        "--load-format": "auto" if launch.lora_rank else "dummy",
        "--skip-tokenizer-init": not launch.has_tokenizer,
        "--trust-remote-code": plan.arguments.trust_remote_code,
        "--enable-return-routed-experts": plan.router_replay,
    }
    command = _program(kind, launch.options)
    for flag, value in (flags | own_flags).items():
        if value is not False and flag not in launch.options.given_flags:
            command += [flag] if value is True else [flag, str(value)]

    environment = {name: value for name, value in os.environ.items() if not _NOT_INHERITED.fullmatch(name)}
    environment |= {
        "CUDA_VISIBLE_DEVICES": ",".join(launch.gpus.names) if launch.gpus else "",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "TMPDIR": str(process.scratch),
        "PYTHONUNBUFFERED": "1",
        "no_proxy": f"{HOST},{os.environ.get('no_proxy') or os.environ.get('NO_PROXY', '')}",  # It calls itself.
    }
    if os.sep in command[0]:  # Its environment has the build tools with which it compiles kernels.
        environment["PATH"] = _prepended(Path(command[0]).parent.absolute(), "PATH")
    return command + always, environment | own_environment


def check_settings(kind: str, options: ServerOptions, plan: ModelPlan) -> None:
    """Refuse the settings with which this kind of server could not be started."""
    where = f"rl.sampler.{kind}"
    if kind == "sglang":
        require("--config" not in options.given_flags, f"{where}.command: --config holds the run's key. Use flags.")
    if kind == "vllm" and plan.lora and options.weights == "adapter":
        most = _VLLM_LORA_RANKS[-1]
        require(
            plan.lora.exported_rank <= most, f"{where}: vLLM takes adapters up to rank {most}. Set its weights to ipc."
        )


def check_installed(kind: str, options: ServerOptions) -> None:
    """Raise a `MissingHereError` if this machine lacks the server's program or its package."""
    program, *rest = _program(kind, options)
    if shutil.which(program) is None:
        raise MissingHereError(
            f"rl.sampler.{kind}.command: there is no program {brief(program)} here. Name one, and give each further "
            "word as an item of the list."
        )
    if rest[:2] == ["-m", _KINDS[kind].entry[0]]:
        finds = f"import importlib.util, sys; sys.exit(importlib.util.find_spec('{kind}') is None)"
        if subprocess.run([program, "-c", finds], capture_output=True).returncode:
            raise MissingHereError(
                f"rl.sampler.{kind}: {program} has no package {kind}. Run `pip install {kind}=={_KINDS[kind].version}` "
                f"in an environment of its own, and set rl.sampler.{kind}.command to that environment's python."
            )


def _program(kind: str, options: ServerOptions) -> list[str]:
    """Complete `command`, which may be only a Python, only flags or both, to one that starts the server."""
    first, *rest = options.command or [sys.executable]
    if first.startswith("-"):
        first, rest = sys.executable, [first, *rest]
    first = os.path.expanduser(first)
    if re.fullmatch(r"python[\d.]*", Path(first).name) and (not rest or rest[0].startswith("--")):
        return [first, "-m", *_KINDS[kind].entry, *rest]
    return [first, *rest]


def _prepended(folder: Path, variable: str) -> str:
    return os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))
