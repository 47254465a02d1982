"""Episodes against a model that says what the test wants, with no ranks and no weights."""

import asyncio
import functools
import random

from megatron_rl.data.formats import Prompt
from megatron_rl.distributed import event_loop
from megatron_rl.rollout.chat import Chat
from megatron_rl.rollout.episodes import Episode
from megatron_rl.rollout.history import History
from megatron_rl.rollout.keys import LazyEndpoint
from megatron_rl.rollout.runner import EpisodeRunner
from megatron_rl.rollout.turns import TurnSampler
from megatron_rl.server.endpoint import HTTPEndpoint
from megatron_rl.text.conversation import Conversation
from megatron_rl.text.replies import ReplyParser
from megatron_rl.types.sampling import Completion, Distribution
from support import chats


def new_chat(prompt, encoder, ask, stop_ids=None):
    """A chat without an endpoint, whose turns come from `await ask(context, max_new_tokens)`."""
    stop_ids = encoder.template.stop_ids if stop_ids is None else stop_ids
    turns = TurnSampler(
        encoder=encoder,
        parser=ReplyParser(encoder.template, stop_ids),
        stop_ids=stop_ids,
        generate=lambda context, max_new_tokens, stop, seed: ask(context, max_new_tokens),
        max_new_tokens=10**6,
        seq_length=10**6,
    )
    return Chat(prompt, History(turns, prompt.conversation.options), None)


class Scripted:
    """A sampler that says each of `said` in turn, or what one function makes of the request.

    It spells a character at a time, as the tokenizer itself never would. It waits while `is_open` is false.
    """

    def __init__(self, *said, name="qwen3"):
        self.encoder = chats.encoder(name)
        self.decode = self.encoder.tokenizer.decode
        self.say = said[0] if said and callable(said[0]) else lambda request: said[len(self.requests) - 1]
        self.requests, self.sampled, self.cancelled = [], [], 0
        self.is_open = True

    async def generate(self, requests):
        (request,) = requests
        self.requests.append(request)
        text, tokenizer = self.say(request), self.encoder.tokenizer
        try:
            while not self.is_open:
                await asyncio.sleep(0.002)
        except asyncio.CancelledError:
            self.cancelled += 1
            raise
        whole = tokenizer.encode(text)
        pieces = [[one] if one in tokenizer.added_tokens_decoder else self._spelt(one) for one in whole]
        turn_end = self.encoder.template.turn_end
        tokens = []
        for token in [*(one for piece in pieces for one in piece), *tokenizer.encode(turn_end.reply)]:
            tokens.append(token)
            is_stopped = request.is_stopped(tokens, tokenizer)
            if is_stopped or len(tokens) == request.max_new_tokens:
                break
        self.sampled.append(tokens)
        logprobs = [-random.Random(request.seed).randrange(1, 64) / 8] * len(tokens)
        return [Completion(tokens=tokens, logprobs=logprobs, truncated=not is_stopped)]

    def _spelt(self, token):
        tokenizer = self.encoder.tokenizer
        return tokenizer.convert_tokens_to_ids(list(tokenizer.convert_ids_to_tokens(token)))

    def close(self):
        pass

    def run(self, function, count=1, host="127.0.0.1", **settings):
        """Run `count` episodes of a function, as a run's rank does, and return them."""
        defaults = {"stop": (), "max_new_tokens": 400, "seq_length": 4000, "timeout_seconds": 60}
        runner = EpisodeRunner(
            sampler=self,
            endpoint=LazyEndpoint(functools.partial(HTTPEndpoint, host)),
            encoder=self.encoder,
            stop_ids=tuple(self.encoder.template.stop_ids),
            vocab_size=len(self.encoder.tokenizer),
            concurrency=count,
            **defaults | settings,
        )
        episodes = []
        for index in range(count):
            prompt = Prompt(Conversation("Q"), self.encoder.prompt(Conversation("Q")), {"row": index}, None, "row 1")
            episodes.append(Episode(prompt=prompt, index=index, seed=(1,), distribution=Distribution(temperature=0.7)))
        try:
            event_loop.run(runner.run(function, episodes))
        finally:
            runner.close()
        return episodes

    def samples(self, function, **settings):
        """Run one episode, and check that each trained reply has the ids that were sampled, after its context."""
        (episode,) = self.run(function, **settings)
        assert episode.failure is None, episode.failure
        for sample in episode.samples:
            tokens, numbers = sample["tokens"].tolist(), sample["token_turns"]
            for number in {number for number, is_live in zip(numbers, sample.live, strict=True) if is_live}:
                places = [i for i, is_live in enumerate(sample.live) if is_live and numbers[i] == number]
                assert tokens[: places[0]] in [request.tokens for request in self.requests]
                assert tokens[places[0] : places[-1] + 1] in self.sampled
        return episode.samples

    def trained(self, function, **settings):
        """Run one episode, and return each sample's trained stretches, as text without end tokens."""
        end = self.encoder.template.turn_end.reply
        found = [
            chats.runs(self.encoder.tokenizer, sample["tokens"].tolist(), sample.live.tolist())
            for sample in self.samples(function, **settings)
        ]
        return [[text.removesuffix(end) for text in texts] for texts in found]
