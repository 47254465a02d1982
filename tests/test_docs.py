"""The manual's code runs, its configs and commands load, and its links and lists are whole."""

import dataclasses
import os
import re
import shlex

import pytest
from support import ROOT
from support.ranks import on_ranks, use_layout

import megatron_rl
from megatron_rl import cli
from megatron_rl.config.files import parse_yaml
from megatron_rl.config.load import load_config
from megatron_rl.config.schema import Config, RLConfig
from megatron_rl.training.job import Job

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r'^```(\w+)(?: title="(.+)")?\n((?s:.*?))^```', re.MULTILINE)


def run_blocks(blocks, folder, has_own_loop):
    """A page about your own loop starts from the plain example's model."""
    from megatron.core.pipeline_parallel import get_forward_backward_func

    use_layout({f"{folder}_parallel_size": 2})
    names, before = {"__name__": "support.user_losses"}, os.getcwd()
    if has_own_loop:
        import plain_loop

        model, optimizer = plain_loop.build()
        rollouts = [plain_loop.roll_out(megatron_rl.Hooks(model, micro_batch_size=64), None)]
        names |= {"model": model, "optimizer": optimizer, "rollouts": rollouts, "vocab_size": plain_loop.VOCAB}
        names["get_forward_backward_func"] = get_forward_backward_func
    os.chdir(folder)
    try:
        for block in blocks:
            exec(block, names)
    finally:
        os.chdir(before)
        use_layout({"docs_parallel_size": 2})
    return len(blocks)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch, models):
    text = page.read_text()
    blocks = BLOCK.findall(text)
    monkeypatch.chdir(tmp_path)
    for _, name, code in blocks:
        if name:
            (tmp_path / name).write_text(code)
    small = [
        c.replace("HuggingFaceTB/SmolLM2-135M-Instruct", models["llama"])
        for k, n, c in blocks
        if k == "python" and not n
    ]
    if small and page.name != "megatron-training.md":  # That page quotes its example, which has its own tests.
        assert on_ranks(1, run_blocks, small, tmp_path, "Hooks(model" in "".join(small)) == [len(small)]
    for kind, name, code in blocks:
        if kind == "yaml":
            (tmp_path / "block.yaml").write_text(
                code if "extends" in parse_yaml(code, "") else f"extends: base\n{code}"
            )
            assert load_config("block.yaml").config.train_iters
            assert not name or Job(name).data
        for command in re.findall(r"^megatron-rl (.+)", code, re.MULTILINE) if kind == "bash" else []:
            arguments = cli._parse(shlex.split(command, comments=True))
            assert arguments.command == "export" or Job(arguments.config, arguments.overrides).architecture
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        path = page.parent / (target or page.name)
        assert path.exists(), target
        headings = re.findall(r"^#+ (.+)", path.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_every_key_is_documented():
    keys = {field.name for schema in (Config, RLConfig) for field in dataclasses.fields(schema)}
    assert keys - set(re.findall(r"`(\w+)", (ROOT / "docs/configuration.md").read_text())) == set()


def test_every_loss_is_documented():
    ours = {
        name for name, cls in megatron_rl.objectives.loss.LOSSES.items() if cls.__module__.startswith("megatron_rl")
    }
    assert ours <= set(re.findall(r"`(\w+)`", (ROOT / "docs/objectives.md").read_text()))


def test_every_public_name_stands_in_the_manual_as_code():
    manual = "".join(page.read_text() for page in PAGES)
    code = [block for _, _, block in BLOCK.findall(manual)] + re.findall(r"`([^`\n]+)`", BLOCK.sub("", manual))
    assert set(megatron_rl.__all__) - set(re.findall(r"\w+", " ".join(code))) == set()
