"""All of a Hugging Face folder but its weights: the source's own files, changed only where they must be."""

import json
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers

from megatron_rl.models.architecture import Architecture
from megatron_rl.models.arguments import Arguments
from megatron_rl.models.chat_template import ChatTemplate
from megatron_rl.models.checkpoint import Manifest, Stateful
from megatron_rl.models.hub import hub_file
from megatron_rl.models.tokenizer import Tokenizer, as_ids, find_tokenizer

_TOKENIZER_FILE = re.compile(
    r"(token|vocab|merges|special_tokens|added_tokens|chat_template|additional_chat_templates|tekken).*"
    r"|.*\.(model|tiktoken)"
)
_OTHER_FILE = re.compile(r".*\.(json|md|py|txt|jinja)|LICEN[CS]E.*|NOTICE.*")
# These describe the old weights, or would have a loader put others over the new ones.
_STALE_FILE = re.compile(r".*\.index\.json|adapter_config\.json|trainer_state\.json")
_MAX_OTHER_BYTES = 2**24


@dataclass
class Description(Stateful):
    """A checkpoint holds it, so that `export` needs nothing else."""

    arguments: Arguments
    architecture: Architecture

    def write(self, directory: Path) -> None:
        if self.architecture.twin is not None:
            self.write_in(directory / "hugging_face")

    def manifest(self) -> Manifest:
        """`export` takes from there the form of the weight files, and the tensors that we have no use for."""
        source = self.arguments.hf_model
        is_local = source and Path(source).expanduser().exists()
        return {"hf_model": str(Path(source).expanduser().resolve()) if source and is_local else source}

    def write_in(self, directory: Path) -> None:
        a, config = self.arguments, self.architecture.twin_for("export").config
        tokenizer = find_tokenizer(a)  # First, since that brings a hub model's files here.
        directory.mkdir(parents=True, exist_ok=True)
        if a.hf_model:
            _copy(a.hf_model, directory, _is_models_file)
        else:
            config.save_pretrained(directory)
        source = a.tokenizer_model or a.hf_model
        if tokenizer is not None and source and a.tokenizer_type != "NullTokenizer" and not Path(source).is_file():
            _copy(source, directory, _is_tokenizers_file)
        elif tokenizer is not None:
            tokenizer.save_pretrained(directory)
        with _edited(directory / "config.json") as stored:
            for name in stored.keys() & {"dtype", "torch_dtype"} or ["dtype"]:
                stored[name] = str(a.dtype).removeprefix("torch.")
            stored.pop("quantization_config", None)  # Beside `load`, the source may be a quantized folder.
            if "text_config" not in stored:
                stored["architectures"] = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__]
            if stored.get("tie_word_embeddings", type(config)().tie_word_embeddings) != config.tie_word_embeddings:
                stored["tie_word_embeddings"] = config.tie_word_embeddings
            if tokenizer is not None and config.eos_token_id is None:
                stored["eos_token_id"] = tokenizer.eos_token_id
        complete(directory, self.architecture, tokenizer)


def complete(directory: Path, architecture: Architecture, tokenizer: Tokenizer | None) -> None:
    """Add what other programs need: the older spellings of transformers 4, and the tokens at which to stop."""
    config = architecture.twin_for("export").config
    with _edited(directory / "config.json") as stored:
        if "rope_parameters" in stored:
            scaling = dict(config.rope_parameters)
            stored["rope_theta"] = scaling.pop("rope_theta")
            stored["rope_scaling"] = None if scaling["rope_type"] == "default" else scaling
        for older, newer in config.attribute_map.items():
            if newer in stored:
                stored.setdefault(older, stored[newer])
        token_ids = {name: stored.get(name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    if tokenizer is None:
        return
    with _edited(directory / "tokenizer_config.json") as stored:
        if stored.get("tokenizer_class") == "TokenizersBackend":
            stored["tokenizer_class"] = "PreTrainedTokenizerFast"
        if isinstance(stored.get("extra_special_tokens"), list):
            stored["additional_special_tokens"] = stored.pop("extra_special_tokens")
    # A base model's folder knows only the end of a document, and training has taught it the end of a turn.
    with _edited(directory / "generation_config.json") as stored:
        known = as_ids(stored.get("eos_token_id", token_ids["eos_token_id"]))
        if missing := [token for token in ChatTemplate(tokenizer).stop_ids if token not in known]:
            stored.update({} if stored else token_ids)
            stored["eos_token_id"] = known + missing


@contextmanager
def _edited(path: Path) -> Iterator[dict[str, Any]]:
    """A file that needs no change keeps its bytes, or stays absent."""
    text = path.read_text(encoding="utf-8") if path.is_file() else "{}"
    values = json.loads(text)
    yield values
    if values != json.loads(text):
        path.write_text(json.dumps(values, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _is_tokenizers_file(path: Path) -> bool:
    return bool(_TOKENIZER_FILE.fullmatch(path.name)) and bool(path.suffix or path.name.endswith("templates"))


def _is_models_file(path: Path) -> bool:
    is_wanted = _OTHER_FILE.fullmatch(path.name) and not (_STALE_FILE.fullmatch(path.name) or _is_tokenizers_file(path))
    return bool(is_wanted) and path.is_file() and path.stat().st_size <= _MAX_OTHER_BYTES


def _copy(model: str, directory: Path, is_wanted: Callable[[Path], bool]) -> None:
    """Contents alone, since the hub's files are links, and a shared folder's may be read-only."""
    found = (hub_file(model, name, "hf_model") for name in ("config.json", "tokenizer_config.json", "tokenizer.json"))
    source = next(path.parent for path in found if path)
    for path in filter(is_wanted, source.glob("[!.]*")):
        for file in path.glob("*.jinja") if path.is_dir() else [path]:
            target = directory / file.relative_to(source)
            target.parent.mkdir(exist_ok=True)
            shutil.copyfile(file, target)
