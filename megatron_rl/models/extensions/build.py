"""Puts a shape's extensions into Megatron's layer specs, and into the model that is built from them."""

from dataclasses import replace
from typing import Any

import torch
from megatron.core.transformer import MegatronModule, ModuleSpec, TransformerConfig
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset
from torch import Tensor

from megatron_rl.attention.kernels import MOST_FLASH_CHANNELS
from megatron_rl.attention.packed import Attention
from megatron_rl.models.extensions.arguments import extends_layers, kv_source, layer_shape
from megatron_rl.models.extensions.attention import SharingAttention
from megatron_rl.models.extensions.carried import Carried
from megatron_rl.models.extensions.experts import branch_normed_moe
from megatron_rl.models.extensions.layer import ExtendedLayer, Stage
from megatron_rl.models.extensions.parts import PerLayerEmbeddings, times_root
from megatron_rl.models.families.family import Shape
from megatron_rl.models.layer_spec import layers_of
from megatron_rl.schedule.output_layer import cap_logits


def extend_layers(
    block: TransformerBlockSubmodules, shape: Shape, config: TransformerConfig, vp_stage: int | None
) -> TransformerBlockSubmodules:
    """Return one stage's layer specs with the shape's extensions. `block` has Megatron's own, and stays unchanged."""
    if not extends_layers(shape):
        return block
    first = get_transformer_layer_offset(config, vp_stage=vp_stage)
    stage = Stage(shape, range(first, first + len(block.layer_specs)), _carried(shape, config), block.layer_norm)
    specs = []
    for index, spec, layer in zip(stage.layers, block.layer_specs, layers_of(shape)[first:], strict=False):
        parts = replace(spec.submodules, self_attention=_attention(spec.submodules.self_attention, stage, index))
        if shape["moe_branch_norms"] and layer.has_experts:
            parts = replace(parts, pre_mlp_layernorm=IdentityOp, mlp=branch_normed_moe(parts.mlp, stage.norm))
        specs.append(ModuleSpec(ExtendedLayer, params={"stage": stage, "index": index}, submodules=parts))
    return replace(block, layer_specs=specs)


def _carried(shape: Shape, config: TransformerConfig) -> Carried:
    return Carried(shape, config.tensor_model_parallel_size, sequence_parallel=config.sequence_parallel)


def _attention(spec: ModuleSpec, stage: Stage, index: int) -> ModuleSpec:
    shape = layer_shape(stage.shape, index)
    if shape.kv_channels > MOST_FLASH_CHANNELS:  # Transformer Engine would keep all scores, and refuse CP.
        spec = replace(spec, submodules=replace(spec.submodules, core_attention=Attention))
    if not any(stage.shape[name] for name in ("v_layernorm", "global_k_eq_v", "num_kv_shared_layers")):
        return spec
    own = {"kv_layer_number": kv_source(stage.shape, index) + 1, "keeps": index in stage.carried.kv_columns}
    return replace(spec, module=SharingAttention, params=spec.params | own | {"shape": shape})


def extend_model(model: MegatronModule, shape: Shape) -> None:
    """Add the extensions that lie outside the layers to one stage's new model, before it moves to its device."""
    config = model.config
    if shape["scale_embeddings"] and model.pre_process:
        model.embedding.register_forward_hook(lambda _, inputs, output: times_root(output, shape.hidden_size))
    if shape["final_logit_softcapping"] and model.post_process:
        cap_logits(model.output_layer, shape["final_logit_softcapping"])
    if shape["global_rotary_base"]:
        rope = model.rotary_pos_emb
        rope.inv_freq = torch.cat([rope.inv_freq, _global_frequencies(shape).to(rope.inv_freq.device)])

    carried = _carried(shape, config)
    if carried.rows == 1:
        return
    config.pipeline_rows = carried.rows
    if model.pre_process:
        if size := shape["per_layer_embedding_size"]:
            norm = model.decoder.submodules.layer_norm
            model.embedding.per_layer = PerLayerEmbeddings(config, size, model.vocab_size, norm)
        _StartCarrying(model, carried)
    if model.post_process:
        model.decoder.final_layernorm.register_forward_pre_hook(lambda _, inputs: carried.split(inputs[0])[0])


def _global_frequencies(shape: Shape) -> Tensor:
    """Compute the global layers' RoPE frequencies, one for each pair of a head's channels."""
    channels = shape["global_kv_channels"] or shape.kv_channels
    frequencies = 1 / shape["global_rotary_base"] ** (torch.arange(0, channels, 2, dtype=torch.float32) / channels)
    frequencies[int(shape["global_rotary_proportion"] * channels // 2) :] = 0
    return frequencies / shape["global_rope_scaling_factor"]


class _StartCarrying:
    """Hooks that join the carried tensor to the embeddings, before the first stage's layers.

    It happens outside the embedding module, since LoRA cuts the gradient at that module's output.
    """

    def __init__(self, model: MegatronModule, carried: Carried) -> None:
        self._per_layer = getattr(model.embedding, "per_layer", None)
        self._carried = carried
        self._ids_BS: Tensor | None = None
        model.embedding.register_forward_pre_hook(self._remember_ids, with_kwargs=True)
        model.decoder.register_forward_pre_hook(self._join, with_kwargs=True)

    def _remember_ids(self, embedding: MegatronModule, args: tuple, kwargs: dict[str, Any]) -> None:
        self._ids_BS = kwargs["input_ids"]

    def _join(self, decoder: MegatronModule, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        hidden_SBH = kwargs["hidden_states"]
        embeddings_SBX = None if self._per_layer is None else self._per_layer(self._ids_BS, hidden_SBH)
        return args, kwargs | {"hidden_states": self._carried.start(hidden_SBH, embeddings_SBX)}
