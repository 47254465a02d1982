"""Generates tokens with the training model itself, on its own shards.

Each DP and CP rank is a replica, and replicas.py gives it its part of the requests. The replica's `Decoder` runs them
over TP, PP and EP. A `Scheduler` decides which requests are in each step, and owns their KV caches.

This folder may use models/, schedule/, attention/, head/, types/, distributed/ and base/.
Axis suffixes: B running sequences, S positions of a step's row, W this rank's vocabulary, L layers, K experts.
"""
