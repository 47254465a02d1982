"""Models whose layers are spelt out in Megatron's `hybrid_layer_pattern`, where each is a mixer or an MLP."""
