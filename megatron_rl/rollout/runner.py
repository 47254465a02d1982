"""Calls the user's function: `rl.rollout` once for all of a rank's episodes, or `rl.episode` once for each."""

import asyncio
import inspect
import itertools
import threading
from collections.abc import Awaitable, Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from megatron_rl.base.errors import InputError, require
from megatron_rl.data.formats import Prompt, located
from megatron_rl.distributed import event_loop
from megatron_rl.distributed.between_loops import await_on
from megatron_rl.rollout.blocking import BlockingWatch
from megatron_rl.rollout.chat import Chat
from megatron_rl.rollout.distributions import DistributionRecorder
from megatron_rl.rollout.episodes import Episode
from megatron_rl.rollout.history import History
from megatron_rl.rollout.keys import EpisodeKeys, LazyEndpoint
from megatron_rl.rollout.results import fail, is_full_context, samples_of
from megatron_rl.rollout.routed_experts import RouteRecorder
from megatron_rl.rollout.turns import TurnSampler, no_room
from megatron_rl.samplers.interface import Generate, Sampler
from megatron_rl.text.encoder import Encoder
from megatron_rl.text.replies import ReplyParser
from megatron_rl.text.tokenizer import Tokenizer
from megatron_rl.types.requests import as_fields, check_requests, seed_of
from megatron_rl.types.samples import ROUTES, Sample, as_sample
from megatron_rl.types.sampling import Completion, SamplingRequest

Sampling = Callable[..., list[Completion]]
RolloutFunction = Callable[[Sequence[Prompt], Sampling, Tokenizer], Sequence[Mapping[str, object]]]
EpisodeFunction = Callable[[Chat], Awaitable[object]]


def single_turn(prompts: Sequence[Prompt], sample: Sampling, tokenizer: Tokenizer) -> list[dict[str, object]]:
    """Sample one completion for each prompt. This is the default rollout function."""
    completions = sample([prompt.tokens for prompt in prompts])
    return [as_fields(prompt.tokens, one) for prompt, one in zip(prompts, completions, strict=True)]


@dataclass(kw_only=True)
class EpisodeRunner:
    """Fills in episodes' samples by running the user's function against a sampler, within the limits on length."""

    sampler: Sampler
    endpoint: LazyEndpoint
    encoder: Encoder
    stop_ids: tuple[int, ...]
    stop: tuple[str, ...]
    max_new_tokens: int
    seq_length: int
    vocab_size: int
    concurrency: int
    timeout_seconds: float | None
    return_routes: bool = False
    policy_version: int = field(default=-1, init=False)  # of the sampler's weights

    def run_batch(self, function: RolloutFunction, episodes: Sequence[Episode], generate: Generate) -> None:
        """Fill in all the episodes with one call of a rollout function, whose `sample` blocks in `generate`."""
        if not episodes:
            return
        for episode in episodes:
            episode.policy_version = self.policy_version
        calls = itertools.count()
        truncated_hashes: set[int] = set()
        routes, distributions = RouteRecorder(), DistributionRecorder()
        sampler_errors = _SamplerErrors()

        def sample(contexts: Sequence[Sequence[int]], *, max_new_tokens: int | None = None) -> list[Completion]:
            call = next(calls)
            # The function may sample more contexts than it has prompts, and each needs a seed.
            indices = itertools.chain((one.index for one in episodes), itertools.count(episodes[-1].index + 1))
            pairs = zip(contexts, indices, strict=False)
            requests = [self._request(episodes[0], context, max_new_tokens, call, index) for context, index in pairs]
            with sampler_errors.recorded():
                generated = iter(generate([request for request in requests if request]))
            completions = _Completions(next(generated) if request else no_room() for request in requests)
            for context, completion in zip(contexts, completions, strict=True):
                routes.record(context, completion)
                distributions.record(context, completion)
                if completion.truncated:
                    truncated_hashes.add(hash((*map(int, context), *completion.tokens)))
            return completions

        try:
            result = function([episode.prompt for episode in episodes], sample, self.encoder.tokenizer)
            rows = list(asyncio.run(result) if inspect.iscoroutine(result) else result)
        except InputError:
            raise
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) and threading.current_thread() is threading.main_thread():
                raise  # It may be the user's Ctrl-C.
            for episode in episodes:
                fail(episode, "rl.rollout failed", error)
            return
        finally:
            sampler_errors.raise_first()
        require(
            len(rows) == len(episodes),
            f"rl.rollout: it returned {len(rows)} samples. Return one for each of its {len(episodes)} prompts.",
        )
        for row, episode in zip(rows, episodes, strict=True):
            one = as_sample(row, f"rl.rollout's sample of {episode.prompt.where}")
            if "truncated" not in one:
                one = one.updated(truncated=_is_among(one, truncated_hashes))
            episode.samples = [distributions.added_to(routes.added_to(self._truncated(one)))]

    async def run(
        self, function: EpisodeFunction, episodes: Sequence[Episode], when_done: Callable[[Episode], None] | None = None
    ) -> None:
        """Fill in each episode with its own call of an episode function. The calls run concurrently.

        They have an event loop of their own, so that a blocking client in one can't stop the server that it waits for.
        """

        async def run_one(episode: Episode, blocking: BlockingWatch) -> None:
            await self._run_one(function, episode, blocking)
            if when_done:
                when_done(episode)

        async def run_all() -> None:
            blocking = BlockingWatch()
            watching = event_loop.submit(blocking.watch())
            try:
                await asyncio.gather(*(run_one(episode, blocking) for episode in episodes))
            finally:
                watching.cancel()

        await await_on(event_loop.loop("episodes"), run_all())

    def close(self) -> None:
        """Release the endpoint's port, and what the sampler holds."""
        self.endpoint.close()
        self.sampler.close()

    @cached_property
    def _slots(self) -> asyncio.Semaphore:
        """The limit on concurrent episodes, over all rollouts. The oldest waiting episode gets the next free slot."""
        return asyncio.Semaphore(self.concurrency)

    @cached_property
    def _parser(self) -> ReplyParser:
        return ReplyParser(self.encoder.template, self.stop_ids)

    async def _run_one(self, function: EpisodeFunction, episode: Episode, blocking: BlockingWatch) -> None:
        prompt = episode.prompt
        versions = []
        routes, distributions = RouteRecorder(), DistributionRecorder()
        sampler_errors = _SamplerErrors()

        async def generate(context: Sequence[int], limit: int | None, stop: tuple[str, ...], call: int) -> Completion:
            request = self._request(episode, context, limit, call, episode.index, stop)
            versions.append(self.policy_version)
            if request is None:
                return no_room()
            with sampler_errors.recorded():
                (completion,) = await await_on(event_loop.loop(), self.sampler.generate([request]))
            routes.record(context, completion)
            distributions.record(context, completion)
            return completion

        turns = TurnSampler(
            encoder=self.encoder,
            parser=self._parser,
            stop_ids=self.stop_ids,
            generate=generate,
            max_new_tokens=self.max_new_tokens,
            seq_length=self.seq_length,
        )
        keys = EpisodeKeys(self.endpoint)
        chat = Chat(prompt, History(turns, prompt.conversation.options), keys.address_of)
        result = None
        async with self._slots:
            limit = asyncio.timeout(self.timeout_seconds)
            try:
                async with limit:
                    with located(prompt.where), blocking.extending(limit):
                        result = await function(chat)
            except InputError:
                raise
            except BaseException as error:  # Ctrl-C reaches only the main thread, so even that is the function's own.
                # An agent that lets the error for a full context through has only run out of tokens.
                if not (chat.replies and is_full_context(error)):
                    what = "ran past rl.episode_timeout_seconds" if limit.expired() else "failed"
                    episode.policy_version = self.policy_version
                    fail(episode, f"rl.episode {what}", error, keys.redacted)
                    return
            finally:
                await keys.revoke()
                sampler_errors.raise_first()
        samples = [self._truncated(sample) for sample in samples_of(result, chat, turns)]
        episode.samples = [distributions.added_to(routes.added_to(sample)) for sample in samples]
        episode.policy_version = min(versions, default=self.policy_version)
        episode.turn_rewards = [turn.reply.reward for turn in turns.received()]
        episode.malformed_calls = turns.malformed_calls()

    def _request(
        self,
        episode: Episode,
        context: Sequence[int],
        max_new_tokens: int | None,
        call: int,
        index: int,
        stop: tuple[str, ...] = (),
    ) -> SamplingRequest | None:
        """Build a request that is seeded by `call` and `index`, or return None if the context fills the sequence."""
        if len(context) >= self.seq_length:
            return None
        request = SamplingRequest(
            tokens=[int(token) for token in context],
            max_new_tokens=min(max_new_tokens or self.max_new_tokens, self.seq_length - len(context)),
            **vars(episode.distribution),
            stop=self.stop + stop,
            stop_ids=self.stop_ids,
            seed=seed_of(*episode.seed, call, index),
            return_routes=self.return_routes,
        )
        check_requests([request], self.vocab_size, None)  # An id outside the vocabulary would kill an SGLang server.
        return request

    def _truncated(self, sample: Sample) -> Sample:
        """Cut a sample to `seq_length`, and mark it as truncated if it was longer."""
        if sample.length <= self.seq_length:
            return sample
        fields = {}
        for name, values in sample.items():
            is_list = isinstance(values, list) or (isinstance(values, Tensor) and values.ndim > 0)
            is_per_token = is_list and len(values) == sample.length and name != "teacher_prompt_tokens"
            if is_per_token or name == ROUTES:
                fields[name] = values[: self.seq_length]
        if "kept_ids" in sample:
            fields |= sample.kept.take(torch.arange(self.seq_length)).as_fields()
        return sample.updated(**fields, truncated=True)


class _SamplerErrors:
    """Keeps the sampler's errors, which end the run even if the user's function or `on_episode_error` hides them."""

    def __init__(self) -> None:
        self._errors: list[Exception] = []

    @contextmanager
    def recorded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._errors.append(error)
            raise

    def raise_first(self) -> None:
        if self._errors:
            raise self._errors[0]


class _Completions(list[Completion]):
    """A list of completions that an async `rl.rollout` may either await or use directly."""

    def __await__(self) -> Generator[None, None, list[Completion]]:
        yield
        return self


def _is_among(sample: Sample, hashes: set[int]) -> bool:
    """Tell whether `hashes` holds that of a sample's ids, either whole or through the model's last token."""
    tokens = sample["tokens"].tolist()
    end = int(sample.live.nonzero().max()) + 1 if sample.live.any() else len(tokens)
    return hash(tuple(tokens[:end])) in hashes or hash(tuple(tokens)) in hashes
