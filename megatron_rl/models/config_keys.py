"""Which keys of a model's config.json are understood. Any other may change what the model computes, so it is refused.

A family lists the keys that it reads in `config_keys`, and those that may have one value only in `fixed_config`.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from transformers import PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from megatron_rl.base.errors import brief
from megatron_rl.models.families.family import Family
from megatron_rl.models.families.wrapper import Wrapper

# These keys change no log-prob. Quantization is judged when the weights are read, since `load` may replace them.
_HARMLESS = {
    # About the folder and its origin.
    "architectures", "auto_map", "dtype", "torch_dtype", "model_type", "model_name", "name_or_path", "version",
    "is_llama_config", "transformers.js_config", "quantization_config",
    # Names for the length of the context.
    "max_length", "max_sequence_length", "max_seq_len", "model_max_length", "seq_length", "n_ctx",
    # About how transformers runs the model, and what it returns.
    "use_cache", "use_flash_attn", "gradient_checkpointing",
    "pretraining_tp", "ep_size", "chunk_size_feed_forward", "return_dict", "torchscript", "use_bfloat16",
    "tf_legacy_loss", "tie_encoder_decoder", "is_decoder", "tokenizer_class", "output_attentions",
    "output_hidden_states", "output_past", "output_router_logits", "reorder_and_upcast_attn", "mamba_ssm_dtype",
    # About pretraining, and heads for other tasks.
    "initializer_range", "router_aux_loss_coef", "router_jitter_noise", "aux_loss_alpha", "seq_aux", "id2label",
    "label2id", "num_labels", "problem_type", "task_specific_params", "finetuning_task",
    # Defaults for transformers' `generate`, which older releases stored here.
    "do_sample", "temperature", "top_k", "top_p", "typical_p", "min_length", "max_new_tokens", "early_stopping",
    "num_beams", "num_beam_groups", "num_return_sequences", "diversity_penalty", "length_penalty", "output_scores",
    "repetition_penalty", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "remove_invalid_values",
    "return_dict_in_generate",
    # The weights of MTP layers and of a vision model are passed through, and never run.
    "num_nextn_predict_layers", "num_mtp_layers", "vision_config", "language_model_only",
}  # fmt: skip
_HARMLESS_PATTERN = re.compile(r"(_|unsloth_|summary_|mtp_).*|.*(_token_id|_version|_implementation|_dropout|_pdrop)")
_FIXED = {"is_causal": True, "is_encoder_decoder": False, "add_cross_attention": False, "pruned_heads": {}}

# Text has the same position on all of M-RoPE's axes, so for text that is plain RoPE.
_ROPE_KEYS = {"rope_type", "type", "rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved"}
_SCALING_KEYS = {
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"},
    "yarn": {
        "factor", "original_max_position_embeddings", "attention_factor", "beta_fast", "beta_slow", "mscale",
        "mscale_all_dim", "truncate", "finetuned",
    },
}  # fmt: skip


def unknown_settings(stored: Mapping[str, Any], family: Family, config: PreTrainedConfig) -> Iterator[str]:
    """Yield each setting of config.json that the family neither follows nor knows to be harmless, as "key: value"."""
    fixed = _FIXED | dict(family.fixed_config)
    defaults = type(config)().to_dict()
    for key, value in stored.items():
        if key in family.config_keys or _is_harmless(key, value):
            continue
        # A key that a newer transformers adds has the model's present behaviour as its default.
        if value != fixed.get(key, defaults.get(key)):
            yield f"{key}: {brief(value)}"

    rope = getattr(config, "rope_parameters", None) or {}
    known = _ROPE_KEYS | family.rope_keys | _SCALING_KEYS.get(rope.get("rope_type", "default"), set())
    for key, value in rope.items():
        if key not in known and value is not None:
            yield f"{key}: {brief(value)} for RoPE of type {rope['rope_type']}"

    own_class = (stored.get("auto_map") or {}).get("AutoModelForCausalLM")
    if own_class and str(own_class).rpartition(".")[2] != MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[family.model_type]:
        yield f"auto_map: a model class of its own, {brief(own_class)}"


def unknown_wrapper_settings(stored: Mapping[str, Any], wrapper: Wrapper) -> Iterator[str]:
    """Yield each setting of a wrapper's config.json that its text model's settings leave out, as "key: value"."""
    text = stored["text_config"]
    known = wrapper.config_keys | {"text_config", "tie_word_embeddings"}
    for key, value in stored.items():
        if key not in known and not _is_harmless(key, value) and value != text.get(key):
            yield f"{key}: {brief(value)} outside text_config"
    for key, value in wrapper.fixed_text_config.items():
        if text.get(key, value) != value:
            yield f"{key}: {brief(text[key])}"

    # Kimi's own code calls transformers' Kimi_K25 classes KimiK25.
    own_class = (stored.get("auto_map") or {}).get("AutoModelForCausalLM")
    usual_class = wrapper.model_type.replace("_", "") + "forconditionalgeneration"
    if own_class and str(own_class).rpartition(".")[2].replace("_", "").lower() != usual_class:
        yield f"auto_map: a model class of its own, {brief(own_class)}"


def _is_harmless(key: str, value: object) -> bool:
    return value is None or key in _HARMLESS or bool(_HARMLESS_PATTERN.fullmatch(key))
