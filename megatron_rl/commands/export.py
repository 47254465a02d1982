"""`megatron-rl export`: a run's checkpoint as a Hugging Face folder."""

import json
from dataclasses import replace
from pathlib import Path

from megatron_rl.base.errors import require
from megatron_rl.base.files import require_unused
from megatron_rl.learner.builder import Builder
from megatron_rl.learner.lora.adapters import adapt
from megatron_rl.learner.lora.merge import declare_float32, in_float32, merged, warn_of_rounding
from megatron_rl.learner.lora.plan import LoraOptions, plan_lora
from megatron_rl.learner.lora.state import AdapterWeights, write_adapter
from megatron_rl.models import parallelism
from megatron_rl.models.arguments import Arguments
from megatron_rl.models.build import initialize
from megatron_rl.models.spec import read_model_spec
from megatron_rl.training.reporting.terminal import say
from megatron_rl.training.run_folder import checkpoints
from megatron_rl.weights import checkpoint
from megatron_rl.weights.export import Export
from megatron_rl.weights.hf_assets import copy_description
from megatron_rl.weights.shards import shards_of


def export(run: Path, out: Path, adapter: bool = False, float32: bool = False) -> None:
    """The newest checkpoint of a run, or one checkpoint's own folder, on a single rank."""
    found = [run] if (run / checkpoint.MANIFEST).is_file() else list(checkpoints(run).values())
    require(found, f"{run} holds no checkpoint. Name the folder that a run's `save` names.")
    require_unused(out)
    manifest = checkpoint.read_manifest(found[-1])
    source = manifest["hf_model"]
    require("lora" in manifest or not adapter, f"--adapter: {run} trained all of its weights. Leave that flag out.")
    description = found[-1] / "hugging_face"
    require(
        description.is_dir(),
        f"{run}: its model has no Hugging Face twin, so there is nothing to export it as. Megatron loads {found[-1]}.",
    )
    architecture = read_model_spec(str(description), str(run), checks_keys=False)
    stored = json.loads((description / "config.json").read_bytes())
    dtype = stored.get("dtype") or stored.get("torch_dtype")
    a = Arguments(bf16=dtype == "bfloat16", fp16=dtype == "float16", transformer_impl="local")
    initialize(a, architecture, packing=False)
    builder = Builder(a, architecture, parallelism.padded_vocab_size(a, architecture.shape.vocab_size))
    if "lora" in manifest:
        lora = manifest["lora"]
        options = LoraOptions(rank=lora["rank"], alpha=lora["scale"] * lora["rank"], targets=lora["targets"])
        plan, _ = plan_lora(options, a, architecture)
        assert plan is not None
        model = (
            builder.blank()
            if adapter
            else replace(builder, arguments=replace(a, hf_model=source, **manifest["base"])).initial()
        )
        adapt(model, architecture, plan, 0)
        AdapterWeights(model, plan, a).load(found[-1], manifest)
        shards = list(shards_of(model, architecture))
        if adapter:
            write_adapter(out, in_float32(shards) if float32 else shards, plan, source, manifest["base"]["load"])
            say(f"Exported the adapter of {found[-1]} to {out}.")
            return
        shards = merged(model, shards)
    else:
        model = builder.blank()
        checkpoint.load_model(found[-1], model, architecture.shape.vocab_size, str(run))
        shards = list(shards_of(model, architecture))
    if float32:
        shards = in_float32(shards)

    def describe(staging: Path) -> None:
        copy_description(description, staging, architecture)
        if float32:
            declare_float32(staging)

    Export(shards, architecture, source).write(out, describe)
    warn_of_rounding(shards)
    say(f"Exported {found[-1]} to {out}.")
