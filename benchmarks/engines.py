"""The small model of the benchmarks that go through an Engine, and one timed pass."""

import time

import torch
from torch.profiler import ProfilerActivity, profile

from megatron_rl import Objective

VOCAB = 2048
TOLERANCE = 3e-2 if torch.cuda.is_available() else 1e-3
OBJECTIVE = Objective("cross_entropy", aggregation="token-sum")


def small_llama(hidden, layers):
    """The Engine's arguments: float32 on a CPU, and bf16 on a GPU."""
    return {
        "num_layers": layers,
        "hidden_size": hidden,
        "ffn_hidden_size": 3 * hidden,
        "num_attention_heads": max(4, hidden // 128),
        "vocab_size": VOCAB,
        "normalization": "RMSNorm",
        "swiglu": True,
        "position_embedding_type": "rope",
        "add_bias_linear": False,
        "bf16": torch.cuda.is_available(),
        "lr": 0.0,
    }


def seconds_of(work):
    torch.cuda.synchronize()
    start = time.perf_counter()
    result = work()
    torch.cuda.synchronize()
    return time.perf_counter() - start, result


def peak_bytes(work):
    """The most bytes that torch's allocator holds beyond the start, and the result."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        result = work()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    events = [event for event in events if event.device_type().name.lower() == device]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return int(torch.tensor(changes).cumsum(0).max()), result


def timed(engine, samples):
    """Seconds, and the gradient as one vector."""
    seconds, _ = seconds_of(lambda: engine.forward_backward(samples, OBJECTIVE))
    gradient = torch.cat([values.flatten() for values in engine.gradients().values()])
    engine.optim_step()  # At lr 0 this only clears the gradients.
    return seconds, gradient
