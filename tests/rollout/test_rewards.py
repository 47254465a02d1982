"""Built-in rewards, and users' own."""

import time

import pytest

from megatron_rl import register_reward
from megatron_rl.data.conversations import Conversation
from megatron_rl.data.formats import Prompt
from megatron_rl.rollout.responses import Response
from megatron_rl.rollout.rewards import as_rewards


def scored(spec, texts, answer="7", content="Q", **columns):
    prompt = Prompt(Conversation(content), [1], columns, answer, "p.jsonl, line 4")
    responses = [Response(prompt, text, [2], text, text) for text in texts]
    for reward in as_rewards(spec):
        reward.check(responses[0].prompt)
        reward.score(responses, 3, 0.2 if "misbehaves" in spec else 60)
    return responses


@pytest.mark.parametrize(
    ("spec", "answer", "right", "wrong"),
    [
        ("exact_match", 7, [" 7\n"], ["7.", "77"]),
        ({"regex": {"pattern": r"^\d{2}$"}}, None, ["42"], ["421"]),
        ("last_number", "3 + 4 = 7\n#### 1,200", ["It is 1200.", "$1,200.00", "2-1200"], ["1200 or 3", "-1200", ""]),
        ("last_number", "1.2E+03", ["1200", "about 12e2."], ["3", "1.2"]),
        ("math", "1.2E+03", ["It is 1200."], ["It is 3."]),
        ("exact_match", ["4", "four"], ["4", "four"], ["['4', 'four']", "5"]),
        ("last_number", [2, -2], ["x = -2", "2"], ["3"]),
        ("math", ["1/2", "3"], ["It is 3."], ["It is 2."]),
        ("last_number", -0.5, ["-0.50", "x = −.5"], ["0.5"]),
        ("math", "Half. #### 1/2", [r"So $\boxed{0.5}$.", r"$\frac{2}{4}$"], ["It is 2.", "No idea"]),
    ],
)
def test_built_in_rewards(spec, answer, right, wrong):
    assert [sum(r.rewards.values()) for r in scored(spec, right + wrong, answer)] == [1] * len(right) + [0] * len(wrong)


@register_reward("as_in_trl")
def as_in_trl(prompts, completions, completion_ids, level, trainer_state, **kwargs):
    assert len(prompts) == len(completion_ids) == len(kwargs["answer"])
    return [
        len(c[0]["content"]) * n + trainer_state.global_step if c[0]["content"] else None
        for c, n in zip(completions, level, strict=True)
    ]


@register_reward("misbehaves")
async def misbehaves(completions, **kwargs):
    while "hang" in completions:
        try:  # noqa: SIM105
            time.sleep(10)
        except Exception:
            pass
    return [1 / float(text) for text in completions]


def test_trl_style_rewards_get_the_other_columns():
    responses = scored("as_in_trl", ["ab", ""], content=[{"role": "user", "content": "Q"}], Level=10)
    assert [response.rewards for response in responses] == [{"as_in_trl": 23}, {}]


def test_a_failing_reward_is_reported_with_its_own_sample():
    good, *bad = scored("misbehaves", ["2", "0", "nan", "hang"])
    assert (good.rewards, good.failure) == ({"misbehaves": 0.5}, None)
    for response, cause in zip(
        bad, ["ZeroDivisionError", "not a finite number", "reward_timeout_seconds"], strict=True
    ):
        assert response.failure.startswith(
            f"p.jsonl, line 4: the reward 'misbehaves' failed on the completion '{response.text}'"
        )
        assert cause in response.failure


@register_reward("wrong_key")
def wrong_key(completions):
    return [{"value": 1} for _ in completions]


def test_a_dict_without_a_reward_is_no_abstention():
    assert "no 'reward' key, only ['value']" in scored("wrong_key", ["a"])[0].failure
