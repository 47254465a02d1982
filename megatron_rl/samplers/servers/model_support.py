"""What vLLM 0.35.0 and SGLang 1.0.1 can't do with some models, and the settings that others need.

In most of these cases a server reports no error, and samples from a model that is not the one being trained.
"""

import json

from megatron_rl.base.errors import InputError
from megatron_rl.learner.plan import ModelPlan
from megatron_rl.models.spec import ModelSpec

# vLLM's default reload goes layer by layer. That leaves out the tensors that a model's loader copies by itself.
NEEDS_DIRECT_RELOAD = ("gpt_oss",)
_GEMMA_4 = ("gemma4_text", "gemma4_unified_text")
# SGLang has no adapters for these projections of Gated DeltaNet.
_NOT_ADAPTED_BY_SGLANG = ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "in_proj_ba")


def check_model(kind: str, spec: ModelSpec) -> None:
    """Refuse a model whose new weights this kind of server would not use."""
    if kind != "sglang":
        return
    if spec.shape["moe_branch_norms"]:
        reason = "SGLang folds each router's scale into a norm at its first forward pass, and ignores any later one"
    elif spec.kind == "gemma3_text" and spec.shape.untie_embeddings_and_output_weights:
        reason = "SGLang never loads an output layer that is untied from the embedding, as an adapter on lm_head is"
    else:
        return
    raise InputError(f"rl.sampler.sglang: in {spec.kind}, {reason}. Use vllm or sharded.")


def why_no_adapter(kind: str, plan: ModelPlan) -> str | None:
    """Say why this kind of server can't be sent the run's adapter alone, or return None if it can."""
    lora, spec = plan.lora, plan.spec
    if lora is None:
        return "an adapter needs rl.lora"
    is_kimi = spec.kind == "deepseek_v3" and spec.has_vision_model
    if spec.kind == "gpt2" or (kind == "vllm" and is_kimi):
        return f"{kind} takes no adapters for this model"
    # vLLM reads them in the classes of the published models, whose files have stacked experts or a vision model.
    is_published = spec.has_vision_model or not spec.require_family("rl.sampler").stores_plain_tensors
    if lora.stacks and not (kind == "vllm" and is_published):
        return f"{kind} does not read this model's adapters on stacked experts"
    if kind == "vllm":
        return None
    if spec.kind in _GEMMA_4:
        return "sglang does not apply an adapter to Gemma 4's per-layer embeddings, or to values that come from keys"
    if spec.kind in ("mistral", "ministral3") and spec.has_vision_model:
        return "sglang does not tell this model's layers from those of its vision tower"
    if unknown := sorted({name.rpartition(".")[2] for name in lora.modules}.intersection(_NOT_ADAPTED_BY_SGLANG)):
        return f"sglang takes no adapters on {', '.join(unknown)}"
    return None


def vllm_settings(spec: ModelSpec, *, takes_adapters: bool) -> tuple[dict[str, object], dict[str, str]]:
    """Return the flags and the environment variables that a vLLM server needs for this model."""
    flags: dict[str, object] = {"--language-model-only": spec.has_vision_model}
    environment = {}
    if spec.kind in NEEDS_DIRECT_RELOAD and not takes_adapters:
        environment["VLLM_RELOAD_MODE"] = "direct"
    if spec.kind == "gemma4_unified_text" and spec.has_vision_model and takes_adapters:
        # It builds the embedder of images in any case, and would refuse a base that has no weights for it.
        flags["--model-loader-extra-config"] = json.dumps({"enable_weights_track": False})
    if beta := spec.shape["query_scale_beta"]:  # It reads this scale only in the words of Mistral's own format.
        scale = {"beta": beta, "original_max_position_embeddings": spec.shape["query_scale_interval"]}
        text = {"llama_4_scaling": scale}
        flags["--hf-overrides"] = json.dumps({"text_config": text} if spec.has_vision_model else text)
    return flags, environment
