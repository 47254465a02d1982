"""Small models whose heads FlashAttention accepts, and samples for them."""

import random

import torch
import transformers

from support.oracle import VOCAB

_SHAPE = {"vocab_size": VOCAB, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
_SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 4096}
_SHAPE |= {"tie_word_embeddings": False, "bos_token_id": None, "eos_token_id": None}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16}
_LINEAR = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_LINEAR |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
_GEMMA = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 8}
_GEMMA |= {"global_head_dim": 264, "num_kv_shared_layers": 2, "final_logit_softcapping": 2.0, "pad_token_id": None}
_GEMMA |= {"hidden_size_per_layer_input": 32}
_KINDS = {
    "dense": ("qwen3", {}),
    "deep": ("qwen3", {"num_hidden_layers": 4}),
    "moe": ("qwen3_moe", _EXPERTS | {"num_experts": 4}),
    "window": ("mistral", {"sliding_window": 8}),
    # Every token goes to both experts, so that rounding can't reroute one.
    "sinks": ("gpt_oss", {"num_local_experts": 2, "num_experts_per_tok": 2, "sliding_window": 8}),
    "nemotron": (
        "nemotron_h",
        _EXPERTS
        | {"hybrid_override_pattern": "ME*-", "mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 16}
        | {"n_groups": 2, "n_routed_experts": 2, "moe_shared_expert_intermediate_size": 32, "moe_latent_size": 32},
    ),
    "delta": ("qwen3_5_text", _LINEAR | {"layer_types": ["full_attention", "linear_attention"]}),
    # Its global layers' heads are too wide for FlashAttention, as the published ones are.
    "gemma": ("gemma4_text", _GEMMA),
    "latent": (
        "deepseek_v3",
        _EXPERTS | _LATENT | {"num_key_value_heads": 4, "n_routed_experts": 2, "n_group": 1, "topk_group": 1},
    ),
}


def write_model(folder, kind, **changes):
    """Return the path of a random Hugging Face model, which is written at the first call."""
    path = folder / "-".join([kind, *map(str, changes.values())])
    if not path.exists():
        family, options = _KINDS[kind]
        torch.manual_seed(0)
        if kind == "gemma":
            options = options | {"vocab_size_per_layer_input": changes.get("vocab_size", VOCAB)}
        config = transformers.AutoConfig.for_model(family, **_SHAPE | options | changes)
        model = transformers.AutoModelForCausalLM.from_config(config)
        for name, parameter in model.named_parameters():
            torch.nn.init.normal_(parameter, mean=float("norm" in name), std=0.08)
            if kind == "delta" and name.endswith(("norm.weight", "A_log")) and "linear_attn.norm" not in name:
                parameter.data -= 3 if "A_log" in name else 1  # Its states last, and its norms are centred on 0.
            if kind == "gemma" and ("post_" in name or "k_norm" in name):  # Or bf16's rounding would swamp it.
                parameter.data /= 16 if "k_norm" in name else 4
        model.save_pretrained(path)
    return str(path)


def rollout(groups=2, *, prompt=12, seed=0):
    """Return groups of four samples, each with a common prompt."""
    generator, samples = random.Random(seed), []
    for group in range(groups):
        start = generator.choices(range(VOCAB), k=prompt)
        for number in range(4):
            own = generator.choices(range(VOCAB), k=2 + number)
            sample = {"tokens": start + own, "loss_mask": [0] * prompt + [1] * len(own)}
            sample["sampling_logprobs"] = [0.0] * prompt + [-3.5] * len(own)
            samples.append(sample | {"reward": float(number), "group": f"{seed} {group}"})
    return samples


def count_resized_storages():
    """Have the ledger follow `resize_`, and fill new memory with NaN, where a GPU's would hold anything."""
    from support.device.ledger import Allocation
    from support.device.placement import DEVICE, kernel

    def resize(storage, size, real=torch.UntypedStorage.resize_):
        if getattr(storage, "place", None) == DEVICE:
            storage.allocation = Allocation(size)
        with kernel():
            real(storage, size)
            storage.fill_(255)
        return storage

    torch.UntypedStorage.resize_ = resize
