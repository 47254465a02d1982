"""Which slices of which Hugging Face tensors make up each Megatron parameter. Loading and export both read this."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from megatron.core import parallel_state
from torch import Tensor

from megatron_rl.models.architecture import HFConfig, head_size
from megatron_rl.schedule.output_layer import unwrap

# By their local names, and by those under which Transformer Engine fuses them into the next linear layer.
_REPLICATED = {
    "input_layernorm.weight": "input_layernorm.weight",
    "self_attention.linear_qkv.layer_norm_weight": "input_layernorm.weight",
    "pre_mlp_layernorm.weight": "post_attention_layernorm.weight",
    "mlp.linear_fc1.layer_norm_weight": "post_attention_layernorm.weight",
    "self_attention.q_layernorm.weight": "self_attn.q_norm.weight",
    "self_attention.k_layernorm.weight": "self_attn.k_norm.weight",
    "mlp.router.weight": "mlp.gate.weight",
}
_EXPERT = re.compile(r"mlp\.experts\.(?:local_experts\.(\d+)\.)?(linear_fc[12])\.weight(\d*)")
EMBEDDING = "model.embed_tokens.weight"


@dataclass(frozen=True)
class Piece:
    """`length` entries along `axis`: from `start` in the tensor `name`, and from `offset` in the parameter."""

    name: str
    shape: tuple[int, ...]
    axis: int
    start: int
    length: int
    offset: int = 0

    def of_whole(self) -> tuple[slice, ...]:
        return (*[slice(None)] * self.axis, slice(self.start, self.start + self.length))

    def of_shard(self, shard: Tensor) -> Tensor:
        return shard.narrow(self.axis, self.offset, self.length)


def parameter_pieces(chunks: Sequence[Any], config: HFConfig) -> Iterator[tuple[Tensor, list[Piece]]]:
    """This rank's parameters. Rows that no piece covers are vocabulary padding."""
    for model in map(unwrap, chunks):
        for name, parameter in model.named_parameters():
            if in_layer := re.fullmatch(r"decoder\.layers\.(\d+)\.(.+)", name):
                number = model.decoder.layers[int(in_layer[1])].layer_number - 1
                yield parameter, layer_pieces(in_layer[2], parameter.shape, f"model.layers.{number}.", config)
            elif name == "decoder.final_layernorm.weight":
                yield parameter, [Piece("model.norm.weight", tuple(parameter.shape), 0, 0, len(parameter))]
            else:
                assert name in ("embedding.word_embeddings.weight", "output_layer.weight"), name
                own = name == "output_layer.weight" and not config.tie_word_embeddings
                start = min(parallel_state.get_tensor_model_parallel_rank() * len(parameter), config.vocab_size)
                shape, length = (config.vocab_size, config.hidden_size), min(len(parameter), config.vocab_size - start)
                yield parameter, [Piece("lm_head.weight" if own else EMBEDDING, shape, 0, start, length)]


def layer_pieces(name: str, shape: Sequence[int], prefix: str, config: HFConfig) -> list[Piece]:
    if name in _REPLICATED:
        return [Piece(prefix + _REPLICATED[name], tuple(shape), 0, 0, shape[0])]
    rank, size = parallel_state.get_tensor_model_parallel_rank(), parallel_state.get_tensor_model_parallel_world_size()
    if expert := _EXPERT.fullmatch(name):
        per_rank = config.num_experts // parallel_state.get_expert_model_parallel_world_size()
        number = parallel_state.get_expert_model_parallel_rank() * per_rank + int(expert[1] or expert[3])
        rank, size = (
            parallel_state.get_expert_tensor_parallel_rank(),
            parallel_state.get_expert_tensor_parallel_world_size(),
        )
        name, mlp = f"mlp.{expert[2]}.weight", f"{prefix}mlp.experts.{number}."
    else:
        mlp = f"{prefix}mlp."
    if name == "mlp.linear_fc1.weight":
        rows = shape[0] // 2
        whole = (rows * size, shape[1])
        return [
            Piece(f"{mlp}{kind}_proj.weight", whole, 0, rank * rows, rows, i * rows)
            for i, kind in enumerate(("gate", "up"))
        ]
    if name in ("mlp.linear_fc2.weight", "self_attention.linear_proj.weight"):
        target = f"{mlp}down_proj.weight" if name.startswith("mlp") else f"{prefix}self_attn.o_proj.weight"
        return [Piece(target, (shape[0], shape[1] * size), 1, rank * shape[1], shape[1])]
    assert name in ("self_attention.linear_qkv.weight", "self_attention.linear_qkv.bias"), name
    # Megatron stores each query group's queries, key and value side by side.
    groups, channels = config.num_key_value_heads, head_size(config)
    widths = {"q": config.num_attention_heads // groups * channels, "k": channels, "v": channels}
    pieces, offset = [], 0
    for group in range(rank * groups // size, (rank + 1) * groups // size):
        for kind, rows in widths.items():
            target = f"{prefix}self_attn.{kind}_proj.{name.rpartition('.')[2]}"
            pieces.append(Piece(target, (rows * groups, *shape[1:]), 0, group * rows, rows, offset))
            offset += rows
    return pieces
