"""`megatron-rl export`: a run's checkpoint as a Hugging Face folder."""

import shutil
from pathlib import Path

import torch

from megatron_rl.errors import require
from megatron_rl.files import require_unused
from megatron_rl.models import checkpoint, hugging_face, layout, weights
from megatron_rl.models.architecture import read_architecture
from megatron_rl.models.arguments import Arguments
from megatron_rl.models.build import build_model, initialize
from megatron_rl.models.description import complete
from megatron_rl.models.tokenizer import tokenizer_of
from megatron_rl.training.report import say
from megatron_rl.training.run_folder import checkpoints


def export(run: Path, out: Path) -> None:
    """The newest checkpoint of a run, or one checkpoint's own folder, on a single rank."""
    found = [run] if (run / checkpoint.MANIFEST).is_file() else list(checkpoints(run).values())
    require(found, f"{run} holds no checkpoint. Name the folder that a run's `save` names.")
    require_unused(out)
    checkpoint.read_manifest(found[-1])
    description = found[-1] / "hugging_face"
    architecture = read_architecture(str(description), str(run))
    dtype = architecture.hf_config.dtype
    a = Arguments(bf16=dtype == torch.bfloat16, fp16=dtype == torch.float16, transformer_impl="local")
    initialize(a, architecture, packing=False)
    model = build_model(a, architecture, layout.padded_vocab_size(a, architecture.shape.vocab_size))
    checkpoint.load_model(found[-1], model, architecture.shape.vocab_size, str(run))
    tensors = weights.WholeTensors(model, architecture)()

    def describe(staging: Path) -> None:
        shutil.copytree(description, staging, dirs_exist_ok=True)
        complete(staging, architecture, tokenizer_of(str(description), str(run)))  # An older checkpoint lacks that.

    hugging_face.write_folder(out, tensors, describe)
    say(f"Exported {found[-1]} to {out}.")
