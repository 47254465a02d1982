"""Built-in rewards, and users' own."""

import time

import pytest
from support.chats import byte_tokenizer

from megatron_rl import InputError, register_reward
from megatron_rl.data.conversations import Conversation
from megatron_rl.data.formats import Prompt
from megatron_rl.rollout.judge import Judge
from megatron_rl.rollout.responses import Response, read_response
from megatron_rl.rollout.rewards import as_rewards
from megatron_rl.samples import as_sample


def scored(spec, texts, answer="7", content="Q", **columns):
    prompt = Prompt(Conversation(content), [1], columns, answer, "p.jsonl, line 4")
    responses = [Response(prompt, text, [2], text, text) for text in texts]
    for reward in as_rewards(spec):
        reward.check(responses[0].prompt)
        Judge([reward], 0.2 if "misbehaves" in spec else 60).score(responses, 3)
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
        ("last_number", 7250, ["7{,}250", r"7\,250"], ["250"]),
        ("last_number", -6, ["-$6", r"-\$6"], ["$6"]),
        ("last_number", 4, ["4"], [r"\frac{3}{4}", "3/4", r"\sqrt{4}"]),
        ("last_number", 36, ["36 cm²", "36 cm^2"], ["2 cm"]),
        ("math", r"\$12.50", [r"\boxed{12.5}", r"\boxed{\$12.50}"], [r"\boxed{12}"]),
        ("math", '["41,300"]', [r"\boxed{41300}", r"\boxed{41,300}"], [r"\boxed{41}"]),
        ("math", r"3\sqrt{2}", [r"Answer: 3\sqrt{2}"], ["Answer: 3"]),
        ("math", "3", ["Answer: 3"], [r"Answer: 3\sqrt{2}"]),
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


@pytest.mark.parametrize("name", ["last_number", "math", "exact_match"])
@pytest.mark.parametrize("answer", ["#DIV/0!", "", float("nan")])
def test_an_answer_that_is_none_is_refused_before_training(name, answer):
    with pytest.raises(InputError, match="remove the row"):
        scored(name, ["0"], answer)


def judged(spec, *turns, opening="", truncated=False, **columns):
    """`turns` alternate between the model and a tool."""
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<think>", "</think>"]})
    parts = [tokenizer.encode(text, add_special_tokens=False) for text in (f"Q{opening}", *turns)]
    mask = [number % 2 for number, part in enumerate(parts) for _ in part]
    sample = as_sample({"tokens": sum(parts, []), "loss_mask": mask, "truncated": truncated}, "")  # noqa: RUF017
    prompt = Prompt(Conversation("Q"), parts[0], columns, "42", "p.jsonl, line 4")
    response = read_response(prompt, sample, tokenizer, (tokenizer.eos_token_id,))
    for reward in as_rewards(spec, max_new_tokens=10):
        reward.check(prompt)
        Judge([reward], 60).score([response], 0)
    assert response.failure is None
    return response


@pytest.mark.parametrize("name", ["last_number", "math"])
@pytest.mark.parametrize(
    ("turns", "opening", "reward"),
    [
        (["<think>Maybe 7.</think>It is 42.</s>"], "", 1),
        (["<think>It is 42."], "", 0),
        (["It is 42."], "<think>\n", 0),
        (["It is 42.</think>I can't say."], "<think>\n", 0),
        (["Let me ask.", "42", "I do not know."], "", 0),
        (["Is it 7?", "no", "It is 42."], "", 1),
    ],
)
def test_built_in_rewards_judge_the_last_turn_after_its_reasoning(name, turns, opening, reward):
    assert judged(name, *turns, opening=opening).rewards == {name: reward}


@register_reward("as_in_verl")
def as_in_verl(data_source, solution_str, ground_truth, extra_info=None):
    right = solution_str == ground_truth and (data_source, extra_info) == ("gsm8k", {"index": 3})
    return {"score": 2.0 * right - 1, "acc": right, "pred": solution_str}


def test_a_function_of_verls_works_unchanged_and_its_other_numbers_are_kept():
    response = judged("as_in_verl", "42", data_source="gsm8k", extra_info={"index": 3})
    assert (response.rewards, response.metrics) == ({"as_in_verl": 1}, {"as_in_verl/acc": 1})


@register_reward("reads_all")
def reads_all(completion, messages, truncated):
    return [message["role"] for message in messages] == ["user", "assistant", "tool", "assistant"] and truncated


def test_a_reward_may_ask_for_the_messages_and_truncated():
    assert judged("reads_all", "a", "b", "c", truncated=True).rewards == {"reads_all": 1}


@pytest.mark.parametrize(("length", "penalty"), [(5, 0), (6, 0), (7, -0.25), (10, -1)])
def test_dapos_length_penalty_counts_the_models_own_tokens(length, penalty):
    response = judged({"length_penalty": {"buffer": 4}}, "a" * (length - 1), "a tool's long output", "b")
    assert response.rewards == {"length_penalty": penalty}
