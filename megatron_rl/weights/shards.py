"""Which slices of which whole tensors make up each of this rank's weights. Loading and export both read this.

Megatron's `sharded_state_dict` says where a shard lies in Megatron's whole tensor, whatever the layout and the layer
spec. A family's names then say which of its plain tensors that one is made of.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import torch
from megatron.core.dist_checkpointing.mapping import ShardedTensor, is_main_replica
from torch import Tensor

from megatron_rl.base.errors import require
from megatron_rl.models.families.family import Shape
from megatron_rl.models.spec import ModelSpec
from megatron_rl.schedule.model import Model
from megatron_rl.weights import checkpoint

# Megatron's modules, and their roles in a family's names. Transformer Engine fuses a norm into the next linear layer.
_ROLES = {
    "embedding.word_embeddings": "embedding",
    "embedding.position_embeddings": "positions",
    "decoder.final_layernorm": "final_norm",
    "output_layer": "output",
    "input_layernorm": "attention_norm",
    "self_attention.linear_qkv.layer_norm": "attention_norm",
    "self_attention.in_proj.layer_norm": "attention_norm",
    "self_attention.q_layernorm": "q_norm",
    "self_attention.k_layernorm": "k_norm",
    "self_attention.linear_proj": "o",
    "self_attention.linear_q_proj": "q",
    "self_attention.linear_q_down_proj": "q_down",
    "self_attention.linear_q_up_proj.layer_norm": "q_norm",
    "self_attention.linear_q_up_proj": "q_up",
    "self_attention.linear_kv_down_proj": "kv_down",
    "self_attention.kv_layernorm": "kv_norm",
    "self_attention.linear_kv_up_proj.layer_norm": "kv_norm",
    "self_attention.linear_kv_up_proj": "kv_up",
    "self_attention.out_norm": "linear_norm",
    "self_attention.out_proj": "linear_out",
    "pre_mlp_layernorm": "mlp_norm",
    "mlp.linear_fc1.layer_norm": "mlp_norm",
    "mlp.router": "router",
}
# Roles whose name is a tensor's, not a module's.
_TENSOR_ROLES = {
    "self_attention.core_attention.softmax_offset": "sinks",
    "self_attention.A_log": "linear_decay",
    "self_attention.dt_bias": "linear_step_bias",
    "mlp.router.expert_bias": "expert_bias",
    "mlp.shared_experts.gate_weight": "shared_expert_gate",
}
ADAPTER = "lora."  # before an adapter's key, which is otherwise its name in PEFT's files
_MLP = re.compile(r"mlp\.(?:(shared_experts)\.|experts\.experts\.(\d+)\.)?linear_fc([12])")
_LINEAR_ATTENTION = re.compile(r"self_attention\.(in_proj|conv1d)\.weight\.(\w+)")


@dataclass(frozen=True)
class TensorSlice:
    """`length` entries along `axis`: from `start` in the tensor `name`, and from `offset` in the weight."""

    name: str
    shape: tuple[int, ...]
    axis: int
    start: int
    length: int
    offset: int = 0
    value_offset: float = 0.0  # The weight is the tensor's value less this.

    def of_whole(self) -> tuple[slice, ...]:
        return (*[slice(None)] * self.axis, slice(self.start, self.start + self.length))

    def of_shard(self, shard: Tensor) -> Tensor:
        return shard.narrow(self.axis, self.offset, self.length)


@dataclass(frozen=True)
class Shard:
    """A parameter or a buffer of this rank's. Rows that no piece covers are vocabulary padding."""

    weight: Tensor
    pieces: list[TensorSlice]
    is_main: bool  # Of the ranks that hold the same, one speaks for all.
    updates: Mapping[str, Callable[[TensorSlice], Tensor]] = field(default_factory=dict)  # an adapter's, by tensor
    whole_dtype: torch.dtype | None = None  # of the whole tensor, if that is not the weight's

    def values(self, piece: TensorSlice) -> Tensor:
        """As they stand in the whole tensor."""
        values = piece.of_shard(self.weight.detach())
        if piece.name in self.updates:
            values = values.float() + self.updates[piece.name](piece)
        elif piece.value_offset:
            values = values.float() + piece.value_offset
        return values.to(self.whole_dtype or self.weight.dtype)


@dataclass(frozen=True)
class _Rows:
    """Rows of a whole tensor. Megatron's tensor is such runs, one after another."""

    name: str
    total: int
    start: int = 0
    length: int | None = None
    value_offset: float = 0.0


def shards_of(model: Model, spec: ModelSpec) -> Iterator[Shard]:
    """By the twin's plain tensors; without a twin, by Megatron's own keys."""
    for weight, entry in checkpoint.described(model):
        pieces = [piece for part in checkpoint.parts(entry) for piece in _pieces(part, weight, spec)]
        yield Shard(weight, pieces, is_main_replica(entry.replica_id))


def _pieces(part: ShardedTensor, weight: Tensor, spec: ModelSpec) -> Iterator[TensorSlice]:
    stacked = part.prepend_axis_num
    key = _unstacked(part.key, part.global_offset[:stacked])
    whole = list(part.global_shape[stacked:])
    axis = next((axis for axis, size in enumerate(whole) if size != part.local_shape[axis]), 0)
    first, count = part.global_offset[stacked + axis], part.local_shape[axis]
    offset = (part.data.storage_offset() - weight.storage_offset()) // weight.stride(axis)
    if key in ("embedding.word_embeddings.weight", "output_layer.weight") or part.allow_shape_mismatch:
        whole[0] = spec.shape.vocab_size
    runs = _runs(key, whole[0], spec)
    if axis:
        yield TensorSlice(runs[0].name, tuple(whole), axis, first, count, offset)
        return
    edge = 0
    for run in runs:
        start, stop = max(edge, first), min(edge + (run.length or run.total), first + count)
        if start < stop:
            shape = (run.total, *whole[1:])
            yield TensorSlice(
                run.name, shape, 0, run.start + start - edge, stop - start, offset + start - first, run.value_offset
            )
        edge += run.length or run.total


def _unstacked(key: str, indices: tuple[int, ...]) -> str:
    """A checkpoint stacks layers and experts along leading axes."""
    key, *rest = re.split(r"(?<=\.layers\.)(?!\d)|(?<=\.experts\.experts\.)(?!\d)", key)
    for place, index in enumerate(indices):
        key += f"{index}.{rest[place]}" if place < len(rest) else f".{index}"
    return key + "".join(rest[len(indices) :])


def _runs(key: str, rows: int, spec: ModelSpec) -> list[_Rows]:
    if spec.twin is None or key.startswith(ADAPTER):
        return [_Rows(key.removeprefix(ADAPTER), rows)]
    names, shape = spec.twin.family.names, spec.shape
    prefix, inner = "", key
    if in_layer := re.fullmatch(r"decoder\.layers\.(\d+)\.(.+)", key):
        prefix, inner = names["layer"].format(in_layer[1]) + ".", in_layer[2]
    if inner in _TENSOR_ROLES:
        return [_Rows(prefix + names[_TENSOR_ROLES[inner]], rows)]
    if linear := _LINEAR_ATTENTION.fullmatch(inner):
        role, start, total = _linear_attention(linear[1], linear[2], rows, shape)
        return [_Rows(f"{prefix}{names[role]}.weight", total, start, rows)]
    module, _, kind = re.sub(r"_(weight|bias)$", r".\1", inner).rpartition(".")
    if module == "self_attention.linear_qkv":
        return _attention({role: f"{prefix}{names[role]}.{kind}" for role in "qkv"}, shape)
    if mlp := _MLP.fullmatch(module):
        owner = names["shared_expert"] if mlp[1] else names["expert"].format(mlp[2]) if mlp[2] else names["mlp"]
        roles = ["down"] if mlp[3] == "2" else ["gate", "up"] if shape.is_gated else ["up"]
        return [_Rows(f"{prefix}{owner}.{names[role]}.{kind}", rows // len(roles)) for role in roles]
    require(
        _ROLES.get(module) in names,
        f"hf_model: the model has {key}, for which {spec.kind} has no tensor. Leave hf_model out, and name a "
        "Megatron checkpoint in `load`.",
    )
    value_offset = float(
        _ROLES[module] == "linear_norm"
    )  # Megatron centres this norm on 0 like the others; the files don't.
    return [_Rows(f"{prefix}{names[_ROLES[module]]}.{kind}", rows, value_offset=value_offset)]


def _attention(names: dict[str, str], shape: Shape) -> list[_Rows]:
    """Megatron has each group's queries, gates, key and value side by side. In a file, a gate follows its head."""
    groups, channels = shape.num_query_groups, shape.kv_channels
    heads = shape.num_attention_heads // groups
    runs = []
    for group in range(groups):
        if shape["attention_output_gate"]:
            blocks = [2 * (group * heads + head) + gate for gate in (0, 1) for head in range(heads)]
            runs += [_Rows(names["q"], 2 * groups * heads * channels, at * channels, channels) for at in blocks]
        else:
            runs.append(_Rows(names["q"], groups * heads * channels, group * heads * channels, heads * channels))
        runs += [_Rows(names[role], groups * channels, group * channels, channels) for role in "kv"]
    return runs


def _linear_attention(module: str, part: str, rows: int, shape: Shape) -> tuple[str, int, int]:
    """The role of the tensor that holds this part, where it starts there, and that tensor's rows."""
    keys = shape["linear_num_key_heads"] * shape["linear_key_head_dim"]
    values = shape["linear_num_value_heads"] * shape["linear_value_head_dim"]
    starts = {"query": 0, "key": keys, "value": 2 * keys}
    if part not in starts:
        return f"linear_{part}", 0, rows
    return "linear_conv" if module == "conv1d" else "linear_qkv", starts[part], 2 * keys + values
