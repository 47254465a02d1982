"""`megatron-rl verify`: compare a layout's gradients with those of a small, unsharded model.

`models.py` builds the small models, `reference.py` computes their gradients by plain autograd, and `compare.py` runs
the Engine on the same batch. This folder may use every folder below `commands`.
"""
