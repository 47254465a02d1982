"""Real chat templates, read in place from the trl wheel, on a small tokenizer."""

import functools
import importlib.metadata
import itertools
import re

import tokenizers
import transformers

from megatron_rl.data.columns import DataOptions, prompt_of, sample_of
from megatron_rl.data.tables import Row
from megatron_rl.text.encoder import Encoder

TEMPLATES = importlib.metadata.distribution("trl").locate_file("trl/chat_templates")
SCHEMA = {
    "type": "function",
    "function": {
        "name": "forecast",
        "description": "Tells the weather.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "description": "Where."}},
            "required": ["city"],
        },
    },
}
_MARKUP = re.compile(r"<\|?[\w▁/]+\|?>|<｜[\w▁]+｜>|\[/?[A-Z_]{4,}\]")


def template(name):
    return (TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")


def byte_tokenizer(source=None, *, markup_is_added=True, adds_bos=False):
    """Bytes, and a few merges that join the end of one tag to the start of the next, as real vocabularies do."""
    merges = [(">", "<"), ("><", "/"), ("Ċ", "Ċ"), ("Ġ", "I")]
    vocabulary = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({token: i for i, token in enumerate(vocabulary)}, merges))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>"])
    if adds_bos:
        start = [("<s>", backend.token_to_id("<s>"))]
        backend.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=start)
    if source and markup_is_added:
        backend.add_special_tokens(sorted(set(_MARKUP.findall(source))))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=source
    )


@functools.cache
def encoder(name, markup_is_added=True):
    return Encoder(byte_tokenizer(template(name), markup_is_added=markup_is_added))


def user(content, **more):
    return {"role": "user", "content": content, **more}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def calls(name="forecast", arguments=None, **more):
    function = {"name": name, "arguments": arguments or {"city": "Oslo"}}
    return assistant(None, tool_calls=[{"id": "call12345", "type": "function", "function": function}]) | more


def result(content):
    return {"role": "tool", "name": "forecast", "tool_call_id": "call12345", "content": content}


def runs(tokenizer, tokens, mask):
    """The text of each stretch that is trained."""
    stretches = itertools.groupby(zip(tokens, mask, strict=True), lambda pair: bool(pair[1]))
    return [tokenizer.decode([token for token, _ in run]) for is_trained, run in stretches if is_trained]


def as_trained(encoder, row, **options):
    """A sample's text, its trained stretches, and its notes."""
    conversation = sample_of(Row(row, "row 1"), DataOptions(**options))
    sample = encoder.sample(conversation)
    trained = runs(encoder.tokenizer, sample["tokens"], sample["loss_mask"])
    return encoder.tokenizer.decode(sample["tokens"]), trained, conversation.notes


def as_prompted(encoder, row, **options):
    return encoder.tokenizer.decode(encoder.prompt(prompt_of(Row(row, "row 1"), DataOptions(**options))))
