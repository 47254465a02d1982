"""Samples from SGLang or vLLM servers over HTTP, and sends them the policy's weights.

- The `ServerSampler`, in remote.py, calls the servers in `urls`. Each way to send them weights is a `WeightSync`.
- The `ColocatedSampler`, in colocated/, starts servers on the training GPUs, and takes turns with them.

Each kind of server is a `Server` in a file of its own, and is listed in `SERVERS`, in remote.py.
"""
