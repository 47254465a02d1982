"""The sharded sampler on one rank: beside the embedded one, over an agent's turns, and its memory."""

import itertools
import random
import statistics
import sys
from functools import partial

import torch

from benchmarks.engines import VOCAB, peak_bytes, seconds_of, small_llama
from benchmarks.results import new_parser, positive, table, write
from megatron_rl import Engine, SamplingRequest
from megatron_rl.distributed import event_loop, ranks
from megatron_rl.models.spec import read_model_spec
from megatron_rl.samplers.embedded import EmbeddedSampler
from megatron_rl.samplers.sharded import ShardedSampler

GROUP = 8
TURN_TOKENS, TOOL_TOKENS = 8, 24
LONG_LIMIT = 16384


def requests(lengths, prompt, vocab):
    prompts = [random.Random(number // GROUP).choices(range(vocab), k=prompt) for number in range(len(lengths))]
    pairs = enumerate(zip(prompts, lengths, strict=True))
    return [SamplingRequest(tokens=ids, max_new_tokens=length, stop_ids=(), seed=n) for n, (ids, length) in pairs]


def largest_gap(first, second):
    """Between two completions' log-probs, up to where rounding makes them draw different tokens."""
    columns = zip(first.tokens, second.tokens, first.logprobs, second.logprobs, strict=True)
    common = itertools.takewhile(lambda column: column[0] == column[1], columns)
    return max((abs(one - other) for _, _, one, other in common), default=0.0)


def measure(options):
    on_gpu = torch.cuda.is_available()
    engine = Engine(options.model, bf16=on_gpu)
    dtype = torch.bfloat16 if on_gpu else torch.float32
    embedded = EmbeddedSampler(read_model_spec(options.model), dtype, engine.vocab_size, options.batch_size)
    embedded.update_weights(engine)
    samplers = {"sharded": partial(engine.decode, batch_size=options.batch_size), "embedded": embedded.decode}
    for sample in samplers.values():  # The first call sets things up.
        sample(requests([1], 1, engine.vocab_size))
    generator = random.Random(0)
    spread = [round(options.longest / 10 ** generator.random()) for _ in range(3 * options.batch_size)]
    cases = {"one batch of equal lengths": [options.longest // 2] * options.batch_size}
    cases["three batches, with lengths that vary tenfold"] = spread
    rows = []
    for title, lengths in cases.items():
        asked = requests(lengths, options.prompt, engine.vocab_size)
        seconds, drawn = {name: [] for name in samplers}, {}
        for _ in range(options.repeats):
            for name, sample in samplers.items():
                taken, drawn[name] = seconds_of(partial(sample, asked))
                seconds[name].append(taken)
        same = statistics.fmean(a.tokens == b.tokens for a, b in zip(*drawn.values(), strict=True))
        gap = max(itertools.starmap(largest_gap, zip(*drawn.values(), strict=True)))
        ratio = statistics.median(seconds["embedded"]) / statistics.median(seconds["sharded"])
        rows.append({"case": title, "seconds": seconds, "speed_up": ratio, "same": same, "gap": gap})
    return rows


def seconds_of_turns(engine, counts, repeats):
    """For each count of turns, the time of an episode that goes through the sampler as a run's does."""
    sampler = ShardedSampler(1, ranks.Replica())
    sampler.update_weights(engine)

    async def episode(turns):
        generator, tokens = random.Random(0), []
        for seed in range(turns):
            tokens = tokens + generator.choices(range(VOCAB), k=TOOL_TOKENS)
            request = SamplingRequest(tokens=tokens, max_new_tokens=TURN_TOKENS, stop_ids=(), seed=seed)
            tokens = tokens + (await sampler.generate([request]))[0].tokens

    def seconds(turns):
        return seconds_of(lambda: sampler.run_until(event_loop.submit(episode(turns))))[0]

    seconds(1)
    rounds = [[seconds(turns) for turns in counts] for _ in range(repeats)]
    return {turns: statistics.median(times) for turns, *times in zip(counts, *rounds, strict=True)}


def bytes_of_short_answers(engine):
    """The peak of the same answers, under a long limit and under the least that they fit."""
    prompts = [random.Random(seed).choices(range(VOCAB), k=64) for seed in range(2)]
    sample = partial(engine.sample, prompts, num_samples=GROUP, stop_ids=range(VOCAB // 8), seed=0)
    longest = max(sum(one["loss_mask"]) for one in sample(max_new_tokens=LONG_LIMIT))
    return {limit: peak_bytes(partial(sample, max_new_tokens=limit))[0] for limit in (longest, LONG_LIMIT)}


def main():
    parser = new_parser(__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    defaults = {"batch_size": 16, "prompt": 64, "longest": 40, "turns": 10, "hidden": 576, "repeats": 3}
    for name, default in defaults.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=positive, default=default)
    options = parser.parse_args()
    rows = measure(options)
    heads = {"num_attention_heads": 9, "num_query_groups": 3, "kv_channels": 64}  # SmolLM2-135M's
    small = Engine(**small_llama(options.hidden, 4) | heads | {"group_query_attention": True})
    turns = seconds_of_turns(small, (options.turns, 10 * options.turns), options.repeats)
    peaks = bytes_of_short_answers(small)
    few, many = turns.values()
    settings = {name: getattr(options, name) for name in ("model", *defaults)}
    write(
        options.out,
        "samplers",
        {"settings": settings, "rows": rows, "seconds_by_turns": turns, "peak_bytes_by_limit": peaks},
        f"{options.model}; batches of {options.batch_size}, in groups of {GROUP} with prompts of {options.prompt}.",
        table(
            ["", "sharded is x as fast", "equal completions"],
            [[row["case"], f"{row['speed_up']:.2f}", f"{row['same']:.0%}"] for row in rows],
        ),
        f"{10 * options.turns} turns take {many / few:.1f} times as long as {options.turns}, which take {few:.2f} s.",
        table(["max_new_tokens", "peak MiB"], [[limit, f"{peak / 2**20:.2f}"] for limit, peak in peaks.items()]),
    )
    # bf16 rounds draws apart.
    if not torch.cuda.is_available() and any(row["same"] < 0.8 or row["gap"] > 1e-3 for row in rows):
        sys.exit("The samplers disagree.")


if __name__ == "__main__":
    main()
