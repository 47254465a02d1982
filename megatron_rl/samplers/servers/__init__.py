"""Samples from SGLang or vLLM servers over HTTP, and sends them the policy's weights.

Each kind of server is a `Server` in a file of its own, and is listed in `SERVERS`, in remote.py. Each way to send
weights is a `WeightSync`.
"""
