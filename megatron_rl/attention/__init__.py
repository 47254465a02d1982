"""Causal attention for every kind of row that a model is given.

A `SequenceContext` (context.py) says which keys each token of a row sees. Its kinds are `Packed` for sequences that lie
end to end, `PrefixTree` for samples with shared prefixes, and `Cached` for a decoding step. The softmax, the window and
the sinks are applied in kernels.py, and for `Cached` in paged.py. hooks.py makes Megatron's layers use a context, and
support.py says which models allow that.

This folder may use distributed/ and base/.
Axis suffixes: S the positions on this CP rank, T tokens, H heads, C channels, R the CP ranks.
"""
