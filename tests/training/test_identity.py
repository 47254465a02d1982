"""Whether a stored run is this one, when an older release recorded fewer keys."""

import pytest

from megatron_rl.training.identity import as_stored, difference, identity_of
from megatron_rl.training.job import Job

TAUGHT = ["rl.losses=[ppo, distill]", "rl.teacher.kind=ema"]


def stored_without(path, overrides):
    job = Job("tiny", overrides)
    stored = section = identity_of(job)
    for key in path[:-1]:
        section = section[key]
    del section[path[-1]]
    return stored, as_stored(job.loaded.values)


@pytest.mark.parametrize(
    ("path", "override"),
    [
        (["adam_beta2"], "adam_beta2=0.5"),
        (["rl.epochs_per_rollout"], "rl.epochs_per_rollout=2"),
        (["rl.advantage"], "rl.advantage=rloo"),
        (["rl.rollout_correction"], "rl.rollout_correction.rollout_is=token"),
        (["rl.losses", "ppo", "dual_clip"], "rl.losses.ppo.dual_clip=3"),
        (["rl.teacher", "tau"], "rl.teacher.tau=0.5"),
        (["architecture", "qk_layernorm"], "qk_layernorm=true"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_absent_key_means_its_default(path, override):
    stored = stored_without(path, TAUGHT)
    assert difference(Job("tiny", TAUGHT), *stored) is None
    assert difference(Job("tiny", [*TAUGHT, override]), *stored).startswith(f"its {path[0]} was")


def test_an_absent_key_that_the_old_config_set_keeps_that_value():
    stored = stored_without(["adam_beta2"], ["adam_beta2=0.5"])
    assert difference(Job("tiny", ["adam_beta2=0.5"]), *stored) is None
    assert "was 0.5, and is now 0.999" in difference(Job("tiny"), *stored)
