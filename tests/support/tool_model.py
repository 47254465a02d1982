"""A small Llama with Qwen3's chat template, whose weights are set so that it calls the tool `add` half of the time.

Its next token depends mostly on its last one. Its layers are random, so its log-probs still depend on all the context.
It writes tokens that no merge leads to, so its text never tokenizes back to the same ids.
"""

import tokenizers
import torch
import transformers

from support.chats import template

CALL = '\n{"name": "add", "arguments": {"a": '
ARGUMENTS = ('1, "b": 2}}\n', '2, "b": 2}}\n')
ANSWERS = ("It is 3.", "It is 4.")
END = "<|im_end|>"
NEXT = {
    "\n": ("<think>",),
    "<think>": ("Hm, so",),
    "Hm, so": ("</think>",),
    "</think>": ("<tool_call>", "Well. "),
    "<tool_call>": (CALL,),
    CALL: ARGUMENTS,
    **dict.fromkeys(ARGUMENTS, ("</tool_call>",)),
    "Well. ": ANSWERS,
    **dict.fromkeys((*ANSWERS, "</tool_call>"), (END,)),
}
_TAGS = ["<|im_start|>", END, "<think>", "</think>", "<tool_call>", "</tool_call>"]
_SIZES = {"intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}


def save(folder, *, experts=False, hidden_size=32):
    """Save the model and its tokenizer. With `experts`, it is a Mixtral."""
    pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    spelling = {text: pre_tokenizer.pre_tokenize_str(text)[0][0] for text in (*NEXT, END)}
    pieces = [spelling[text] for text in NEXT if len(text) > 1 and text not in _TAGS]
    vocabulary = {piece: i for i, piece in enumerate([*sorted(pre_tokenizer.alphabet()), *pieces])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizer, tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(_TAGS)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=END, chat_template=template("qwen3")
    )
    ids = {text: backend.token_to_id(piece) for text, piece in spelling.items()}
    kind = transformers.MixtralConfig if experts else transformers.LlamaConfig
    sizes = _SIZES | {"hidden_size": hidden_size}
    sizes |= {"num_local_experts": 4, "num_experts_per_tok": 2} if experts else {}
    config = kind(vocab_size=len(tokenizer), num_key_value_heads=2, eos_token_id=ids[END], **sizes)
    config.initializer_range = 0.05
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        model.lm_head.weight *= 0.5
        for axis, (text, choices) in enumerate(NEXT.items()):
            model.model.embed_tokens.weight[ids[text], axis] = 4.0
            for choice in choices:
                model.lm_head.weight[ids[choice], axis] = 2.5 * (32 / hidden_size) ** 0.5
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
