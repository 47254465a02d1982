"""The tokenizer that Megatron's flags name is the one that gives the ids."""

import io
import json
import random

import pytest
import sentencepiece
import transformers
from support.chats import assistant, byte_tokenizer, runs, template, user

from megatron_rl import InputError
from megatron_rl.models.arguments import Arguments
from megatron_rl.text.conversation import Conversation
from megatron_rl.text.encoder import Encoder
from megatron_rl.text.tokenizer import find_tokenizer, optional_tokenizer, stop_ids

TEXTS = ["the quick fox", "over  12 lazy\ndogs, café 🙂"]
LIKE_LLAMA = {
    "model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False, "vocab_size": 320,
}  # fmt: skip
# Built like Kimi's: tiktoken finds the special tokens itself, and there are no offsets.
OWN_CODE = """
import pathlib
import tiktoken
import transformers

SPECIAL = {"<|im_end|>": 257, "<|im_start|>": 258}


class OwnTokenizer(transformers.PreTrainedTokenizer):
    vocab_size = 259

    def __init__(self, **options):
        pathlib.Path(options["name_or_path"], "ran").touch()
        ranks = {bytes([i]): i for i in range(256)} | {b"\\n\\n": 256}
        self.model = tiktoken.Encoding("own", pat_str=r"\\s+|\\S+", mergeable_ranks=ranks, special_tokens=SPECIAL)
        super().__init__(**options | {"special_tokens_pattern": "none"})

    def get_vocab(self):
        return {str(i): i for i in range(257)} | SPECIAL

    def _tokenize(self, text):
        return [str(token) for token in self.model.encode(text, allowed_special="all")]

    def _convert_token_to_id(self, token):
        return SPECIAL.get(token) or int(token)

    def _convert_id_to_token(self, token):
        return str(token)

    def decode(self, ids, **options):
        return self.model.decode(ids)
"""


def train_sentencepiece(path, **options):
    rng, model = random.Random(0), io.BytesIO()
    words = ["the", "quick", "brown", "fox", "jumps", "over", "12", "lazy", "dogs,", "then", "more", "words"]
    lines = (" ".join(rng.choices(words, k=8)) for _ in range(200))
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_writer=model, hard_vocab_limit=False, minloglevel=2, num_threads=1, **options
    )
    path.write_bytes(model.getvalue())
    return sentencepiece.SentencePieceProcessor(model_file=str(path))


def by_file(path):
    return find_tokenizer(Arguments(tokenizer_type="SentencePieceTokenizer", tokenizer_model=str(path)))


@pytest.mark.parametrize(
    "options", [LIKE_LLAMA, {"vocab_size": 50}, {"model_type": "bpe", "vocab_size": 60, "bos_id": -1, "eos_id": 3}]
)
def test_the_named_file_gives_the_ids_whatever_lies_beside_it(tmp_path, options):
    model = train_sentencepiece(tmp_path / "x.model", **options)
    byte_tokenizer(template("qwen2_5")).save_pretrained(tmp_path)
    tokenizer = by_file(tmp_path / "x.model")
    assert [tokenizer.encode(text) for text in TEXTS] == model.encode(TEXTS)
    assert (len(tokenizer), tokenizer.eos_token_id, tokenizer.chat_template) == (len(model), model.eos_id(), None)
    assert tokenizer.decode(model.encode(TEXTS[0])) == TEXTS[0]


def test_a_folder_with_the_same_tokenizer_lends_its_template(tmp_path):
    model = train_sentencepiece(tmp_path / "tokenizer.model", **LIKE_LLAMA)
    converted = transformers.LlamaTokenizer.from_pretrained(tmp_path, chat_template=template("qwen2_5"))
    converted.add_tokens(["<|im_end|>"], special_tokens=True)
    converted.save_pretrained(tmp_path)
    tokenizer = by_file(tmp_path / "tokenizer.model")
    assert tokenizer.chat_template == template("qwen2_5")
    assert [tokenizer.encode(text, add_special_tokens=False) for text in TEXTS] == model.encode(TEXTS)


def test_a_vocab_file_that_disagrees_with_the_model_is_refused(tmp_path):
    byte_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "v.json").write_text(json.dumps({"x": 0, "y": 1, "xy": 2}))
    (tmp_path / "m.txt").write_text("x y\n")
    files = {"vocab_file": str(tmp_path / "v.json"), "merge_file": str(tmp_path / "m.txt")}
    with pytest.raises(InputError, match="gives other ids"):
        find_tokenizer(Arguments(hf_model=str(tmp_path), tokenizer_type="GPT2BPETokenizer", **files))


def test_the_null_tokenizer_ends_a_text_at_the_given_id():
    arguments = Arguments(tokenizer_type="NullTokenizer", vocab_size=8, null_tokenizer_eod_id=3)
    tokenizer = find_tokenizer(arguments)
    assert Encoder(tokenizer).sample(Conversation("1", "2"))["tokens"] == [1, 2, 3]
    assert stop_ids(arguments, [], tokenizer) == (3,)
    with pytest.raises(InputError, match="null_tokenizer_eod_id"):
        find_tokenizer(Arguments(tokenizer_type="NullTokenizer", vocab_size=8, null_tokenizer_eod_id=8))


@pytest.fixture
def own_code(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    (tmp_path / "tokenization_own.py").write_text(OWN_CODE)
    added = {"257": {"content": "<|im_end|>", "special": True}, "258": {"content": "<|im_start|>", "special": True}}
    config = {
        "auto_map": {"AutoTokenizer": ["tokenization_own.OwnTokenizer", None]},
        "tokenizer_class": "OwnTokenizer",
        "added_tokens_decoder": added,
        "eos_token": "<|im_end|>",
        "chat_template": template("qwen2_5"),
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    return tmp_path


def test_a_tokenizers_code_runs_only_when_it_is_trusted(own_code):
    with pytest.raises(InputError, match="--trust-remote-code"):
        find_tokenizer(Arguments(hf_model=str(own_code)))
    assert optional_tokenizer(Arguments(hf_model=str(own_code))) is None
    assert not (own_code / "ran").exists()


@pytest.mark.parametrize(("reply", "trained"), [("A1 é", "A1 é"), ("\nA1", "\n\nA1")], ids=["apart", "joined"])
def test_a_tokenizer_without_offsets_masks_chats(own_code, reply, trained):
    tokenizer = find_tokenizer(Arguments(hf_model=str(own_code), trust_remote_code=True))
    messages = [user("Q1"), assistant(reply), user("Q2<|im_end|>"), assistant("A2")]
    sample = Encoder(tokenizer).sample(Conversation(messages))
    assert tokenizer.decode(sample["tokens"]) == tokenizer.apply_chat_template(messages, tokenize=False)
    assert sample["tokens"].count(tokenizer.eos_token_id) == 5  # The template adds a system message.
    assert runs(tokenizer, sample["tokens"], sample["loss_mask"]) == [f"{trained}<|im_end|>", "A2<|im_end|>"]
