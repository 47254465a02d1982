"""The memory that a sampler on the training GPUs adds: its KV cache, and the largest step of decoding."""

import math

from megatron_rl.decoding.scheduler import MAX_PREFILL_TOKENS
from megatron_rl.training.memory.activations import bytes_of_layers, kv_channels
from megatron_rl.training.memory.stage import Parts, Stage, total
from megatron_rl.training.memory.workload import Lengths, Workload


def sharded_peak(stage: Stage, lengths: Lengths) -> Parts:
    """Estimate the bytes that the sharded sampler adds at its peak, in a rollout or in an evaluation."""
    work, shape = stage.work, stage.work.shape
    prompt, new_tokens = lengths.longest_prompt, stage.config.rl.max_new_tokens
    cache_per_token = stage.itemsize * len(stage.layers) * kv_channels(work, work.spec)
    widest = max(layer.forward for layer in bytes_of_layers(work, work.spec, stage.layers, is_worst=lengths.is_worst))
    peaks = []
    for prompts, group_size in _requests(work, lengths, replicas=work.world // (stage.tp * stage.pp)):
        schedulers = min(stage.pp, prompts)  # one for each stage, so that none idles
        sequences = min(math.ceil(work.sampler_batch / schedulers), math.ceil(prompts / schedulers) * group_size)
        cached_tokens = schedulers * (sequences * new_tokens + min(sequences, prompts) * prompt)
        prefill_tokens = min(math.ceil(sequences / group_size) * prompt, max(MAX_PREFILL_TOKENS, prompt))
        attention_scores = sequences * shape.num_attention_heads / stage.tp * (prompt + new_tokens)
        in_layers = (sequences + prefill_tokens) * widest + 20 * attention_scores
        in_head = sequences * stage.vocab * _bytes_per_logit(stage) if stage.is_last else 0
        peaks.append({"sampler's cache": cached_tokens * cache_per_token, "decoding": max(in_layers, in_head)})
    return max(peaks, key=total)


def embedded_peak(stage: Stage, lengths: Lengths) -> Parts:
    """Count the further bytes while each rank's own transformers model decodes, in a rollout or in an evaluation."""
    work, shape, itemsize = stage.work, stage.work.shape, stage.itemsize
    prompt = lengths.longest_prompt
    length = prompt + stage.config.rl.max_new_tokens
    mlp_width = shape.ffn_hidden_size + (shape.moe_router_topk or 0) * (shape.moe_ffn_hidden_size or 0)
    peaks: list[Parts] = []
    for prompts, group_size in _requests(work, lengths, replicas=work.world):
        sequences = min(work.sampler_batch, prompts * group_size)
        layer_cache = itemsize * sequences * length * work.spec.attention.cache_shape().channels
        # A step copies one layer's cache, and repeats its keys and values for each query head.
        in_step = layer_cache + 2 * itemsize * sequences * length * shape.num_attention_heads * shape.kv_channels
        in_prefill = itemsize * min(sequences, prompts) * prompt * (3 * mlp_width + 8 * shape.hidden_size + prompt)
        in_head = sequences * shape.vocab_size * _bytes_per_logit(stage)
        peaks.append({"sampler's cache": shape.num_layers * layer_cache, "decoding": max(in_prefill, in_step, in_head)})
    return max(peaks, key=total)


def _requests(work: Workload, lengths: Lengths, *, replicas: int) -> list[tuple[int, int]]:
    """List the sampling loads of one replica, in evaluations and rollouts, as (prompts, samples per prompt)."""
    rl = work.config.rl
    in_all = [(work.held_out_prompts, rl.eval.samples_per_prompt)]
    if rl.prompts is not None:
        in_all.append((work.config.prompts_per_rollout, rl.group_size))
    own = [(math.ceil(prompts / replicas), group_size) for prompts, group_size in in_all if prompts]
    if lengths.is_worst and (rl.episode or rl.rollout):  # After the first turn, each sample has its own history.
        return [(prompts * group_size, 1) for prompts, group_size in own]
    return own or [(work.sampler_batch, 1)]


def _bytes_per_logit(stage: Stage) -> int:
    """Count a logit, its float32 copies, and the histograms' inputs where top-p or top-k cuts the distribution."""
    options = stage.config.rl.eval
    is_cut = stage.work.held_out_prompts and (options.top_p < 1 or options.top_k)
    return stage.itemsize + (56 if is_cut else 16)
