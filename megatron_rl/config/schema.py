"""The typed config: Megatron's arguments at the top, and all that is new under `rl`."""

import inspect
from dataclasses import dataclass, field, fields
from functools import cached_property, partial
from typing import Any, Literal

from megatron_rl.base.errors import InputError, noted_in, raise_all, require, suggest
from megatron_rl.base.options import at_least, at_most, build, fraction, require_local
from megatron_rl.base.registry import import_module, import_object, named
from megatron_rl.data.columns import DataOptions, as_template_options
from megatron_rl.data.sources import Sources, as_sources
from megatron_rl.learner.critic import CriticOptions
from megatron_rl.learner.lora.plan import LoraOptions
from megatron_rl.learner.teachers import NamedTeacher, TeacherOptions, frozen_teachers
from megatron_rl.models.arguments import Arguments
from megatron_rl.objectives.advantages import is_by_group
from megatron_rl.objectives.aggregation import Aggregation
from megatron_rl.objectives.inputs import Inputs, Role
from megatron_rl.objectives.objective import Objective
from megatron_rl.rewards.function import Reward, as_rewards
from megatron_rl.rollout.runner import EpisodeFunction, RolloutFunction
from megatron_rl.rollout.self_distillation import SelfDistillation
from megatron_rl.samplers.remote import SERVERS, ServerOptions
from megatron_rl.types.sampling import Distribution

DATA_KEYS = ("prompts", "eval_prompts", "samples", "eval_samples")
_PATH_KEYS = (
    "save", "load", "hf_model", "tokenizer_model", "vocab_file", "merge_file", "tensorboard_dir", "wandb_save_dir",
)  # fmt: skip
_FROM_ROLLOUTS = {"sampling_logprobs", "old_logprobs", "reward", "group"}
MAX_BATCH = 2**20  # samples in one update, rollout or group, all of which the hosts hold at once


@dataclass(frozen=True, kw_only=True)
class CacheOptions:
    """The keys under `rl.sampler.sharded` and `rl.sampler.embedded`."""

    batch_size: int = 64
    """The sequences in flight, in each replica of the model."""

    def __post_init__(self) -> None:
        at_least(self, 1, "batch_size")


@dataclass(frozen=True, kw_only=True)
class EvalOptions:
    """The keys under `rl.eval`."""

    temperature: float | None = None
    """By default `rl.temperature`; 0 is greedy."""
    top_p: float = 1.0
    """The probability mass that is kept."""
    top_k: int | None = None
    """How many tokens are kept."""
    samples_per_prompt: int = 1
    """How many completions each held-out prompt gets, for mean@k and pass@k."""
    pass_threshold: float = 1.0
    """The reward, without a length penalty, from which a completion counts as passed."""

    def __post_init__(self) -> None:
        self.distribution(1.0)
        at_least(self, 1, "samples_per_prompt")
        at_most(self, 2**16, "samples_per_prompt")
        require(
            self.temperature != 0 or self.samples_per_prompt == 1,
            "samples_per_prompt: at temperature 0 all of them would be the same. Set it to 1, or raise that.",
        )

    def distribution(self, trained_at: float) -> Distribution:
        temperature = trained_at if self.temperature is None else self.temperature
        return Distribution(temperature=temperature, top_p=self.top_p, top_k=self.top_k)


@dataclass(frozen=True, kw_only=True)
class RLConfig(DataOptions):
    """The keys under `rl`."""

    prompts: object = None
    """The data of an online run: a file, folder, glob or list, named sets with weights, or `generated:NAME`."""
    samples: object = None
    """The data of an offline run, in the same forms."""
    eval_prompts: object = None
    """Held-out prompts, in the same forms. They are sampled and rewarded at each evaluation."""
    eval_samples: object = None
    """Held-out samples, on which each evaluation reports the objective."""
    imports: list[str] = field(default_factory=list)
    """Files or modules to import first, such as those that register a loss. They run as your own code."""
    model_provider: str | None = None
    """A function that builds your own `GPTModel`, as my_file.py:name."""
    lora: LoraOptions | None = None
    """Train adapters and freeze the rest; `true` takes the defaults."""
    ignore_flags: list[str] = field(default_factory=list)
    """Flags after `--` that Megatron doesn't know, and that may be left out."""

    # The objective
    losses: object = "ppo"
    """The objective's terms: a name, a list of names, or names with their options."""
    aggregation: Aggregation = "token-mean"
    """How the tokens' losses become one number, over the global batch."""
    loss_scale_factor: float | None = None
    """The denominator of `seq-mean-token-sum-norm`; in an online run, by default `max_new_tokens`."""
    advantage: object = "grpo"
    """The estimator that turns rewards into advantages: a name, or a name with its options."""
    rollout_correction: dict[str, object] | bool | None = None
    """Importance weights and rejection, for a sampler whose log-probs differ from the trainer's. By default
    `rollout_is: token` with `max_staleness`, or with servers in half precision; `false` turns that off."""
    temperature: float = 1.0
    """Of the sampler, and of every log-prob."""
    teacher: TeacherOptions | None = None
    """The one teacher of the `distill` loss or the `jsd` advantage."""
    teachers: dict[str, NamedTeacher] | None = None
    """Frozen teachers by name; a row's `teacher` column, or else its data source, names its own."""
    self_distillation: SelfDistillation | None = None
    """Show the teacher a sibling's solution or the reward's feedback; `true` takes the defaults."""
    critic: CriticOptions | None = None
    """A value model for the `gae` advantage, which learns by the `value` loss."""
    router_replay: bool = False
    """Whether an MoE model is trained through the experts that the sampler chose."""

    # Rollouts
    group_size: int = 8
    """The episodes of each prompt."""
    prompts_per_rollout: int | None = None
    """By default one update's. More give several updates a rollout."""
    epochs_per_rollout: int = 1
    """The passes over each rollout."""
    refill_tries: int = 0
    """How often groups of equal rewards are replaced by new prompts. Any still left are kept."""
    max_new_tokens: int = 256
    """The longest response, or in an agent the longest turn."""
    top_p: float = 1.0
    """It must stay 1, since training needs the whole distribution. `rl.eval` has its own."""
    top_k: int | None = None
    """It must stay unset, for the same reason."""
    stop: list[str] | str | None = None
    """Strings that end a response."""
    eval: EvalOptions = field(default_factory=EvalOptions)
    """How held-out prompts are sampled and scored."""
    sampler: object = None
    """`sharded`, `embedded`, `sglang` or `vllm`, with its options. By default `sharded` where that can decode."""
    rollout: str | None = None
    """A function that plays all of a rank's prompts together, as my_file.py:name."""
    rewards: object = None
    """A name or my_file.py:name, a list of those, or names with their options and `weight`."""
    on_reward_error: Literal["stop", "zero", "skip"] = "stop"
    """Whether a reward that fails stops the run, counts as 0, or leaves its sample out."""
    reward_timeout_seconds: float = 60.0
    """The time after which a call of a reward counts as failed, and its process is replaced."""
    reward_workers: int = 0
    """Processes on each rank for rewards that block. With 0 or 1 they are called one at a time, in order."""
    episode: str | None = None
    """An async function that plays one episode through a `Chat`, as my_file.py:name."""
    max_concurrent_episodes: int = 256
    """How many episodes, and how many calls of async rewards, a rank has under way at once."""
    on_episode_error: Literal["stop", "zero", "skip"] = "stop"
    """Whether an exception in `episode` or `rollout` stops the run, counts as a reward of 0, or is left out."""
    episode_timeout_seconds: float | None = None
    """The time after which a call of `episode` counts as failed, its waits for the sampler included."""
    max_staleness: int = 0
    """How many rollouts sampling may run ahead of training; above 0, importance weights correct for it by default."""
    max_sampler_gap: float = 0.05
    """The run stops if the sampler's and the trainer's probabilities of fresh tokens differ by more, on average."""
    wait_timeout_minutes: float = 240.0
    """How long a rank waits for the others' sampling, rewards and servers."""

    # Micro-batches and files
    packing: bool = True
    """Lay each micro-batch out as one row, without padding, where the model allows it."""
    share_prefixes: bool = True
    """Compute once what the samples of a micro-batch have in common at their start."""
    max_tokens_per_micro_batch: int | None = None
    """A budget of computed tokens in place of `micro_batch_size`, before the CP slice."""
    chunk_size: int | None = None
    """The tokens whose logits exist at once; by default as many as fill 1 GiB on a GPU."""
    keep_checkpoints: int | None = None
    """How many of the newest checkpoints to keep; by default all."""
    autosave_minutes: float | None = 20.0
    """The most work that a kill may lose: a checkpoint is saved before that much has passed. `null` saves none."""
    save_completions: int = 32
    """How many episodes of each rollout are saved for reading."""
    wandb_completions: bool = False
    """Upload text to Weights & Biases too: those episodes with their prompts, the whole config and the output."""

    def __post_init__(self) -> None:
        at_least(self, 1, "group_size", "prompts_per_rollout", "epochs_per_rollout", "max_new_tokens")
        at_least(self, 1, "max_tokens_per_micro_batch", "chunk_size", "keep_checkpoints")
        at_least(self, 0, "refill_tries", "save_completions", "reward_workers", "max_staleness")
        at_least(self, 1, "max_concurrent_episodes")
        at_least(self, 0, "episode_timeout_seconds", "wait_timeout_minutes", strictly=True)
        at_least(self, 0, "temperature", "reward_timeout_seconds", strictly=True)
        at_least(self, 0, "autosave_minutes")
        fraction(self, "max_sampler_gap")
        at_most(self, MAX_BATCH, "group_size", "prompts_per_rollout")
        at_most(self, 1000, "epochs_per_rollout", "refill_tries", "reward_workers")
        at_most(self, 100, "max_staleness")
        at_most(self, 10**6, "wait_timeout_minutes")
        at_most(self, 10**9, "reward_timeout_seconds", "episode_timeout_seconds")
        for location in self.imports:
            import_module(location, "imports")
        inputs = self.inputs
        online = self.prompts is not None
        own_function = self.rollout or self.episode
        by_group = inputs.estimator is not None and (is_by_group(inputs.estimator) or "group" in inputs.estimator_needs)
        by_reward = by_group or "reward" in inputs.estimator_needs
        total = self.objective.total()
        frozen_teachers(self.teacher, self.teachers)
        unmet = sorted(inputs.from_samples - _FROM_ROLLOUTS)
        cut = (
            "samples would come from a cut distribution but be trained under the whole one, so the ratio would not "
            "be 1 even before an update. Remove it; lower `temperature` for sharper samples, or set it under "
            "rl.eval for evaluation alone."
        )
        source = "rl.teacher" if all(name.startswith("teacher_") for name in unmet) else "rl.rollout to add them"
        rules = {
            "prompts: give either rl.prompts, to sample online, or rl.samples, to train on ready samples.": (
                online == (self.samples is not None)
            ),
            f"top_p: {cut}": self.top_p != 1,
            f"top_k: {cut}": self.top_k not in (None, 0, -1),
            "stop: an empty string would stop at once. Remove it.": not all(self.stop_strings),
            "max_tokens_per_micro_batch: it needs packing. Leave that on.": self.max_tokens_per_micro_batch
            and not self.packing,
            "teacher: nothing uses it. Add the distill loss or the jsd advantage, or remove it.": (
                self.teacher and not inputs.uses("teacher")
            ),
            "lora: its teacher must be a frozen one. Name that in rl.teacher.hf_model.": (
                self.lora and self.teacher and self.teacher.kind != "frozen"
            ),
            "teachers: nothing uses them. Add the distill loss or the jsd advantage, or remove them.": (
                self.teachers and not inputs.uses("teacher")
            ),
            "critic: nothing trains it. Add the value loss and set advantage to gae, or remove it.": (
                self.critic and not total.reads_values
            ),
            "critic: the value loss and the gae advantage need one. Set it, as the ppo_critic recipe does.": (
                not self.critic and (total.reads_values or (online and "old_values" in unmet and not own_function))
            ),
            "advantage: the value loss learns the returns that gae gives. Set it to gae.": (
                online and "returns" in unmet and not own_function
            ),
            "group_size: dpo takes a group's samples two by two. Make it even.": (
                online and total.couples and self.group_size % 2
            ),
            "self_distillation: it needs rl.prompts, rl.teacher and the distill loss. Set them.": (
                self.self_distillation and not (online and inputs.live_teacher)
            ),
            "group_size: one sample has no baseline, so every advantage would be 0. Use 2 or more.": (
                online and by_group and self.group_size < 2
            ),
            "rewards: none is given. Name one, such as last_number, or your own as my_file.py:my_reward.": (
                online
                and (by_reward or total.couples or self.self_distillation)
                and not (self.reward_functions or own_function)
            ),
            f"losses: they need {', '.join(unmet)}, which sampling doesn't give. Set {source}.": (
                online and unmet and not own_function
            ),
            "episode: it takes the place of rl.rollout. Set only one of them.": self.rollout and self.episode,
            "episode_timeout_seconds: it limits calls of rl.episode. Set that, or remove it.": (
                self.episode_timeout_seconds and not self.episode
            ),
            "max_staleness: nothing is sampled from rl.samples. Remove it.": self.max_staleness and not online,
        }
        for message, broken in rules.items():
            require(not broken, message)
        if self.rollout is not None:
            require(callable(self.rollout_function), f"rollout: {self.rollout} is not a function. Name one.")
            require(
                _takes(self.rollout_function, 3),
                f"rollout: {self.rollout} must take (prompts, sample, tokenizer). Name a function of one chat in "
                "rl.episode.",
            )
        require(
            self.episode is None or (_is_async(self.episode_function) and _takes(self.episode_function, 1)),
            f"episode: {self.episode} is not an async function of one chat. Write `async def episode(chat):`.",
        )
        as_template_options(self.chat_template_kwargs or {}, "chat_template_kwargs")
        require(
            not self.model_provider or callable(import_object(self.model_provider, "model_provider")),
            "model_provider: name a function.",
        )
        _ = self.sources, self.sampler_options, self.reward_functions  # Reading them checks them.
        self._require_local_paths()

    def _require_local_paths(self) -> None:
        for key, sources in self.sources.items():
            for source in sources.values():
                for path in source.path:
                    require_local(path, key)
        for name, folder in frozen_teachers(self.teacher, self.teachers).items():
            require_local(folder, "teacher.hf_model" if name is None else f"teachers.{name}.hf_model")
        require_local(self.lora and self.lora.adapter, "lora.adapter")
        sampler, options = self.sampler_options
        require_local(getattr(options, "weights_dir", None), f"sampler.{sampler}.weights_dir")

    @cached_property
    def sources(self) -> dict[str, Sources]:
        """Of each data key that is set."""
        return {key: as_sources(getattr(self, key), key) for key in DATA_KEYS if getattr(self, key) is not None}

    @property
    def training_key(self) -> str:
        return "samples" if self.prompts is None else "prompts"

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())

    @property
    def shuffles(self) -> bool:
        return self.prompts is not None if self.shuffle is None else self.shuffle

    @cached_property
    def objective(self) -> Objective:
        factor = self.loss_scale_factor or (self.max_new_tokens if self.prompts is not None else None)
        at_least(self, 0, "loss_scale_factor", strictly=True)
        objective = partial(
            Objective,
            self.losses,
            aggregation=self.aggregation,
            loss_scale_factor=factor,
            advantage=self.advantage,
        )
        correction = self.rollout_correction
        if correction is None and self.max_staleness and objective().total().takes_importance_weights:
            correction = True
        if correction is True:
            correction = {"rollout_is": "token"}
        return objective(rollout_correction=correction or None)

    @property
    def models(self) -> list[Role]:
        """Those that the Engine can run."""
        at_hand: dict[Role, object] = {"teacher": self.teacher or self.teachers, "critic": self.critic}
        return ["policy", "reference", *(role for role, options in at_hand.items() if options)]

    @cached_property
    def inputs(self) -> Inputs:
        """Of samples that bring no advantages."""
        return self.objective.inputs(self.models)

    @cached_property
    def reward_functions(self) -> list[Reward]:
        return as_rewards(self.rewards, max_new_tokens=self.max_new_tokens, imports=self.imports)

    @cached_property
    def rollout_function(self) -> RolloutFunction | None:
        return None if self.rollout is None else import_object(self.rollout, "rollout")

    @cached_property
    def episode_function(self) -> EpisodeFunction | None:
        return None if self.episode is None else import_object(self.episode, "episode")

    @cached_property
    def sampler_options(self) -> tuple[str, Any]:
        chosen = named(self.sampler or "sharded")
        require(len(chosen) == 1, "sampler: name exactly one, such as embedded.")
        name, options = chosen[0]
        known = ["sharded", "embedded", *SERVERS]
        if name not in known:
            raise InputError(f"sampler: unknown sampler '{name}'. {suggest(name, known)}")
        schema: type = ServerOptions if name in SERVERS else CacheOptions
        built: Any = build(schema, options, f"sampler.{name}")
        require(
            name != "sglang" or built.weights != "sparse_disk",
            "sampler.sglang.weights: only vLLM reads sparse_disk. Set it to broadcast or disk.",
        )
        return name, built


@dataclass(frozen=True, kw_only=True)
class Config(Arguments):
    """A whole run: the Engine's arguments, Megatron's for the loop around it, and `rl`."""

    rl: RLConfig
    """All that is new: see the next section."""
    global_batch_size: int
    """The samples, episodes or preference pairs of one update. It need not divide over the ranks."""
    save: str
    """The run's folder; a config that leaves it out gets runs/ and its own name."""
    seq_length: int | None = None
    """The most tokens in a sample; by default the model's context, which it may not exceed."""
    save_interval: int | None = None
    """The steps between checkpoints. The last step is always saved, and `rl.autosave_minutes` adds others."""
    save_retain_interval: int | None = None
    """Checkpoints at its multiples are kept. By itself, it keeps only those and the newest."""
    exit_duration_in_mins: float | None = None
    """Save and exit after the step in which this much time has passed since the command began."""
    exit_interval: int | None = None
    """Save and exit after each step that is a multiple of this."""
    override_opt_param_scheduler: bool = False
    """Let a resumed run have other settings of the optimizer and its schedule."""
    eval_interval: int | None = None
    """The steps between evaluations. There is always one at the start and one at the end."""
    tensorboard_dir: str | None = None
    """Where to write TensorBoard's files. In a folder that is pretraining's or another run's, they get a subfolder."""
    wandb_project: str | None = None
    """The Weights & Biases project to log numbers to. `rl.wandb_completions` adds text."""
    wandb_exp_name: str | None = None
    """The run's name there."""
    wandb_entity: str | None = None
    """The user or team there."""
    wandb_save_dir: str | None = None
    """Where its client keeps its files."""
    profile: bool = False
    """Profile the steps after `profile_step_start`, through `profile_step_end`."""
    profile_step_start: int = 10
    """The number of steps before profiling starts."""
    profile_step_end: int = 12
    """The last step that is profiled."""
    profile_ranks: list[int] = field(default_factory=list)
    """The ranks that are profiled; all of them if it is empty."""
    use_pytorch_profiler: bool = False
    """On GPUs, write a torch trace in place of marking the steps for Nsight Systems."""

    def __post_init__(self) -> None:
        unset = [name for name in ("lr", "train_iters") if getattr(self, name) is None]
        problems = [f"{name}: this option has no default. Set it." for name in unset]
        with noted_in(problems):
            super().__post_init__()
        raise_all(problems)
        at_least(self, 2, "seq_length")
        at_least(self, 1, "save_interval", "save_retain_interval", "eval_interval")
        at_least(self, 0, "exit_duration_in_mins", "exit_interval")
        at_most(self, MAX_BATCH, "global_batch_size")
        at_most(self, 10_000, "num_layers", "num_experts", "context_parallel_size")
        at_most(self, 10**6, "distributed_timeout_minutes", "make_vocab_size_divisible_by")
        at_most(self, 2**62, "seed")
        for key in _PATH_KEYS:
            require_local(getattr(self, key), key)
        require(
            not self.profile or 0 <= self.profile_step_start < self.profile_step_end,
            "profile_step_end: it must come after profile_step_start. Raise it.",
        )
        size = self.prompts_per_rollout * self.rl.group_size
        require(
            self.rl.prompts is None or size <= MAX_BATCH,
            f"rl.prompts_per_rollout: a rollout may have {MAX_BATCH:,} samples, and this one has {size:,}. Lower it.",
        )
        require(
            self.rl.prompts is None or (size and size % self.global_batch_size == 0),
            f"global_batch_size: {self.global_batch_size} must divide a rollout's samples, in groups of "
            f"{self.rl.group_size}. Make it a multiple of rl.group_size, or set rl.prompts_per_rollout to fit.",
        )

    @property
    def prompts_per_rollout(self) -> int:
        return self.rl.prompts_per_rollout or self.global_batch_size // self.rl.group_size

    @property
    def updates_per_rollout(self) -> int:
        return self.prompts_per_rollout * self.rl.group_size // self.global_batch_size * self.rl.epochs_per_rollout

    @property
    def engine_options(self) -> dict[str, Any]:
        own = (
            "lora",
            "teachers",
            "critic",
            "router_replay",
            "temperature",
            "teacher",
            "packing",
            "share_prefixes",
            "max_tokens_per_micro_batch",
            "chunk_size",
        )
        options = {f.name: getattr(self, f.name) for f in fields(Arguments)}
        options |= {name: getattr(self.rl, name) for name in own}
        if self.rl.model_provider:
            options["model_provider"] = import_object(self.rl.model_provider, "rl.model_provider")
        return options


def _is_async(function: object) -> bool:
    return callable(function) and any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


def _takes(function: Any, count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    return True
