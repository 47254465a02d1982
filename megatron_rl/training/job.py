"""A config with its model description and its data, all checked before any rank starts or any file is written."""

import importlib.util
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, TypeVar

from megatron_rl.base.errors import InputError, MissingHereError, require
from megatron_rl.base.options import convert
from megatron_rl.config.load import Kept, Loaded, load_config
from megatron_rl.config.schema import Config
from megatron_rl.data.datasets import Dataset
from megatron_rl.data.formats import Format, Prompt, PromptFormat, SampleFormat
from megatron_rl.data.index import Index, make_index
from megatron_rl.data.preferences import unpaired
from megatron_rl.learner.builder import check_weights
from megatron_rl.learner.lora.plan import plan_lora
from megatron_rl.learner.teachers import fit_teachers, frozen_teachers, teacher_key
from megatron_rl.models import parallelism
from megatron_rl.models.abilities import abilities_of_shape, abilities_of_spec
from megatron_rl.models.build import own_spec
from megatron_rl.models.megatron_config import transformer_config
from megatron_rl.models.replay import check_replay
from megatron_rl.models.spec import ModelSpec, find_model_spec
from megatron_rl.objectives.advantages import by_group, is_by_group
from megatron_rl.samplers.remote import SERVERS
from megatron_rl.schedule.teacher import check_teacher
from megatron_rl.text.encoder import Encoder
from megatron_rl.text.tokenizer import load_tokenizer
from megatron_rl.types.samples import ROUTES, Sample, check_ids
from megatron_rl.weights.checkpoint import find_checkpoint

T = TypeVar("T")


class Job:
    """All that a command knows before it builds a model."""

    def __init__(
        self, name: str, overrides: Sequence[str] = (), *, reads_weights: bool = True, kept: Kept | None = None
    ) -> None:
        self.started = time.monotonic()
        self.name = name
        self.overrides = tuple(overrides)
        self.kept = kept
        self.reads_weights = reads_weights  # If not, none are downloaded. Those on this machine are still checked.
        self.loaded: Loaded = load_config(name, overrides, kept)
        self.config = self.loaded.config
        self.rl = self.config.rl
        self._indexes: dict[str, Index] = {}
        self._datasets: dict[str, Dataset[Any]] = {}
        self.errors_name_their_file = self.loaded.origins.errors_name_their_file
        with self.errors_name_their_file():
            self.architecture = find_model_spec(
                self.config, reads_weights=reads_weights, has_provider=self.rl.model_provider is not None
            )
            shape = self.architecture.shape
            self.config = _with_default_correction(parallelism.with_required_settings(self.config, shape))
            self.rl = self.config.rl
            parallelism.check_layout(self.config, shape)
            self.lora, self.architecture = plan_lora(self.rl.lora, self.config, self.architecture)
            split = parallelism.split(self.config, shape)
            megatrons = transformer_config(self.config, self.architecture, split, use_transformer_engine=False)
            if self.rl.router_replay:
                check_replay(
                    megatrons, packing=self.rl.packing and not abilities_of_shape(shape).packing_unsupported_reason
                )
            own_spec(self.config)
            folders = frozen_teachers(self.rl.teacher, self.rl.teachers)
            self.teacher_architectures, self.vocab_size = fit_teachers(
                self.config, self.architecture, folders, reads_weights=reads_weights
            )
            self.teacher_architecture = self.teacher_architectures.get(None)
            self.seq_length: int = self.config.seq_length or self.architecture.shape.max_position_embeddings
            require(
                self.seq_length <= (shape.most_positions or self.seq_length),
                f"seq_length: the model has only {shape.most_positions} positions. Lower it.",
            )
            context = None if kept and kept.is_lenient else _context_length(self.config, self.architecture)
            require(
                self.seq_length <= (context or self.seq_length),
                f"seq_length: {self.seq_length} is beyond the model's context of {context} positions. Lower it, or to "
                "train on positions that the model has never seen, raise max_position_embeddings too.",
            )
            require(
                self.rl.sources.keys().isdisjoint({"prompts", "eval_prompts"})
                or self.rl.max_new_tokens < self.seq_length,
                f"rl.max_new_tokens: {self.rl.max_new_tokens} leaves a prompt no room in seq_length, "
                f"{self.seq_length}. Lower it.",
            )

    def __reduce__(self) -> tuple[object, ...]:
        state = {"_indexes": self._indexes, "started": self.started}  # A spawned rank checks no row again.
        return partial(Job, kept=self.kept), (self.name, self.overrides), state

    def check_machine(self) -> None:
        """What only the machine that trains needs to have."""
        parallelism.check_release(self.architecture.shape)
        parallelism.check_attention(self.config, packing=self.rl.packing)
        for key, package in (("tensorboard_dir", "tensorboard"), ("wandb_project", "wandb")):
            if getattr(self.config, key) and importlib.util.find_spec(package) is None:
                raise MissingHereError(
                    f"{key}: this needs its package. Run `pip install {package}`, or set it to null."
                )
        if self.config.load is not None:
            find_checkpoint(self.config.load, "load")
        elif self.config.hf_model is not None:
            check_weights(self.config.hf_model, self.architecture, "hf_model", download=self.reads_weights)
        for name, folder in frozen_teachers(self.rl.teacher, self.rl.teachers).items():
            check_weights(folder, self.teacher_architectures[name], teacher_key(name), download=self.reads_weights)

    @cached_property
    def sampler(self) -> tuple[str, Any]:
        """Its name and its options. By default it is `sharded`, wherever that can decode."""
        name, options = self.rl.sampler_options
        obstacle = abilities_of_shape(self.architecture.shape).prefix_tree_unsupported_reason
        if name == "sharded" and obstacle:
            require(
                not self.rl.sampler, f"rl.sampler: sharded can't decode with {obstacle}. Use embedded, or a server."
            )
            name = "embedded"
        if name == "sharded" and (
            obstacle := abilities_of_spec(self.config, self.architecture).prefix_tree_unsupported_reason
        ):
            raise InputError(
                f"spec: the sharded sampler can't decode with {obstacle}. Set rl.sampler to one that computes the same "
                "attention, or train on rl.samples."
            )
        if name != "sharded":
            self.architecture.require_hf_config("rl.sampler")
        if name in SERVERS:
            has_servers_base = self.lora and self.config.hf_model and not self.config.load
            require(
                options.weights != "adapter" or has_servers_base,
                f"rl.sampler.{name}.weights: an adapter needs rl.lora on hf_model's own weights. Set it to disk.",
            )
            options = replace(options, weights=options.weights or ("adapter" if has_servers_base else "disk"))
        return name, options

    @cached_property
    def encoder(self) -> Encoder:
        return Encoder(load_tokenizer(self.config), self.rl.chat_template, self.seq_length)

    @cached_property
    def data(self) -> dict[str, Dataset[Any]]:
        """The data under each key that is set. Collective, if the ranks run and it has not been read before."""
        return {key: self.dataset(key) for key in self.rl.sources}

    def dataset(self, key: str) -> Dataset[Any]:
        """One of them, without reading the others."""
        if key not in self._datasets:
            self._datasets[key] = self._prompts(key) if key.endswith("prompts") else self.samples(key)
        return self._datasets[key]

    def format_of(self, key: str) -> Format[Any]:
        if key.endswith("prompts"):
            return PromptFormat(self.rl, self.encoder, self.rl.max_new_tokens)
        pairs = self.rl.objective.total().couples
        return SampleFormat(self.rl, lambda: self.encoder, pairs=pairs, names_teachers=bool(self.rl.teachers))

    def samples(self, key: str, *, to_train: bool = True) -> Dataset[Sample]:
        """A group may lie anywhere in its set, so its advantages are worked out here, over all of it."""
        rl, objective = self.rl, self.rl.objective
        with_advantages = objective.inputs(rl.models, given={"advantages"})

        def inspect(sample: Sample) -> float | None:
            for side in unpaired(sample):
                check_ids(side, self.vocab_size)
            if rl.router_replay and key == "samples" and to_train:
                require(ROUTES in sample, f"no '{ROUTES}', which rl.router_replay needs. Store the sampler's.")
            if rl.teachers and not sample.ignores("teacher_logprobs"):
                check_teacher(sample.get("teacher"), rl.teachers)
            read = {"sampling_logprobs", "old_logprobs", "rollout_is_weights"}
            inputs = with_advantages if "advantages" in sample else rl.inputs
            if to_train:
                inputs.check(sample)
                read |= {*inputs.needs, *inputs.estimator_needs}
            for name in sample.keys() & read - {"reward"}:
                _check_values(sample, name, rl.temperature)
            by_reward = to_train and inputs.estimator and is_by_group(inputs.estimator)
            return float(sample["reward"]) if by_reward and sample.keys() >= inputs.estimator_needs.keys() else None

        dataset = self._dataset(key, inspect, rl.overlong or "stop")
        found = dataset.index.findings
        if indices := [index for index, reward in enumerate(found.rewards) if not math.isnan(reward)]:
            rewards, groups = [found.rewards[i] for i in indices], [found.groups[i] for i in indices]
            advantages = by_group(objective.advantage, rewards, groups, lambda member: dataset[indices[member]].where)
            dataset.amend("advantages", indices, advantages)
        return dataset

    def _prompts(self, key: str) -> Dataset[Prompt]:
        def inspect(prompt: Prompt) -> None:
            require(
                max(prompt.tokens, default=self.vocab_size) < self.vocab_size,
                "its ids don't fit the model. Check the tokenizer.",
            )
            for reward in self.rl.reward_functions:
                reward.check(prompt)
            if self.rl.teachers and key == "prompts":
                check_teacher(prompt.teacher, self.rl.teachers)

        return self._dataset(key, inspect, self.rl.overlong or ("skip" if key == "prompts" else "stop"))

    def _dataset(self, key: str, inspect: Callable[[T], float | None], overlong: str) -> Dataset[T]:
        rows_as = self.format_of(key)
        if key not in self._indexes:
            sources = self.rl.sources[key]
            self._indexes[key] = make_index(sources, rows_as, inspect, limit=self.seq_length, overlong=overlong)
        return Dataset(self._indexes[key], rows_as)


def _context_length(config: Config, architecture: ModelSpec) -> int | None:
    """Find the most positions that the model's folder or the config allows, if either says."""
    if config.hf_model is None:
        return config.max_position_embeddings
    stated = architecture.shape.max_position_embeddings
    # A folder that scales RoPE, as Qwen's do for YaRN, may still state the length from before the scaling.
    rope = getattr(architecture.twin and architecture.twin.config, "rope_parameters", None) or {}
    scaled = int((rope.get("factor") or 1) * rope.get("original_max_position_embeddings", stated))
    return max(stated, scaled, config.max_position_embeddings or 0)


def _with_default_correction(config: Config) -> Config:
    """Turn importance weights on for servers in half precision, whose kernels round unlike the trainer's."""
    rl = config.rl
    uses_servers = rl.prompts is not None and rl.sampler_options[0] in SERVERS
    is_half = config.bf16 or config.fp16
    if rl.rollout_correction is not None or rl.max_staleness or not (uses_servers and is_half):
        return config
    if not rl.objective.total().takes_importance_weights:
        return config
    return replace(config, rl=replace(rl, rollout_correction={"rollout_is": "token"}))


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
