"""Sampling with the training model itself, on its own shards.

Axis suffixes: B sequences in flight, P their prompts, G the seats at a prompt, L cached positions, H this rank's key
heads, Q the query heads of each, C channels.
"""
