"""`judge` and `reward_model` against the real vLLM and SGLang, with tiny models."""

import pytest
import torch
import transformers
from support.chats import assistant, byte_tokenizer, template, user
from support.judges import responses_of, scored
from support.real_servers import ENVIRONMENT, RealServer

from megatron_rl import InputError
from megatron_rl.base.errors import MissingHereError
from megatron_rl.rewards.registry import as_rewards

pytestmark = pytest.mark.slow
SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 32}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 2048}


def new_model(model_class, tokenizer, folder, **options):
    """Save the tokenizer, and return a random Qwen3 for it."""
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    end = tokenizer.eos_token_id
    return model_class(transformers.Qwen3Config(vocab_size=320, eos_token_id=end, pad_token_id=end, **SIZES, **options))


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_a_reward_models_scores_are_those_of_transformers(kind, tmp_path, monkeypatch):
    tokenizer, folder = byte_tokenizer(template("qwen3")), tmp_path / "model"
    model = new_model(
        transformers.Qwen3ForSequenceClassification, tokenizer, folder, num_labels=1, initializer_range=0.2
    )
    model.save_pretrained(folder)
    texts = ["Yes.", "No, and here is why.", "é" * 20]
    wanted = []
    for text in texts:
        ids = tokenizer.apply_chat_template([user("Question"), assistant(text)], return_tensors="pt")["input_ids"]
        wanted.append(model(ids).logits.item())
    assert max(wanted) - min(wanted) > 0.01

    monkeypatch.setenv("REWARD_MODEL_API_KEY", ENVIRONMENT["VLLM_API_KEY"])
    flags = {"vllm": ["--runner", "pooling"], "sglang": ["--is-embedding"]}[kind]
    with RealServer(kind, folder, tmp_path, *flags) as server:
        server.wait()
        options = {"base_url": server.url, "model": str(folder), "server": kind, "retries": 0}
        *found, overlong = scored({"reward_model": options}, responses_of([*texts, "a" * 1500]))
        assert found == pytest.approx(wanted, abs=1e-4) and "HTTP 400" in overlong
        other = {"server": "sglang" if kind == "vllm" else "vllm"}
        with pytest.raises(InputError):
            as_rewards({"reward_model": options | other})[0].check_server(60)


def test_a_judge_behind_vllm(tmp_path, monkeypatch):
    """The model knows only the token before: after the prompt it writes its verdict, and after that it stops."""
    tokenizer, folder = byte_tokenizer(template("qwen2_5")), tmp_path / "model"
    tokenizer.add_tokens(['Fine. {"1": 7, "2": 2}'])
    chain = [tokenizer.encode("\n")[0], len(tokenizer) - 1, tokenizer.eos_token_id]
    model = new_model(transformers.Qwen3ForCausalLM, tokenizer, folder)
    with torch.no_grad():
        for place, token in enumerate(chain[:-1]):
            model.model.embed_tokens.weight[token, place] = 100
            model.lm_head.weight[chain[place + 1], place] = 10
    model.save_pretrained(folder)

    with RealServer("vllm", folder, tmp_path, "--max-model-len", "2048") as server:
        server.wait()
        options = {"base_url": f"{server.url}/v1", "model": str(folder), "rubric": "Be right.", "retries": 0}
        options |= {"mode": "rank", "request": {"max_tokens": 8}}
        with pytest.raises(MissingHereError, match="JUDGE_API_KEY"):
            as_rewards({"judge": options})[0].check_server(60)
        monkeypatch.setenv("JUDGE_API_KEY", ENVIRONMENT["VLLM_API_KEY"])
        assert sorted(scored({"judge": options}, responses_of("ab"), group_size=2)) == [0.2, 0.7]
        for change, message in (
            ({"model": "other"}, "HTTP 404.*other"),
            ({"mode": "score"}, "gave no score"),
            ({"request": {"max_tokens": 1}}, "ran out of tokens"),
        ):
            with pytest.raises(InputError, match=message):
                as_rewards({"judge": options | change})[0].check_server(60)
