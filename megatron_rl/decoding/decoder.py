"""The decoding loop of one replica, over TP, PP and EP."""

import itertools
import math
from collections import deque
from contextlib import ExitStack

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor

from megatron_rl.attention.context import ContextParams
from megatron_rl.attention.hooks import install_attention_hooks
from megatron_rl.decoding.expert_log import ExpertLog
from megatron_rl.decoding.scheduler import DecodeBatch, PromptGroup, Scheduler
from megatron_rl.distributed import ranks
from megatron_rl.head.draw import draw
from megatron_rl.schedule.batching.packing import experts_span_replicas, row_multiple
from megatron_rl.schedule.model import Model
from megatron_rl.schedule.output_layer import Hidden, run_chunk, unwrap
from megatron_rl.types.sampling import Completion, Decodes, SamplingRequest


class Decoder:
    """Generates completions with this rank's replica of a model. It holds no device memory between rollouts.

    A rollout is `add` for each request, `start`, `step` for as long as `has_work`, and `release`. All ranks of a
    replica add the same requests.

    The pipeline stages form a ring, and there is a `Scheduler` for each stage. At each tick every stage runs one chunk
    on one scheduler's batch, and all stages pass their outputs on at once. So no stage idles while every scheduler has
    work, and all ranks meet each collective in the same order.
    """

    def __init__(self, model: Model, vocab_size: int) -> None:
        self._model = model
        self._vocab_size = vocab_size
        self._ids = itertools.count()
        self._requests: dict[int, SamplingRequest] = {}
        self._schedulers: list[Scheduler] = []
        self._batches: list[DecodeBatch | None] = []  # each scheduler's, on its way through the model
        self._received: Tensor | None = None  # the input of this stage's next tick
        self._expert_log: ExpertLog | None = None
        self._evaluating = ExitStack()

    def add(self, request: SamplingRequest) -> int:
        """Queue a request, and return the id under which `step` will give its completion."""
        assert not self._schedulers, "The caches are sized at `start`, so requests are added before it."
        request_id = next(self._ids)
        self._requests[request_id] = request
        return request_id

    def start(self, batch_size: int, tokenizer: Decodes | None) -> None:
        """Put the model in evaluation mode, and size the caches for up to `batch_size` of the requests at a time.

        Every rank must call it, even with no request. Only stop strings need the `tokenizer`.
        """
        config = self._model.config
        self._pipeline = parallel_state.get_pipeline_model_parallel_group()
        self._tensor_group = parallel_state.get_tensor_model_parallel_group()
        # Replicas that hold parts of the same experts must all take every step, with or without work of their own.
        self._in_lockstep = bool(config.num_moe_experts) and experts_span_replicas(config)
        self._evaluating.enter_context(self._model.evaluating())
        layers = []
        for chunk in self._model.unwrapped_chunks():
            install_attention_hooks(chunk)
            layers += [layer.layer_number for layer in chunk.decoder.layers]

        groups: dict[tuple[int, ...], PromptGroup] = {}
        for request_id, request in self._requests.items():
            prompt = tuple(request.tokens)
            groups.setdefault(prompt, PromptGroup(prompt)).waiting.append((request_id, request))
        queue = deque(groups.values())
        # A group stays with one scheduler, so with few groups some schedulers stay empty.
        stages = self._pipeline.size()
        used = max(1, min(stages, len(queue)))
        largest_group = max((len(group.waiting) for group in queue), default=0)
        size = min(math.ceil(batch_size / used), math.ceil(len(queue) / used) * largest_group)
        self._schedulers = [Scheduler(layers, queue, size if n < used else 0, tokenizer) for n in range(stages)]
        self._batches = [None] * stages
        if any(request.return_routes for request in self._requests.values()):
            self._expert_log = ExpertLog(config, self._requests)
        if stages > 1:  # NCCL sets a group up at its first call, which all of the group must make.
            dist.all_reduce(torch.zeros(1, device=ranks.device()), group=self._pipeline)

    def has_work(self) -> bool:
        """Say whether another step is due. Every rank must call it, since replicas may have to step together."""
        has_work = any(scheduler.has_work for scheduler in self._schedulers)
        if not self._in_lockstep:
            return has_work
        count = torch.tensor(int(has_work), device=ranks.device())
        dist.all_reduce(count, group=parallel_state.get_data_parallel_group(with_context_parallel=True))
        return bool(count)

    @torch.no_grad()
    def step(self) -> dict[int, Completion]:
        """Move every batch once around the ring, and return the completions that this finished, by id.

        Every rank for which `has_work` was true must call it.
        """
        finished: dict[int, Completion] = {}
        for tick in range(self._pipeline.size() * len(self._model.chunks)):
            finished |= self._tick(tick)
        if finished and self._expert_log is not None:
            return self._expert_log.with_routes(finished)
        return finished

    def release(self) -> None:
        """Drop all requests, free the caches, and put the model back in the mode that it had before `start`."""
        self._requests = {}
        self._schedulers = []
        self._batches = []
        self._received = None
        self._expert_log = None
        self._evaluating.close()

    def _tick(self, tick: int) -> dict[int, Completion]:
        """Run one chunk on each stage, and return what was finished by the batch that left the last chunk."""
        stage, stages = self._pipeline.rank(), self._pipeline.size()
        depth = stages * len(self._model.chunks)
        # How many chunks each scheduler's batch has been through. That of scheduler n enters the model at tick n.
        levels = [(tick - number) % depth for number in range(stages)]
        if tick < stages:
            entering = self._schedulers[tick]
            is_due = entering.has_work or self._in_lockstep
            self._batches[tick] = entering.next_batch(row_multiple(self._model.config)) if is_due else None

        current = (tick - stage) % stages
        output = self._forward(self._batches[current], levels[current] // stages)
        is_final = levels[current] == depth - 1
        sent = output if isinstance(output, Tensor) and not is_final else None
        following = (current + 1) % stages
        arriving = self._batches[following] if levels[following] < depth - 1 else None
        self._received = self._send_and_receive(sent, arriving)
        if depth - 1 not in levels:
            return {}
        return self._draw_tokens(self._schedulers[levels.index(depth - 1)], output if is_final else None)

    def _forward(self, batch: DecodeBatch | None, chunk_number: int) -> Hidden | Tensor | None:
        if batch is None:
            return None
        chunk = self._model.chunks[chunk_number]
        unwrap(chunk).set_input_tensor(self._received)
        params = ContextParams.of(batch.context)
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
            received = torch.empty(positions, 1, config.hidden_size, dtype=config.pipeline_dtype, device=ranks.device())
            peer = dist.get_global_rank(self._pipeline, (stage - 1) % stages)
            messages.append(dist.P2POp(dist.irecv, received, peer, self._pipeline))
        if messages:
            for message in dist.batch_isend_irecv(messages):
                message.wait()
        return received

    def _draw_tokens(self, scheduler: Scheduler, output: Hidden | Tensor | None) -> dict[int, Completion]:
        """Draw a token for each running request, and return the finished ones. All ranks of the replica must call it.

        Only the last stage has an `output`, and it tells the others. This is a batch's one wait for the device.
        """
        running = scheduler.running
        if not running:
            return {}
        if output is not None:
            uniforms = [one.generator.random() for one in running]
            logits_BW = self._logits(output, len(running))
            drawn_B2 = draw(logits_BW, uniforms, [one.request for one in running], self._tensor_group)
        else:
            drawn_B2 = torch.empty(len(running), 2, dtype=torch.float64, device=ranks.device())
        if self._pipeline.size() > 1:
            dist.broadcast(drawn_B2, group_src=self._pipeline.size() - 1, group=self._pipeline)
        return scheduler.append_tokens(drawn_B2.tolist())

    def _logits(self, output: Hidden | Tensor, count: int) -> Tensor:
        """Return this rank's shard of the logits at the first `count` positions. All TP ranks must call it."""
        group = self._tensor_group
        if isinstance(output, Hidden):
            states_SBH = output.states_SBH
            if output.layer.sequence_parallel:
                states_SBH = tensor_parallel.gather_from_sequence_parallel_region(states_SBH, group=group)
            logits_BW = F.linear(states_SBH[:count, 0], output.weight)
            if output.scale != 1:
                logits_BW *= output.scale
        else:
            logits_BW = output[0, :count]
        real_ids = max(0, self._vocab_size - group.rank() * logits_BW.shape[1])  # The rest pad the vocabulary.
        logits_BW[:, real_ids:] = -torch.inf
        return logits_BW
