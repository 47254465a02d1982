"""A step of `train quickstart` beside one of TRL's GRPOTrainer: same model, prompts and settings, float32, on CPU."""

import importlib.util
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.results import new_parser, positive, table, write
from megatron_rl.config.load import load_config
from megatron_rl.data.generated import generate
from megatron_rl.rewards.builtin import last_number


def our_steps(overrides, run_folder):
    """Each step's seconds and mean reward."""
    subprocess.run([sys.executable, "-m", "megatron_rl", "train", "quickstart", *overrides], check=True)
    records = map(json.loads, (run_folder / "metrics.jsonl").read_text().splitlines())
    return [(record["step_seconds"], record["reward/mean"]) for record in records if "step_seconds" in record]


def trl_settings(config):
    return {
        "use_cpu": True,
        "bf16": False,
        "model_init_kwargs": {"dtype": "float32"},
        # TRL's defaults for these two would cost it time that we don't spend.
        "gradient_checkpointing": False,
        "beta": 0.0,
        "max_steps": config.train_iters,
        "per_device_train_batch_size": config.micro_batch_size,
        "gradient_accumulation_steps": config.global_batch_size // config.micro_batch_size,
        "num_generations": config.rl.group_size,
        "max_completion_length": config.rl.max_new_tokens,
        "temperature": config.rl.temperature,
        "loss_type": "dapo",  # The clipped surrogate, as a mean over the step's tokens.
        "learning_rate": config.lr,
        "lr_scheduler_type": config.lr_decay_style,
        "weight_decay": config.weight_decay,
        "max_grad_norm": config.clip_grad,
        "seed": config.seed,
        "shuffle_dataset": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def trl_steps(config, prompts, run_folder):
    from datasets import Dataset
    from transformers import PrinterCallback, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    seconds = []

    class Clock(TrainerCallback):
        """Between these two calls lie sampling, rewards, backward and the update, as in our `step_seconds`."""

        def on_step_begin(self, *_, **__):
            self.start = time.perf_counter()

        def on_step_end(self, *_, **__):
            seconds.append(time.perf_counter() - self.start)

    def reward(completions, answer, **_):
        return [last_number(turns[-1]["content"], a)["reward"] for turns, a in zip(completions, answer, strict=True)]

    system = [{"role": "system", "content": config.rl.system_prompt}] if config.rl.system_prompt else []
    chats = [row | {"prompt": [*system, {"role": "user", "content": row["prompt"]}]} for row in prompts]
    trainer = GRPOTrainer(
        model=config.hf_model,
        reward_funcs=reward,
        args=GRPOConfig(output_dir=str(run_folder), **trl_settings(config)),
        train_dataset=Dataset.from_list(chats),
        callbacks=[Clock()],
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    return list(zip(seconds, [log["reward"] for log in trainer.state.log_history if "reward" in log], strict=True))


def measure(steps, folder):
    # Shuffled once here, so that both trainers meet the same prompts in the same step.
    rows = generate(load_config("quickstart").config.rl.prompts)
    prompts = [{"prompt": row["prompt"], "answer": row["answer"]} for row in rows.between(0, len(rows))]
    random.Random(0).shuffle(prompts)
    (folder / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in prompts))
    overrides = [f"rl.prompts={folder / 'prompts.jsonl'}", "rl.shuffle=false", "rl.eval_prompts=null"]
    overrides += [f"train_iters={steps}", f"save={folder / 'ours'}"]
    config = load_config("quickstart", overrides).config
    runs = {"megatron_rl": our_steps(overrides, folder / "ours")}
    runs["TRL GRPOTrainer"] = trl_steps(config, prompts, folder / "trl")
    return config, {name: list(zip(*run, strict=True)) for name, run in runs.items()}


def main():
    parser = new_parser(__doc__)
    parser.add_argument("--steps", type=positive, default=20)
    options = parser.parse_args()
    if importlib.util.find_spec("trl") is None:
        print("Skipped: trl is not installed. See benchmarks/requirements.txt.")
        return
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with tempfile.TemporaryDirectory() as folder:
        config, runs = measure(options.steps, Path(folder))
    rows = [
        {"trainer": name, "seconds": seconds, "median_seconds": statistics.median(seconds), "rewards": rewards}
        for name, (seconds, rewards) in runs.items()
    ]
    cells = []
    for row in rows:
        row["over_trl"] = row["median_seconds"] / rows[-1]["median_seconds"]
        early = statistics.median(row["seconds"][:4]) / statistics.median(rows[-1]["seconds"][:4])
        rewards = statistics.mean(row["rewards"][:2]), statistics.mean(row["rewards"][-4:])
        numbers = (row["median_seconds"], row["over_trl"], early, *rewards)
        cells.append([row["trainer"], *(f"{number:.2f}" for number in numbers)])
    write(
        options.out,
        "trl_step",
        {"model": config.hf_model, "trl_settings": trl_settings(config), "rows": rows},
        f"{config.hf_model} in float32; steps: {options.steps}, each of {config.global_batch_size} completions of up "
        f"to {config.rl.max_new_tokens} tokens.",
        table(["", "median step, s", "x TRL", "x TRL, first 4 steps", "reward, first 2", "last 4"], cells),
        "Each trainer samples its own completions. Ours skips backward for a group whose rewards are all equal, so its "
        "time depends on the rewards.",
    )


if __name__ == "__main__":
    main()
