"""What makes a run this run. The layout, its length, and how often it saves or evaluates may change on a resume."""

import json
from collections.abc import Mapping
from dataclasses import MISSING, asdict, fields, is_dataclass
from pathlib import Path

from megatron_rl.config.schema import Config, RLConfig
from megatron_rl.data.records import Row
from megatron_rl.errors import brief
from megatron_rl.registry import named, short_name
from megatron_rl.training.job import Job

DATA_FORMAT = "data_format"  # A run without it began when fewer of a row's columns were read.

_FIXED = ("seed", "optimizer", "global_batch_size")
_FIXED_RL = (
    "temperature", "aggregation", "loss_scale_factor", "group_size", "prompts_per_rollout", "epochs_per_rollout",
    "refill_tries", "max_new_tokens", "prompt_column", "answer_column", "completion_column", "messages_column",
    "system_prompt", "chat_template", "chat_template_kwargs", "stop",
)  # fmt: skip
_SCHEDULE = (
    "lr", "min_lr", "lr_decay_style", "lr_decay_iters", "lr_warmup_iters", "lr_warmup_fraction", "lr_warmup_init",
    "lr_wsd_decay_style", "lr_wsd_decay_iters", "weight_decay", "clip_grad", "adam_beta1", "adam_beta2", "adam_eps",
    "sgd_momentum",
)  # fmt: skip


def identity_of(job: Job) -> Row:
    """As run.json stores it. Its keys, and the names of the fields within them, are released."""
    config, rl = job.config, job.rl
    identity = {name: getattr(config, name) for name in (*_FIXED, *_SCHEDULE)}
    identity |= {f"rl.{name}": getattr(rl, name) for name in _FIXED_RL}
    for name in ("hf_model", "load"):
        source = getattr(config, name)
        identity[name] = str(Path(source).resolve()) if source and Path(source).exists() else source
    identity["architecture"] = asdict(job.architecture.shape)
    identity["rl.shuffle"] = rl.shuffle is not False  # A checkpoint's data.json has the order of samples.
    identity["data"] = job.data[rl.training_key].digest
    identity[DATA_FORMAT] = 2
    identity["rl.losses"] = {name: vars(loss) for name, loss in rl.objective.losses.items()}
    identity["rl.rewards"] = {reward.name: reward.weight for reward in rl.reward_functions}
    identity["rl.teacher"] = rl.teacher and asdict(rl.teacher)
    identity["rl.teachers"] = rl.teachers and {name: asdict(teacher) for name, teacher in rl.teachers.items()}
    identity["rl.critic"] = rl.critic and {"kind": rl.critic.kind, "warmup_steps": rl.critic.warmup_steps}
    identity["rl.router_replay"] = rl.router_replay
    identity["rl.self_distillation"] = rl.self_distillation and asdict(rl.self_distillation)
    identity["rl.rollout"] = rl.rollout and short_name(rl.rollout)
    identity["rl.model_provider"] = rl.model_provider and short_name(rl.model_provider)
    identity["rl.lora"] = job.lora and job.lora.summary()
    identity["spec"] = config.spec and config.spec[-1]
    identity["rl.episode"] = rl.episode and short_name(rl.episode)
    as_written = {
        "rl.advantage": {short_name(name): options or {} for name, options in named(rl.advantage)},
        "rl.rollout_correction": rl.rollout_correction,
        "options under rl.rewards": {reward.name: reward.options for reward in rl.reward_functions},
    }
    identity |= {key: json.dumps(value, sort_keys=True, default=str) for key, value in as_written.items()}
    return as_stored(identity)


def as_stored(values: Mapping[str, object]) -> Row:
    return json.loads(json.dumps(values, default=str))


def difference(job: Job, stored: Row, stored_config: Row) -> str | None:
    """How a stored run differs from this one, if it does.

    An older release recorded fewer keys. One that it left out has its default, unless that run's config set it.
    """
    stored = _with_new_options(job, stored)
    for key, now in identity_of(job).items():
        if key in _SCHEDULE and job.config.override_opt_param_scheduler:
            continue
        if key in stored:
            then = stored[key]
        else:
            key = key.removeprefix("options under ")
            then, now = _as_written(stored_config, key), _as_written(as_stored(job.loaded.values), key)
        if then != now:
            hint = " To go on with the new value, set override_opt_param_scheduler." if key in _SCHEDULE else ""
            return f"its {key} was {brief(then, 200)}, and is now {brief(now, 200)}.{hint}"
    return None


def _with_new_options(job: Job, stored: Row) -> Row:
    stored = dict(stored)
    sections = {
        "architecture": job.architecture.shape,
        "rl.teacher": job.rl.teacher,
        "rl.self_distillation": job.rl.self_distillation,
    }
    for key, section in sections.items():
        if stored.get(key):
            stored[key] = _defaults(section) | stored[key]
    if "rl.losses" in stored:
        losses = job.rl.objective.losses
        stored["rl.losses"] = {name: _defaults(losses.get(name)) | held for name, held in stored["rl.losses"].items()}
    return stored


def _as_written(values: Row, key: str) -> object:
    if key.startswith("rl."):
        return (_defaults(RLConfig) | values.get("rl", {})).get(key.removeprefix("rl."))
    return (_defaults(Config) | values).get(key)


def _defaults(options: object) -> Row:
    defaults = {}
    for field in fields(options) if is_dataclass(options) else ():
        default = field.default if field.default_factory is MISSING else field.default_factory()
        if field.init and default is not MISSING:
            defaults[field.name] = default
    return as_stored(defaults)
