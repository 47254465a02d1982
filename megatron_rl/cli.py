"""Arguments in, exit code out: 0 for success, 2 for a mistake in the input, 1 for anything else."""

import argparse
import math
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from megatron_rl import __version__
from megatron_rl.errors import InputError

_WITH_CONFIG = {
    "train": "train, or resume the run in the config's `save` folder",
    "check": "validate a config and print its plan; start nothing",
    "eval": "evaluate the config's model, or a checkpoint, on the held-out sets",
    "show": "print the first rows as the model gets them; load no weights",
    "verify": "compare this layout's gradients with an unsharded reference",
    "score": "write rl.samples again with the teacher's top-k, for offline distillation",
}
_FLAGS = "Megatron's own flags may follow a `--`. The config's keys win over them."


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 up, got '{text}'")
    return int(text)


def _gibibytes(text: str) -> float:
    try:
        size = float(text)
    except ValueError:
        size = math.nan
    if not 0 < size < math.inf:
        raise argparse.ArgumentTypeError(f"expected a number of GiB above 0, such as 80; got '{text}'")
    return size


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="megatron-rl", description="RL and distillation for Megatron.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, description in _WITH_CONFIG.items():
        command = commands.add_parser(name, help=description, description=description, epilog=_FLAGS)
        command.add_argument("config", help="a file, or the name of a shipped config such as quickstart or tiny")
        if name == "score":
            command.add_argument("out", type=Path, help="the JSONL file to write")
        command.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="such as rl.temperature=0.7")
        if name == "check":
            fits = "say whether the run fits GPUs of this size (default: this machine's GPUs)"
            command.add_argument("--gpu-memory", type=_gibibytes, metavar="GIB", help=fits)
        if name == "eval":
            command.add_argument("--checkpoint", type=Path, help="a run's folder, or one iter_N in it")
            command.add_argument("--json", action="store_true", help="print every metric, as a line of eval.jsonl")
        if name == "show":
            command.add_argument("--rows", type=_count, default=3, help="how many (default: 3)")
            command.add_argument("--json", action="store_true", help="print only lines of tokens, and loss_mask")
        command.add_argument("--nproc", type=_count, help="ranks (default: every GPU, or the fewest the layout needs)")
    command = commands.add_parser("export", help="write a run's newest checkpoint as a Hugging Face folder")
    command.add_argument("run_dir", type=Path)
    command.add_argument("out_dir", type=Path)
    command.add_argument("--adapter", action="store_true", help="write a LoRA run's adapters alone, as a PEFT folder")
    words = list(sys.argv[1:] if argv is None else argv)
    end = words.index("--") if "--" in words else len(words)
    arguments, rest = parser.parse_known_args(words[:end])
    if rest and (arguments.command == "export" or any(word.startswith("-") for word in rest)):
        parser.error(
            f"unrecognized arguments: {' '.join(rest)}. Write config keys as key=value, and Megatron's flags after --."
        )
    arguments.overrides = [*getattr(arguments, "overrides", []), *rest, *words[end:]]  # `rest` follows --nproc.
    return arguments


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parse(argv)
    try:
        return _run(arguments)
    except (InputError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def _run(arguments: argparse.Namespace) -> int:
    if arguments.command == "export":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # The whole model may fit no single GPU.
    if arguments.command == "verify":
        os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # TF32's rounding would pass for a mismatch.
    # Imported here, so that --help answers at once and the libraries' warnings can be turned off first.
    import torch

    from megatron_rl.training import launch

    launch.quiet()
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # OpenMP's threads don't survive a fork, so none may start before the ranks do.

    import transformers

    from megatron_rl.commands import check, evaluate, export, score, show, train, verify
    from megatron_rl.models import layout
    from megatron_rl.training.job import Job
    from megatron_rl.training.run_folder import as_it_began

    transformers.utils.logging.disable_progress_bar()
    if arguments.command == "export":
        return launch.run(export.export, (arguments.run_dir, arguments.out_dir, arguments.adapter), 1, 10, threads)
    job = Job(arguments.config, arguments.overrides, reads_weights=arguments.command != "show")
    if arguments.command == "show":
        with job.blame():
            show.show(job, arguments.rows, arguments.json)
        return 0
    if arguments.command in ("check", "train"):
        job = as_it_began(job)
    if job.config.tensor_model_parallel_size > 1:
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")  # Megatron overlaps TP's collectives only then.
    size = launch.world_size(arguments.nproc, layout.fewest_ranks(job.config))
    limits = (size, job.config.distributed_timeout_minutes, threads)
    with job.blame():
        layout.data_parallel_size(job.config, size)
        if arguments.command == "check":
            print(check.check(job, size))
            return 0
        if arguments.command == "verify":
            return launch.run(verify.verify_command, (job,), *limits)
        if arguments.command == "eval":
            checkpoint = evaluate.check_evaluation(job, arguments.checkpoint)
            return launch.run(evaluate.evaluate, (job, checkpoint, arguments.json), *limits)
        if arguments.command == "score":
            score.check_score(job, arguments.out)
            return launch.run(score.score, (job, arguments.out), *limits)
    return train.train(job, *limits)
