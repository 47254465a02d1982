"""The memory that the forward and backward passes add: saved activations, and the largest temporary tensors."""

import math

from megatron_rl.head.chunk import CPU_CHUNK_BYTES, GPU_CHUNK_BYTES, Request
from megatron_rl.head.top_k import BLOCK
from megatron_rl.models.extensions.arguments import embedding_parameters
from megatron_rl.schedule.batching.packing import bucketed_width
from megatron_rl.training.memory.activations import LayerBytes, bytes_of_layers, carried_streams
from megatron_rl.training.memory.stage import Parts, Stage, total
from megatron_rl.training.memory.workload import Lengths, Workload

_BYTES_PER_CANDIDATE = 26  # for the top k: its logit, its column and the keys that sort it


def peak(stage: Stage, lengths: Lengths) -> Parts:
    """Count the saved activations, and the temporary tensors of whichever moment of a pass needs the most."""
    work, config, shape = stage.work, stage.config, stage.work.shape
    tokens, micro_batches = _micro_batches(work, lengths)
    layers = bytes_of_layers(work, work.spec, stage.layers, is_worst=lengths.is_worst)
    saved, temporary = _bytes_per_token(stage, layers)
    activations = tokens * saved * _in_flight(stage, micro_batches)

    # Autograd hands over a whole gradient of the embedding, and one of each matrix in turn.
    table = matrix = 0.0
    if work.trained_fraction == 1:
        table = stage.itemsize * stage.vocab * shape.hidden_size
        matrix = stage.itemsize * shape.hidden_size * 2 * shape.ffn_hidden_size / stage.tp

    moments = [{"backward": tokens * temporary + matrix}]
    if stage.is_last:
        moments.append({"logits": _head_bytes(stage, tokens)})
        moments.append({"backward": tokens * temporary + (table if config.overlap_grad_reduce else 0)})
    if stage.is_first:
        is_tied_here = stage.is_last and not shape.untie_embeddings_and_output_weights
        copies = 3 if is_tied_here and config.overlap_grad_reduce else 1
        freed = tokens * saved / stage.chunks  # The embedding's gradient comes after its micro-batch's layers.
        per_layer_table = stage.itemsize * embedding_parameters(shape)[0] / stage.tp if table else 0
        moments.append({"backward": max(0, max(copies * table, per_layer_table) - freed)})
    for teacher in work.teachers:
        teacher_layers = bytes_of_layers(work, teacher, range(len(teacher.layers)), is_worst=lengths.is_worst)
        widest = max(layer.forward for layer in teacher_layers)
        moments.append({"teacher's pass": max(0, tokens * widest - activations)})
    return {"activations": activations} | max(moments, key=total)


def _micro_batches(work: Workload, lengths: Lengths) -> tuple[float, int]:
    """Return the fullest micro-batch's tokens on this rank, and the number of micro-batches."""
    config, rl = work.config, work.config.rl
    samples = work.samples_per_rank
    all_tokens = lengths.longest + (samples - 1) * lengths.mean
    if work.token_budget:
        tokens = max(lengths.longest, min(work.token_budget, all_tokens))
        count = math.ceil(samples / max(1, tokens // lengths.mean))
        if not lengths.is_worst:
            tokens = max(lengths.longest, all_tokens / count)  # The planner evens them out.
    else:
        rows = min(config.micro_batch_size, samples)
        count = math.ceil(samples / rows)
        tokens = lengths.longest + (rows - 1) * lengths.mean
        if not work.packing:
            tokens = rows * (bucketed_width(lengths.longest) if work.on_gpu else lengths.longest)
    if rl.prompts is not None and rl.share_prefixes and not lengths.is_worst:
        prompt = lengths.mean - rl.max_new_tokens
        repeated_prompts = prompt * samples * (1 - 1 / rl.group_size)
        tokens = max(lengths.longest, min(tokens, all_tokens - repeated_prompts))
    return tokens / config.context_parallel_size, count


def _in_flight(stage: Stage, micro_batches: int) -> float:
    """Count the micro-batches whose activations the pipeline's schedule makes this rank hold at once."""
    if stage.chunks == 1:
        return min(stage.pp - stage.number, micro_batches)
    warm_up = 2 * (stage.pp - stage.number - 1) + (stage.chunks - 1) * stage.pp
    padded = math.ceil(micro_batches / stage.pp) * stage.pp
    return min(warm_up + 1, padded * stage.chunks) / stage.chunks


def _bytes_per_token(stage: Stage, layers: list[LayerBytes]) -> tuple[float, float]:
    """Return a token's bytes in this rank's layers, as (saved for backward, temporary during backward)."""
    config, stream = stage.config, layers[0].stream
    saved = sum(layer.saved for layer in layers)
    temporary = max(layer.backward for layer in layers)
    if stage.chunks > 1:
        temporary += 4 * stream  # Messages overlap with the work: one to and one from each neighbour.
    if config.recompute_granularity == "full":
        if config.recompute_method == "block":
            recomputed = min(len(layers), (config.recompute_num_layers or 1) * stage.chunks)
            at_once = 1
        else:
            recomputed = len(layers)
            at_once = config.recompute_num_layers or 1
        saved = sum(layer.saved for layer in layers[recomputed:]) + math.ceil(recomputed / at_once) * stream
        temporary += min(at_once, len(layers)) * max(layer.saved for layer in layers)
    saved += 2 * stage.chunks * stream  # each chunk's output, or the final norm
    # Per-layer embeddings and shared keys are copied where they start, grow and end, and so is their gradient.
    carried = carried_streams(stage.work) * stream
    return saved + 4 * stage.chunks * carried, temporary + 3 * carried


def _head_bytes(stage: Stage, tokens: float) -> float:
    """Count the output layer's bytes: one chunk of logits, and the micro-batch's hidden states."""
    rl, itemsize = stage.config.rl, stage.itemsize
    chunk_bytes = GPU_CHUNK_BYTES if stage.work.on_gpu else CPU_CHUNK_BYTES / stage.tp
    rows = min(tokens, rl.chunk_size or max(128, chunk_bytes // (itemsize * stage.vocab)))
    models = 2 if rl.teacher or rl.teachers else 1
    # The hidden states, gathered and picked, and their gradient, which is summed in float32.
    states = tokens * stage.work.shape.hidden_size * (itemsize * (2 + models) + 4)
    # The top k are sought among k blocks of logits, and then exchanged over TP.
    top_k = rl.inputs.request(Request()).top_k
    candidates = _BYTES_PER_CANDIDATE * min(top_k * BLOCK, stage.vocab) + 24 * top_k * stage.tp
    return rows * (models * stage.vocab * itemsize + candidates) + states
