"""Engine.forward_backward with and without shared prefixes: groups, a multi-turn tree, and nothing to share.

With --pattern, such as G-G-G-*- or M-M-M-*-, the model is a hybrid one with that hybrid_layer_pattern. With --cases 1,
only the group is timed.
"""

import statistics
import sys

import torch

from benchmarks.engines import OBJECTIVE, TOLERANCE, VOCAB, peak_bytes, small_llama, timed
from benchmarks.results import new_parser, positive, relative_error, table, write
from megatron_rl import Engine

GROUP = 8


def cases(prompt, response):
    generator = torch.Generator().manual_seed(0)

    def turn(length, trained):
        return torch.randint(VOCAB, (length,), generator=generator), torch.full((length,), float(trained))

    def sample(*turns):
        return {"tokens": torch.cat([ids for ids, _ in turns]), "loss_mask": torch.cat([mask for _, mask in turns])}

    question = turn(prompt, False)
    paths = [[turn(prompt // 2, False)]]
    for _ in range(3):  # Each turn has two replies, and each reply a tool's result.
        paths = [[*path, turn(response, True), turn(response // 2, False)] for path in paths for _ in range(2)]
    return {
        f"a group of {GROUP}": [sample(question, turn(response, True)) for _ in range(GROUP)],
        "a tree of three turns": [sample(*path) for path in paths],
        "nothing to share": [sample(turn(prompt, False), turn(response, True)) for _ in range(GROUP)],
    }


def peak_and_counts(engine, samples):
    """The most bytes that torch's allocator holds beyond the start, and the metrics."""
    peak, metrics = peak_bytes(lambda: engine.forward_backward(samples, OBJECTIVE))
    engine.optim_step()
    return peak, metrics


def hybrid(pattern, hidden):
    """The recurrent layers have the proportions of Qwen3.5's and Nemotron-H's."""
    keys, channels = max(1, hidden // 256), min(128, hidden)
    arguments = {"hybrid_layer_pattern": pattern, "num_layers": len(pattern)}
    arguments |= {"linear_num_key_heads": keys, "linear_num_value_heads": 2 * keys}
    arguments |= {"linear_key_head_dim": channels, "linear_value_head_dim": channels}
    return arguments | {"mamba_num_groups": 1, "mamba_state_dim": channels, "mamba_head_dim": channels // 2}


def measure(options):
    model = small_llama(options.hidden, options.layers) | {"micro_batch_size": GROUP}
    if options.pattern:
        model |= hybrid(options.pattern, options.hidden)
    engines = {shared: Engine(**model, share_prefixes=shared) for shared in (True, False)}
    rows = []
    for title, samples in list(cases(options.prompt, options.response).items())[: options.cases]:
        peaks = {shared: peak_and_counts(engine, samples) for shared, engine in engines.items()}
        seconds, gradients = {True: [], False: []}, {}
        for repeat in range(options.repeats):
            for shared in (repeat % 2 == 0, repeat % 2 == 1):
                taken, gradients[shared] = timed(engines[shared], samples)
                seconds[shared].append(taken)
        row = {"case": title, "token_ratio": peaks[True][1]["tokens/given"] / peaks[True][1]["tokens/computed"]}
        row["speed_up"] = statistics.median(a / b for a, b in zip(seconds[False], seconds[True], strict=True))
        row |= {"peak_mib": peaks[True][0] / 2**20, "unshared_peak_mib": peaks[False][0] / 2**20}
        row |= {"error": relative_error(gradients[True], gradients[False])}
        rows.append(row | {"seconds": seconds[True], "unshared_seconds": seconds[False]})
    return rows


def main():
    parser = new_parser(__doc__)
    defaults = {"prompt": 896, "response": 128, "hidden": 512, "layers": 2, "repeats": 5, "cases": 3}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=positive, default=default)
    parser.add_argument("--pattern", help="a hybrid_layer_pattern, in place of --layers")
    options = parser.parse_args()
    rows = measure(options)
    forms = {"case": "", "token_ratio": ".2f", "speed_up": ".2f", "peak_mib": ".0f", "unshared_peak_mib": ".0f"}
    cells = [[format(row[name], form) for name, form in (forms | {"error": ".0e"}).items()] for row in rows]
    write(
        options.out,
        "prefixes",
        {"settings": {name: getattr(options, name) for name in [*defaults, "pattern"]}, "rows": rows},
        f"Prompts of {options.prompt} and responses of {options.response} tokens; {options.pattern or options.layers} "
        f"layers of hidden {options.hidden}.",
        table(["", "x fewer tokens", "x as fast", "peak, MiB", "unshared", "gradient's relative error"], cells),
    )
    if any(row["error"] > TOLERANCE for row in rows):
        sys.exit("The gradients disagree.")


if __name__ == "__main__":
    main()
