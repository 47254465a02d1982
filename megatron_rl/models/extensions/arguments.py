"""The arguments that ask for an extension, and all that follows from them before anything is built.

A global layer is one with no attention window.
"""

from typing import TYPE_CHECKING

from megatron_rl.attention.kernels import MOST_FLASH_CHANNELS
from megatron_rl.base.errors import InputError, require

if TYPE_CHECKING:
    from megatron_rl.models.families.family import Shape

# Each argument's type and default.
ATTENTION_FLAGS: dict[str, tuple[object, object]] = {
    "global_kv_channels": (int | None, None),  # kv_channels in the global layers
    "global_num_query_groups": (int | None, None),  # num_query_groups in the global layers
    "global_k_eq_v": (bool, False),  # In the global layers, one projection gives both the keys and the values.
    "global_rotary_base": (float | None, None),  # The global layers have their own RoPE, with this base.
    "global_rope_scaling_factor": (float, 1.0),  # It divides their frequencies.
    "global_rotary_proportion": (float, 1.0),  # This share of their frequencies is kept, and the lower ones are 0.
    "v_layernorm": (bool, False),  # Each head's value passes through an RMSNorm with no weight.
    "num_kv_shared_layers": (int, 0),  # This many last layers reuse the keys and values of an earlier layer.
}
LAYER_FLAGS: dict[str, tuple[object, object]] = {
    **ATTENTION_FLAGS,
    "post_norms": (bool, False),  # The mixer's output and the MLP's are normalised before they join the residual.
    "layer_scalar": (bool, False),  # Each layer's output is multiplied by a stored number, which is not trained.
    "per_layer_embedding_size": (int, 0),  # Each layer adds a token embedding of this width, through a gate.
    "kv_shared_ffn_multiple": (int, 1),  # The MLP is this many times as wide in layers that reuse keys and values.
    "moe_branch_norms": (bool, False),  # The router, the routed experts and the shared one each have their own norms.
}
FLAGS: dict[str, tuple[object, object]] = {
    **LAYER_FLAGS,
    "scale_embeddings": (bool, False),  # The embeddings are multiplied by the square root of hidden_size.
    "final_logit_softcapping": (float | None, None),  # With a value c, each logit z becomes c * tanh(z / c).
}

# The roles, in a family's `names`, of the modules that the extensions add.
MODULE_ROLES = {
    "post_attention_layernorm": "post_attention_norm",
    "post_mlp_layernorm": "post_mlp_norm",
    "mlp.shared_layernorm": "mlp_norm",
    "mlp.post_shared_layernorm": "post_shared_expert_norm",
    "mlp.routed_layernorm": "experts_norm",
    "mlp.post_routed_layernorm": "post_experts_norm",
    "embedding.per_layer.table": "per_layer_embedding",
    "embedding.per_layer.projection": "per_layer_projection",
    "embedding.per_layer.norm": "per_layer_norm",
    "per_layer.gate": "per_layer_gate",
    "per_layer.projection": "per_layer_out",
    "per_layer.norm": "post_per_layer_norm",
}
TENSOR_ROLES = {
    "layer_scalar": "layer_scalar",
    "mlp.router.input_scale": "router_input_scale",
    "mlp.router.expert_scale": "router_expert_scale",
}


def extends_layers(shape: "Shape") -> bool:
    """Say whether the shape's layers differ from Megatron's own."""
    return not LAYER_FLAGS.keys().isdisjoint(shape.block)


def windowed(shape: "Shape") -> list[int]:
    """List a 1 for each layer that has an attention window, and a 0 for each global layer."""
    return shape.block.get("window_attn_skip_freq", [int("window_size" in shape.block)] * shape.num_layers)


def kv_source(shape: "Shape", layer: int) -> int:
    """Find the layer whose keys and values this one attends to: itself, or the last of its kind that has its own."""
    first_shared = shape.num_layers - shape["num_kv_shared_layers"]
    if layer < first_shared:
        return layer
    kinds = windowed(shape)
    sources = [earlier for earlier in range(first_shared) if kinds[earlier] == kinds[layer]]
    require(sources, f"num_kv_shared_layers: layer {layer} has no earlier layer of its kind to share with. Lower it.")
    return sources[-1]


def layer_shape(shape: "Shape", layer: int) -> "Shape":
    """Return the shape as one layer has it: with that layer's sizes, and without the extensions that skip it."""
    if not extends_layers(shape):
        return shape
    own: dict[str, object] = {}
    if windowed(shape)[layer]:
        own["global_k_eq_v"] = False
    else:
        own["kv_channels"] = shape["global_kv_channels"] or shape.kv_channels
        own["num_query_groups"] = shape["global_num_query_groups"] or shape.num_query_groups
    if kv_source(shape, layer) == layer:
        own["num_kv_shared_layers"] = 0
    else:
        own["ffn_hidden_size"] = shape.ffn_hidden_size * shape["kv_shared_ffn_multiple"]
    return shape.plus(**own)


def projected_roles(of_layer: "Shape") -> str:
    """Name what a layer's attention projects, given that layer's shape: "qkv", "qk" or "q"."""
    if of_layer["num_kv_shared_layers"]:
        return "q"
    return "qk" if of_layer["global_k_eq_v"] else "qkv"


def layer_parameters(shape: "Shape", *, has_experts: bool) -> int:
    """Count the parameters that the extensions add to one layer."""
    hidden, width = shape.hidden_size, shape["per_layer_embedding_size"]
    count = 2 * shape.norm_parameters(hidden) * shape["post_norms"]
    if width:
        count += 2 * hidden * width + shape.norm_parameters(hidden)
    if has_experts and shape["moe_branch_norms"]:
        count += 3 * shape.norm_parameters(hidden) + hidden + (shape.num_experts or 0)
    return count


def embedding_parameters(shape: "Shape") -> tuple[int, int]:
    """Count the per-layer embeddings' parameters on the first stage, as (the table, which TP splits, the rest)."""
    width = shape["per_layer_embedding_size"]
    table = shape.vocab_size * shape.num_layers * width
    return table, shape.hidden_size * shape.num_layers * width + shape.norm_parameters(width)


def small_arguments(shape: "Shape", *, tp: int, layers: int, groups: int) -> dict[str, object]:
    """Return the extensions' sizes for a test model with this many layers and query groups."""
    is_wide = (shape["global_kv_channels"] or 0) > MOST_FLASH_CHANNELS  # Such heads have other kernels to test.
    sizes = {
        "global_kv_channels": MOST_FLASH_CHANNELS + 8 if is_wide else 32,
        "global_num_query_groups": 1 if (shape["global_num_query_groups"] or tp) < tp else groups,
        "per_layer_embedding_size": 8,
        "num_kv_shared_layers": layers - 2,
        "final_logit_softcapping": 2.0,  # The test model's logits are too small to feel a real cap.
    }
    small: dict[str, object] = {name: size for name, size in sizes.items() if shape[name]}
    if shape["num_kv_shared_layers"] and "window_attn_skip_freq" in shape.block:
        small["window_attn_skip_freq"] = [(layers - 1 - layer) % 2 for layer in range(layers)]
    return small


def check(shape: "Shape", *, has_own_spec: bool) -> None:
    """Refuse an extension beside a setting that it can't be combined with."""
    for name in FLAGS:
        value = shape.block.get(name)
        require(isinstance(value, bool | None) or value > 0, f"{name}: it must be above 0, got {value}.")
    of_layers = {
        "a layer `spec` of your own": has_own_spec,
        "hybrid_layer_pattern": shape.pattern,
        "biases": shape.add_bias_linear,
    }
    of_attention = {
        "multi_latent_attention": shape["multi_latent_attention"],
        "experimental_attention_variant": shape["experimental_attention_variant"],
        "attention_output_gate": shape["attention_output_gate"],
        "positions other than whole RoPE": shape.position_embedding_type != "rope" or shape["rotary_percent"] != 1,
        "rotary_interleaved": shape["rotary_interleaved"],
    }
    for flags, obstacles in ((LAYER_FLAGS, of_layers), (ATTENTION_FLAGS, of_attention)):
        asked = [name for name in flags if name in shape.block]
        present = [name for name, is_present in obstacles.items() if is_present]
        if asked and present:
            raise InputError(f"{asked[0]}: this model has it, and it can't be built with {present[0]}. Remove one.")
    for name in ("global_kv_channels", "global_rope_scaling_factor", "global_rotary_proportion"):
        require(name not in shape.block or shape["global_rotary_base"], f"{name}: it needs global_rotary_base. Set it.")
    require(
        shape["moe_shared_expert_intermediate_size"] or not shape["moe_branch_norms"],
        "moe_branch_norms: it needs a shared expert. Set moe_shared_expert_intermediate_size.",
    )
