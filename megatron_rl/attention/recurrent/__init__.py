"""Gated DeltaNet and Mamba-2, for every kind of row that a model is given.

Both pass a token through a short causal convolution, and then through a linear recurrence whose state has a fixed size.
A layer (layers.py) hands its `Recurrence` to the row's context, and the context describes the row as `Segments`: runs
of tokens, each of which starts from the state in which another one ended. One level of that tree is one kernel call.
delta_rule.py and ssd.py have the two recurrences and their GPU kernels, and chunked.py computes either in plain torch.

Axis suffixes: T tokens, N sequences or segments, B decoding sequences, L positions, H heads, G groups of heads, K key
channels, V value channels, C the convolution's channels, W its width, E gates, X inputs (C + E), Y outputs (H x V).
"""
