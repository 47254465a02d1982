"""Which slices of which Hugging Face tensors make up each Megatron parameter. Loading and export both read this."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from megatron.core import parallel_state
from torch import Tensor

from megatron_rl.models.architecture import Architecture
from megatron_rl.schedule.model import Model

# By their local names, and by those under which Transformer Engine fuses them into the next linear layer.
_REPLICATED = {
    "input_layernorm.weight": "attention_norm",
    "self_attention.linear_qkv.layer_norm_weight": "attention_norm",
    "pre_mlp_layernorm.weight": "mlp_norm",
    "mlp.linear_fc1.layer_norm_weight": "mlp_norm",
    "self_attention.q_layernorm.weight": "q_norm",
    "self_attention.k_layernorm.weight": "k_norm",
    "mlp.router.weight": "router",
}
_EXPERT = re.compile(r"mlp\.experts\.(?:local_experts\.(\d+)\.)?(linear_fc[12])\.weight(\d*)")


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


def parameter_pieces(model: Model, architecture: Architecture) -> Iterator[tuple[Tensor, list[Piece]]]:
    """This rank's parameters. Rows that no piece covers are vocabulary padding."""
    names = architecture.family.names
    for core in model.cores():
        for name, parameter in core.named_parameters():
            if in_layer := re.fullmatch(r"decoder\.layers\.(\d+)\.(.+)", name):
                layer = names["layer"].format(core.decoder.layers[int(in_layer[1])].layer_number - 1)
                yield parameter, layer_pieces(in_layer[2], parameter.shape, layer, architecture)
            elif name == "decoder.final_layernorm.weight":
                yield parameter, [Piece(f"{names['final_norm']}.weight", tuple(parameter.shape), 0, 0, len(parameter))]
            else:
                yield parameter, [_vocabulary_piece(name, len(parameter), architecture)]


def _vocabulary_piece(name: str, rows: int, architecture: Architecture) -> Piece:
    assert name in ("embedding.word_embeddings.weight", "output_layer.weight"), name
    shape = architecture.shape
    is_own_output = name == "output_layer.weight" and shape.untie_embeddings_and_output_weights
    module = architecture.family.names["output" if is_own_output else "embedding"]
    start = min(parallel_state.get_tensor_model_parallel_rank() * rows, shape.vocab_size)
    return Piece(
        f"{module}.weight", (shape.vocab_size, shape.hidden_size), 0, start, min(rows, shape.vocab_size - start)
    )


def layer_pieces(name: str, size: Sequence[int], layer: str, architecture: Architecture) -> list[Piece]:
    """Of the parameter `name`, of this `size` on this rank, in the layer that the files call `layer`."""
    names = architecture.family.names
    if name in _REPLICATED:
        return [Piece(f"{layer}.{names[_REPLICATED[name]]}.weight", tuple(size), 0, 0, size[0])]
    group = parallel_state.get_tensor_model_parallel_group()
    mlp = f"{layer}.{names['mlp']}"
    if expert := _EXPERT.fullmatch(name):
        per_rank = (architecture.shape.num_experts or 0) // parallel_state.get_expert_model_parallel_world_size()
        number = parallel_state.get_expert_model_parallel_rank() * per_rank + int(expert[1] or expert[3])
        group = parallel_state.get_expert_tensor_parallel_group()
        mlp = f"{layer}.{names['expert'].format(number)}"
        name = f"mlp.{expert[2]}.weight"
    if name == "mlp.linear_fc1.weight":
        rows = size[0] // 2
        whole = (rows * group.size(), size[1])
        return [
            Piece(f"{mlp}.{names[role]}.weight", whole, 0, group.rank() * rows, rows, half * rows)
            for half, role in enumerate(("gate", "up"))
        ]
    if name in ("mlp.linear_fc2.weight", "self_attention.linear_proj.weight"):
        module = f"{mlp}.{names['down']}" if name.startswith("mlp") else f"{layer}.{names['o']}"
        return [Piece(f"{module}.weight", (size[0], size[1] * group.size()), 1, group.rank() * size[1], size[1])]
    assert name in ("self_attention.linear_qkv.weight", "self_attention.linear_qkv.bias"), name
    return _attention_pieces(name.rpartition(".")[2], size, layer, architecture)


def _attention_pieces(kind: str, size: Sequence[int], layer: str, architecture: Architecture) -> list[Piece]:
    """Megatron stores each query group's queries, key and value side by side."""
    shape = architecture.shape
    groups = shape.num_query_groups
    per_rank = groups // parallel_state.get_tensor_model_parallel_world_size()
    first = parallel_state.get_tensor_model_parallel_rank() * per_rank
    heads = {"q": shape.num_attention_heads // groups, "k": 1, "v": 1}
    pieces = []
    offset = 0
    for group in range(first, first + per_rank):
        for role, count in heads.items():
            rows = count * shape.kv_channels
            name = f"{layer}.{architecture.family.names[role]}.{kind}"
            pieces.append(Piece(name, (rows * groups, *size[1:]), 0, group * rows, rows, offset))
            offset += rows
    return pieces
