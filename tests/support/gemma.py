"""The config.json of each kind of published Gemma model, and small folders in their form."""

import functools
import tempfile

import torch

from support import published

WINDOWED, GLOBAL = "sliding_attention", "full_attention"

_GEMMA_3_1B = {
    "architectures": ["Gemma3ForCausalLM"], "attention_bias": False, "attention_dropout": 0.0,
    "attn_logit_softcapping": None, "bos_token_id": 2, "cache_implementation": "hybrid", "eos_token_id": [1, 106],
    "final_logit_softcapping": None, "head_dim": 256, "hidden_activation": "gelu_pytorch_tanh", "hidden_size": 1152,
    "initializer_range": 0.02, "intermediate_size": 6912, "max_position_embeddings": 32768, "model_type": "gemma3_text",
    "num_attention_heads": 4, "num_hidden_layers": 26, "num_key_value_heads": 1, "pad_token_id": 0,
    "query_pre_attn_scalar": 256, "rms_norm_eps": 1e-06, "rope_local_base_freq": 10000, "rope_scaling": None,
    "rope_theta": 1000000, "sliding_window": 512, "sliding_window_pattern": 6, "torch_dtype": "bfloat16",
    "transformers_version": "4.50.0.dev0", "use_cache": True, "vocab_size": 262144,
}  # fmt: skip
_GEMMA_3_27B = {
    "architectures": ["Gemma3ForConditionalGeneration"], "boi_token_index": 255999, "eoi_token_index": 256000,
    "eos_token_id": [1, 106], "image_token_index": 262144, "initializer_range": 0.02, "mm_tokens_per_image": 256,
    "model_type": "gemma3", "torch_dtype": "bfloat16", "transformers_version": "4.50.0.dev0",
    "text_config": {
        "head_dim": 128, "hidden_size": 5376, "intermediate_size": 21504, "model_type": "gemma3_text",
        "num_attention_heads": 32, "num_hidden_layers": 62, "num_key_value_heads": 16, "query_pre_attn_scalar": 168,
        "rope_scaling": {"factor": 8.0, "rope_type": "linear"}, "sliding_window": 1024,
    },
    "vision_config": {
        "hidden_size": 1152, "image_size": 896, "intermediate_size": 4304, "model_type": "siglip_vision_model",
        "num_attention_heads": 16, "num_hidden_layers": 27, "patch_size": 14, "vision_use_head": False,
    },
}  # fmt: skip

_TEXT_4 = {
    "attention_bias": False, "attention_dropout": 0.0, "attention_k_eq_v": True, "bos_token_id": 2, "dtype": "bfloat16",
    "enable_moe_block": False, "eos_token_id": 1, "expert_intermediate_size": None, "final_logit_softcapping": 30.0,
    "global_head_dim": 512, "head_dim": 256, "hidden_activation": "gelu_pytorch_tanh", "hidden_size": 5376,
    "hidden_size_per_layer_input": 0, "initializer_range": 0.02, "intermediate_size": 21504,
    "max_position_embeddings": 262144, "model_type": "gemma4_text", "num_attention_heads": 32, "num_experts": None,
    "num_global_key_value_heads": 4, "num_hidden_layers": 60, "num_key_value_heads": 16, "num_kv_shared_layers": 0,
    "pad_token_id": 0, "rms_norm_eps": 1e-06, "sliding_window": 1024, "tie_word_embeddings": True,
    "top_k_experts": None, "use_bidirectional_attention": "vision", "use_cache": True, "use_double_wide_mlp": False,
    "vocab_size": 262144, "vocab_size_per_layer_input": 262144,
    "rope_parameters": {
        GLOBAL: {"partial_rotary_factor": 0.25, "rope_theta": 1000000.0, "rope_type": "proportional"},
        WINDOWED: {"rope_theta": 10000.0, "rope_type": "default"},
    },
}  # fmt: skip
_OUTER_4 = {
    "architectures": ["Gemma4ForConditionalGeneration"], "audio_config": None, "audio_token_id": 258881,
    "boa_token_id": 256000, "boi_token_id": 255999, "dtype": "bfloat16", "eoa_token_id": 258883,
    "eoa_token_index": 258883, "eoi_token_id": 258882, "eos_token_id": [1, 106], "image_token_id": 258880,
    "initializer_range": 0.02, "model_type": "gemma4", "tie_word_embeddings": True, "video_token_id": 258884,
    "transformers_version": "5.5.0.dev0", "vision_soft_tokens_per_image": 280,
    # The towers are small already.
    "vision_config": {
        "model_type": "gemma4_vision", "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1,
        "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4,
        "patch_size": 2, "standardize": True, "use_clipped_linears": True,
    },
}  # fmt: skip
_AUDIO = {
    "model_type": "gemma4_audio", "hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1,
    "output_proj_dims": 16, "subsampling_conv_channels": [8, 4], "use_clipped_linears": True,
}  # fmt: skip
_UNIFIED = {
    "architectures": ["Gemma4UnifiedForConditionalGeneration"], "model_type": "gemma4_unified",
    "audio_config": {"model_type": "gemma4_unified_audio", "audio_embed_dim": 8},
    "vision_config": {
        "model_type": "gemma4_unified_vision", "mm_embed_dim": 16, "mm_posemb_size": 4, "output_proj_dims": 16,
        "patch_size": 2,
    },
}  # fmt: skip
_SMALL_TEXT = {
    "attention_k_eq_v": False, "hidden_size_per_layer_input": 256, "max_position_embeddings": 131072,
    "num_attention_heads": 8, "num_global_key_value_heads": None, "sliding_window": 512,
    "use_bidirectional_attention": None,
}  # fmt: skip


def _gemma_4(outer, period, **text):
    text = _TEXT_4 | text
    text["layer_types"] = ([WINDOWED] * (period - 1) + [GLOBAL]) * (text["num_hidden_layers"] // period)
    return _OUTER_4 | outer | {"text_config": text}


CONFIGS = {
    "3-1b": _GEMMA_3_1B,
    "3-27b": _GEMMA_3_27B,
    "4-E2B": _gemma_4(
        {"audio_config": _AUDIO}, 5, **_SMALL_TEXT, hidden_size=1536, intermediate_size=6144, num_hidden_layers=35,
        num_key_value_heads=1, num_kv_shared_layers=20, use_double_wide_mlp=True,
    ),
    "4-E4B": _gemma_4(
        {"audio_config": _AUDIO}, 6, **_SMALL_TEXT, hidden_size=2560, intermediate_size=10240, num_hidden_layers=42,
        num_key_value_heads=2, num_kv_shared_layers=18,
    ),
    "4-12B": _gemma_4(
        _UNIFIED, 6, model_type="gemma4_unified_text", hidden_size=3840, intermediate_size=15360, num_hidden_layers=48,
        num_attention_heads=16, num_key_value_heads=8, num_global_key_value_heads=1,
    ),
    "4-26B-A4B": _gemma_4(
        {}, 6, hidden_size=2816, intermediate_size=2112, num_hidden_layers=30, num_attention_heads=16,
        num_key_value_heads=8, num_global_key_value_heads=2, enable_moe_block=True, num_experts=128, top_k_experts=8,
        moe_intermediate_size=704,
    ),
    "4-31B": _gemma_4({}, 6),
}  # fmt: skip

# Logits of this size feel only a small cap.
_SMALL_4 = {"global_head_dim": 32, "final_logit_softcapping": 2.0, "vocab_size_per_layer_input": 37}
_SMALL_4 |= {"layer_types": [WINDOWED, GLOBAL] * 2}
_SHARING = _SMALL_4 | {"hidden_size_per_layer_input": 8, "num_hidden_layers": 6}
_SHARING |= {"layer_types": [WINDOWED, WINDOWED, GLOBAL] * 2}
_SIZES = {
    "3-1b": {"sliding_window_pattern": 2, "num_key_value_heads": 1, "query_pre_attn_scalar": 16},
    "3-27b": {"sliding_window_pattern": 2, "vocab_size": 37, "query_pre_attn_scalar": 21},
    # On two stages, one of E2B's two sources of keys lies on the first, and both of E4B's.
    "4-E2B": _SHARING | {"num_kv_shared_layers": 2, "num_key_value_heads": 1},
    "4-E4B": _SHARING | {"num_kv_shared_layers": 3},
    "4-12B": _SMALL_4,
    "4-26B-A4B": _SMALL_4 | {"top_k_experts": 2, "num_key_value_heads": 4},
    "4-31B": _SMALL_4 | {"num_global_key_value_heads": 2, "num_key_value_heads": 4},
}
_FOLDERS = tempfile.TemporaryDirectory()


@functools.cache
def folder_of(name, **sizes):
    """Write a small model in the published form. Its scales lie around 1, and none of them is exactly 1."""
    config = published.shrunk(CONFIGS[name], **_SIZES[name] | sizes)
    folder = published.write(config, tempfile.mkdtemp(dir=_FOLDERS.name), centred_norms=["norm"] * ("3-" in name))
    tensors, generator = published.tensors_in(folder), torch.Generator().manual_seed(0)
    for key, tensor in tensors.items():
        if key.endswith(("layer_scalar", "router.scale", "per_expert_scale")):
            tensor.normal_(1, 0.2, generator=generator)
        if name.startswith("4-") and key.endswith("k_norm.weight"):  # Gemma 4's scores have no other scale.
            tensor /= 4
        if name.startswith("4-") and ".post_" in key:  # Full-size updates amplify float32's rounding beyond 1e-5.
            tensor /= 4
    if "num_kv_shared_layers" in _SIZES[name]:  # The files have keys and values for layers that never use them.
        for key in ("k_proj", "v_proj", "k_norm"):
            source = f"model.language_model.layers.2.self_attn.{key}.weight"
            tensors[source.replace(".2.", ".5.")] = torch.randn(tensors[source].shape, generator=generator)
    published.rewrite(folder, tensors)
    return folder
