"""What every kind of mixer must answer. A mixer is the part of a layer through which tokens see each other."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

import torch
from megatron.core.transformer import ModuleSpec, TransformerConfig

from megatron_rl.attention.recurrent.layers import GATED_DELTA_NET_VARIANTS

if TYPE_CHECKING:
    from megatron_rl.models.families.family import Shape

# Shared prefixes and the sharded sampler both need "prefix_tree".
Feature = Literal["packing", "prefix_tree"]
# Looks up one of Megatron's arguments by its name, in a `Shape` or in a `TransformerConfig`.
Settings = Callable[[str], Any]
# Says whether a layer has a feature, given the layer's index and the number that abbreviates the pattern.
PatternRule = Callable[[int, int], bool]


class Divisibility(NamedTuple):
    """A rule of the parallel layout: the number of `ranks` that `setting` gives must divide the model's `size`."""

    setting: str
    ranks: int
    size_name: str
    size: int


class CacheShape(NamedTuple):
    """The keys and values that one layer caches for one token, over all TP ranks."""

    heads: int
    key_channels: int
    value_channels: int

    @property
    def channels(self) -> int:
        return self.heads * (self.key_channels + self.value_channels)


class RecurrentShape(NamedTuple):
    """The sizes of one layer's convolution and recurrence, over all TP ranks."""

    conv_channels: int
    conv_width: int
    heads: int
    key_channels: int
    value_channels: int
    kernel_package: str  # as it is imported


class FileRows(NamedTuple):
    """Where a part of a Megatron weight lies: from row `start` of the tensor with this `role`, of `total` rows.

    A tensor with several `blocks` is that many equal blocks, each with an equal run of the part from its row `start`.
    """

    role: str
    start: int
    total: int
    blocks: int = 1


@dataclass(frozen=True)
class Mixer(ABC):
    """One kind of token mixing, in a model of a given shape. What needs no shape is asked of the class."""

    shape: "Shape"

    name: ClassVar[str]
    """What messages call this kind."""
    symbol: ClassVar[str | None] = None
    """This kind's symbol in `hybrid_layer_pattern`. With a pattern, it alone chooses the layers' mixers."""
    precedence: ClassVar[int]
    """Where the arguments choose several kinds for a layer, the kind with the highest precedence takes it."""
    needs_sequence_parallel: ClassVar[bool] = False
    """Whether Megatron gets the gradient right under TP only with sequence parallelism."""

    # Megatron's arguments
    config_class: ClassVar[type[TransformerConfig]] = TransformerConfig
    flags: ClassVar[Mapping[str, tuple[object, object]]] = {}
    """The type and the default of each argument that the config lacks, or gives another default."""
    patterns: ClassVar[Mapping[str, PatternRule]] = {}
    """The arguments that hold a 1 or a 0 for each layer."""
    variants: ClassVar[tuple[str, ...]] = ()
    """The values of `experimental_attention_variant` that mean this kind."""
    layer_spec_options: ClassVar[Mapping[str, object]] = {}
    """The keywords with which `get_gpt_layer_local_spec` makes the `default` that `module_spec` starts from."""

    # Weights. Names are those within a layer, and roles are the keys of a family's `names`.
    module_roles: ClassVar[Mapping[str, str]] = {}
    """The role of each of Megatron's modules."""
    tensor_roles: ClassVar[Mapping[str, str]] = {}
    """The role of each tensor that Hugging Face's files name directly, and not as a module's weight or bias."""
    value_offsets: ClassVar[Mapping[str, float]] = {}
    """By role, how much larger the values in the files are than Megatron's."""
    fused_norms: ClassVar[tuple[tuple[str, str], ...]] = ()
    """Each norm's prefix as a module of its own, and once Transformer Engine has fused it into the next product."""
    float32_parameters: ClassVar[tuple[str, ...]] = ()
    """The endings of the names of the parameters that stay in float32 in a half-precision model."""

    @classmethod
    @abstractmethod
    def is_chosen(cls, settings: Settings, layer: int) -> bool:
        """Say whether Megatron's arguments ask for this kind in a layer, counted from 0."""

    @classmethod
    @abstractmethod
    def module_spec(cls, config: TransformerConfig, default: ModuleSpec, norm: type[torch.nn.Module]) -> ModuleSpec:
        """Describe the module in plain torch. `default` is Megatron's local attention, and may be changed in place."""

    @classmethod
    def te_module_spec(cls, config: TransformerConfig, default: ModuleSpec) -> ModuleSpec:
        """Describe the module with Transformer Engine. `default` is Megatron's own spec, and must stay unchanged."""
        return default

    @classmethod
    def unused_arguments(cls, settings: Settings) -> tuple[str, ...]:
        """List the prefixes of this kind's arguments that have no effect under these settings."""
        return ()

    @classmethod
    def implied_arguments(cls, settings: Settings) -> dict[str, object]:
        """Return this kind's arguments whose values follow from these settings."""
        return {}

    @abstractmethod
    def parameters(self) -> int:
        """Count the parameters in one layer, over all TP ranks."""

    @abstractmethod
    def flops(self, length: float) -> float:
        """Count one token's operations in forward and backward, in a sequence of this length.

        Products with the weights are left out, since they follow from `parameters`.
        """

    @abstractmethod
    def tp_constraints(self, tp: int, cp: int) -> list[Divisibility]:
        """List the sizes that the TP and CP ranks must be able to split evenly."""

    @abstractmethod
    def unsupported_reason(self, feature: Feature) -> str | None:
        """Name what rules the feature out, for a message. Return None if the feature is supported."""

    def recurrent_shape(self) -> RecurrentShape | None:
        """Describe the recurrence, for the memory plan. Return None if this kind has none."""
        return None

    def state_bytes(self, tp: int, itemsize: int) -> int:
        """Count the bytes of recurrent state that decoding keeps for one sequence, in one layer and on one TP rank."""
        if (shape := self.recurrent_shape()) is None:
            return 0
        convolution = itemsize * (shape.conv_width - 1) * shape.conv_channels
        return (convolution + 4 * shape.heads * shape.key_channels * shape.value_channels) // tp

    def check_installed(self) -> None:  # noqa: B027
        """Raise `MissingHereError` if the installed libraries can't run this kind."""

    def config_options(self) -> dict[str, object]:
        """Return the fields of the config that this kind needs, beyond the model's own arguments."""
        return {}

    def adjust_model(self, model: torch.nn.Module) -> None:  # noqa: B027
        """Apply to a newly built model what Megatron's config can't express."""

    def small_arguments(self, tp: int, cp: int) -> dict[str, object]:
        """Return this kind's own sizes for a test model, as small as the layout allows."""
        return {}

    def file_rows(self, key: str, rows: int, roles: Container[str]) -> FileRows | None:
        """Locate a weight that Megatron's checkpoints store in parts, among a family's roles. Other keys give None."""
        return None


class SoftmaxAttention(Mixer):
    """A mixer that attends to the keys and values of earlier tokens. A model has one kind of it."""

    has_own_rope: ClassVar[bool] = False
    """Whether each layer makes and scales its own RoPE table, in place of the model's."""

    @classmethod
    def head_sizes(cls, settings: Settings, heads: int) -> dict[str, int]:
        """Return `num_query_groups` and `kv_channels` if this kind derives them, and ignores the user's values."""
        return {}

    @abstractmethod
    def cache_shape(self) -> CacheShape:
        """Describe what decoding keeps for one token in one layer."""

    @abstractmethod
    def query_channels(self) -> float:
        """Estimate the channels of one token's queries over all heads, for the memory plan."""

    def flops(self, length: float) -> float:
        cache = self.cache_shape()
        channels = self.shape.num_attention_heads * (cache.key_channels + cache.value_channels)
        return 6 * channels * length / 2  # A token sees half of the sequence, on average.

    def tp_constraints(self, tp: int, cp: int) -> list[Divisibility]:
        sizes = {"num_attention_heads": self.shape.num_attention_heads}
        if tp % self.shape.num_query_groups:  # Otherwise each group is replicated over several ranks.
            sizes["num_query_groups"] = self.shape.num_query_groups
        return [Divisibility("tensor_model_parallel_size", tp, name, size) for name, size in sizes.items()]

    def unsupported_reason(self, feature: Feature) -> str | None:
        if feature != "prefix_tree":
            return None
        if self.shape["experimental_attention_variant"] not in (None, *GATED_DELTA_NET_VARIANTS):
            return "experimental_attention_variant"
        return "attn_logit_softcapping" if self.shape["attn_logit_softcapping"] else None

    def _output_parameters(self) -> int:
        """Count the parameters of the output projection and of the attention sinks."""
        shape = self.shape
        projection = shape.hidden_size * (shape.num_attention_heads * shape.kv_channels + shape.add_bias_linear)
        sinks = shape.num_attention_heads if shape["softmax_type"] == "learnable" else 0
        return projection + sinks
