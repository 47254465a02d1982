"""Megatron's own arguments that the Engine takes, with Megatron's names, meanings and defaults."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Literal

import torch

from megatron_rl.errors import raise_all
from megatron_rl.models import block
from megatron_rl.options import at_least, build, fraction

# All but GPT-2's and the null one are read by transformers, from `tokenizer_model`.
TokenizerType = Literal[
    "HuggingFaceTokenizer", "NullTokenizer", "GPT2BPETokenizer", "Llama2Tokenizer", "SentencePieceTokenizer",
    "GPTSentencePieceTokenizer",
]  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class ArchitectureArguments:
    """Describes the model when there is no `hf_model`. With one, whatever is set here must agree with it."""

    num_layers: int | None = None
    hidden_size: int | None = None
    ffn_hidden_size: int | None = None
    num_attention_heads: int | None = None
    group_query_attention: bool | None = None
    num_query_groups: int | None = None
    kv_channels: int | None = None
    vocab_size: int | None = None
    max_position_embeddings: int | None = None
    normalization: str | None = None
    norm_epsilon: float | None = None
    swiglu: bool | None = None
    add_bias_linear: bool | None = None
    add_qkv_bias: bool | None = None
    qk_layernorm: bool | None = None
    position_embedding_type: str | None = None
    rotary_base: float | None = None
    use_rope_scaling: bool | None = None
    rope_scaling_factor: float | None = None
    untie_embeddings_and_output_weights: bool | None = None
    num_experts: int | None = None
    moe_ffn_hidden_size: int | None = None
    moe_router_topk: int | None = None
    moe_router_pre_softmax: bool | None = None


@dataclass(frozen=True, kw_only=True)
class Arguments(ArchitectureArguments):
    """All that the Engine takes of Megatron's."""

    # Weights and tokenizer
    hf_model: str | None = None
    load: str | None = None
    tokenizer_type: TokenizerType = "HuggingFaceTokenizer"
    tokenizer_model: str | None = None
    vocab_file: str | None = None
    merge_file: str | None = None
    spec: list[str] | None = None
    transformer_config: dict[str, object] = field(default_factory=dict)
    init_method_std: float = 0.02
    make_vocab_size_divisible_by: int = 128
    seed: int = 1234

    # Layout
    tensor_model_parallel_size: int = 1
    pipeline_model_parallel_size: int = 1
    context_parallel_size: int = 1
    expert_model_parallel_size: int = 1
    expert_tensor_parallel_size: int | None = None
    num_layers_per_virtual_pipeline_stage: int | None = None
    decoder_first_pipeline_num_layers: int | None = None
    decoder_last_pipeline_num_layers: int | None = None
    num_virtual_stages_per_pipeline_rank: int | None = None
    pipeline_model_parallel_layout: str | None = None
    account_for_embedding_in_pipeline_split: bool = False
    account_for_loss_in_pipeline_split: bool = False
    sequence_parallel: bool = False
    micro_batch_size: int = 1
    distributed_timeout_minutes: int = 10

    # How it computes
    transformer_impl: Literal["local", "transformer_engine"] | None = None
    bf16: bool = False
    fp16: bool = False
    loss_scale: float | None = None
    initial_loss_scale: float = 2**32
    min_loss_scale: float = 1.0
    loss_scale_window: float = 1000
    hysteresis: int = 2
    calculate_per_token_loss: bool = False
    recompute_granularity: Literal["full", "selective"] | None = None
    recompute_method: Literal["uniform", "block"] | None = None
    recompute_num_layers: int | None = None
    use_distributed_optimizer: bool = False
    overlap_grad_reduce: bool = False
    overlap_param_gather: bool = False
    gradient_accumulation_fusion: bool = True  # These two apply with Transformer Engine, where their kernels exist.
    moe_permute_fusion: bool = True
    moe_grouped_gemm: bool = False
    moe_router_dtype: Literal["fp32", "fp64"] | None = None
    moe_router_load_balancing_type: Literal["aux_loss", "seq_aux_loss", "none"] = "aux_loss"
    moe_aux_loss_coeff: float = 0.0

    # Optimizer
    optimizer: Literal["adam", "sgd"] = "adam"
    lr: float | None = None
    weight_decay: float = 0.01
    clip_grad: float = 1.0
    adam_beta1: float = 0.9
    adam_beta2: float = 0.999
    adam_eps: float = 1e-8
    sgd_momentum: float = 0.9
    train_iters: int | None = None
    lr_decay_style: Literal["constant", "linear", "cosine", "inverse-square-root", "WSD"] = "linear"
    lr_decay_iters: int | None = None
    lr_wsd_decay_style: Literal["exponential", "linear", "cosine", "minus_sqrt"] = "exponential"
    lr_wsd_decay_iters: int | None = None
    lr_warmup_iters: int = 0
    lr_warmup_fraction: float | None = None
    lr_warmup_init: float = 0.0
    min_lr: float = 0.0

    def __post_init__(self) -> None:
        sizes = [name for name in vars(self) if name.endswith(("_size", "_layers", "_heads", "_groups", "_stage"))]
        at_least(self, 1, *sizes, "kv_channels", "num_experts", "moe_router_topk", "make_vocab_size_divisible_by")
        at_least(self, 1, "train_iters", "lr_decay_iters", "distributed_timeout_minutes")
        at_least(self, 0, "lr", "min_lr", "weight_decay", "clip_grad", "lr_warmup_iters", "lr_warmup_init", "seed")
        at_least(self, 0, "moe_aux_loss_coeff", "adam_eps", "init_method_std")
        at_least(self, 0, "loss_scale", "initial_loss_scale", "min_loss_scale", strictly=True)
        fraction(self, "adam_beta1", "adam_beta2", "sgd_momentum")
        rules = {
            "fp16: bf16 is set too. Keep one of the two.": self.bf16 and self.fp16,
            "loss_scale: it applies to fp16 alone. Remove it.": self.loss_scale and not self.fp16,
            "overlap_param_gather: it needs use_distributed_optimizer and overlap_grad_reduce. Set both.": (
                self.overlap_param_gather and not (self.use_distributed_optimizer and self.overlap_grad_reduce)
            ),
            "use_distributed_optimizer: Megatron shards Adam alone. Set optimizer to adam, or this to false.": (
                self.use_distributed_optimizer and self.optimizer != "adam"
            ),
            "recompute_granularity: full needs recompute_method and recompute_num_layers, such as uniform and 1.": (
                self.recompute_granularity == "full" and not (self.recompute_method and self.recompute_num_layers)
            ),
            "lr_wsd_decay_iters: lr_decay_style WSD needs it. Set it.": (
                self.lr_decay_style == "WSD" and not self.lr_wsd_decay_iters
            ),
            "lr_warmup_fraction: lr_warmup_iters is set too. Keep one of the two.": (
                self.lr_warmup_fraction is not None and self.lr_warmup_iters
            ),
        }
        raise_all([*(message for message, broken in rules.items() if broken), *self._schedule_problems()])

    def _schedule_problems(self) -> list[str]:
        """Mostly what is left of a pretraining schedule once `lr` and `train_iters` are RL's."""
        found = {
            name: f"{getattr(self, name)} is above lr ({self.lr})"
            for name in ("min_lr", "lr_warmup_init")
            if self.lr is not None and getattr(self, name) > self.lr
        }
        if self.decay_iters and self.warmup_iters >= self.decay_iters:
            name = "lr_warmup_iters" if self.lr_warmup_iters else "lr_warmup_fraction"
            found[name] = f"the warm-up must be shorter than the schedule's {self.decay_iters} steps"
        line = " ".join(f"{name}=0" for name in found)
        return [f"{name}: {cause}. Add this to the command, before any `--`: {line}" for name, cause in found.items()]

    @property
    def has_own_spec(self) -> bool:
        return self.spec not in (None, [], ["local"])

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.bf16 else torch.float16 if self.fp16 else torch.float32

    @property
    def decay_iters(self) -> int | None:
        return self.lr_decay_iters or self.train_iters

    @property
    def warmup_iters(self) -> float:
        return self.lr_warmup_iters or (self.lr_warmup_fraction or 0) * (self.decay_iters or 0)

    @property
    def aux_loss_coeff(self) -> float:
        return 0.0 if self.moe_router_load_balancing_type == "none" else self.moe_aux_loss_coeff


def as_arguments(given: Mapping[str, object]) -> Arguments:
    """The Engine's keywords. Any other that `TransformerConfig` knows goes on to it."""
    own = {option.name for option in fields(Arguments)}
    further = {name: value for name, value in given.items() if name not in own and name in block.known()}
    arguments = build(Arguments, {name: value for name, value in given.items() if name not in further})
    return replace(arguments, transformer_config=arguments.transformer_config | further)
