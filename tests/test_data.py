"""Prompts, samples and rewards as users bring them."""

import copy
import dataclasses
import itertools
import json
import math
import time

import pyarrow
import pyarrow.parquet
import pytest
import torch

from megatron_rl import InputError, register_reward
from megatron_rl.batch import as_sample
from megatron_rl.rollout import builtin_rewards
from megatron_rl.rollout.datasets import Prompt
from megatron_rl.rollout.episodes import Episode
from megatron_rl.rollout.rewards import Response, as_rewards
from megatron_rl.rollout.self_distillation import SelfDistillation
from megatron_rl.training.job import Job

QUESTIONS = [("What is 2 + 3, {roughly}; ${HOME}?", "5"), ('Сколько "будет"\n7 + 8?', "15")]
PROMPT_FILES = {
    "clean.jsonl": "".join(json.dumps({"prompt": q, "answer": a}) + "\n" for q, a in QUESTIONS),
    "windows.jsonl": "\ufeff"
    + "\r\n\r\n".join(json.dumps({"Prompt": q, "Answer": float(a)}, ensure_ascii=False) for q, a in QUESTIONS),
    "array.json": json.dumps(
        [{"prompt": [{"role": "user", "content": q}], "answer": int(a)} for q, a in QUESTIONS], indent=2
    ),
    "excel.csv": "\ufeffPROMPT;Answer\r\n"
    + "".join('"{}";{}\r\n'.format(q.replace('"', '""'), a) for q, a in QUESTIONS),
    "verl.parquet": [
        {"prompt": [{"role": "user", "content": q}], "reward_model": {"ground_truth": a}} for q, a in QUESTIONS
    ],
}


def dataset(tmp_path, name, content, *overrides, key="prompts", config="quickstart"):
    if isinstance(content, list):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(content), tmp_path / name)
    else:
        (tmp_path / name).write_bytes(content.encode())
    job = Job(config, [f"rl.{key}={tmp_path / name}", "rl.eval_prompts=null", *overrides])
    return job, job.data[key]


@pytest.mark.parametrize("name", PROMPT_FILES)
def test_prompt_files_read_alike(tmp_path, name):
    job, prompts = dataset(tmp_path, name, PROMPT_FILES[name])
    assert len(prompts) == 2
    for index, (question, answer) in enumerate(QUESTIONS):
        chat = (
            f"<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
        )
        assert job.encoder.tokenizer.decode(prompts[index].tokens) == chat
        assert builtin_rewards.exact_match(answer, prompts[index].answer) == 1


def test_overlong_prompts_are_counted_or_refused(tmp_path):
    text = json.dumps({"prompt": "a " * 600, "answer": 1}) + "\n" + PROMPT_FILES["clean.jsonl"]
    _, prompts = dataset(tmp_path, "long.jsonl", text)
    assert (len(prompts), prompts.skipped) == (2, 1)
    assert sorted(prompts.place(position, 7) for position in (2, 3)) == [0, 1]
    with pytest.raises(InputError, match="long.jsonl, line 1: this takes .* more than seq_length"):
        dataset(tmp_path, "long.jsonl", text, "rl.overlong=stop")


def test_text_samples_train_on_the_assistants_tokens(tmp_path):
    turns = [
        {"role": role, "content": text}
        for role, text in zip(["user", "assistant"] * 2, ["Hi", "Hello", "Hello", "Bye {x}"], strict=True)
    ]
    rows = [{"messages": turns}, {"prompt": "2 + 2?", "completion": 4}, {"prompt": turns[:3], "completion": "Bye"}]
    job, samples = dataset(
        tmp_path, "chat.jsonl", "\n".join(map(json.dumps, rows)), "rl.losses=cross_entropy", key="samples"
    )
    trained = [job.encoder.tokenizer.decode(samples[i]["tokens"][samples[i].live]) for i in range(3)]
    assert trained == ["Hello<|im_end|>Bye {x}<|im_end|>", "4<|im_end|>", "Bye<|im_end|>"]


DROPS_EARLIER_REASONING = """
{%- set last = messages | map(attribute='role') | list | reverse | list %}
{%- for m in messages %}
{%- set is_recent = loop.revindex0 < last.index('user') %}
{{- '<|im_start|>' + m.role + '\\n' + (m.content if is_recent else m.content.split('</think>')[-1]) + '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{- '<|im_start|>assistant\\n' }}{%- endif %}"""


def test_tool_output_is_not_trained_when_the_template_drops_earlier_reasoning():
    encoder = Job("quickstart").encoder
    encoder = dataclasses.replace(encoder, tokenizer=copy.deepcopy(encoder.tokenizer))
    encoder.tokenizer.chat_template = DROPS_EARLIER_REASONING
    roles = ["user", "assistant", "tool", "assistant", "user", "assistant"]
    texts = ["Q", "<think>a</think>call", "output", "<think>b</think>one", "Q", "<think>c</think>two"]
    sample = encoder.conversation([{"role": r, "content": t} for r, t in zip(roles, texts, strict=True)])
    trained = encoder.tokenizer.decode(list(itertools.compress(sample["tokens"], sample["loss_mask"])))
    assert trained == "call<|im_end|>one<|im_end|><think>c</think>two<|im_end|>"


GOOD = {"tokens": [1, 2, 3], "loss_mask": [0, 1, 1], "sampling_logprobs": [0, -1, -2], "advantages": 0.5}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "text.jsonl",
            '{"Tokens": ["1", 2.0, "3"], "loss_mask": [true, true, true], '
            '"sampling_logprobs": [null, "-1", -2], "advantages": "0.5", "id": "a"}',
        ),
        ("cells.csv", 'tokens,loss_mask,sampling_logprobs,advantages,reward\n"[1, 2, 3]","[0,1,1]","[0,-1,-2]",0.5,\n'),
    ],
)
def test_sample_files_read_alike(tmp_path, name, text):
    sample = dataset(tmp_path, name, text, key="samples", config="tiny")[1][0]
    assert sample["tokens"].tolist() == [1, 2, 3]
    assert [sample.at_loss_tokens(field).tolist() for field in ("sampling_logprobs", "advantages")] == [
        [-1, -2],
        [0.5, 0.5],
    ]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tokens": [1, 2, 8]}, "holds the id 8"),
        ({"tokens": [1, 2.5, 3]}, "whole numbers"),
        ({"tokens": []}, "non-empty"),
        ({"tokens": "one two"}, "must hold numbers"),
        ({"loss_mask": [1, 1]}, "loss_mask has 2 entries but tokens has 3"),
        ({"loss_mask": [0, -1, 1]}, "0 or more"),
        ({"sampling_logprobs": None}, "no 'sampling_logprobs' or 'old_logprobs'"),
        ({"sampling_logprobs": [0, math.nan, 0]}, r"sampling_logprobs\[1\] is not a finite"),
        ({"advantages": None}, "no 'advantages'"),
        ({"advantages": None, "reward": 1, "group": "a"}, "no other sample is in its group"),
        ({"loss_mask": None, "response_mask": [0, 0, 1]}, "'response_mask' is not read as a mask"),
        ({"loss_mask": None, "labels": [-100, 2, 3]}, "Give 'loss_mask'"),
        ({"sampling_logprobs": [0, 0.4, 1.2]}, "Check its sign"),
        ({"old_logprob": [0, 0, 0]}, "Did you mean 'old_logprobs'"),
        ({key: [1] * 17 for key in GOOD}, "more than seq_length"),
    ],
)
def test_bad_samples_name_their_line(tmp_path, change, message):
    with pytest.raises(InputError, match=f"bad.jsonl, line 3: .*{message}"):
        dataset(
            tmp_path, "bad.jsonl", f"{json.dumps(GOOD)}\n\n{json.dumps(GOOD | change)}\n", key="samples", config="tiny"
        )


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "1?", "answer": 1}, r"no value in the column 'prompt'; the row has \['question', 'answer'\]"),
        ({"prompt": "1?"}, "takes 'answer'.*rl.answer_column"),
        ({"prompt": "1?", "answer": "1,5"}, "not one number"),
        ({"prompt": [{"text": "1?"}], "answer": 1}, "list of messages"),
    ],
)
def test_bad_prompts_name_their_line(tmp_path, row, message):
    with pytest.raises(InputError, match=f"bad.jsonl, line 1: .*{message}"):
        dataset(tmp_path, "bad.jsonl", json.dumps(row))


def test_offline_groups_may_lie_anywhere_in_the_file(tmp_path):
    rows = [
        GOOD | {"advantages": None, "reward": reward, "group": group}
        for reward, group in ((1, "a"), (5, 2), (3, "a"), (5, "2"))
    ]
    _, samples = dataset(
        tmp_path, "g.jsonl", "\n".join(map(json.dumps, rows)), "rl.advantage=centered", key="samples", config="tiny"
    )
    assert [samples[index]["advantages"].item() for index in range(4)] == [-1, 0, 1, 0]


def scored(spec, texts, answer="7", content="Q", **columns):
    responses = [Response(Prompt(content, [1], columns, answer, "p.jsonl, line 4"), text, [2]) for text in texts]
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


def test_what_the_self_distillation_teacher_reads():
    encoder = Job("quickstart", ["rl.chat_template=false", "rl.system_prompt=null"]).encoder
    options = SelfDistillation(
        template="{x} {question}|{solution}|{feedback}",
        solution_template="S {solution}",
        feedback_template="F {feedback}",
    )

    def read(*members, seq_length=99):
        prompt = Prompt("Q {solution}", [1], {}, None, "")
        group = [
            Episode(as_sample({"tokens": [1, 2], "reward": reward}, ""), Response(prompt, text, [2], feedback=feedback))
            for reward, text, feedback in members
        ]
        taught = options.teach(group, encoder, seq_length)
        return [encoder.tokenizer.decode(s["teacher_prompt_tokens"]) if s["distill_mask"] else None for s in taught]

    assert read((1, "{feedback}", []), (0, "no", ["low"])) == [None, "{x} Q {solution}|S {feedback}|F low"]
    assert read((0, "a", ["low"]), (0, "b", [])) == ["{x} Q {solution}||F low", None]
    assert read((1, "a", []), (1, "b", []), seq_length=5) == [None, None]


def test_teachers_are_matched_by_their_tokenizers(models, tmp_path):
    import shutil

    from megatron_rl.models.tokenizer import _null_tokenizer

    def job(teacher_ids):
        for name, size in (("wide", 37), ("narrow_teacher", teacher_ids)):
            _null_tokenizer(size).save_pretrained(shutil.copytree(models[name], tmp_path / f"{name}{teacher_ids}"))
        folders = [
            f"hf_model={tmp_path}/wide{teacher_ids}",
            f"rl.teacher.hf_model={tmp_path}/narrow_teacher{teacher_ids}",
        ]
        return Job("distill", folders)

    assert job(37).vocab_size == 37
    with pytest.raises(InputError, match="rl.teacher.hf_model: .* another tokenizer"):
        job(36)


def test_samples_survive_json():
    sample = as_sample(
        GOOD | {"teacher_topk_ids": [[], [1, 2], [3, 4]], "teacher_topk_logprobs": [None, [-0.1, -3], [-0.7, -1]]}, ""
    )
    again = as_sample(json.loads(json.dumps(sample.to_json(), allow_nan=False)), "")
    torch.testing.assert_close(dict(again), dict(sample), atol=0, rtol=0, equal_nan=True)
