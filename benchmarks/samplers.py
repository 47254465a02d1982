"""The sharded sampler beside the embedded one, on one rank, with the same requests."""

import random
import statistics
import sys
from functools import partial

import torch

from benchmarks.engines import seconds_of
from benchmarks.results import new_parser, positive, table, write
from megatron_rl import Engine, SamplingRequest
from megatron_rl.models.spec import read_model_spec
from megatron_rl.samplers.embedded import EmbeddedSampler

GROUP = 8


def requests(lengths, prompt, vocab):
    prompts = [random.Random(number // GROUP).choices(range(vocab), k=prompt) for number in range(len(lengths))]
    pairs = enumerate(zip(prompts, lengths, strict=True))
    return [SamplingRequest(tokens=ids, max_new_tokens=length, stop_ids=(), seed=n) for n, (ids, length) in pairs]


def measure(options):
    on_gpu = torch.cuda.is_available()
    engine = Engine(options.model, bf16=on_gpu)
    dtype = torch.bfloat16 if on_gpu else torch.float32
    embedded = EmbeddedSampler(read_model_spec(options.model), dtype, engine.vocab_size, options.batch_size)
    embedded.update_weights(engine)
    samplers = {"sharded": partial(engine.decode, batch_size=options.batch_size), "embedded": embedded.decode}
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
        ratio = statistics.median(seconds["embedded"]) / statistics.median(seconds["sharded"])
        rows.append({"case": title, "seconds": seconds, "speed_up": ratio, "same": same})
    return rows


def main():
    parser = new_parser(__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    defaults = {"batch_size": 16, "prompt": 64, "longest": 40, "repeats": 3}
    for name, default in defaults.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=positive, default=default)
    options = parser.parse_args()
    rows = measure(options)
    write(
        options.out,
        "samplers",
        {"settings": {name: getattr(options, name) for name in ("model", *defaults)}, "rows": rows},
        f"{options.model}; batches of {options.batch_size}, in groups of {GROUP} with prompts of {options.prompt}.",
        table(
            ["", "sharded is x as fast", "equal completions"],
            [[row["case"], f"{row['speed_up']:.2f}", f"{row['same']:.0%}"] for row in rows],
        ),
    )
    if not torch.cuda.is_available() and any(row["same"] < 0.8 for row in rows):  # bf16 rounds draws apart.
        sys.exit("The samplers disagree.")


if __name__ == "__main__":
    main()
