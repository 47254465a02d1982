"""Generates tokens with the training model itself, on its own shards.

Each DP and CP rank is a replica, whose `Decoder` runs requests over TP, PP and EP. The `Scheduler` decides which tokens
are in each step. The `PrefixCache` says who has which page of the KV cache, and sizing.py how many pages there are.
These three work on the host alone, and every rank of a replica makes the same decisions.

This folder may use models/, schedule/, attention/, head/, types/, distributed/ and base/.
Axis suffixes: B running sequences, S positions of a step's row, W this rank's vocabulary, L layers, K experts.
"""
