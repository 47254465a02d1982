"""A config with its model description and its data, all checked before any rank starts or any file is written."""

import hashlib
import importlib.util
import math
from array import array
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from megatron_rl.config.load import Loaded, load_config
from megatron_rl.data.datasets import Dataset, Prompt, read_prompt, read_sample
from megatron_rl.data.text import Encoder
from megatron_rl.errors import require
from megatron_rl.models import layout
from megatron_rl.models.architecture import find_architecture
from megatron_rl.models.checkpoint import find_checkpoint
from megatron_rl.models.teachers import fit_teacher
from megatron_rl.models.tokenizer import load_tokenizer
from megatron_rl.models.weights import weight_files
from megatron_rl.objectives.advantages import by_group, is_by_group
from megatron_rl.options import convert
from megatron_rl.samples import Sample, check_ids


class Job:
    """All that a command knows before it builds a model."""

    def __init__(self, name: str, overrides: Sequence[str] = ()) -> None:
        self.name = name
        self.overrides = tuple(overrides)
        self.loaded: Loaded = load_config(name, overrides)
        self.config = self.loaded.config
        self.rl = self.config.rl
        self.blame = self.loaded.origins.blame
        with self.blame():
            self.architecture = find_architecture(self.config)
            layout.check_layout(self.config, self.architecture.shape)
            self.teacher_architecture, self.vocab_size = fit_teacher(self.config, self.architecture, self.rl.teacher)
            self.seq_length: int = self.config.seq_length or self.architecture.shape.max_position_embeddings
            require(
                self.rl.prompts is None or self.rl.max_new_tokens < self.seq_length,
                f"rl.max_new_tokens: {self.rl.max_new_tokens} leaves a prompt no room in seq_length, "
                f"{self.seq_length}. Lower it.",
            )

    def __reduce__(self) -> tuple[object, ...]:
        return Job, (self.name, self.overrides)  # A spawned rank reads the files again.

    def check_machine(self) -> None:
        """What only the machine that trains needs to have."""
        layout.check_attention(self.config, packing=self.rl.packing)
        for key, package in (("tensorboard_dir", "tensorboard"), ("wandb_project", "wandb")):
            missing = getattr(self.config, key) and importlib.util.find_spec(package) is None
            require(not missing, f"{key}: this needs its package. Run `pip install {package}`, or set it to null.")
        if self.config.load is not None:
            find_checkpoint(self.config.load, "load")
        elif self.config.hf_model is not None:
            weight_files(self.config.hf_model)

    @cached_property
    def encoder(self) -> Encoder:
        tokenizer = load_tokenizer(self.config)
        return Encoder(tokenizer, self.rl.system_prompt, self.rl.chat_template)

    @cached_property
    def data(self) -> dict[str, Any]:
        """Each data file that is set, by its key."""
        readers: dict[str, Callable[[str], object]] = {
            "prompts": self._prompts,
            "eval_prompts": self._prompts,
            "samples": self.samples,
            "eval_samples": self.samples,
        }
        return {key: read(getattr(self.rl, key)) for key, read in readers.items() if getattr(self.rl, key) is not None}

    def _prompts(self, source: str) -> Dataset[Prompt]:
        rl, encoder = self.rl, self.encoder

        def inspect(prompt: Prompt) -> None:
            require(
                max(prompt.tokens, default=self.vocab_size) < self.vocab_size,
                "its ids don't fit the model. Check the tokenizer.",
            )
            for reward in rl.reward_functions:
                reward.check(prompt)

        return Dataset(
            source,
            lambda row, where: read_prompt(row, where, rl, encoder),
            lambda prompt: len(prompt.tokens) + rl.max_new_tokens,
            inspect,
            limit=self.seq_length,
            overlong=rl.overlong or "skip",
        )

    def samples(self, source: str, *, to_train: bool = True) -> Dataset[Sample]:
        """A group may lie anywhere in the file, so its advantages are worked out here, over all of it."""
        rl, objective = self.rl, self.rl.objective
        with_advantages = objective.inputs(rl.models, given={"advantages"})
        rewards, groups, indices = array("d"), array("q"), array("q")
        seen = 0

        def inspect(sample: Sample) -> None:
            nonlocal seen
            check_ids(sample, self.vocab_size)
            read = {"sampling_logprobs", "old_logprobs", "rollout_is_weights"}
            if to_train:
                inputs = with_advantages if "advantages" in sample else rl.inputs
                inputs.check(sample)
                read |= {*inputs.needs, *inputs.estimator_needs}
                if (
                    inputs.estimator
                    and is_by_group(inputs.estimator)
                    and sample.keys() >= inputs.estimator_needs.keys()
                ):
                    rewards.append(float(sample["reward"]))
                    groups.append(int.from_bytes(hashlib.sha256(str(sample["group"]).encode()).digest()[:7]))
                    indices.append(seen)
            for name in sample.keys() & read:
                _check_values(sample, name, rl.temperature)
            seen += 1

        dataset = Dataset(
            source,
            lambda row, where: read_sample(row, where, rl, lambda: self.encoder),
            lambda sample: sample.length,
            inspect,
            limit=self.seq_length,
            overlong=rl.overlong or "stop",
        )
        if indices:
            advantages = by_group(objective.advantage, rewards, groups, lambda member: dataset[indices[member]].where)
            dataset.amend("advantages", indices, advantages)
        return dataset


def _check_values(sample: Sample, name: str, temperature: float) -> None:
    if name == "group" or sample.ignores(name):
        return
    values = sample.at_loss_tokens(name)
    if name.endswith("_logprobs") and len(values) > 1:
        is_negated = (values >= 0).all() and values.max() > 0.01
        require(not is_negated, f"{name} is positive throughout, but log-probs are at most 0. Check its sign.")
    if name.startswith("teacher_"):
        stored = convert(float, sample.get("teacher_temperature", temperature), "teacher_temperature")
        require(
            math.isclose(stored, temperature),
            f"the teacher scored it at temperature {stored}, but rl.temperature is {temperature}. Make them equal.",
        )
