"""Calling the user's function: `rl.rollout` for all of a rank's prompts, or `rl.episode` for each."""

import asyncio
import inspect
import itertools
import threading
import traceback
from collections.abc import Awaitable, Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property

from torch import Tensor

from megatron_rl.base.errors import InputError, brief, require
from megatron_rl.data.formats import Prompt, located
from megatron_rl.rollout.chat import Chat
from megatron_rl.rollout.routed_experts import DrawnRoutes
from megatron_rl.samplers.interface import Sampler
from megatron_rl.text.encoder import Encoder
from megatron_rl.text.tokenizer import Tokenizer
from megatron_rl.types.requests import as_fields, check_requests, seed_of
from megatron_rl.types.samples import ROUTES, Sample, as_sample
from megatron_rl.types.sampling import Completion, Distribution, SamplingRequest

Sampling = Callable[..., list[Completion]]
RolloutFunction = Callable[[Sequence[Prompt], Sampling, Tokenizer], Sequence[Mapping[str, object]]]
EpisodeFunction = Callable[[Chat], Awaitable[object]]


def single_turn(prompts: Sequence[Prompt], sample: Sampling, tokenizer: Tokenizer) -> list[dict[str, object]]:
    """The default rollout. The ids that are trained are the ids that were drawn; text is for the rewards alone."""
    completions = sample([prompt.tokens for prompt in prompts])
    return [as_fields(prompt.tokens, one) for prompt, one in zip(prompts, completions, strict=True)]


@dataclass(frozen=True)
class Assignment:
    """This rank's part of a rollout."""

    prompts: list[Prompt]  # each repeated for its group
    places: list[int]  # of each among all ranks' episodes. Randomness follows from this and the seed, not the rank.
    seed: Sequence[int]
    distribution: Distribution


@dataclass
class Played:
    """An episode before its rewards. If the user's function failed, it has only its prompt, and the cause."""

    samples: list[Sample]
    version: int
    failure: str | None = None


@dataclass(kw_only=True)
class EpisodeRunner:
    """Plays episodes against a sampler, within the limits on their length."""

    sampler: Sampler
    encoder: Encoder
    stop_ids: tuple[int, ...]
    stop: tuple[str, ...]
    max_new_tokens: int
    seq_length: int
    vocab_size: int
    concurrency: int
    timeout_seconds: float | None
    return_routes: bool = False
    version: int = field(default=-1, init=False)  # of the sampler's weights

    def play_together(
        self,
        function: RolloutFunction,
        work: Assignment,
        draw: Callable[[Sequence[SamplingRequest]], list[Completion]],
    ) -> list[Played]:
        """One call for all of them, which blocks in `draw`."""
        if not work.prompts:
            return []
        version = self.version
        calls = itertools.count()
        cut_short: set[int] = set()
        routes = DrawnRoutes()
        faults = _SamplerFaults()

        def sample(contexts: Sequence[Sequence[int]], *, max_new_tokens: int | None = None) -> list[Completion]:
            call = next(calls)
            places = itertools.chain(work.places, itertools.count(work.places[-1] + 1))
            pairs = zip(contexts, places, strict=False)
            requests = [self._request(work, context, max_new_tokens, call, place) for context, place in pairs]
            with faults.noted():
                drawn = iter(draw([request for request in requests if request]))
            completions = _Completions(next(drawn) if request else _no_room() for request in requests)
            for context, one in zip(contexts, completions, strict=True):
                routes.note(context, one)
                if one.truncated:
                    cut_short.add(hash((*map(int, context), *one.tokens)))
            return completions

        try:
            result = function(work.prompts, sample, self.encoder.tokenizer)
            rows = list(asyncio.run(result) if inspect.iscoroutine(result) else result)
        except InputError:
            raise
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) and threading.current_thread() is threading.main_thread():
                raise  # It may be the user's Ctrl-C.
            return [_failed(prompt, version, "rl.rollout failed", error) for prompt in work.prompts]
        finally:
            faults.raise_any()
        require(
            len(rows) == len(work.prompts),
            f"rl.rollout: it returned {len(rows)} samples. Return one for each of its {len(work.prompts)} prompts.",
        )
        played = []
        for row, prompt in zip(rows, work.prompts, strict=True):
            one = as_sample(row, f"rl.rollout's sample of {prompt.where}")
            if "truncated" not in one:
                one = one.updated(truncated=_ends_in(one, cut_short))
            played.append(Played([routes.added_to(self._fitted(one))], version))
        return played

    async def play_apart(self, function: EpisodeFunction, work: Assignment) -> list[Played]:
        """One call for each, at its own pace."""
        pairs = zip(work.prompts, work.places, strict=True)
        return await asyncio.gather(*(self._play_one(function, work, prompt, place) for prompt, place in pairs))

    @cached_property
    def _slots(self) -> asyncio.Semaphore:
        """Shared by all rollouts. The oldest episode gets the next."""
        return asyncio.Semaphore(self.concurrency)

    async def _play_one(self, function: EpisodeFunction, work: Assignment, prompt: Prompt, place: int) -> Played:
        calls = itertools.count()
        versions = []
        routes = DrawnRoutes()
        faults = _SamplerFaults()

        async def ask(context: Sequence[int], max_new_tokens: int | None) -> Completion:
            request = self._request(work, context, max_new_tokens, next(calls), place)
            versions.append(self.version)
            with faults.noted():
                completion = (await self.sampler.ask([request]))[0] if request else _no_room()
            routes.note(context, completion)
            return completion

        async with self._slots:
            chat = Chat(prompt, self.encoder, self.stop_ids, ask)
            limit = asyncio.timeout(self.timeout_seconds)
            try:
                async with limit:
                    with located(prompt.where):
                        result = await function(chat)
            except InputError:
                raise
            except BaseException as error:  # Ctrl-C reaches only the main thread, so even that is the function's own.
                what = "rl.episode ran past rl.episode_timeout_seconds" if limit.expired() else "rl.episode failed"
                return _failed(prompt, self.version, what, error)
            finally:
                faults.raise_any()
        parts = result if isinstance(result, list | tuple) else [chat if result is None else result]
        require(
            parts and all(isinstance(part, Chat | Mapping) for part in parts),
            f"rl.episode: it returned {brief(result)}. Return nothing, a chat, a sample or a list of these; a reward "
            "goes in chat.reward.",
        )
        rows = [part.as_sample() if isinstance(part, Chat) else part for part in parts]
        samples = [self._fitted(as_sample(row, f"rl.episode's sample of {prompt.where}")) for row in rows]
        return Played([routes.added_to(sample) for sample in samples], min(versions, default=self.version))

    def _request(
        self, work: Assignment, context: Sequence[int], max_new_tokens: int | None, call: int, place: int
    ) -> SamplingRequest | None:
        """None if the context has filled the sequence."""
        if len(context) >= self.seq_length:
            return None
        request = SamplingRequest(
            tokens=[int(token) for token in context],
            max_new_tokens=min(max_new_tokens or self.max_new_tokens, self.seq_length - len(context)),
            **vars(work.distribution),
            stop=self.stop,
            stop_ids=self.stop_ids,
            seed=seed_of(*work.seed, call, place),
            return_routes=self.return_routes,
        )
        check_requests([request], self.vocab_size, None)  # An id outside the vocabulary would kill an SGLang server.
        return request

    def _fitted(self, sample: Sample) -> Sample:
        """What has outgrown `seq_length` is truncated."""
        if sample.length <= self.seq_length:
            return sample
        fields = {}
        for name, values in sample.items():
            is_list = isinstance(values, list) or (isinstance(values, Tensor) and values.ndim > 0)
            is_per_token = is_list and len(values) == sample.length and name != "teacher_prompt_tokens"
            if is_per_token or name == ROUTES:
                fields[name] = values[: self.seq_length]
        return sample.updated(**fields, truncated=True)


class _SamplerFaults:
    """The sampler's own failure ends the run, whatever the user's function or the policy for its errors makes of it."""

    def __init__(self) -> None:
        self._errors: list[Exception] = []

    @contextmanager
    def noted(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._errors.append(error)
            raise

    def raise_any(self) -> None:
        if self._errors:
            raise self._errors[0]


class _Completions(list[Completion]):
    """An async `rl.rollout` may await what `sample` returns, or not."""

    def __await__(self) -> Generator[None, None, list[Completion]]:
        yield
        return self


def _no_room() -> Completion:
    return Completion(tokens=[], logprobs=[], truncated=True)


def _ends_in(sample: Sample, hashes: set[int]) -> bool:
    """Whether one of these sequences is the sample, whole or through the model's last token."""
    tokens = sample["tokens"].tolist()
    end = int(sample.live.nonzero().max()) + 1 if sample.live.any() else len(tokens)
    return hash(tuple(tokens[:end])) in hashes or hash(tuple(tokens)) in hashes


def _failed(prompt: Prompt, version: int, what: str, error: BaseException) -> Played:
    zeros = [0] * len(prompt.tokens)
    sample = as_sample({"tokens": prompt.tokens, "loss_mask": zeros, "sampling_logprobs": zeros}, prompt.where)
    theirs = error.__traceback__.tb_next if error.__traceback__ else None
    lines = traceback.format_exception(type(error), error, theirs)
    return Played([sample], version, f"{prompt.where}: {what}.\n{''.join(lines).rstrip()}")
