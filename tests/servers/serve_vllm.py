"""vLLM's own wheel on a CPU. The wheel has no CPU kernels, so attention is PyTorch's and Triton is interpreted.

Its spawned processes import this file too.
"""

import gpu_stand_ins
import torch

torch.ops._C.init_cpu_memory_env = lambda nodes: None


def store(key, value, key_cache, value_cache, slots, *args, **kwargs):
    rows = (slots >= 0).nonzero()[:, 0]
    blocks, offsets = slots[rows] // key_cache.size(2), slots[rows] % key_cache.size(2)
    key_cache[blocks, :, offsets], value_cache[blocks, :, offsets] = key[rows], value[rows]


def attend(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **kwargs):
    starts = query_start_loc.tolist()
    for row, length in enumerate(seq_lens.tolist()):
        start, end = starts[row : row + 2]
        blocks = block_table[row, : -(-length // key_cache.size(2))].long()
        keys, values = (cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length] for cache in (key_cache, value_cache))
        visible = torch.ones(end - start, length, dtype=torch.bool).tril(length - (end - start))
        output[start:end] = torch.nn.functional.scaled_dot_product_attention(
            query[start:end].transpose(0, 1), keys, values, visible, scale=scale, enable_gqa=True
        ).transpose(0, 1)


def experts(output, x, w13, w2, w13_bias, w2_bias, weights, chosen, *args):
    output.zero_()
    for expert in chosen.unique().tolist():
        rows, places = (chosen == expert).nonzero(as_tuple=True)
        gate, up = (x[rows] @ w13[expert].T).chunk(2, -1)
        y = (torch.nn.functional.silu(gate) * up) @ w2[expert].T
        output.index_add_(0, rows, (y * weights[rows, places, None]).to(output.dtype))


from vllm import _cpu_ops  # noqa: E402  Its import needs the stand-in above.

_cpu_ops.cpu_prepack_moe_weight = lambda weight, isa: weight
_cpu_ops.cpu_fused_moe = experts
_cpu_ops.cpu_attn_get_scheduler_metadata = lambda **kwargs: None
_cpu_ops.cpu_attn_reshape_and_cache = store
_cpu_ops.cpu_attention_with_kv_cache = attend

from vllm.v1.sample.ops import topk_topp_sampler  # noqa: E402
from vllm.v1.worker.cpu_worker import CPUWorker  # noqa: E402

topk_topp_sampler.HAS_TRITON = False  # The interpreter can't run that kernel, so vLLM's PyTorch form of it serves.


def sleep(worker, level=1):
    gpu_stand_ins.open_ipc_handles()
    if level == 2:
        gpu_stand_ins.discard_weights(worker.get_model())


CPUWorker.sleep = sleep

if __name__ == "__main__":
    from vllm.entrypoints.cli.main import main

    main()
