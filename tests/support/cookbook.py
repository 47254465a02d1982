"""Small models and data sets, in folders that bear the hub's names, for the recipes of Tinker's cookbook.

The model answers with one of four boxed numbers, and then starts the user's turn. The right one is always 3, which the
teacher prefers. Their layers are random, so their log-probs still depend on all the context.
"""

import json

import tokenizers
import torch
import transformers

STUDENT, TEACHER = "Qwen/Qwen3-8B-Base", "Qwen/Qwen3-8B"
RIGHT, *WRONG = (f" \\boxed{{{number}}}" for number in (3, 4, 5, 6))
NEXT = {":": (RIGHT, *WRONG), **dict.fromkeys((RIGHT, *WRONG), ("\n\nUs",)), "\n\nUs": ("er: ",)}
_SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "head_dim": 8}


def save_model(folder, preference=0.0):
    """Save a Qwen3 with a byte-level tokenizer. `preference` favours the right answer."""
    pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    spelling = {text: pre_tokenizer.pre_tokenize_str(text)[0][0] for text in (*NEXT, "er: ")}
    pieces = [piece for piece in spelling.values() if len(piece) > 1]
    vocabulary = {piece: i for i, piece in enumerate([*sorted(pre_tokenizer.alphabet()), *pieces])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizer, tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|endoftext|>")
    ids = {text: vocabulary[piece] for text, piece in spelling.items()}
    config = transformers.Qwen3Config(
        vocab_size=len(tokenizer), num_key_value_heads=2, eos_token_id=tokenizer.eos_token_id, **_SIZES
    )
    config.initializer_range = 0.05
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for axis, (text, choices) in enumerate(NEXT.items()):
            model.model.embed_tokens.weight[ids[text], axis] = 4.0
            for choice in choices:
                model.lm_head.weight[ids[choice], axis] = 2.0 + preference * (choice == RIGHT)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def save_data(folder, name, config="default", **splits):
    """Write a data set that `datasets.load_dataset(name, config)` finds from `folder`."""
    (folder / name).mkdir(parents=True)
    for split, rows in splits.items():
        (folder / name / f"{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    files = [{"split": split, "path": f"{split}.jsonl"} for split in splits]
    card = f"---\nconfigs: {json.dumps([{'config_name': config, 'data_files': files}])}\n---\n"
    (folder / name / "README.md").write_text(card)


def save_all(folder):
    save_model(folder / STUDENT)
    save_model(folder / TEACHER, preference=1.5)
    questions = [f"What is {number + 3} - {number}?" for number in range(64)]
    asked = [[{"role": "user", "content": question}] for question in questions]
    chats = [{"messages": [*chat, {"role": "assistant", "content": "It is 3."}]} for chat in asked]
    problems = [{"question": question, "answer": "#### 3"} for question in questions]
    pairs = [{"context": chat, "response1": "3", "response2": "4", "overall_preference": -1} for chat in asked]
    save_data(folder, "HuggingFaceH4/no_robots", train=chats)
    save_data(folder, "openai/gsm8k", "main", train=problems, test=problems[:2])
    save_data(folder, "zwhe99/DeepMath-103K", train=problems)
    ties = [pairs[0] | {"overall_preference": 0}] * 1020  # The recipe takes 1,024 rows, and skips ties.
    save_data(folder, "nvidia/HelpSteer3", "preference", train=pairs, validation=pairs[:4] + ties)
