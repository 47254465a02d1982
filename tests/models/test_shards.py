"""Which slices of which tensors make up a parameter."""

from support.ranks import new_engine, on_ranks


def fused_names(model):
    from megatron_rl.models.shards import layer_pieces

    config = new_engine(model)._architecture
    pairs = [
        ("self_attention.linear_qkv.layer_norm_weight", "input_layernorm.weight", (32,)),
        ("mlp.linear_fc1.layer_norm_weight", "pre_mlp_layernorm.weight", (32,)),
        ("mlp.experts.linear_fc1.weight3", "mlp.experts.local_experts.3.linear_fc1.weight", (32, 32)),
        ("mlp.experts.linear_fc2.weight0", "mlp.experts.local_experts.0.linear_fc2.weight", (32, 16)),
    ]
    return [
        layer_pieces(fused, shape, "", config) == layer_pieces(local, shape, "", config)
        for fused, local, shape in pairs
    ]


def test_transformer_engine_names_map_to_the_same_weights(models):
    assert on_ranks(1, fused_names, models["moe"])[0] == [True] * 4
