"""Hidden states or vocabulary-sharded logits -> log-probs, entropy and top-k.

It may use types/, distributed/ and base/, and needs no Megatron.

Axis suffixes: T positions, N scored tokens, H hidden size, W this rank's share of the vocabulary,
J ids scored for each token, K the top-k, R tensor-parallel ranks.
"""
