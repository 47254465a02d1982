"""`megatron-rl train`: the loop, its folder, its report and its local ranks."""
