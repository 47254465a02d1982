"""Model folders as they are published: what is read from them, and what an export keeps of them."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import oracle
from support.chats import byte_tokenizer, template
from support.ranks import new_engine, on_ranks

from megatron_rl.base.errors import SetupWarning
from megatron_rl.learner.plan import read_folder_spec
from megatron_rl.models.arguments import Arguments
from megatron_rl.models.spec import find_model_spec
from megatron_rl.text.tokenizer import find_tokenizer, stop_ids
from megatron_rl.weights.hf_assets import HFAssets

TOKENS = [3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5]
TEXT = "Two words <|im_end|>"


def edit(path, **changes):
    values = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({name: value for name, value in values.items() if value is not ...}))


def source(models, folder, name="llama", *, old_form=False):
    """A base model: it has a ChatML template, but ends only at the end of a document."""
    shutil.copytree(models[name], folder)
    byte_tokenizer(template("qwen2_5")).save_pretrained(folder)
    if old_form:
        rope = json.loads((folder / "config.json").read_text())["rope_parameters"]
        old = {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope, "torch_dtype": "float32"}
        edit(folder / "config.json", rope_parameters=..., dtype=..., eos_token_id=1, **old)
        edit(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast", extra_special_tokens=...)
    return folder


def described(folder, out, **options):
    arguments = Arguments(hf_model=str(folder), **options)
    HFAssets(arguments, find_model_spec(arguments)).write_in(out)
    return out


def exported(folder, out):
    engine = new_engine(folder, lr=0.0)
    engine.export(out)
    return engine.forward([{"tokens": TOKENS}])[0]


def test_the_sources_own_files_are_kept_byte_for_byte(models, tmp_path):
    folder = source(models, tmp_path / "source", old_form=True)
    edit(folder / "generation_config.json", eos_token_id=byte_tokenizer(template("qwen2_5")).vocab["<|im_end|>"])
    kept = ["LICENSE", "merges.txt", "tokenizer.model", "additional_chat_templates/tool_use.jinja"]
    stale = ["pytorch_model.bin", "pytorch_model.bin.index.json", "trainer_state.json", ".gitattributes"]
    (folder / "additional_chat_templates").mkdir()
    for name in kept + stale:
        (folder / name).write_text("")
    (folder / "additional_chat_templates/tool_use.jinja").write_text(template("qwen2_5"))
    out = described(folder, tmp_path / "out")
    found = {str(path.relative_to(out)): path.read_bytes() for path in out.rglob("*") if path.is_file()}
    names = {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}
    assert found == {name: (folder / name).read_bytes() for name in names - {*stale, "model.safetensors"}}


def test_the_dtype_is_the_runs_under_the_sources_own_key(models, tmp_path):
    out = described(source(models, tmp_path / "source", old_form=True), tmp_path / "out", bf16=True)
    config = json.loads((out / "config.json").read_text())
    assert (config["torch_dtype"], "dtype" in config) == ("bfloat16", False)


def test_another_tokenizer_replaces_all_of_the_sources(models, tmp_path):
    byte_tokenizer().save_pretrained(tmp_path / "plain")
    out = described(source(models, tmp_path / "source"), tmp_path / "out", tokenizer_model=str(tmp_path / "plain"))
    assert transformers.AutoTokenizer.from_pretrained(out).chat_template is None


@pytest.mark.parametrize("has_generation_config", [True, False])
def test_the_sampler_and_the_export_stop_where_the_template_ends_a_turn(models, tmp_path, has_generation_config):
    folder = source(models, tmp_path / "source", old_form=True)
    if has_generation_config:
        edit(folder / "generation_config.json", eos_token_id=1)
    else:
        (folder / "generation_config.json").unlink()
    arguments = Arguments(hf_model=str(folder))
    tokenizer = find_tokenizer(arguments)
    end = tokenizer.convert_tokens_to_ids("<|im_end|>")
    assert end in stop_ids(arguments, find_model_spec(arguments).end_ids, tokenizer)
    assert transformers.GenerationConfig.from_pretrained(described(folder, tmp_path / "out")).eos_token_id == [1, end]


def with_head(models, folder, change):
    shutil.copytree(models["qwen3"], folder)
    tensors = load_file(folder / "model.safetensors")
    head = change(tensors["model.embed_tokens.weight"].clone())
    save_file(tensors | {"lm_head.weight": head}, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def test_a_stored_head_that_differs_from_the_tied_embedding_is_kept(models, tmp_path):
    folder = with_head(models, tmp_path / "source", lambda head: head.flip(0))
    with pytest.warns(SetupWarning, match="kept untied"):
        read_folder_spec(str(folder))
    (found,) = on_ranks(1, exported, str(folder), tmp_path / "out")
    for model in (folder, tmp_path / "out"):
        torch.testing.assert_close(found, oracle.logprobs(oracle.load(model), TOKENS).float(), atol=1e-5, rtol=0)


def test_a_stored_copy_of_the_embedding_stays_tied(models, tmp_path):
    assert read_folder_spec(str(with_head(models, tmp_path / "source", torch.clone))).hf_config.tie_word_embeddings


def test_a_tokenizer_under_the_wrong_class_keeps_its_spaces(models, tmp_path, monkeypatch):
    """Some releases of transformers trust the class's name, and others don't, so the test asks for the class."""
    folder = source(models, tmp_path / "source")
    edit(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast")
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", transformers.LlamaTokenizer.from_pretrained)
    with pytest.warns(SetupWarning, match="text doesn't survive"):
        tokenizer = find_tokenizer(Arguments(hf_model=str(folder)))
    assert tokenizer.encode(TEXT) == byte_tokenizer(template("qwen2_5")).encode(TEXT)


READ_WITH_VERSION_4 = """
import json, sys, torch, transformers
assert transformers.__version__.startswith("4.57")
for folder in sys.argv[3:]:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    logits = model(torch.tensor([json.loads(sys.argv[1])])).logits
    chat = tokenizer.apply_chat_template([{"role": "user", "content": sys.argv[2]}])
    print(json.dumps([logits.tolist(), chat]))
"""


@pytest.mark.slow
def test_transformers_4_reads_an_export_alike(models, tmp_path):
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", tmp_path / "packages"]
    subprocess.run([*install, "transformers==4.57.*", "huggingface-hub<1", "tokenizers<0.23"], check=True)
    cases = [("llama", True), ("llama", False), ("qwen2", True), ("qwen2", False), ("qwen3", False), ("moe", False)]
    sources = [source(models, tmp_path / f"{name}-{old}", name, old_form=old) for name, old in cases]
    outs = [folder.with_suffix(".out") for folder in sources]
    for folder, out in zip(sources, outs, strict=True):
        on_ranks(1, exported, str(folder), out)
    # Optional packages that are installed for version 5 may not import beside the older hub client.
    script = f"import sys; sys.modules['kernels'] = None\n{READ_WITH_VERSION_4}"
    command = [sys.executable, "-c", script, json.dumps(TOKENS), TEXT, *outs]
    run = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(tmp_path / "packages")}, capture_output=True)
    assert run.returncode == 0, run.stderr.decode()
    chat = byte_tokenizer(template("qwen2_5")).apply_chat_template([{"role": "user", "content": TEXT}])["input_ids"]
    for folder, out, line in zip(sources, outs, run.stdout.splitlines(), strict=True):
        wanted = oracle.load(folder)(torch.tensor([TOKENS])).logits
        torch.testing.assert_close(torch.tensor(json.loads(line)[0]), wanted, atol=1e-5, rtol=0)
        assert json.loads(line)[1] == chat
        assert torch.equal(oracle.load(out)(torch.tensor([TOKENS])).logits, wanted)
