"""GPT-2, which is also Megatron's default block."""

import re
from collections.abc import Iterator, Mapping
from typing import ClassVar

from torch import Tensor
from transformers import PreTrainedConfig

from megatron_rl.models.families.family import Family, Shape


class GPT2(Family):
    """LayerNorm, learned positions, GELU, and biases everywhere."""

    model_type = "gpt2"
    stores_plain_tensors = False
    config_keys = frozenset({
        "vocab_size", "n_positions", "n_embd", "n_layer", "n_head", "n_inner", "activation_function",
        "layer_norm_epsilon", "scale_attn_weights", "scale_attn_by_inverse_layer_idx", "add_cross_attention",
        "tie_word_embeddings", "max_position_embeddings", "hidden_size", "num_hidden_layers", "num_attention_heads",
        "intermediate_size", "num_key_value_heads",  # Other types' names. The tensors' shapes are checked anyway.
    })  # fmt: skip
    fixed_config: ClassVar[Mapping[str, object]] = {"n_special": 0, "predict_special_tokens": True}
    names: ClassVar[Mapping[str, str]] = {
        "embedding": "wte",
        "positions": "wpe",
        "final_norm": "ln_f",
        "output": "lm_head",
        "layer": "h.{}",
        "attention_norm": "ln_1",
        "q": "attn.q",
        "k": "attn.k",
        "v": "attn.v",
        "o": "attn.c_proj",
        "mlp_norm": "ln_2",
        "mlp": "mlp",
        "up": "c_fc",
        "down": "c_proj",
    }

    def shape(self, config: PreTrainedConfig) -> Shape:
        return Shape(
            num_layers=config.n_layer,
            hidden_size=config.n_embd,
            ffn_hidden_size=config.n_inner or 4 * config.n_embd,
            num_attention_heads=config.n_head,
            num_query_groups=config.n_head,
            kv_channels=config.n_embd // config.n_head,
            vocab_size=config.vocab_size,
            max_position_embeddings=config.n_positions,
            normalization="LayerNorm",
            norm_epsilon=config.layer_norm_epsilon,
            swiglu=False,
            add_bias_linear=True,
            position_embedding_type="learned_absolute",
            rotary_base=10000.0,
            untie_embeddings_and_output_weights=not config.tie_word_embeddings,
            block={"openai_gelu": config.activation_function != "gelu"},
        )

    def unsupported(self, config: PreTrainedConfig) -> Iterator[str]:
        if config.activation_function not in ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh"):
            yield f"the activation {config.activation_function}"
        if not config.scale_attn_weights or config.scale_attn_by_inverse_layer_idx:
            yield "another scale of attention"
        if config.add_cross_attention:
            yield "cross-attention"

    def options(self, shape: Shape) -> dict[str, object]:
        return {
            "vocab_size": shape.vocab_size,
            "n_layer": shape.num_layers,
            "n_embd": shape.hidden_size,
            "n_inner": shape.ffn_hidden_size,
            "n_head": shape.num_attention_heads,
            "n_positions": shape.max_position_embeddings,
            "layer_norm_epsilon": shape.norm_epsilon,
            "activation_function": "gelu_new" if shape["openai_gelu"] else "gelu",
            "tie_word_embeddings": not shape.untie_embeddings_and_output_weights,
        }

    def views(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        """Transpose GPT-2's matrices, and split the one that holds q, k and v. OpenAI's own files lack the prefix."""
        name = name.removeprefix("transformer.")
        if re.search(r"\.c_(attn|proj|fc)\.weight", name):
            tensor = tensor.T
        if not name.endswith((".c_attn.weight", ".c_attn.bias")):
            return {name: tensor}
        return {name.replace("c_attn", role): part for role, part in zip("qkv", tensor.chunk(3), strict=True)}


FAMILY = GPT2()
