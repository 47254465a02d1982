"""The decoding loop of one replica, over TP, PP and EP."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import ExitStack

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor

from megatron_rl.attention.context import ContextParams
from megatron_rl.attention.hooks import install_attention_hooks
from megatron_rl.attention.kv_cache import KVCache
from megatron_rl.attention.paged import PAGE_TOKENS
from megatron_rl.base.errors import require
from megatron_rl.decoding import sizing
from megatron_rl.decoding.batch import DecodeBatch
from megatron_rl.decoding.expert_log import ExpertLog
from megatron_rl.decoding.plain_linear import plain_linear_layers
from megatron_rl.decoding.rope import shared_cosines
from megatron_rl.decoding.scheduler import Generation, Scheduler, StepPlan
from megatron_rl.distributed import ranks
from megatron_rl.distributed.host_groups import ensure_host_groups
from megatron_rl.head.draw import Draws, draw
from megatron_rl.schedule.batching.packing import experts_span_replicas, row_multiple
from megatron_rl.schedule.model import Model
from megatron_rl.schedule.output_layer import Hidden, run_chunk, unwrap
from megatron_rl.types.requests import check_requests
from megatron_rl.types.sampling import Completion, Decodes, SamplingRequest


class Decoder:
    """Generates completions with this rank's replica of a model. All ranks of the replica make the same calls.

    A request may be added or aborted at any time, and joins at the next `step`. The cache exists only between `start`
    and `release`, and the weights must not change in between. Unfinished requests outlast `release`: they keep the
    tokens and log-probs that they have drawn, and go on from a cache that the next weights compute.

    The pipeline stages form a ring, with a batch under way for each stage. At each tick every stage runs one chunk on
    one batch, and all stages pass their outputs on at once. So no stage idles while there are enough requests, and all
    ranks meet each collective in the same order.
    """

    def __init__(
        self,
        model: Model,
        vocab_size: int,
        *,
        most_positions: int | None,
        unsupported_reason: str | None,
        load_tokenizer: Callable[[], Decodes],
    ) -> None:
        self._model = model
        self._vocab_size = vocab_size
        self._most_positions = most_positions
        self._unsupported_reason = unsupported_reason
        self._load_tokenizer = load_tokenizer
        # Replicas that hold parts of the same experts must all take every step, with or without work of their own.
        self.in_lockstep = bool(model.config.num_moe_experts) and experts_span_replicas(model.config)
        self.kept_bytes = 0  # of the kept ids that this replica has drawn since `start`
        self._ids = itertools.count()
        self._scheduler = Scheduler()
        self._expert_log = ExpertLog(model.config) if model.replays_routes else None
        self._bytes_by_layer: tuple[list[int], list[int]] | None = None  # of a page, and of a slot
        self._batch_size = 0
        self._cache: KVCache | None = None
        self._batches: list[DecodeBatch | None] = []  # on their way through the model
        self._received: Tensor | None = None  # the input of this stage's next tick
        self._evaluating = ExitStack()

    @property
    def has_requests(self) -> bool:
        """Whether this replica has unfinished requests."""
        return len(self._scheduler) > 0

    def check(self, requests: Sequence[SamplingRequest]) -> None:
        """Refuse requests that this model can't complete. Any rank or thread may call it alone."""
        obstacle = self._unsupported_reason
        require(obstacle is None, f"sample: the sharded sampler can't decode with {obstacle}. Use another sampler.")
        require(
            self._model.replays_routes or not any(request.return_routes for request in requests),
            "return_routes: the routers note their choices only with router_replay=True. Give the Engine that.",
        )
        check_requests(requests, self._vocab_size, self._most_positions)
        if any(request.stop for request in requests):
            self._load_tokenizer()

    def add(self, request: SamplingRequest) -> int:
        """Queue a request that has passed `check`, and return the id under which `step` will give its completion."""
        request_id = next(self._ids)
        self._scheduler.add(Generation(request_id, request, self._load_tokenizer() if request.stop else None))
        if self._expert_log is not None:
            self._expert_log.add(request_id, request)
        return request_id

    def abort(self, request_id: int) -> None:
        """Drop a request, unless it has finished."""
        self._scheduler.remove(request_id)
        if self._expert_log is not None:
            self._expert_log.remove(request_id)

    def start(self, batch_size: int) -> None:
        """Get ready to run up to `batch_size` requests at a time, with an empty cache that may grow into free memory.

        Every rank must call it, even with no request.
        """
        require(batch_size >= 1, f"batch_size: must be at least 1, got {batch_size}.")
        self.check([])
        self.release()
        ensure_host_groups()
        self._batch_size = batch_size
        self.kept_bytes = 0
        self._pipeline = parallel_state.get_pipeline_model_parallel_group()
        self._tensor_group = parallel_state.get_tensor_model_parallel_group()
        self._evaluating.enter_context(self._model.evaluating())
        for chunk in self._model.unwrapped_chunks():
            install_attention_hooks(chunk)
        self._evaluating.enter_context(plain_linear_layers(self._model.unwrapped_chunks()))
        self._cache = KVCache()
        self._batches = [None] * self._pipeline.size()
        if self._bytes_by_layer is None:
            self._bytes_by_layer = self._measure_layers(self._cache)
        own = sizing.cache_limits(sizing.free_bytes(), *self._bytes_by_layer)
        least = ranks.to_device(torch.tensor(own))
        dist.all_reduce(least, dist.ReduceOp.MIN, parallel_state.get_model_parallel_group())
        self._scheduler.reset_cache(sizing.CacheLimits(*least.tolist()))

    def has_work(self) -> bool:
        """Say whether another step is due. Every rank must call it, since replicas may have to step together."""
        if not self.in_lockstep:
            return self.has_requests
        count = ranks.to_device(torch.tensor(len(self._scheduler)))
        dist.all_reduce(count, group=parallel_state.get_data_parallel_group(with_context_parallel=True))
        return bool(count)

    def step(self) -> dict[int, Completion]:
        """Move every batch once around the ring, and return the completions that this finished, by id.

        All ranks of the replica must call it, and with `in_lockstep` every rank.
        """
        require(self._cache is not None, "step: the decoder was not started, or has been released since. Call start.")
        finished: dict[int, Completion] = {}
        for tick in range(self._pipeline.size() * len(self._model.chunks)):
            if tick < len(self._batches):
                plan = self._scheduler.plan(self._batch_size, len(self._batches))
                self._batches[tick] = self._lay_out(plan) if plan.spans or self.in_lockstep else None
            finished |= self._tick(tick)
        return finished if self._expert_log is None else self._expert_log.with_routes(finished)

    def release(self) -> None:
        """Free the cache, and put the model back in the mode that it had before `start`. No rank communicates."""
        if self._cache is not None:
            self._scheduler.reset_cache(sizing.CacheLimits(0, 0))
            if self._expert_log is not None:
                self._expert_log.drop_entries()
            self._cache, self._batches, self._received = None, [], None
            torch.cuda.empty_cache()
        self._evaluating.close()

    def _measure_layers(self, cache: KVCache) -> tuple[list[int], list[int]]:
        """Run a row of padding, in which each layer shows what it caches. Every rank must call it."""
        if self._pipeline.size() > 1:  # NCCL sets a group up at its first call, which all of the group must make.
            dist.all_reduce(torch.zeros(1, device=ranks.device()), group=self._pipeline)
        self._batches[0] = DecodeBatch(StepPlan(), cache, row_multiple(self._model.config))
        for tick in range(self._pipeline.size() * len(self._model.chunks)):
            self._tick(tick)
        self._batches[0] = None
        return cache.page_bytes(), cache.slot_bytes()

    def _lay_out(self, plan: StepPlan) -> DecodeBatch:
        """Grow the cache to what the plan needs, and make the model's input."""
        assert self._cache is not None
        pools = (self._scheduler.cache.pages, self._scheduler.cache.slots)
        self._cache.grow(*(sizing.capacity(pool.size, pool.limit) for pool in pools))
        if self._expert_log is not None:
            self._expert_log.grow(self._cache.pages * PAGE_TOKENS)
        return DecodeBatch(plan, self._cache, row_multiple(self._model.config))

    @torch.no_grad()
    def _tick(self, tick: int) -> dict[int, Completion]:
        """Run one chunk on each stage, and return what was finished by the batch that left the last chunk."""
        stage, stages = self._pipeline.rank(), self._pipeline.size()
        depth = stages * len(self._model.chunks)
        # How many chunks each batch has been through. Batch n enters the model at tick n.
        levels = [(tick - number) % depth for number in range(stages)]
        current = (tick - stage) % stages
        output = self._forward(self._batches[current], levels[current] // stages)
        is_final = levels[current] == depth - 1
        sent = output if isinstance(output, Tensor) and not is_final else None
        following = (current + 1) % stages
        arriving = self._batches[following] if levels[following] < depth - 1 else None
        self._received = self._send_and_receive(sent, arriving)
        if depth - 1 not in levels:
            return {}
        return self._draw_tokens(self._batches[levels.index(depth - 1)], output if is_final else None)

    def _forward(self, batch: DecodeBatch | None, chunk_number: int) -> Hidden | Tensor | None:
        if batch is None:
            return None
        chunk = self._model.chunks[chunk_number]
        unwrap(chunk).set_input_tensor(self._received)
        params = ContextParams.of(batch.context)
        with shared_cosines():
            output = run_chunk(chunk, batch.input_ids, batch.context.position_S[None], params, fused=self._model.fused)
        if self._expert_log is not None:
            self._expert_log.record(batch, unwrap(chunk))
        return output

    def _send_and_receive(self, output: Tensor | None, arriving: DecodeBatch | None) -> Tensor | None:
        """Send `output` to the next stage, and return the previous stage's for `arriving`. All stages must call it."""
        config = self._model.config
        stage, stages = self._pipeline.rank(), self._pipeline.size()
        messages = []
        received = None
        if output is not None:
            peer = dist.get_global_rank(self._pipeline, (stage + 1) % stages)
            messages.append(dist.P2POp(dist.isend, output.contiguous(), peer, self._pipeline))
        if arriving is not None:
            positions = arriving.input_ids.numel()
            if config.sequence_parallel:
                positions //= config.tensor_model_parallel_size
            shape = (positions, getattr(config, "pipeline_rows", 1), config.hidden_size)
            received = torch.empty(shape, dtype=config.pipeline_dtype, device=ranks.device())
            peer = dist.get_global_rank(self._pipeline, (stage - 1) % stages)
            messages.append(dist.P2POp(dist.irecv, received, peer, self._pipeline))
        if messages:
            for message in dist.batch_isend_irecv(messages):
                message.wait()
        return received

    def _draw_tokens(self, batch: DecodeBatch | None, output: Hidden | Tensor | None) -> dict[int, Completion]:
        """Draw a token for the batch's requests, and return the finished ones. All ranks of the replica must call it.

        Only the last stage has an `output`, and it tells the others. Only here does a batch wait for the device.
        """
        if batch is None or not batch.drawing:
            return {}
        requests = [one.request for one in batch.drawing]
        if output is not None:
            uniforms = [one.generator.random() for one in batch.drawing]
            logits_BW = self._logits(output, batch.row_B)
            draws = draw(logits_BW, uniforms, requests, self._tensor_group)
        else:
            draws = Draws.empty(requests)
        if self._pipeline.size() > 1:
            draws = draws.broadcast(self._pipeline.size() - 1, self._pipeline)
        self.kept_bytes += 0 if draws.kept_E is None else 4 * len(draws.kept_E)
        return self._scheduler.append_tokens(batch.drawing, draws.to_list())

    def _logits(self, output: Hidden | Tensor, row_B: Tensor) -> Tensor:
        """Return this rank's shard of the logits at these positions of the row. All TP ranks must call it."""
        group = self._tensor_group
        if isinstance(output, Hidden):
            states_SBH = output.states_SBH
            if output.layer.sequence_parallel:
                states_SBH = tensor_parallel.gather_from_sequence_parallel_region(states_SBH, group=group)
            logits_BW = output.logits(states_SBH[row_B, 0])
        else:
            logits_BW = output[0, row_B]
        real_ids = max(0, self._vocab_size - group.rank() * logits_BW.shape[1])  # The rest pad the vocabulary.
        logits_BW[:, real_ids:] = -torch.inf
        return logits_BW
