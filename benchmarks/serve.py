"""A training step and concurrent sampling calls through the Tinker SDK, against the same work on an Engine."""

import json
import os
import re
import secrets
import statistics
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import tinker
import torch

from benchmarks.engines import VOCAB, seconds_of, small_llama
from benchmarks.results import new_parser, positive, table, write
from megatron_rl import Engine
from megatron_rl.distributed import launch

RANK, DATUMS, LENGTH, CALLS, PROMPT, NEW_TOKENS = 32, 16, 256, 64, 32, 64
TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj", "lm_head"]


@contextmanager
def served(arguments, folder):
    """Run `megatron-rl serve` on one rank, and yield a client of it."""
    (folder / "serve.yaml").write_text(json.dumps(arguments | {"serve": {"model_name": "small"}, "save": str(folder)}))
    key = f"tml-{secrets.token_hex(16)}"
    command = [sys.executable, "-m", "megatron_rl", "serve", str(folder / "serve.yaml"), "--port", "0", "--nproc", "1"]
    environment = os.environ | {"TINKER_API_KEY": key, "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = next(found[1] for line in server.stdout if (found := re.search(r" at (http\S+)\. ", line)))
            yield tinker.ServiceClient(base_url=url, api_key=key)
        finally:
            server.terminate()


def datum_of(tokens):
    """The first quarter is a prompt, which has no weight."""
    inputs = {"target_tokens": tokens[1:], "weights": (torch.arange(LENGTH) >= LENGTH // 4).float()}
    return tinker.Datum(tinker.ModelInput.from_ints(tokens[:-1].tolist()), inputs)


def measure(hidden, repeats, folder):
    """Time the Engine and the server in turns, after one round that warms both up."""
    arguments = small_llama(hidden, 4) | {"micro_batch_size": 4, "untie_embeddings_and_output_weights": True}
    engine = Engine(lora={"rank": RANK, "alpha": 32, "targets": TARGETS}, **arguments)
    torch.manual_seed(0)
    data = [datum_of(tokens) for tokens in torch.randint(VOCAB, (DATUMS, LENGTH + 1))]
    prompts, adam = torch.randint(VOCAB, (CALLS, PROMPT)).tolist(), tinker.AdamParams()

    def step_on_engine():
        engine.forward_backward(data, "cross_entropy", return_logprobs=True)
        engine.optim_step(adam)

    with served(arguments | {"seq_length": LENGTH}, folder) as service:
        trainer = service.create_lora_training_client("small", rank=RANK)
        sampler = trainer.save_weights_and_get_sampling_client()

        def step_through_sdk():
            for future in (trainer.forward_backward(data, "cross_entropy"), trainer.optim_step(adam)):
                future.result()

        def sample_through_sdk():
            settings = tinker.SamplingParams(max_tokens=NEW_TOKENS, stop=[])
            futures = [sampler.sample(tinker.ModelInput.from_ints(prompt), 1, settings) for prompt in prompts]
            assert all(len(future.result().sequences[0].tokens) == NEW_TOKENS for future in futures)

        pairs = {
            f"A step on {DATUMS} x {LENGTH} tokens": (step_on_engine, step_through_sdk),
            f"{CALLS} completions of {NEW_TOKENS} tokens": (
                lambda: engine.sample(prompts, max_new_tokens=NEW_TOKENS, stop_ids=[]),
                sample_through_sdk,
            ),
        }
        rows = []
        for name, ways in pairs.items():
            rounds = [[seconds_of(way)[0] for way in ways] for _ in range(1 + repeats)][1:]
            alone, through_sdk = map(statistics.median, zip(*rounds, strict=True))
            ratio = statistics.median(second / first for first, second in rounds)
            rows.append({"work": name, "engine": alone, "sdk": through_sdk, "ratio": ratio})
    (folder / "found.json").write_text(json.dumps(rows))


def main():
    parser = new_parser(__doc__)
    parser.add_argument("--hidden", type=positive, default=384)
    parser.add_argument("--repeats", type=positive, default=3)
    options = parser.parse_args()
    launch.quiet()
    os.environ["TINKER_TELEMETRY"] = "0"
    with tempfile.TemporaryDirectory() as folder:
        assert not launch.run(measure, (options.hidden, options.repeats, Path(folder)), 1, 10, 1)
        found = json.loads((Path(folder) / "found.json").read_text())
    rows = [[row["work"], f"{row['engine']:.2f}", f"{row['sdk']:.2f}", f"{row['ratio']:.2f}x"] for row in found]
    title = "Seconds on one rank, with an adapter on every linear layer."
    write(options.out, "serve", {"rows": found}, title, table(["work", "Engine", "SDK", "ratio"], rows))


if __name__ == "__main__":
    main()
