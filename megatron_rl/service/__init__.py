"""Runs the calls of several clients on the ranks, for a server that speaks to them. It knows nothing of HTTP.

The first rank queues `calls`, and all ranks run them. A *model* is one client's trainable weights with their optimizer.
A *snapshot* is a frozen copy of a model's weights, from which tokens are sampled.

`sessions` knows who is connected. `queue` checks each call, and `worker` runs it: on `clients`, through `passes` and
`store`, or by `generation`.

Axis suffixes: N a datum's positions, P a prompt's, T a completion's, K the ids that are scored at one position.
"""
