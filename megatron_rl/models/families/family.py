"""A model in Megatron's words, and what a translation from Hugging Face's must provide."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor
from transformers import PreTrainedConfig


@dataclass(frozen=True, kw_only=True)
class Shape:
    """Megatron's architecture arguments, with every default filled in. run.json stores them by these names."""

    num_layers: int
    hidden_size: int
    ffn_hidden_size: int
    num_attention_heads: int
    group_query_attention: None = None  # num_query_groups says it all
    num_query_groups: int
    kv_channels: int
    vocab_size: int
    max_position_embeddings: int
    normalization: str = "RMSNorm"
    norm_epsilon: float
    swiglu: bool = True
    add_bias_linear: bool = False
    add_qkv_bias: bool = False
    qk_layernorm: bool = False
    position_embedding_type: str = "rope"
    rotary_base: float
    use_rope_scaling: bool = False
    rope_scaling_factor: float | None = None
    untie_embeddings_and_output_weights: bool
    num_experts: int | None = None
    moe_ffn_hidden_size: int | None = None
    moe_router_topk: int | None = None
    moe_router_pre_softmax: bool | None = None


class Family(ABC):
    """One Hugging Face model type: its config and its tensors' names, to Megatron's and back."""

    model_type: ClassVar[str]

    names: ClassVar[Mapping[str, str]]
    """Each module's name in the weight files, by its role. Within a layer, names follow that of `layer`."""

    @abstractmethod
    def shape(self, config: PreTrainedConfig) -> Shape: ...

    @abstractmethod
    def unsupported(self, config: PreTrainedConfig) -> dict[str, object]:
        """Features that `shape` can't express, each with whether this config uses it."""

    @abstractmethod
    def holds(self, shape: Shape) -> bool:
        """Whether a model of this type can have that shape."""

    @abstractmethod
    def options(self, shape: Shape) -> dict[str, object]:
        """The inverse of `shape`, as keywords of the config. RoPE is left out, since `Shape` has only part of it."""

    def by_file_name(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Views of a transformers model's tensors, under their names in the weight files."""
        return dict(tensors)
