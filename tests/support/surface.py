"""The public surface as a set of lines, each one promise. `python -m support.surface` prints it."""

import contextlib
import dataclasses
import inspect
import io
import re

import torch

import megatron_rl
from megatron_rl import cli
from megatron_rl.config.load import load_config

# The members that the manual documents.
MEMBERS = {
    "Advantage": "needs per_group per_sample",
    "Chat": "reply add_user add_tool new as_sample as_samples base_url api_key replies",
    "Completion": "tokens logprobs truncated routed_experts",
    "Engine": "forward forward_backward forward_backward_custom optim_step save_state load_state export copy_weights "
    "gradients sample decode complete evaluate weight_buckets set_weights data_parallel_rank data_parallel_size",
    "Hooks": "step logprobs",
    "Loss": "weight needs sequence_level scales_with_advantage clips_ratio per_token metrics",
    "Metric": "values reduce weights q",
    "Objective": "__call__",
    "Projection": "hidden weight softcap",
    "Tokens": "ratio log_ratio sequence_sum sequence_mean",
}
OPTIONAL = r"\[.*?\]"
GIVEN_TO_USERS = {"Chat", "Tokens"}  # Users never construct these.
SECTIONS = [
    "rl.teacher.kind=ema",
    "rl.losses=[ppo, distill]",
    "rl.self_distillation=true",
    "rl.rollout_correction.rollout_is=token",
]


def signature_lines(name, function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    yield f"{name} requires ({', '.join(p.name for p in named if p.default is p.empty)})"
    for position, p in enumerate(parameters):
        if p not in named:
            yield f"{name} takes any {p.kind.description}"
            continue
        place = "by keyword" if p.kind is p.KEYWORD_ONLY else f"at {position}"
        yield f"{name} takes {p.name} {place}" + ("" if p.default is p.empty else f" = {p.default!r}")


def python_lines():
    for name in megatron_rl.__all__:
        value = getattr(megatron_rl, name)
        yield f"name {name}"
        if name not in GIVEN_TO_USERS and name != "InputError":
            yield from signature_lines(name, value)
        for member in MEMBERS.get(name, "").split():
            if hasattr(value, member) or member in inspect.get_annotations(value):
                yield f"member {name}.{member}"
            if inspect.isfunction(getattr(value, member, None)):
                yield from signature_lines(f"{name}.{member}", getattr(value, member))


def command_lines():
    def usage(*words):
        with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
            cli.main([*words, "--help"])
        return " ".join(text.getvalue().split("\n\n")[0].split())

    for flag in re.findall(r"--\w[\w-]*", usage()):
        yield f"flag {flag}"
    for command in re.search(r"\{(.+?)\}", usage())[1].split(","):
        text = usage(command).partition(f" {command} ")[2]
        yield f"command {command} requires {' '.join(re.sub(OPTIONAL, '', text).split())}"
        for word in re.findall(r"\[(--\w[\w-]*|key=value)", text):
            yield f"command {command} takes {word}"


def option_lines(prefix, options):
    for field in dataclasses.fields(options):
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        yield f"key {prefix}{field.name}" + ("" if default is dataclasses.MISSING else f" = {default!r}")


def config_lines():
    from megatron_rl.config.files import shipped_names
    from megatron_rl.learner.critic import CriticOptions
    from megatron_rl.learner.lora.plan import LoraOptions
    from megatron_rl.learner.teachers.options import TeacherServerOptions
    from megatron_rl.objectives.advantages import ADVANTAGES
    from megatron_rl.objectives.correction import RolloutCorrection
    from megatron_rl.rewards.function import REWARDS
    from megatron_rl.service.options import ServeOptions

    config = load_config("tiny", SECTIONS).config
    yield from option_lines("", config)
    yield from option_lines("rl.", config.rl)
    for name, options in (("lora", LoraOptions), ("critic", CriticOptions), ("eval", config.rl.eval)):
        yield from option_lines(f"rl.{name}.", options)
    yield from option_lines("rl.teacher.", config.rl.teacher)
    for kind in ("vllm", "sglang"):
        yield from option_lines(f"rl.teacher.{kind}.", TeacherServerOptions)
    yield from option_lines("rl.self_distillation.", config.rl.self_distillation)
    yield from option_lines("rl.rollout_correction.", RolloutCorrection)
    yield from option_lines("serve.", ServeOptions)
    for sampler in ("sharded", "embedded", "{sglang: {urls: ['http://a']}}", "{vllm: {urls: ['http://a']}}"):
        name, options = load_config("tiny", [f"rl.sampler={sampler}"]).config.rl.sampler_options
        yield from option_lines(f"rl.sampler.{name}.", options)
    for name, defaults in megatron_rl.loss_defaults().items():
        yield from (f"key rl.losses.{name}.{option} = {default!r}" for option, default in defaults.items())
    for name, advantage in ADVANTAGES.items():
        yield f"advantage {name}"
        yield from option_lines(f"rl.advantage.{name}.", advantage)
    yield from (f"reward {name}" for name in REWARDS)
    yield from (f"config {name}" for name in shipped_names())


def metric_lines():
    """Those of objectives. The stored runs hold the names of the trainer's own."""
    logprobs = torch.full((2, 3), -1.0)
    fields = dict.fromkeys(("old_logprobs", "sampling_logprobs", "reference_logprobs"), logprobs)
    fields |= {"logits": torch.randn(2, 3, 9), "teacher_logits": torch.randn(2, 3, 9), "advantages": torch.ones(2)}
    fields |= {"targets": torch.zeros(2, 3, dtype=torch.long), "loss_mask": torch.ones(2, 3)}
    correction = {"rollout_is": "token", "rollout_rs": "token_k2", "rollout_rs_threshold": 1}
    objective = megatron_rl.Objective(["ppo", "topr", "kl", "distill"], rollout_correction=correction)
    yield from (f"metric {name}" for name in objective(**fields)[1])
    sample = {"tokens": [1, 2], "sampling_logprobs": [0, -1], "teacher_logprobs": [0, -2]}
    yield from (f"metric {name}" for name in megatron_rl.compute_advantages([sample], "jsd")[1])


def surface():
    return {*python_lines(), *command_lines(), *config_lines(), *metric_lines()}


if __name__ == "__main__":
    print("\n".join(sorted(surface())))
