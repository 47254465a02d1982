"""Rows as other tools and spreadsheets save them are read as they were meant, or refused for the true cause."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.chats import SCHEMA, as_prompted, assistant, byte_tokenizer, encoder, runs, user

from megatron_rl import InputError
from megatron_rl.data.columns import DataOptions
from megatron_rl.data.datasets import Dataset
from megatron_rl.data.formats import PromptFormat, SampleFormat, tokenized
from megatron_rl.data.index import make_index
from megatron_rl.data.sources import as_sources
from megatron_rl.data.tables import Row
from megatron_rl.text.encoder import Encoder
from megatron_rl.text.notes import Note

ROWS = [{"prompt": "What is 1 + 1, exactly?", "answer": "2"}, {"prompt": "Say\nprompt,answer,chosen\n", "answer": "3"}]
TABLE = 'Prompt,Answer\n"What is 1 + 1, exactly?",2\n"Say\nprompt,answer,chosen\n",3\n'
HISTORY = [user("Q1"), assistant("A1"), user("Q2")]


def prompts(path, **options):
    rows_as = PromptFormat(DataOptions(**options), encoder("qwen2_5"), 1)
    index = make_index(as_sources(str(path), "rl.prompts"), rows_as, lambda _: None, limit=999, overlong="skip")
    return Dataset(index, rows_as)


def saved(tmp_path, name, text):
    (tmp_path / name).write_text(text, encoding="utf-8")
    return tmp_path / name


def cells(data):
    return [dict(prompt.columns) for prompt in data.take(range(len(data)))]


def sample(row, pairs=False):
    return SampleFormat(DataOptions(), lambda: encoder("qwen2_5"), pairs).read([Row(row, "row 1")])[0].item


@pytest.mark.parametrize(
    "title",
    [
        "Sums\n",
        "Sums,\n,\n",
        '"Sums, easy"\n\nExported: 2024-01-01; by me\n',
        '"Open quote\n',
        "Prompt,v2\n",
        "sep=,\nSums\n",
    ],
)
def test_a_title_above_the_header_is_skipped_and_reported(tmp_path, title):
    data = prompts(saved(tmp_path, "p.csv", title + TABLE))
    assert cells(data) == ROWS
    count, where = data.index.stats.notes[Note.TITLE]
    assert count == 2
    assert f"line {title.count(chr(10)) + 2}, below" in where


def test_a_title_is_skipped_with_other_delimiters_and_names(tmp_path):
    path = saved(tmp_path, "p.csv", "Sums, easy\nFrage;Ziel\n1,5 + 1;2,5\n")
    assert cells(prompts(path, prompt_column="frage")) == [{"frage": "1,5 + 1", "ziel": "2,5"}]
    with pytest.raises(InputError, match=r"rl\.prompt_column"):
        prompts(path)
    assert cells(prompts(saved(tmp_path, "one.csv", "Sums\nprompt\nQ\n"))) == [{"prompt": "Q"}]


def test_a_cell_that_quotes_a_header_is_no_header(tmp_path):
    data = prompts(saved(tmp_path, "p.csv", TABLE))
    assert (cells(data), data.index.stats.notes) == (ROWS, {})


def test_empty_rows_are_passed_over_in_every_format(tmp_path):
    rows = [{"prompt": None, "answer": None}, ROWS[0], {"prompt": " ", "answer": ""}, ROWS[1]]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "p.parquet")
    lines = "".join(json.dumps(row) + "\n" for row in [*rows, {}, {"prompt": float("nan")}])
    for path in (tmp_path / "p.parquet", saved(tmp_path, "p.jsonl", lines)):
        assert (cells(prompts(path)), prompts(path).skipped) == (ROWS, 0)
    with pytest.raises(InputError, match="every row is empty"):
        prompts(saved(tmp_path, "empty.jsonl", "{}"))


def test_keys_are_read_in_any_letter_case():
    plain = [user("Q1"), assistant("A1", weight=0), user("Q2"), assistant("A2")]
    shouted = [{name.upper(): value for name, value in message.items()} for message in plain]
    for messages in (shouted, json.dumps(shouted)):
        (found,) = tokenized([{"Messages": messages}], lambda: encoder("qwen2_5"), "")
        assert found.to_json()["loss_mask"] == sample({"messages": plain}).to_json()["loss_mask"]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": str([user("Q")])}, "not valid JSON"),
        ({"prompt": '[{"role": "user", "content": "Say "hi""}]'}, "not valid JSON"),
        ({"prompt": "Q", "tools": str([SCHEMA])}, "not valid JSON"),
        ({"prompt": float("nan"), "answer": "2"}, "'prompt' is empty"),
        ({"data": ROWS}, "under 'data'"),
        ({"prompt": as_prompted(encoder("qwen2_5"), {"prompt": "Q"})}, "through the chat template already"),
    ],
)
def test_a_row_that_would_be_misread_is_refused(tmp_path, row, cause):
    with pytest.raises(InputError, match=f"line 1: .*{cause}"):
        prompts(saved(tmp_path, "p.jsonl", json.dumps(row)))


def test_a_system_message_that_the_template_drops_is_refused():
    source = "{% for m in messages if m.role != 'system' %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
    with pytest.raises(InputError, match="drops message 1, whose role is 'system'"):
        as_prompted(Encoder(byte_tokenizer(source)), {"prompt": "Q"}, system_prompt="Be brief.")


def test_verls_rows_with_images_are_refused(tmp_path):
    images = [[], [{"bytes": b"\x89PNG", "path": "0.png"}]]
    rows = [{"prompt": [user("<image>Find x.")], "images": one} for one in images]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "p.parquet")
    with pytest.raises(InputError, match="row 2: the column 'images' holds media"):
        prompts(tmp_path / "p.parquet")


@pytest.mark.parametrize(
    "columns",
    [
        {"Videos": [{"video": "file:///a.mp4"}]},
        {"images": '["a"]'},
        {"image": "cats/1.JPG"},
        {"image": "0001", "system": "<image>"},
        {"image": object()},
        {"image_url": "https://example.com/1"},
        {"audio_path": "a.wav"},
        {"diagram": {"bytes": b"x", "path": None}},
        {"pixel_values": [[0.5]], "tokens": [1, 2]},
        {"prompt": [user("Q", images=["iVBOR"])]},
    ],
)
def test_media_is_refused_wherever_it_is(columns):
    for pairs in (False, True):
        with pytest.raises(InputError, match="only text is supported"):
            sample({"prompt": "Q", "completion": "A", "chosen": "A", "rejected": "B"} | columns, pairs)
    with pytest.raises(InputError, match=r"sample 0: .*only text is supported"):
        tokenized([{"prompt": "Q", "completion": "A"} | columns], lambda: encoder("qwen2_5"), "")


@pytest.mark.parametrize(
    "columns",
    [
        {"images": None, "videos": "[]", "audio": {"bytes": None, "path": None}, "image": float("nan")},
        {"image": "swebench/sweb.eval.x86_64:latest", "docker_image": "python:3.12"},
        {"has_image": False, "num_images": 0, "image_caption": "A cat."},
        {"extra_info": {"target": {"bytes": b"x", "path": "a.png"}}},
    ],
)
def test_columns_without_media_for_the_model_are_kept(columns):
    row = {"prompt": "Q", "completion": "A"}
    assert sample(row | columns)["tokens"].tolist() == sample(row)["tokens"].tolist()


def sharegpt(message):
    return {"from": {"user": "human", "assistant": "gpt"}[message["role"]], "value": message["content"]}


@pytest.mark.parametrize(
    "row",
    [
        {"messages": HISTORY},
        {"Messages": json.dumps(HISTORY), "prompt": "Q2"},
        {"messages": [*HISTORY, assistant("Good")]},
        {"conversations": list(map(sharegpt, HISTORY)), "chosen": sharegpt(assistant("Good"))},
        {"prompt": HISTORY, "chosen": json.dumps(sharegpt(assistant("Good")))},
        {"prompt": HISTORY, "chosen": [{"role": "Assistant", "content": "Good"}], "rejected": [assistant("Bad")]},
        {"chosen": json.dumps([*map(sharegpt, HISTORY), assistant("Good")]), "rejected": [*HISTORY, assistant("Bad")]},
    ],
)
def test_preferences_read_alike(row):
    tokenizer, chosen = encoder("qwen2_5").tokenizer, sample({"chosen": "Good", "rejected": "Bad"} | row, pairs=True)
    for side, reply in ((chosen, "Good"), (chosen["rejected"], "Bad")):
        tokens = side["tokens"].tolist()
        assert tokens == tokenizer.apply_chat_template([*HISTORY, assistant(reply)])["input_ids"]
        assert runs(tokenizer, tokens, side["loss_mask"]) == [f"{reply}<|im_end|>"]


def test_a_sides_weight_counts_once():
    row = {"prompt": "Q", "chosen": assistant("A", loss_weight=0.5), "rejected": "B"}
    assert sample(row, pairs=True)["loss_mask"].max() == 0.5


@pytest.mark.parametrize(
    ("row", "cause"), [({"question": "Q"}, "have no prompt"), ({"messages": HISTORY[:2]}, "that is not 'chosen'")]
)
def test_a_preference_without_a_clear_context_is_refused(row, cause):
    with pytest.raises(InputError, match=cause):
        sample(row | {"chosen": "Good", "rejected": "Bad"}, pairs=True)
