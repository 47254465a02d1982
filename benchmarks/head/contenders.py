"""Who is measured. Imports nothing heavy: `steps` holds a function of each of these names."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Contender:
    title: str
    cross_entropy: bool = False  # It computes nothing else, so it is checked against our cross_entropy.
    shards: bool = False  # It can work on a vocabulary shard.
    gpu: bool = False
    distills: bool = False
    slow: bool = True  # It is timed in every third round alone.


CONTENDERS = {
    "products": Contender("matrix products alone", shards=True, distills=True, slow=False),
    "ours": Contender("megatron_rl", shards=True, distills=True, slow=False),
    "megatron": Contender("megatron-core cross-entropy", cross_entropy=True, shards=True, slow=False),
    "verl_sharded": Contender("verl sharded log-prob + entropy", shards=True),
    "verl_fused": Contender("verl FusedLinearForPPO, torch"),
    "torch_chunked": Contender("torch chunked linear_cross_entropy", cross_entropy=True),
    "megatron_fused": Contender("megatron-core fused cross-entropy", cross_entropy=True, shards=True, gpu=True),
    "verl_liger": Contender("verl FusedLinearForPPO, Liger", gpu=True),
    "liger": Contender("Liger-Kernel cross-entropy", cross_entropy=True, gpu=True),
    "cce": Contender("cut-cross-entropy, small gradients dropped", cross_entropy=True, gpu=True),
    "cce_exact": Contender("cut-cross-entropy, none dropped", cross_entropy=True, gpu=True),
}


def entrants(names, case, tp):
    return [n for n in names if (CONTENDERS[n].distills or not case.distill) and (CONTENDERS[n].shards or tp == 1)]
