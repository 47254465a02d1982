"""What published models have and Megatron's layers lack, such as post-norms, capped logits or shared keys and values.

A family asks for these in its shape, by the names in `arguments.FLAGS`. `build` then extends Megatron's own modules.

Axis suffixes: S positions on this rank, B rows, H the hidden size, G query groups, C a head's channels, X any width.
"""
