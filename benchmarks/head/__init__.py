"""The output layer's time and memory, beside its peers.

Axis suffixes: T tokens, H hidden size, W this rank's share of the vocabulary, V the whole vocabulary, K the top-k.
"""
