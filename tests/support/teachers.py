"""Small models whose tokenizers differ, a loopback server for teachers, and the formula of spans written again."""

import base64
import itertools
import re

import numpy as np
import tokenizers
import torch
import transformers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from support import oracle
from support.chats import _MARKUP, template
from support.sampling_server import BadRequestError, SamplingServer

_BYTES = {character: byte for byte, character in bytes_to_unicode().items()}


def _merges(words):
    return list(dict.fromkeys((word[:i], word[i]) for word in words for i in range(1, len(word))))


def _wrapped(backend, name):
    source = name and template(name)
    markup = sorted(set(_MARKUP.findall(source or "")))
    backend.add_special_tokens(["<s>", "</s>", *(tag for tag in markup if "|" in tag or "｜" in tag or "[" in tag)])
    backend.add_tokens(markup)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=source
    )


def byte_level(name=None, words=("Ġthe", "Ġfo", "ck", "Ġqu", "Ã©", "ðŁ", "ĊĊ")):
    """Like GPT-2's, with the chat template `name`. Some tokens hold a part of a character."""
    merges = _merges(words)
    vocabulary = [*sorted(_BYTES), *map("".join, merges)]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({token: i for i, token in enumerate(vocabulary)}, merges))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return _wrapped(backend, name)


def sentencepiece(name=None, *, legacy=False):
    """Like Llama 2's, with byte fallback. The legacy one puts a space after every added token too."""
    merges = _merges(["▁t", "he", "ox", "ick", "▁caf"])
    letters = [*map(chr, range(33, 127)), "▁", "é"]
    vocabulary = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), *letters, *map("".join, merges)]
    ids = {token: i for i, token in enumerate(vocabulary)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True))
    if legacy:
        steps = [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
        backend.normalizer = tokenizers.normalizers.Sequence(steps)
    else:
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = tokenizers.decoders
    backend.decoder = steps.Sequence([steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)])
    return _wrapped(backend, name)


def save_model(folder, tokenizer, seed, **sizes):
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    shape |= {"max_position_embeddings": 512, "bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.15, **shape | sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def bytes_of(tokenizer, ids):
    """Each id's bytes."""
    is_byte_level, added = "Ġ" in "".join(tokenizer.tokenize(" a")), tokenizer.get_added_vocab()

    def of(piece):
        if piece in added:
            return piece.encode()
        if is_byte_level:
            return bytes(_BYTES[character] for character in piece)
        return bytes([int(piece[3:5], 16)]) if re.fullmatch("<0x..>", piece) else piece.replace("▁", " ").encode()

    return [of(piece) for piece in tokenizer.convert_ids_to_tokens(ids)]


def shared_cuts(ours, theirs):
    """For two spellings of the same bytes: how many tokens of each precede every boundary that both have."""
    assert b"".join(ours) == b"".join(theirs)
    ends = [[len(b"".join(pieces[:count])) for count in range(len(pieces) + 1)] for pieces in (ours, theirs)]
    return [(ends[0].index(end), ends[1].index(end)) for end in ends[0] if end in ends[1]]


def expected_from_spans(student, rows):
    """(metrics, gradients) of the token-mean of sampled distillation.

    A row is a sample's ids, its number of loss tokens, and its spans: (the student's places, the teacher's log-prob).
    """
    model, total, sizes = oracle.load(student), 0, []
    for tokens, _, spans in rows:
        logprobs = log_probs(model, tokens)
        for places, taught in spans:
            summed = logprobs[list(places)].sum()
            total = total + (summed.detach() - taught) * summed
            sizes.append(len(places))
    count = sum(count for _, count, _ in rows)
    (total / count).backward()
    metrics = {"loss": total.item() / count, "distill/span_tokens": sum(sizes) / len(sizes)}
    return metrics | {"distill/untaught_fraction": 1 - sum(sizes) / count}, oracle.named(model)


def log_probs(model, tokens):
    rows = oracle.log_distribution(model, tokens, vocab=None)
    return torch.cat([rows.new_zeros(1), rows[range(len(rows)), tokens[1:]]])


def spans_of_reply(student, teacher, model, tokens, start, messages, end="</s>"):
    """The spans of the reply that starts at `tokens[start]` and ends with an end token, or else with `tokens`."""
    stops = [i for i in range(start, len(tokens)) if tokens[i] == student.convert_tokens_to_ids("<|im_end|>")]
    said = bytes_of(student, tokens[start : min(stops, default=len(tokens))])
    prompt = teacher.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    read, first = teacher.encode(prompt + b"".join(said).decode()), len(teacher.encode(prompt))
    cuts = shared_cuts(said, bytes_of(teacher, read[first:]))
    read.append(teacher.convert_tokens_to_ids(end))
    cuts = [*cuts, (cuts[-1][0] + 1, cuts[-1][1] + 1)] if stops else cuts[:-1]
    logprobs = log_probs(model, read).detach()
    return [
        (range(start + a, start + c), logprobs[first + b : first + d].sum())
        for (a, b), (c, d) in itertools.pairwise(cuts)
    ]


class TeacherServer(SamplingServer):
    """Scores prompts in the real servers' formats. `gives_logits` is vLLM's --logprobs-mode raw_logits."""

    gives_logits = False
    name = "teacher"

    def _vllm(self, path, body):
        if path == "/v1/models":
            return {"data": [{"id": self.name, "max_model_len": self.max_length}]}
        if path == "/detokenize":
            return {"prompt": self._decode(body["tokens"])}
        given, tokens = body["sampling_params"], body["token_ids"]
        if given["prompt_logprobs"] > 20:
            raise BadRequestError("Requested prompt logprobs greater than max allowed: 20")
        rows = [None] * (given["prompt_logprob_start"] + 1)
        for token, row in zip(tokens[len(rows) :], self._rows(tokens)[len(rows) - 1 :], strict=True):
            ids = [token, *row.topk(given["prompt_logprobs"]).indices.tolist()]
            rows.append({str(i): {"logprob": float(row[i]), "rank": 1, "decoded_token": None} for i in ids})
        return {"choices": [{"finish_reason": "length"}], "prompt_logprobs": rows}

    def _sglang(self, path, body):
        if path == "/server_info":
            return {"served_model_name": self.name, "max_req_input_len": self.max_length - 6}
        if path == "/detokenize":
            return {"text": self._decode(body["tokens"])}
        tokens, start = body["input_ids"], body["logprob_start_len"]
        rows = self._rows(tokens)[start:]
        own = [[float(row[token]), token, None] for row, token in zip(rows, tokens[start + 1 :], strict=True)]
        own = [[p, token % (self._model.config.vocab_size - 1), text] for p, token, text in own]  # as SGLang does
        meta = {"finish_reason": {"type": "length"}, "input_token_logprobs": [[None, tokens[start], None], *own]}
        top = rows.topk(body["top_logprobs_num"])
        for name, values in {"val": top.values.numpy(), "idx": top.indices.numpy().astype(np.int32)}.items():
            meta[f"input_top_logprobs_{name}_flat_b64"] = base64.b64encode(values.tobytes()).decode()
        return {"meta_info": meta}

    def _decode(self, ids):
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.model_dir)
        return tokenizer.decode([token for token in ids if token < len(tokenizer)])

    @torch.no_grad()
    def _rows(self, tokens):
        self.asked.append(tokens)
        logits = self._model(torch.tensor([tokens[:-1]])).logits[0]
        return logits if self.gives_logits else logits.log_softmax(1)
