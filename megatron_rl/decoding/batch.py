"""Turns the plan of a step into the model's input."""

import itertools

import torch

from megatron_rl.attention.kv_cache import Cached, KVCache
from megatron_rl.decoding import sizing
from megatron_rl.decoding.scheduler import StepPlan
from megatron_rl.distributed import ranks


class DecodeBatch:
    """One step's row, padded to a `multiple`. `drawing` are the requests whose last token is in it, at `row_B`."""

    def __init__(self, plan: StepPlan, cache: KVCache, multiple: int) -> None:
        self.plan = plan
        spans = list(plan.spans.values())
        ids = [token for one, span in plan.spans.items() for token in one.tokens[span.start : span.start + span.length]]
        width = sizing.step_width(len(ids), multiple, on_gpu=ranks.device().type == "cuda")
        self.input_ids = ranks.to_device(torch.tensor([ids + [0] * (width - len(ids))]))
        self.context = Cached(cache, spans, plan.copied_entries, plan.copied_slots, width)
        ends = dict(zip(plan.spans, itertools.accumulate(span.length for span in spans), strict=True))
        drawing = plan.drawing()
        self.drawing = list(drawing)
        self.row_B = ranks.to_device(torch.tensor([ends[one] - 1 for one in drawing.values()], dtype=torch.long))
