"""The hooks refuse to train latent attention under TP where Megatron's gradient would be wrong."""

import pytest
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import MLATransformerConfig
from megatron.core.transformer.multi_latent_attention import MLASelfAttention
from support.ranks import on_ranks, use_layout

from megatron_rl import Hooks, InputError, local_layer_spec
from megatron_rl.distributed import ranks

SAMPLES = [{"tokens": [3, 9, 4, 20]}]


def latent_model(*, sequence_parallel, attention=None):
    config = MLATransformerConfig(
        num_layers=1,
        hidden_size=16,
        num_attention_heads=2,
        q_lora_rank=8,
        kv_lora_rank=8,
        qk_head_dim=8,
        qk_pos_emb_head_dim=4,
        v_head_dim=8,
        add_bias_linear=False,
        tensor_model_parallel_size=2,
        sequence_parallel=sequence_parallel,
        finalize_model_grads_func=finalize_model_grads,
    )
    spec = local_layer_spec(config)
    if attention is not None:
        spec.layer_specs[0].submodules.self_attention.module = attention
    return GPTModel(config, spec, 40, 64, position_embedding_type="rope").to(ranks.device())


def check_each_set_up():
    use_layout({"tensor_model_parallel_size": 2})
    if not parallel_state.model_parallel_is_initialized():
        parallel_state.initialize_model_parallel(tensor_model_parallel_size=2)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    with pytest.raises(InputError, match="sequence_parallel: without it"):
        Hooks(latent_model(sequence_parallel=False)).step(SAMPLES, "cross_entropy")
    with pytest.raises(InputError, match="linear_kv_down_proj is sharded"):
        Hooks(latent_model(sequence_parallel=True, attention=MLASelfAttention)).step(SAMPLES, "cross_entropy")
    return Hooks(latent_model(sequence_parallel=True)).step(SAMPLES, "cross_entropy").num_microbatches


def test_only_the_set_up_with_the_right_gradient_trains():
    assert on_ranks(2, check_each_set_up) == [1, 1]
