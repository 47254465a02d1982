"""The tokenizer, when there is one. Training on ready samples needs none."""

import functools
import json
import shutil
import tempfile
import unicodedata
from pathlib import Path

import tokenizers
import transformers
from transformers import PreTrainedTokenizerBase as Tokenizer

from megatron_rl.errors import InputError, brief, require, warn
from megatron_rl.models.arguments import Arguments
from megatron_rl.models.chat_template import ChatTemplate
from megatron_rl.models.hub import hub_file

_SENTENCE = "Two words, then 12 more: café."


def find_tokenizer(arguments: Arguments) -> Tokenizer | None:
    if arguments.tokenizer_type == "NullTokenizer":
        require(arguments.vocab_size, "vocab_size: NullTokenizer needs it. Set it.")
        return _null_tokenizer(arguments.vocab_size or 0)
    if arguments.tokenizer_model is not None and Path(arguments.tokenizer_model).is_file():
        return _sentencepiece_tokenizer(Path(arguments.tokenizer_model))
    if arguments.tokenizer_model is not None:
        tokenizer = tokenizer_of(arguments.tokenizer_model, "tokenizer_model")
        require(tokenizer, f"tokenizer_model: {arguments.tokenizer_model} holds no tokenizer. Name a folder that does.")
        return tokenizer
    if arguments.hf_model is not None:
        return tokenizer_of(arguments.hf_model, "hf_model")
    return _gpt2_tokenizer(arguments.vocab_file, arguments.merge_file or "") if arguments.vocab_file else None


@functools.lru_cache(maxsize=1)
def _gpt2_tokenizer(vocab_file: str, merge_file: str) -> Tokenizer:
    try:
        vocab, merges = tokenizers.models.BPE.read_file(vocab_file, merge_file)
    except Exception as error:
        raise InputError(f"vocab_file: cannot read it with merge_file: {error}. Or set tokenizer_model.") from None
    return transformers.GPT2Tokenizer(vocab=vocab, merges=merges)


@functools.lru_cache(maxsize=1)
def _sentencepiece_tokenizer(file: Path) -> Tokenizer:
    """Megatron's scripts name the file itself."""
    if beside := tokenizer_of(str(file.parent), "tokenizer_model"):
        return beside
    with tempfile.TemporaryDirectory() as folder:
        shutil.copyfile(file, Path(folder, "tokenizer.model"))
        try:
            return transformers.LlamaTokenizer.from_pretrained(folder, add_bos_token=False)
        except Exception as error:
            raise InputError(
                f"tokenizer_model: cannot read {file} as SentencePiece's: {brief(error, 200)}. Run `pip install "
                "sentencepiece protobuf`, or name a Hugging Face tokenizer's folder."
            ) from None


def load_tokenizer(arguments: Arguments) -> Tokenizer:
    tokenizer = find_tokenizer(arguments)
    require(tokenizer, "tokenizer_model: text needs a tokenizer, and the model has none. Name a folder or hub name.")
    return tokenizer


@functools.lru_cache(maxsize=4)
def tokenizer_of(model: str, where: str) -> Tokenizer | None:
    if not any(hub_file(model, name, where) for name in ("tokenizer_config.json", "tokenizer.json")):
        return None
    path = str(Path(model).expanduser())
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(path, trust_remote_code=False)
        if survives(tokenizer, _SENTENCE) or not hub_file(model, "tokenizer.json", where):
            return tokenizer
        # A tokenizer's class may build its own steps in place of those in the file.
        as_stored = transformers.PreTrainedTokenizerFast.from_pretrained(path)
    except Exception as error:
        raise InputError(f"{where}: cannot load the tokenizer of {model}: {error}. Name another.") from None
    if not survives(as_stored, _SENTENCE):
        return tokenizer  # It may fold case, or know few words. Its rows are checked as they are read.
    warn(
        f"{where}: text doesn't survive the tokenizer class that {model} names, {type(tokenizer).__name__}, so its "
        "tokenizer.json is used as it stands. Set tokenizer_class to PreTrainedTokenizerFast in tokenizer_config.json."
    )
    return as_stored


def _null_tokenizer(size: int) -> Tokenizer:
    """Megatron's NullTokenizer: text is the ids themselves, apart by spaces, and the last id ends a document."""
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(size)}, unk_token="<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    end = tokenizers.AddedToken(str(size - 1), single_word=True, special=True)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=end)


def stop_ids(arguments: Arguments, end_ids: list[int], tokenizer: Tokenizer | None) -> tuple[int, ...]:
    """Every id that ends a response: the config's `end_ids`, the folder's others, and the template's."""
    if tokenizer is None:
        return tuple(end_ids)
    return tuple(sorted({*declared_stop_ids(arguments, end_ids, tokenizer), *ChatTemplate(tokenizer).stop_ids}))


def declared_stop_ids(arguments: Arguments, end_ids: list[int], tokenizer: Tokenizer) -> list[int]:
    found = as_ids(tokenizer.eos_token_id) + end_ids
    if arguments.hf_model and (path := hub_file(arguments.hf_model, "generation_config.json", "hf_model")):
        found += as_ids(json.loads(path.read_text(encoding="utf-8")).get("eos_token_id"))
    return found


def as_ids(given: int | list[int] | None) -> list[int]:
    if given is None:
        return []
    return given if isinstance(given, list) else [given]


def survives(tokenizer: Tokenizer, text: str) -> bool:
    """Whether its characters, and the spaces between its words, come back from its ids."""
    words = unicodedata.normalize("NFKC", text).split()
    try:
        ids = tokenizer.encode(" ".join(words), add_special_tokens=False, verbose=False)
    except Exception:  # What `tokenizers` raises for a word that it has no token for.
        return False
    found = unicodedata.normalize("NFKC", tokenizer.decode(ids, clean_up_tokenization_spaces=False)).split()
    return "".join(found) == "".join(words) and len(found) >= len(words)
