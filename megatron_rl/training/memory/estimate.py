"""The peak of a step's tensors on the fullest rank: what is held throughout, and the phase that adds the most."""

import itertools
import math
from dataclasses import dataclass

from megatron_rl.decoding.scheduler import READ_TOKENS
from megatron_rl.head.chunk import CPU_CHUNK_BYTES, GPU_CHUNK_BYTES, Request
from megatron_rl.head.top_k import BLOCK
from megatron_rl.models import parallelism
from megatron_rl.models.families.family import Shape
from megatron_rl.models.size import cached_channels, layer_parameters, total_parameters
from megatron_rl.schedule.batching.packing import in_steps
from megatron_rl.training.memory.activations import LayerBytes, kv_channels, layer_bytes
from megatron_rl.training.memory.workload import Lengths, Workload

GIB = 2**30
CUBLAS_WORKSPACE = 32 * 2**20
_GROUPED_STREAMS = 4
_BYTES_PER_CANDIDATE = 26  # for the top k: its logit, its column and the keys that sort it
Parts = dict[str, float]  # bytes, by what takes them


@dataclass(frozen=True)
class Estimate:
    held: Parts
    phases: dict[str, Parts]  # each beyond what is held

    @property
    def fullest_phase(self) -> str:
        return max(self.phases, key=lambda name: sum(self.phases[name].values()))

    @property
    def peak(self) -> float:
        return sum(self.held.values()) + sum(self.phases[self.fullest_phase].values())


def estimate(work: Workload, lengths: Lengths) -> Estimate:
    """Estimate every pipeline stage, and return the fullest."""
    stages = [_Stage(work, lengths, number) for number in range(work.config.pipeline_model_parallel_size)]
    return max((stage.estimate() for stage in stages), key=lambda found: found.peak)


def with_reserve(tensor_bytes: float) -> float:
    """Add what a GPU needs beside the tensors: CUDA's context, NCCL's buffers, and gaps between allocations."""
    return 1.05 * tensor_bytes + 2 * GIB


class _Stage:
    """One rank of a pipeline."""

    def __init__(self, work: Workload, lengths: Lengths, number: int) -> None:
        self._work = work
        self._lengths = lengths
        self._number = number
        self._config = work.config
        self._size = work.config.dtype.itemsize
        self._tp = work.config.tensor_model_parallel_size
        self._pp = work.config.pipeline_model_parallel_size
        self._is_first, self._is_last = number == 0, number == self._pp - 1
        self._split = parallelism.split(work.config, work.shape)
        self._layers = self._own_layers(self._split)
        self._vocab = parallelism.padded_vocab_size(work.config, work.shape.vocab_size) / self._tp

    def estimate(self) -> Estimate:
        phases = {"training": self._training(), "loading": self._loading()}
        if self._work.sampler == "sharded":
            phases["sampling"] = self._sharded_sampling()
        if self._work.sampler == "embedded":
            phases["sampling"] = self._embedded_sampling()
        if self._work.sampler not in (None, "sharded"):
            # The largest tensor, gathered whole, and its copy on the way out.
            phases["sending weights"] = {"gathered weights": 2 * self._size * self._largest_weight() * self._tp}
        return Estimate(_without_zeros(self._held()), {name: _without_zeros(parts) for name, parts in phases.items()})

    def _own_layers(self, split: list[int]) -> list[int]:
        spans = list(itertools.pairwise(itertools.accumulate(split, initial=0)))
        return [layer for start, stop in spans[self._number :: self._pp] for layer in range(start, stop)]

    def _parameters(self, shape: Shape, layers: list[int]) -> tuple[float, float]:
        """Count this rank's parameters, as (all but the routed experts, the routed experts)."""
        config = self._config
        sizes = [layer_parameters(shape, layer) for layer in layers]
        tables = self._is_first + self._is_last
        if not shape.untie_embeddings_and_output_weights:
            tables = min(1, tables)
        # TP leaves the norms, the routers and learned positions whole.
        whole = (2 * len(layers) + 1 + (shape.num_experts or 0) * len(layers)) * shape.hidden_size
        whole += self._is_first * (shape.most_positions or 0) * shape.hidden_size
        dense = sum(size for size, _ in sizes) / self._tp + whole * (self._tp > 1 or bool(shape.most_positions))
        expert_ranks = config.expert_model_parallel_size * (config.expert_tensor_parallel_size or self._tp)
        return dense + tables * self._vocab * shape.hidden_size, sum(size for _, size in sizes) / expert_ranks

    def _held(self) -> Parts:
        work, config, size = self._work, self._config, self._size
        dense, experts = self._parameters(work.shape, self._layers)
        parameters = with_state = dense + experts
        if config.use_distributed_optimizer:
            expert_ranks = config.expert_model_parallel_size * (config.expert_tensor_parallel_size or self._tp)
            replicas = work.world / self._pp
            with_state = dense * self._tp / replicas + experts * expert_ranks / replicas
        state_bytes = (8 if config.optimizer == "adam" else 4) + (4 if size < 4 else 0)  # moments and master weights
        if config.optimizer_cpu_offload and work.on_gpu:
            state_bytes = 0
        has_adapters = work.trained_fraction < 1
        # One of an adapter's two factors is whole on every TP rank.
        trained = work.trained_fraction * (self._tp + 1) / 2 if has_adapters else 1
        rl = config.rl
        teacher = rl.teacher.kind if rl.teacher else None
        has_reference = (rl.inputs.uses("reference") and not has_adapters) or teacher == "trust_region"
        teachers = parameters * (size + (4 if size < 4 else 0)) if teacher == "ema" else 0
        for shape in work.teachers:
            layers = self._own_layers(parallelism.even_split(shape.num_layers, len(self._split)))
            teachers += size * sum(self._parameters(shape, layers))
        has_critic = rl.critic is not None and rl.critic.kind == "model"
        return {
            "weights": size * parameters * (1 + trained * has_adapters),
            "gradients": 4 * parameters * trained,
            "optimizer": state_bytes * with_state * trained,
            "critic": has_critic * ((size + 4) * parameters + state_bytes * with_state),
            "reference": has_reference * size * parameters,
            "teachers": teachers,
            "workspaces": self._workspaces() if work.uses_transformer_engine else 0,
            "embedded sampler": (work.sampler == "embedded") * size * total_parameters(work.shape),
        }

    def _workspaces(self) -> float:
        """Transformer Engine keeps cuBLAS's workspaces, and a placeholder gradient for each shape of weight."""
        count = 1 + _GROUPED_STREAMS * bool(self._config.moe_grouped_gemm and self._work.shape.num_experts)
        placeholders = layer_parameters(self._work.shape, 0)[0] / self._tp
        return count * CUBLAS_WORKSPACE + self._size * placeholders * (self._work.trained_fraction == 1)

    def _largest_weight(self) -> float:
        shape = self._work.shape
        table = self._vocab if self._is_first or self._is_last else 0
        return shape.hidden_size * max(table, 2 * shape.ffn_hidden_size / self._tp)

    def _loading(self) -> Parts:
        """A checkpoint passes each weight through float32, and DDP copies sharded weights into its buffer."""
        copied = sum(self._parameters(self._work.shape, self._layers)) * self._work.trained_fraction
        copied *= self._size * self._config.optimizer_cpu_offload  # Otherwise the moments, which come later, take more.
        return {"copies of weights": max(copied, 2 * 4 * self._largest_weight() * self._work.trained_fraction)}

    def _bytes_of(self, shape: Shape, layers: list[int]) -> list[LayerBytes]:
        kinds = {
            has_experts: layer_bytes(self._work, shape, has_experts=bool(has_experts), is_worst=self._lengths.is_worst)
            for has_experts in set(shape.expert_layers)
        }
        experts = shape.expert_layers
        return [kinds[experts[layer]] for layer in layers or [0]]

    def _micro_batches(self) -> tuple[float, int]:
        """Return the fullest micro-batch's tokens on this rank, and the number of micro-batches."""
        work, config, lengths = self._work, self._config, self._lengths
        samples = work.samples_per_rank
        total = lengths.longest + (samples - 1) * lengths.mean
        if work.token_budget:
            tokens = max(lengths.longest, min(work.token_budget, total))
            count = math.ceil(samples / max(1, tokens // lengths.mean))
            if not lengths.is_worst:
                tokens = max(lengths.longest, total / count)  # The planner evens them out.
        else:
            rows = min(config.micro_batch_size, samples)
            count = math.ceil(samples / rows)
            tokens = lengths.longest + (rows - 1) * lengths.mean
            if not work.packing:
                tokens = rows * (in_steps(lengths.longest) if work.on_gpu else lengths.longest)
        rl = config.rl
        if rl.prompts is not None and rl.share_prefixes and not lengths.is_worst:
            prompt = lengths.mean - rl.max_new_tokens
            tokens = max(lengths.longest, min(tokens, total - prompt * samples * (1 - 1 / rl.group_size)))
        return tokens / config.context_parallel_size, count

    def _training(self) -> Parts:
        work, config, size = self._work, self._config, self._size
        tokens, count = self._micro_batches()
        layers = self._bytes_of(work.shape, self._layers)
        chunks = len(self._split) // self._pp
        in_flight: float = min(self._pp - self._number, count)
        messages = 0
        if chunks > 1:
            messages = 4  # They overlap with the work: one to and one from each neighbour.
            warm_up = 2 * (self._pp - self._number - 1) + (chunks - 1) * self._pp
            in_flight = min(warm_up + 1, math.ceil(count / self._pp) * self._pp * chunks) / chunks

        saved = sum(layer.saved for layer in layers)
        working = max(layer.backward for layer in layers)
        working += messages * layers[0].stream
        if config.recompute_granularity == "full":
            unit = config.recompute_num_layers or 1
            if config.recompute_method == "block":
                recomputed, unit = min(len(layers), unit * chunks), 1
            else:
                recomputed = len(layers)
            kept = layers[recomputed:]
            saved = sum(layer.saved for layer in kept) + math.ceil(recomputed / unit) * layers[0].stream
            working += min(unit, len(layers)) * max(layer.saved for layer in layers)
        saved += 2 * chunks * layers[0].stream  # each chunk's output, or the final norm

        hidden = work.shape.hidden_size
        is_trained = work.trained_fraction == 1
        # Autograd hands over a whole gradient of the embedding, and one of each matrix in turn.
        table = size * self._vocab * hidden * is_trained
        matrix = size * hidden * 2 * work.shape.ffn_hidden_size / self._tp * is_trained
        candidates = [{"backward": tokens * working + matrix}]
        if self._is_last:
            chunk = GPU_CHUNK_BYTES if work.on_gpu else CPU_CHUNK_BYTES / self._tp
            rows = min(tokens, config.rl.chunk_size or max(128, chunk // (size * self._vocab)))
            models = 2 if config.rl.teacher or config.rl.teachers else 1
            # The hidden states, gathered and picked, and their gradient, which is summed in float32.
            states = tokens * hidden * (size * (2 + models) + 4)
            # The top k are sought among k blocks of logits, and then exchanged over TP.
            top_k = config.rl.inputs.request(Request()).top_k
            chosen = _BYTES_PER_CANDIDATE * min(top_k * BLOCK, self._vocab) + 24 * top_k * self._tp
            candidates.append({"logits": rows * (models * self._vocab * size + chosen) + states})
            candidates.append({"backward": table * config.overlap_grad_reduce + tokens * working})
        activations = tokens * saved * in_flight
        if self._is_first:  # By then this micro-batch's activations are free.
            is_tied_here = self._is_last and not work.shape.untie_embeddings_and_output_weights
            copies = 3 if is_tied_here and config.overlap_grad_reduce else 1
            candidates.append({"backward": max(0, copies * table - tokens * saved / chunks)})
        for shape in work.teachers:
            widest = max(layer.forward for layer in self._bytes_of(shape, list(range(shape.num_layers))))
            candidates.append({"teacher's pass": max(0, tokens * widest - activations)})
        return {"activations": activations} | max(candidates, key=lambda parts: sum(parts.values()))

    def _requests(self, replicas: int) -> list[tuple[int, int]]:
        """Return a replica's (prompts, samples of each): for a rollout, and for an evaluation."""
        config, rl = self._config, self._config.rl
        asked = [(self._work.held_out_prompts, rl.eval.samples_per_prompt)]
        if rl.prompts is not None:
            asked.append((config.prompts_per_rollout, rl.group_size))
        found = [(math.ceil(prompts / replicas), group) for prompts, group in asked if prompts]
        if self._lengths.is_worst and (rl.episode or rl.rollout):  # After the first turn, each has its own history.
            return [(prompts * group, 1) for prompts, group in found]
        return found or [(self._work.sampler_batch, 1)]

    def _draw_bytes(self) -> int:
        """For each logit: itself, its float32 copies, and the histograms' inputs where the distribution is cut."""
        options = self._config.rl.eval
        is_cut = self._work.held_out_prompts and (options.top_p < 1 or options.top_k)
        return self._size + (56 if is_cut else 16)

    def _sharded_sampling(self) -> Parts:
        work, shape, lengths = self._work, self._work.shape, self._lengths
        new_tokens = self._config.rl.max_new_tokens
        per_token = self._size * len(self._layers) * kv_channels(work, shape)
        widest = max(layer.forward for layer in self._bytes_of(shape, self._layers))
        found = []
        for prompts, group in self._requests(work.world // (self._tp * self._pp)):
            cohorts = min(self._pp, prompts)
            sequences = min(math.ceil(work.sampler_batch / cohorts), math.ceil(prompts / cohorts) * group)
            positions = cohorts * (sequences * new_tokens + min(sequences, prompts) * lengths.longest_prompt)
            started = math.ceil(sequences / group) * lengths.longest_prompt
            reading = sequences + min(started, max(READ_TOKENS, lengths.longest_prompt))
            scores = sequences * shape.num_attention_heads / self._tp * (lengths.longest_prompt + new_tokens)
            drawing = self._is_last * sequences * self._vocab * self._draw_bytes()
            step = max(reading * widest + 20 * scores, drawing)
            found.append({"sampler's cache": positions * per_token, "decoding": step})
        return max(found, key=lambda parts: sum(parts.values()))

    def _embedded_sampling(self) -> Parts:
        work, shape, lengths = self._work, self._work.shape, self._lengths
        length = lengths.longest_prompt + self._config.rl.max_new_tokens
        inner = shape.ffn_hidden_size + (shape.moe_router_topk or 0) * (shape.moe_ffn_hidden_size or 0)
        found: list[Parts] = []
        for prompts, group in self._requests(work.world):
            sequences = min(work.sampler_batch, prompts * group)
            cache = self._size * sequences * length * cached_channels(shape)
            repeated = 2 * self._size * sequences * length * shape.num_attention_heads * shape.kv_channels
            read = min(sequences, prompts) * lengths.longest_prompt
            reading = self._size * read * (3 * inner + 8 * shape.hidden_size + lengths.longest_prompt)
            drawing = sequences * shape.vocab_size * self._draw_bytes()
            found.append(
                {"sampler's cache": shape.num_layers * cache, "decoding": max(reading, cache + repeated, drawing)}
            )
        return max(found, key=lambda parts: sum(parts.values()))


def _without_zeros(parts: Parts) -> Parts:
    return {name: size for name, size in parts.items() if size}
