"""The tokenizer, when there is one. Training on ready samples needs none."""

import functools
import json
from pathlib import Path

import tokenizers
import transformers
from transformers import PreTrainedTokenizerBase as Tokenizer

from megatron_rl.errors import InputError, require
from megatron_rl.models.arguments import Arguments
from megatron_rl.models.hub import hub_file


def find_tokenizer(arguments: Arguments) -> Tokenizer | None:
    if arguments.tokenizer_type == "NullTokenizer":
        require(arguments.vocab_size, "vocab_size: NullTokenizer needs it. Set it.")
        return _null_tokenizer(arguments.vocab_size or 0)
    if arguments.tokenizer_model is not None:
        tokenizer = tokenizer_of(arguments.tokenizer_model, "tokenizer_model")
        require(tokenizer, f"tokenizer_model: {arguments.tokenizer_model} holds no tokenizer. Name a folder that does.")
        return tokenizer
    return tokenizer_of(arguments.hf_model, "hf_model") if arguments.hf_model else None


def load_tokenizer(arguments: Arguments) -> Tokenizer:
    tokenizer = find_tokenizer(arguments)
    require(tokenizer, "tokenizer_model: text needs a tokenizer, and the model has none. Name a folder or hub name.")
    return tokenizer


@functools.lru_cache(maxsize=4)
def tokenizer_of(model: str, where: str) -> Tokenizer | None:
    if not any(hub_file(model, name, where) for name in ("tokenizer_config.json", "tokenizer.json")):
        return None
    try:
        return transformers.AutoTokenizer.from_pretrained(str(Path(model).expanduser()), trust_remote_code=False)
    except Exception as error:
        raise InputError(f"{where}: cannot load the tokenizer of {model}: {error}. Name another.") from None


def _null_tokenizer(size: int) -> Tokenizer:
    """Megatron's NullTokenizer: text is the ids themselves, apart by spaces, and the last id ends a document."""
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(size)}, unk_token="<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    end = tokenizers.AddedToken(str(size - 1), single_word=True, special=True)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=end)


def stop_ids(arguments: Arguments, config: transformers.PreTrainedConfig, tokenizer: Tokenizer) -> tuple[int, ...]:
    """Every id that ends a response. Chat models often have several."""
    found = [tokenizer.eos_token_id, config.eos_token_id]
    if arguments.hf_model and (path := hub_file(arguments.hf_model, "generation_config.json", "hf_model")):
        found.append(json.loads(path.read_text(encoding="utf-8")).get("eos_token_id"))
    return tuple(sorted({i for ids in found if ids is not None for i in (ids if isinstance(ids, list) else [ids])}))
