"""Built-in rewards, and users' own."""

import functools
import json

import pytest
import support.user_rewards  # noqa: F401  It registers its rewards.
from support.chats import byte_tokenizer

from megatron_rl import InputError
from megatron_rl.data.formats import Prompt
from megatron_rl.rewards.inputs import RewardInput, read_response
from megatron_rl.rewards.registry import as_rewards
from megatron_rl.rewards.scorer import RewardScorer
from megatron_rl.text.conversation import Conversation
from megatron_rl.types.samples import as_sample


@functools.cache
def scorer_of(spec):
    """Keep each scorer, since its worker takes a second to import math-verify."""
    return RewardScorer(as_rewards(json.loads(spec), max_new_tokens=10), 60)


@pytest.fixture(scope="module", autouse=True)
def _end_workers():
    yield
    scorer_of.cache_clear()


def score(spec, responses):
    scorer = scorer_of(json.dumps(spec))
    for reward in scorer.rewards:
        reward.check(responses[0].prompt)
    scorer.score(responses, 3)


def scored(spec, texts, answer="7", content="Q", **columns):
    prompt = Prompt(Conversation(content), [1], columns, answer, "p.jsonl, line 4")
    responses = [RewardInput(prompt, text, [2], text, text) for text in texts]
    score(spec, responses)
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
        ("math", "14", [r"So it is \fbox{14}.", r"So \boxed {14}", r"Not 3: $\boxed 14$."], [r"14? \fbox{15}."]),
        ("math", r"\fbox{\frac{1}{2}}", [r"Not 3, but \framebox{0.5}"], [r"\fbox{2}"]),
        ("math", "(1,200)", [r"\boxed{(1, 200)}"], [r"\boxed{-1200}"]),
        ("last_number", "\u20107", ["-7", "\u20117"], ["7"]),
        ("math", "3", ["Answer: 3"], [r"Answer: 3\sqrt{2}"]),
        ("math", "Half. #### 1/2", [r"So $\boxed{0.5}$.", r"$\frac{2}{4}$"], ["It is 2.", "No idea"]),
    ],
)
def test_built_in_rewards(spec, answer, right, wrong):
    assert [sum(r.rewards.values()) for r in scored(spec, right + wrong, answer)] == [1] * len(right) + [0] * len(wrong)


@pytest.mark.parametrize(
    "answer",
    ["(7)", "7-", "($7.00)", "$ (1,200.50)", "(1,200)", "7.5 -", "- 7", "USD-7", "±7", "<7", "7!", "7 million", "7k"],
)
def test_an_answer_whose_sign_or_size_is_in_doubt_is_refused(answer):
    with pytest.raises(InputError, match="Write it like -"):
        scored("last_number", ["7"], answer)


@pytest.mark.parametrize("answer", ["(7)", "7-"])
def test_math_refuses_a_spreadsheets_negative_number_too(answer):
    with pytest.raises(InputError, match="may be a negative number"):
        scored("math", ["7"], answer)


@pytest.mark.parametrize("answer", ["7 km", "$7", "x = 7", "7 (apples)", "a 7-day week", "7%", "7 m s^-1", "+7", "7."])
def test_a_unit_or_a_name_may_stand_beside_an_answer(answer):
    assert scored("last_number", ["7"], answer)[0].rewards == {"last_number": 1}


def test_trl_style_rewards_get_the_other_columns():
    responses = scored("as_in_trl", ["ab", ""], content=[{"role": "user", "content": "Q"}], Level=10)
    assert [response.rewards for response in responses] == [{"as_in_trl": 23}, {}]


def test_math_verify_does_not_warn_that_its_own_time_limit_is_off(capfd):
    assert scored({"math": {"weight": 2}}, ["$1/2$"], "0.5")[0].rewards == {"math": 1}  # in a worker of its own
    assert not capfd.readouterr().err


def test_a_dict_without_a_reward_is_no_abstention():
    assert "no 'reward' key, only ['value']" in scored("wrong_key", ["a"])[0].failure


@pytest.mark.parametrize("name", ["last_number", "math", "exact_match"])
@pytest.mark.parametrize("answer", ["#DIV/0!", "", float("nan")])
def test_an_answer_that_is_none_is_refused_before_training(name, answer):
    with pytest.raises(InputError, match="remove the row"):
        scored(name, ["0"], answer)


def scored_turns(spec, *turns, opening="", truncated=False, **columns):
    """`turns` alternate between the model and a tool."""
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<think>", "</think>"]})
    parts = [tokenizer.encode(text, add_special_tokens=False) for text in (f"Q{opening}", *turns)]
    mask = [number % 2 for number, part in enumerate(parts) for _ in part]
    sample = as_sample({"tokens": sum(parts, []), "loss_mask": mask, "truncated": truncated}, "")  # noqa: RUF017
    prompt = Prompt(Conversation("Q"), parts[0], columns, "42", "p.jsonl, line 4")
    response = read_response(prompt, sample, tokenizer, (tokenizer.eos_token_id,))
    score(spec, [response])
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
    assert scored_turns(name, *turns, opening=opening).rewards == {name: reward}


@pytest.mark.parametrize(("turns", "count", "reward"), [(["42"], 2, 1), (["a", "b", "c"], 4, -1)])
def test_a_function_of_verls_gets_its_turns_and_is_trained_on_its_score(turns, count, reward):
    response = scored_turns("as_in_verl", *turns, data_source="gsm8k", extra_info={"index": 3})
    assert response.rewards == {"as_in_verl": reward}
    assert response.metrics == {"as_in_verl/reward": 0.25, "as_in_verl/turns": count}
    assert response.prompt.columns["extra_info"] == {"index": 3}


def test_a_pattern_from_a_column_sees_the_think_tags_that_it_names():
    assert scored_turns("regex", "<think>a</think>b", pattern="^<think>a</think>b$").rewards == {"regex": 1}
    assert scored_turns("regex", "<think>I think</think>b", pattern="I think").rewards == {"regex": 0}


@pytest.mark.slow
def test_trls_own_rewards_work_unchanged():
    spec = ["trl.rewards:accuracy_reward", "trl.rewards:think_format_reward"]
    chat = [{"role": "user", "content": "Q"}]
    responses = scored(spec, [r"<think>a</think>\boxed{7}", r"\boxed{8}"], content=chat, solution="$7$")
    assert [list(response.rewards.values()) for response in responses] == [[1, 1], [0, 0]]


def test_a_reward_may_ask_for_the_messages_and_truncated():
    assert scored_turns("reads_all", "a", "b", "c", truncated=True).rewards == {"reads_all": 1}


@pytest.mark.parametrize(("length", "penalty"), [(5, 0), (6, 0), (7, -0.25), (10, -1)])
def test_dapos_length_penalty_counts_the_models_own_tokens(length, penalty):
    response = scored_turns({"length_penalty": {"buffer": 4}}, "a" * (length - 1), "a tool's long output", "b")
    assert response.rewards == {"length_penalty": penalty}
