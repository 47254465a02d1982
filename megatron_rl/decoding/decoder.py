"""The decoding loop over TP, PP and EP. Each DP and CP rank is a replica with requests of its own."""

import itertools
import math
from collections import deque
from collections.abc import Sequence

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor

from megatron_rl.attention.tree import install_attention_hooks, segmented
from megatron_rl.decoding.expert_log import ExpertLog
from megatron_rl.decoding.scheduler import DecodeBatch, PromptGroup, Scheduler
from megatron_rl.distributed import ranks
from megatron_rl.distributed.host_groups import ensure_host_groups
from megatron_rl.head.draw import draw
from megatron_rl.schedule.batching.packing import experts_span_replicas, row_multiple
from megatron_rl.schedule.model import Model
from megatron_rl.schedule.output_layer import Hidden, run_chunk, unwrap
from megatron_rl.types.sampling import Completion, Decodes, SamplingRequest


class Decoder:
    """The stages form a ring, and there are as many cohorts as stages.

    At each tick every stage runs one chunk on one cohort, and all pass their outputs on at once. So no stage idles
    while every cohort has work, and all ranks meet each collective in the same order.
    """

    def __init__(self, model: Model, vocab_size: int, batch_size: int, tokenizer: Decodes | None) -> None:
        self._model = model
        self._vocab_size = vocab_size
        self._batch_size = batch_size
        self._tokenizer = tokenizer
        self._pipeline = parallel_state.get_pipeline_model_parallel_group()
        self._tensor_group = parallel_state.get_tensor_model_parallel_group()
        self._replicas = parallel_state.get_data_parallel_group(with_context_parallel=True)
        # Replicas that share experts must all take every step, with or without work of their own.
        self._together = bool(model.config.num_moe_experts) and experts_span_replicas(model.config)

    @torch.no_grad()
    def sample(self, requests: Sequence[SamplingRequest], *, local: bool = False) -> list[Completion]:
        """Collective: every rank gives the same requests, or with `local` its DP rank's, and gets their completions."""
        ensure_host_groups()  # One replica may end long before another.
        sharing = parallel_state.get_context_parallel_group() if local else self._replicas
        queue = deque(_deal(requests, sharing.size())[sharing.rank()])
        # A group stays in one cohort, so with few groups some cohorts stay empty.
        stages = self._pipeline.size()
        used = max(1, min(stages, len(queue)))
        largest = max((len(group.waiting) for group in queue), default=0)
        size = min(math.ceil(self._batch_size / used), math.ceil(len(queue) / used) * largest)
        log = ExpertLog(self._model.config, requests) if any(request.return_routes for request in requests) else None
        with self._model.evaluating():
            for core in self._model.unwrapped_chunks():
                install_attention_hooks(core)
            cohorts = [Scheduler(self._model, queue, size if n < used else 0, self._tokenizer) for n in range(stages)]
            self._run(cohorts, log)
        finished = {number: one for cohort in cohorts for number, one in cohort.finished.items()}
        if log is not None:
            finished = log.added_to(finished)
        for others in ranks.all_gather_object(finished, sharing):
            finished |= others
        return [finished[number] for number in range(len(requests))]

    def _run(self, cohorts: list[Scheduler], log: ExpertLog | None) -> None:
        stage, stages = self._pipeline.rank(), self._pipeline.size()
        depth = stages * len(self._model.chunks)
        unit = row_multiple(self._model.config)
        rows: list[DecodeBatch | None] = [None] * stages
        received = None
        if stages > 1:  # NCCL sets a group up at its first call, which all of the group must make.
            dist.all_reduce(torch.zeros(1, device=ranks.device()), group=self._pipeline)
        for tick in itertools.count():
            # How far through the model each cohort is. Cohort c starts at tick c.
            levels = [(tick - number) % depth for number in range(stages)]
            if 0 in levels:
                starting = levels.index(0)
                if starting == 0 and not self._any_replica(any(cohort.has_work for cohort in cohorts)):
                    return
                is_due = cohorts[starting].has_work or self._together
                rows[starting] = cohorts[starting].next_row(unit) if is_due else None

            mine = (tick - stage) % stages
            output = self._forward(rows[mine], levels[mine] // stages, received)
            if log is not None and (row := rows[mine]) is not None:
                log.note(row, unwrap(self._model.chunks[levels[mine] // stages]))
            coming = (mine + 1) % stages
            arriving = rows[coming] if levels[coming] < depth - 1 else None
            is_final = levels[mine] == depth - 1
            received = self._pass_on(output if isinstance(output, Tensor) and not is_final else None, arriving)
            if depth - 1 in levels:
                self._finish_step(cohorts[levels.index(depth - 1)], output if is_final else None)

    def _any_replica(self, has_work: bool) -> bool:
        if not self._together:
            return has_work
        count = torch.tensor(int(has_work), device=ranks.device())
        dist.all_reduce(count, group=self._replicas)
        return bool(count)

    def _forward(self, row: DecodeBatch | None, number: int, received: Tensor | None) -> Hidden | Tensor | None:
        if row is None:
            return None
        chunk = self._model.chunks[number]
        unwrap(chunk).set_input_tensor(received)
        return run_chunk(
            chunk, row.input_ids, row.context.position_S[None], segmented(row.context), fused=self._model.fused
        )

    def _pass_on(self, output: Tensor | None, arriving: DecodeBatch | None) -> Tensor | None:
        config = self._model.config
        stage, stages = self._pipeline.rank(), self._pipeline.size()
        messages = []
        received = None
        if output is not None:
            peer = dist.get_global_rank(self._pipeline, (stage + 1) % stages)
            messages.append(dist.P2POp(dist.isend, output.contiguous(), peer, self._pipeline))
        if arriving is not None:
            positions = arriving.input_ids.numel() // (
                config.tensor_model_parallel_size if config.sequence_parallel else 1
            )
            received = torch.empty(positions, 1, config.hidden_size, dtype=config.pipeline_dtype, device=ranks.device())
            peer = dist.get_global_rank(self._pipeline, (stage - 1) % stages)
            messages.append(dist.P2POp(dist.irecv, received, peer, self._pipeline))
        if messages:
            for message in dist.batch_isend_irecv(messages):
                message.wait()
        return received

    def _finish_step(self, cohort: Scheduler, output: Hidden | Tensor | None) -> None:
        """The last stage draws, and tells the others. This is the step's one wait for the device."""
        if not cohort.running:
            return
        if output is not None:
            uniforms = [one.generator.random() for one in cohort.running]
            logits_BW = self._logits(output, len(cohort.running))
            drawn_B2 = draw(logits_BW, uniforms, [one.request for one in cohort.running], self._tensor_group)
        else:
            drawn_B2 = torch.empty(len(cohort.running), 2, dtype=torch.float64, device=ranks.device())
        if self._pipeline.size() > 1:
            dist.broadcast(drawn_B2, group_src=self._pipeline.size() - 1, group=self._pipeline)
        cohort.take(drawn_B2.tolist())

    def _logits(self, output: Hidden | Tensor, count: int) -> Tensor:
        """Of this rank's ids."""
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
        logits_BW[:, max(0, self._vocab_size - group.rank() * logits_BW.shape[1]) :] = -torch.inf
        return logits_BW


def _deal(requests: Sequence[SamplingRequest], replicas: int) -> list[list[PromptGroup]]:
    """Each replica's groups. A group is split only if there are fewer groups than replicas."""
    by_prompt: dict[tuple[int, ...], list[tuple[int, SamplingRequest]]] = {}
    for number, request in enumerate(requests):
        by_prompt.setdefault(tuple(request.tokens), []).append((number, request))
    parts = max(1, replicas // max(1, len(by_prompt)))
    dealt: list[list[PromptGroup]] = [[] for _ in range(replicas)]
    before = 0
    for prompt, members in by_prompt.items():
        for part in range(min(parts, len(members))):
            group = PromptGroup(prompt, deque(members[part::parts]))
            dealt[(2 * before + len(group.waiting)) * replicas // (2 * len(requests))].append(group)
            before += len(group.waiting)
    return dealt
