"""`Shape` describes a model in Megatron's words, and a `Family` translates Hugging Face's words to and from it."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from torch import Tensor
from transformers import CONFIG_MAPPING, PreTrainedConfig

from megatron_rl.models.extra_arguments import Block, normalised, value_of
from megatron_rl.models.families.wrapper import text_name


@dataclass(frozen=True, kw_only=True)
class Shape:
    """Megatron's architecture arguments, with every default filled in. run.json stores them by these names."""

    num_layers: int
    hidden_size: int
    ffn_hidden_size: int
    num_attention_heads: int
    group_query_attention: None = None  # Always None, since num_query_groups says the same.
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
    block: Block = field(default_factory=dict)  # all extra arguments that differ from their defaults

    def __post_init__(self) -> None:
        has_experts, positions = bool(self.num_experts), self.position_embedding_type
        block = normalised(self.block, layers=self.num_layers, has_experts=has_experts, positions=positions)
        object.__setattr__(self, "block", block)

    def __getitem__(self, name: str) -> Any:
        """Look up an extra argument, and fall back on its default."""
        return value_of(self.block, name)

    def plus(self, **arguments: Any) -> "Shape":
        """Return a copy with these arguments, which may be fields or extra arguments."""
        own = {name: arguments.pop(name) for name in list(arguments) if name in vars(self)}
        return replace(self, **own, block=self.block | arguments)

    @property
    def pattern(self) -> str | None:
        """A hybrid model's symbol for each layer, without stages. It is None if each layer has a mixer and an MLP."""
        return self["hybrid_layer_pattern"]

    @property
    def most_positions(self) -> int | None:
        """The number of learned positions. It is None for other kinds, which work beyond their training length."""
        return self.max_position_embeddings if self.position_embedding_type == "learned_absolute" else None

    @property
    def is_gated(self) -> bool:
        """Whether the MLP has a gate beside its up projection."""
        return self.swiglu or self["quick_geglu"] or self["tanh_geglu"]

    def norm_parameters(self, width: int) -> int:
        """Count the parameters of one norm over `width` channels."""
        return width * (2 if self.normalization == "LayerNorm" else 1)


class Family(ABC):
    """One Hugging Face model type: its config and its tensors' names, to Megatron's and back.

    A plain tensor is one matrix as `torch.nn.Linear` holds it. Most weight files hold nothing else.
    """

    model_type: ClassVar[str]
    other_types: ClassVar[tuple[str, ...]] = ()
    """The other values of `model_type` under which published folders hold the same model."""
    names: ClassVar[Mapping[str, str]]
    """The names of the plain tensors' modules, by role. Within a layer, the name of the role `layer` comes first."""
    stores_plain_tensors: ClassVar[bool] = True
    """Whether the weight files hold plain tensors. If not, they hold what transformers holds in memory."""
    config_keys: ClassVar[frozenset[str]]
    """The keys of config.json that `shape` follows or `unsupported` checks. Unknown ones are refused."""
    rope_keys: ClassVar[frozenset[str]] = frozenset()
    """The keys of `rope_parameters` that `shape` follows, beyond those of RoPE's type."""
    fixed_config: ClassVar[Mapping[str, object]] = {}
    """Keys that published configs have and transformers ignores, each with the one value that fits this model."""
    records_router_probabilities: ClassVar[bool] = False
    """Whether the `router_logits` that transformers returns have been through a softmax."""
    float32_tensors: ClassVar[tuple[str, ...]] = ()
    """The endings of the names of the tensors that a half-precision model holds in float32."""

    @abstractmethod
    def shape(self, config: PreTrainedConfig) -> Shape:
        """Translate a Hugging Face config into Megatron's arguments."""

    @abstractmethod
    def unsupported(self, config: PreTrainedConfig) -> Iterator[str]:
        """Yield the name of each feature that the config uses and `shape` can't express."""

    @abstractmethod
    def options(self, shape: Shape) -> dict[str, object]:
        """Translate a shape into keywords of the Hugging Face config, and leave out what the family can't express."""

    def read_config(self, stored: dict[str, Any]) -> PreTrainedConfig:
        """Make transformers' config from the values in config.json."""
        # attn_implementation and experts_implementation may name a hub repository, whose code transformers would run.
        values = {key: value for key, value in stored.items() if "_implementation" not in key}
        return CONFIG_MAPPING[self.model_type].from_dict(values | {"model_type": self.model_type})

    def stacks_expert_adapters(self, *, has_vision_model: bool) -> bool:
        """Say whether PEFT reads the experts' LoRA adapters stacked, and not as a pair for each expert."""
        return not self.stores_plain_tensors

    def views(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        """Split one tensor of a weight file, or of a transformers model, into views of its plain tensors, by name."""
        stacked = re.fullmatch(r"(.+)\.mlp\.experts\.(gate_up|down)_proj", name)
        if stacked is None:
            return {name: tensor}
        roles = stacked[2].split("_")
        return {
            f"{stacked[1]}.{self.names['expert'].format(number)}.{self.names[role]}.weight": view
            for number, expert in enumerate(tensor)
            for role, view in zip(roles, expert.chunk(len(roles)), strict=True)
        }

    def file_name(self, name: str) -> str:
        """Return what the published files call a plain tensor. `views` gives the way back."""
        return name

    def plain(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Split all of these tensors into views of their plain tensors, by name."""
        by_tensor = (self.views(text_name(name), tensor) for name, tensor in tensors.items())
        return {part: view for views in by_tensor for part, view in views.items()}
