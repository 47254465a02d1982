"""The models that clients can name: the one that is trained, and the teachers."""

from dataclasses import dataclass, replace
from functools import cached_property

from megatron_rl.base.errors import brief, require
from megatron_rl.decoding.decoder import Decoder
from megatron_rl.distributed import ranks
from megatron_rl.learner.plan import ModelPlan
from megatron_rl.learner.teachers.options import NamedTeacher, teacher_key
from megatron_rl.learner.teachers.plan import FrozenTeacher
from megatron_rl.models.arguments import Arguments
from megatron_rl.models.features import unsupported_reasons, without_unsupported
from megatron_rl.models.spec import ModelSpec
from megatron_rl.samplers.sharded import ShardedOptions, ShardedSampler
from megatron_rl.schedule.batching.planner import PassOptions
from megatron_rl.schedule.runner import Runner
from megatron_rl.service.calls import Generate
from megatron_rl.service.stability import RECORDED_TOP_K
from megatron_rl.text import tokenizer
from megatron_rl.types.requests import check_requests, seed_of
from megatron_rl.types.sampling import SamplingRequest

_MOST_SAMPLES = 4096  # of one call
_MOST_TOP_K = 128
_MOST_TARGET_IDS = 2**24
_MOST_LOGPROBS = 2**26  # of one call's samples, which the ranks hold as Python objects
_MOST_STOPS = 64
_LONGEST_STOP = 256  # characters


@dataclass(frozen=True)
class BaseModel:
    """What is known of a base model before it is built. `arguments` name its tokenizer."""

    arguments: Arguments
    spec: ModelSpec
    seq_length: int

    @cached_property
    def tokenizer(self) -> tokenizer.Tokenizer | None:
        return tokenizer.optional_tokenizer(self.arguments)

    @cached_property
    def stop_ids(self) -> tuple[int, ...]:
        return tokenizer.stop_ids(self.arguments, self.spec.end_ids, self.tokenizer)

    def requests(self, call: Generate, seed: int) -> list[SamplingRequest]:
        """Check a call, and make a request for each of its samples."""
        length, vocab_size = len(call.prompt), self.spec.shape.vocab_size
        room = self.seq_length - length
        max_tokens = room if call.max_tokens is None else call.max_tokens
        require(
            0 < max_tokens <= room,
            f"max_tokens: got {brief(max_tokens)} after a prompt of {length} tokens. Give at least 1, and at most "
            f"{self.seq_length} for both together, which is the server's seq_length.",
        )
        _require_within("num_samples", call.num_samples, 1, _MOST_SAMPLES)
        _require_within("temperature", call.temperature, 0, 1e6)
        _require_within("topk_prompt_logprobs", call.topk_prompt_logprobs, 0, min(_MOST_TOP_K, vocab_size))
        _require_within("topk_sample_logprobs", call.topk_sample_logprobs, 0, min(_MOST_TOP_K, vocab_size))
        if call.prompt_logprobs_last_n is not None:
            _require_within("prompt_logprobs_last_n", call.prompt_logprobs_last_n, 1, length - 1)
        if (ids_PK := call.target_ids) is not None:
            require(
                ids_PK.ndim == 2 and len(ids_PK) == length - 1 and 0 < ids_PK.size <= _MOST_TARGET_IDS,
                f"target_prompt_logprobs: give the shape ({length - 1}, K), with from 1 to {_MOST_TARGET_IDS:,} ids.",
            )
            for extreme in (ids_PK.min(), ids_PK.max()):
                _require_within("an id of target_prompt_logprobs", int(extreme), -1, vocab_size - 1)
        require(len(call.record_as) in (0, call.num_samples), "record_as: give one id for each sample.")
        stop_ids, stop_strings = self._stops(call)
        top_k = call.top_k if call.top_k is not None and call.top_k < vocab_size else None
        template = SamplingRequest(
            tokens=[int(token) for token in call.prompt],
            seed=0,
            max_new_tokens=max_tokens,
            temperature=call.temperature,
            top_p=call.top_p,
            top_k=top_k,
            stop_ids=stop_ids,
            stop=stop_strings,
            top_logprobs=max(call.topk_sample_logprobs, RECORDED_TOP_K if call.record_as else 0),
        )
        require(
            call.num_samples * max_tokens * (1 + template.top_logprobs) <= _MOST_LOGPROBS,
            f"The samples of one call may have {_MOST_LOGPROBS:,} log-probs, with their top-k. Lower max_tokens, or "
            "split num_samples over several calls.",
        )
        check_requests([template], vocab_size, self.spec.shape.most_positions)
        return [replace(template, seed=seed_of(seed % 2**64, number)) for number in range(call.num_samples)]

    def _stops(self, call: Generate) -> tuple[tuple[int, ...], tuple[str, ...]]:
        """Return a call's stop ids and stop strings. The model's end tokens count, unless it gives a list of ids."""
        if call.stop is None:
            return self.stop_ids, ()
        ids = tuple(stop for stop in call.stop if not isinstance(stop, str))
        strings = tuple(stop for stop in call.stop if isinstance(stop, str))
        _require_within("the number of stops", len(call.stop), 0, _MOST_STOPS)
        for stop_id in ids:
            _require_within("a stop id", stop_id, 0, self.spec.shape.vocab_size - 1)
        for string in strings:
            _require_within("the length of a stop string", len(string), 1, _LONGEST_STOP)
            require(string == string.encode(errors="replace").decode(), f"stop: {brief(string)} is no valid text.")
        require(self.tokenizer or not strings, "stop: the server has no tokenizer for this model. Give stop ids.")
        return ids or (self.stop_ids if strings else ()), strings


def _require_within(name: str, value: float, least: float, most: float) -> None:
    require(least <= value <= most, f"{name}: got {brief(value)}. Give from {least} to {most}.")


class Teacher(ShardedSampler):
    """A further base model on the policy's ranks, which scores by its `runner` and samples. Every rank must make it."""

    def __init__(self, model: BaseModel, plan: ModelPlan, options: PassOptions, replica: ranks.Replica) -> None:
        super().__init__(ShardedOptions.batch_size, replica)
        shape = model.spec.shape
        named = NamedTeacher(hf_model=str(model.arguments.hf_model))
        teacher = FrozenTeacher(options=named, key=teacher_key(None), spec=model.spec, vocab_size=shape.vocab_size)
        built = replace(plan, teachers={None: teacher}).build_teacher(None)
        unsupported = unsupported_reasons(built, model.spec)
        options = replace(options, vocab_size=shape.vocab_size, most_positions=shape.most_positions)
        self.runner = Runner(built, without_unsupported(options, unsupported, []))
        self._decoder = Decoder(
            built,
            shape.vocab_size,
            most_positions=shape.most_positions,
            unsupported_reason=unsupported["prefix_tree"],
            load_tokenizer=lambda: tokenizer.load_tokenizer(model.arguments),
        )
