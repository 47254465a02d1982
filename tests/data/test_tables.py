"""Data and config files as people save them give the clean file's rows, or an error that names the place."""

import csv
import gzip
import hashlib
import io
import json
import math
import os
import pickle
import random
import subprocess
import sys
import tempfile
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from megatron_rl.base.errors import InputError
from megatron_rl.data import csv_reader, json_reader, tables, text_files
from megatron_rl.data.tables import open_table
from megatron_rl.data.text_files import read_text
from megatron_rl.text.cells import column, normalize_name

ROWS = [
    {"prompt": 'Say "hi", then; stop\n\nnow', "answer": "007"},
    {"prompt": "${oc.env:HOME} {x} [y]", "answer": ""},
    {"prompt": "Привет 你好 🙂\u2028é", "answer": "1,5"},
]
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"]


def as_csv(rows, delimiter=",", header=("prompt", "answer"), extra=()):
    out = io.StringIO()
    lines = [header, *(row.values() for row in rows)]
    csv.writer(out, delimiter=delimiter, lineterminator="\n").writerows([*line, *extra] for line in lines)
    return out.getvalue()


def as_jsonl(rows, separator="\n", **options):
    return "".join(json.dumps(row, **options) + separator for row in rows)


def encode(text, encoding, newline):
    return ("\ufeff" * encoding.endswith("-be") + text.replace("\n", newline)).encode(encoding)


@pytest.fixture
def save(tmp_path):
    def write(name, content):
        path = tmp_path / name
        if isinstance(content, pa.Table):
            pq.write_table(content, path, row_group_size=2)
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


def assert_rows(path, expected):
    table = open_table(path)
    assert list(table) == expected
    assert [table[i] for i in reversed(range(len(table)))] == expected[::-1]
    assert table[-1] == expected[-1]
    with pytest.raises(IndexError):
        table[len(expected)]
    assert table.digest == hashlib.sha256(path.read_bytes()).hexdigest()
    return table


LAYOUTS = {
    "clean.jsonl": as_jsonl(ROWS, ensure_ascii=False),
    "blank_lines.ndjson": "\n" + as_jsonl(ROWS, "\n \n"),
    "joined.jsonl": as_jsonl(ROWS, "\n\ufeff"),
    "commas.jsonl": as_jsonl(ROWS, ",\n"),
    "partly_pretty.jsonl": as_jsonl(ROWS[:2]) + as_jsonl(ROWS[2:], indent=2),
    "pretty.jsonl": as_jsonl(ROWS, indent=2),
    "lines.json": as_jsonl(ROWS).rstrip(),
    "array.JSON": json.dumps(ROWS, indent=1, ensure_ascii=False),
    "array.jsonl": json.dumps(ROWS),
    "clean.csv": as_csv(ROWS).rstrip(),
    "semicolons.csv": as_csv(ROWS, ";"),
    "tabs.csv": as_csv(ROWS, "\t"),
    "clean.tsv": as_csv(ROWS, "\t"),
    "declared.csv": "sep=:\n" + as_csv(ROWS, ":"),
    "header.csv": as_csv(ROWS, header=(" Prompt ", "ANSWER")),
    "padding.csv": "\n,,,\n" + as_csv(ROWS, extra=("", "")) + ",,,\n\n",
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_encoding_and_line_end_gives_the_same_rows(save, name):
    for encoding in ENCODINGS:
        for newline in ("\n", "\r\n", "\r"):
            assert_rows(save(name, encode(LAYOUTS[name], encoding, newline)), ROWS)


@pytest.mark.parametrize("chunk", [1, 2, 3, 7, 64])
def test_json_is_read_across_any_buffer_boundary(save, monkeypatch, chunk):
    monkeypatch.setattr(json_reader, "_CHUNK_CHARS", chunk)
    rng = random.Random(chunk)
    values = [-math.inf, True, None, -1.5e-7, [1, {"a": []}], '🙂\\"\n}', "x" * 40]
    rows = [{f"é{i}": rng.choice(values) for i in range(rng.randrange(4))} for _ in range(60)]
    text = "".join(json.dumps(row, ensure_ascii=rng.random() < 0.5) + "\n\n" for row in rows)
    table = assert_rows(save("p.jsonl", encode(text, "utf-16", "\r\n")), rows)
    assert [table.where(i) for i in range(60)] == [f"{table.path}, line {2 * i + 1}" for i in range(60)]


def test_csv_round_trips_random_text(save):
    rng = random.Random(0)
    rows = [{"prompt": "".join(rng.choices('a ,;\t"\n🙂', k=rng.randrange(9))), "answer": str(i)} for i in range(300)]
    rows.append({"prompt": "x" * 200_000, "answer": "longer than a block and than the csv module's default limit"})
    for delimiter in ",;\t":
        assert_rows(save("p.csv", as_csv(rows, delimiter)), rows)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('prompt\nOne, two\nthree; four\n"a, ""b"""\n', [{"prompt": p} for p in ("One, two", "three; four", 'a, "b"')]),
        ('a, b\n1, "x, y"\n', [{"a": "1", "b": "x, y"}]),
        ("a,b\n1, x\n", [{"a": "1", "b": " x"}]),
        (",a,b\n0,x,y\n", [{"a": "x", "b": "y"}]),
        ("a,b\n1,2,\n3,4,\n", [{"a": "1", "b": "2"}, {"a": "3", "b": "4"}]),
        ('"a,b";c\n1,5;2\n', [{"a,b": "1,5", "c": "2"}]),
    ],
)
def test_the_header_decides_how_rows_are_split(save, text, expected):
    assert_rows(save("p.csv", text), expected)


def test_json_keeps_junk_numbers(save):
    nan, infinity = open_table(save("p.jsonl", '{"x": [NaN, -Infinity]}'))[0]["x"]
    assert math.isnan(nan) and infinity == -math.inf


def test_parquet_gives_plain_lists_and_dicts(save):
    rows = [
        {"prompt": [{"role": "user", "content": f"q{i}"}], "reward_model": {"ground_truth": str(i)}} for i in range(5)
    ]
    table = assert_rows(save("p.parquet", pa.Table.from_pylist(rows)), rows)
    assert column(table[3], "reward_model.ground_truth") == "3"
    assert table.where(3) == f"{table.path}, row 4"


def test_where_names_the_first_line_of_a_row(save):
    assert open_table(save("p.csv", "sep=,\n\n" + as_csv(ROWS))).where(1).endswith("p.csv, line 7")
    assert open_table(save("p.json", json.dumps(ROWS, indent=1))).where(1).endswith("p.json, line 6")
    assert open_table(save("p.json", json.dumps(ROWS))).where(1).endswith("p.json, line 1, row 2")


def test_column_lookup():
    row = {" Prompt": 1, "a": 2, "A": 3, "x.y": {"Z": None}, "x": {"w": 4}}
    assert [column(row, name, "none") for name in ("PROMPT", "A", "x.y.z", "X.w", "x.w.v")] == [1, 3, None, 4, "none"]
    assert normalize_name(" Re\u0301ponse ") == "réponse"
    with pytest.raises(InputError, match="Spell it exactly"):
        column(row, " a")


BAD = [
    ("p.jsonl", '{"a": 1}\n{"a": x}\n', "line 2: invalid JSON"),
    ("p.jsonl", '{"a": 1}\n{"a": "cut', "line 2: invalid JSON"),
    ("p.jsonl", '{"a": 1\n{"a": 2}\n', "starts on line 1"),
    ("p.jsonl", '{"a": 1}\n"text"\n', "line 2: expected an object"),
    ("p.jsonl", '[{"role": "user"}]\n[{"role": "user"}]\n', "line 2: text follows the array"),
    ("p.jsonl", '\n{"b": {"a": 1, "a": 2}}', "line 2: the key 'a' appears twice"),
    ("p.jsonl", '{"a": "\\ud83d"}', "line 1: .* half of a character"),
    ("p.jsonl", '{"a": ' + "1" * 5000 + "}", "line 1: an integer has too many digits"),
    ("p.jsonl", '{"a": ' + "[" * 32 + "]" * 32 + "}", "line 1: nested more than 32"),
    ("p.jsonl", '{"a": ' + "[" * 100_000, "line 1: nested more than 32"),
    ("p.jsonl", b'{"a": 1}\r\n' * 9000 + b'{"a": "caf\xe9"}', "line 9001: not UTF-8"),
    ("p.jsonl", '{"a": 1}\n{"a": 2}'.encode("utf-16-le")[:-1], "line 2: not UTF-8"),
    ("p.jsonl", b'{"a": 1}\n\0\0\0', "line 2: not UTF-8"),
    ("p.jsonl", pickle.dumps(ROWS), "a pickle"),
    ("p.jsonl", "", "empty"),
    ("p.json", '[{"a": 1},\n{"a": 2}', "line 2: the array has no closing"),
    ("p.json", " []", "no rows"),
    ("p.csv", b"a,b\n1,2\ncaf\xe9,3\n", "line 3: not UTF-8"),
    ("p.csv", "a,b\n1,2\n1,2,3\n", "line 3: 3 cell"),
    ("p.csv", "a,b\n1,2\nx, y,\n", "line 3: 3 cell"),
    ("p.csv", "a,b\n1\n", "line 2: 1 cell"),
    ("p.csv", 'a,b\n1,"open\n2,3\n', "line 2: a quoted cell is left open"),
    ("p.csv", "a,A \n1,2\n", "line 1: the column 'a' appears twice"),
    ("p.csv", "a,b;c\n1,2;3\n", "line 1: .*sep="),
    ("p.csv", "a,b\n1,2\n\ufeffa,b\n", "line 3: the header is repeated"),
    ("p.csv", "Report\n" + as_csv(ROWS), "line 1: .*title"),
    ("p.csv", "Report\nMy prompt;My answer\nx;y\n", "line 1: .*title"),
    ("p.csv", 'Report\n"a","b"\n', "line 2: .*title"),
    ("p.csv", "Report,\na,b\n1,2\n", "line 2: .*title"),
    ("p.csv", "a,b\n", "no rows"),
    ("p.csv", "\n\n", "no rows"),
    ("p.pkl", "x", "pickles"),
    ("p.txt", "x", "unknown suffix"),
    ("p.parquet", "PAR1 cut short", "not valid Parquet"),
    ("p.parquet", pa.table([[1], [2]], names=["a", "a"]), "'a' appears twice"),
    ("p.parquet", pa.table({"a": pa.array([b"\xe9"]).view(pa.string())}), "not valid Parquet"),
    ("p.parquet", pa.table({"a": [json.loads('{"a":' * 32 + "1" + "}" * 32)]}), "nested more than 32"),
    ("p.parquet", pa.table({"a": pa.array([], pa.string())}), "no rows"),
]


@pytest.mark.parametrize(("name", "content", "message"), BAD, ids=[f"{name} {message}" for name, _, message in BAD])
def test_a_bad_file_is_refused_on_opening(save, name, content, message):
    path = save(name, content)
    with pytest.raises(InputError, match=message) as caught:
        open_table(path)
    assert str(caught.value).startswith(str(path))


def peak_bytes(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "start", "filler"),
    [
        ("p.json", '[\n{"a": "', "x"),
        ("p.jsonl", '{}\n{"a": "', "x"),
        ("p.csv", "a\n", "x"),
        ("p.csv", 'a\n"', "x" * 9 + "\n"),
    ],
)
def test_an_endless_record_is_refused_without_reading_it(save, monkeypatch, name, start, filler):
    for module in (text_files, csv_reader, json_reader):
        monkeypatch.setattr(module, "MAX_RECORD_CHARS", 1000)
    path = save(name, start + filler * (4_000_000 // len(filler)))

    def refuse():
        with pytest.raises(InputError, match="line 2: a record is over 1,000"):
            open_table(path)

    assert peak_bytes(refuse) < 1_000_000


def test_a_huge_row_group_is_refused(save, monkeypatch):
    monkeypatch.setattr(tables, "MAX_ROW_GROUP_BYTES", 10)
    with pytest.raises(InputError, match="smaller row_group_size"):
        open_table(save("p.parquet", pa.Table.from_pylist(ROWS)))


@pytest.mark.parametrize(("name", "dump"), [("p.jsonl", as_jsonl), ("p.json", json.dumps), ("p.csv", as_csv)])
def test_memory_does_not_follow_file_size(save, name, dump):
    def peak(count):
        path = save(name, dump([{"prompt": "x" * 2000 + "\n" + "y" * 2000, "answer": "1"}] * count))
        return peak_bytes(lambda: sum(1 for _ in open_table(path)))

    assert peak(1200) - peak(200) < 100_000  # The file grows by 4 MB.


def test_tables_survive_a_fork_a_pickle_and_a_change_of_directory(save, tmp_path):
    save("p.csv", as_csv(ROWS))
    save("p.parquet", pa.Table.from_pylist(ROWS))
    # A fresh interpreter, because forking one that has run other tests' threads can hang.
    script = f"""
import os, pickle
from megatron_rl.data.tables import open_table
os.chdir({str(tmp_path)!r})
opened = [open_table("p.csv"), open_table("p.parquet")]
readers = [iter(table) for table in opened]
first = [next(reader) for reader in readers]
os.chdir("/")
child = os.fork()
for table, row, reader in zip(opened, first, readers):
    assert [row, *reader] == list(pickle.loads(pickle.dumps(table))) == {ROWS!a}
assert not child or os.waitpid(child, 0)[1] == 0
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)


def test_converted_files_take_one_descriptor_and_leave_nothing_behind(save, tmp_path, monkeypatch):
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    shards = [[row | {"answer": str(number)} for row in ROWS] for number in range(30)]
    paths = [save(f"{number}.csv.gz", gzip.compress(as_csv(rows).encode())) for number, rows in enumerate(shards)]
    before = len(os.listdir("/proc/self/fd"))
    opened = [open_table(path) for path in paths]
    with pytest.raises(InputError, match="line 3"):
        open_table(save("bad.csv", "a,b\n1,2\n3\n"))
    opened += pickle.loads(pickle.dumps(opened))
    assert [list(table) for table in opened] == shards * 2
    assert len(os.listdir("/proc/self/fd")) <= before + 1
    assert not os.listdir(tmp_path / "temporary")


def test_plain_json_lines_are_not_copied(save, monkeypatch):
    monkeypatch.setattr(tables, "_temporary_file", lambda: pytest.fail("The file was copied."))
    assert_rows(save("p.jsonl", encode(LAYOUTS["blank_lines.ndjson"], "utf-8-sig", "\r\n")), ROWS)


def test_a_file_that_changes_is_not_misread(save):
    table = open_table(save("p.csv", as_csv(ROWS)))
    save("p.csv", as_csv(ROWS[1:]))
    with pytest.raises(InputError, match="changed while in use"):
        table[0]


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_read_text_normalises(save, encoding, newline):
    assert read_text(save("c.yaml", encode("a: é\nb: 🙂\n", encoding, newline)), 100) == "a: é\nb: 🙂\n"


def test_read_text_refuses(save, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path, message in [
        (tmp_path / "missing.yaml", "missing.yaml: no such file"),
        (tmp_path, "a directory"),
        (tmp_path / "pipe", "a pipe"),
        (save("big.yaml", "x" * 21), "big.yaml: larger than the limit of 20"),
        (save("legacy.yaml", b"a: 1\rb: caf\xe9"), "legacy.yaml, line 2: not UTF-8"),
        (save("cut.yaml", "a\nb".encode("utf-16")[:-1]), "cut.yaml, line 2"),
    ]:
        with pytest.raises(InputError, match=message):
            read_text(path, 20)
