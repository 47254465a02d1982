"""DPO against its formula and against TRL, and rows of preferences from a file to a trained model."""

import json
import math

import pytest
import torch
import torch.nn.functional as F
from support import oracle
from support.commands import ONE_RANK, Command, train
from support.ranks import layout, new_engine, on_ranks

from megatron_rl import InputError, Objective
from megatron_rl.training.prepare import prepare_run

BETA = 0.3
LAYOUTS = {"tp2-cp2": layout(tp=2, cp=2, sequence_parallel=True), "pp2-dp2": layout(pp=2, dp=2)}


def triples():
    generator = torch.Generator().manual_seed(0)
    lengths = [(20, 3, 6), (31, 7, 1), (16, 2, 2)]
    return [[torch.randint(oracle.VOCAB, (n,), generator=generator).tolist() for n in row] for row in lengths]


def as_samples(reference):
    """The second pair has its rejected sample first."""
    samples = []
    for number, (prompt, chosen, rejected) in enumerate(triples()):
        for reward, reply in [(1, chosen), (0, rejected)][:: -1 if number == 1 else 1]:
            sample = {"tokens": prompt + reply, "loss_mask": [0] * len(prompt) + [1] * len(reply)}
            sample["reference_logprobs"] = oracle.logprobs(reference, prompt + reply).tolist()
            samples.append(sample | {"reward": reward, "group": f"pair {number}"})
    return samples


def one_step(model, samples, local=False, **options):
    engine = new_engine(model, **options)
    own = samples[engine.data_parallel_rank :: engine.data_parallel_size] if local else samples
    return engine.forward_backward(own, {"dpo": {"beta": BETA}}, local=local), engine.gradients()


@pytest.mark.parametrize(("name", "local"), [("tp2-cp2", False), ("pp2-dp2", False), ("pp2-dp2", True)])
def test_against_the_formula(models, name, local):
    """With `local`, the two samples of every pair are on different ranks."""
    model, reference = oracle.load(models["llama"]), oracle.load(models["qwen2"])

    def reward(prompt, reply):
        gains = oracle.logprobs(model, prompt + reply) - oracle.logprobs(reference, prompt + reply).detach()
        return BETA * gains[len(prompt) :].sum()

    margins = torch.stack([reward(prompt, chosen) - reward(prompt, rejected) for prompt, chosen, rejected in triples()])
    loss = -F.logsigmoid(margins).mean()
    loss.backward()
    size, options = LAYOUTS[name]
    for metrics, gradients in on_ranks(size, one_step, models["llama"], as_samples(reference), local, **options):
        oracle.assert_tensors_match(gradients, oracle.named(model))
        found = [metrics["loss"], metrics["dpo/accuracy"]]
        assert found == pytest.approx([loss.item(), (margins > 0).sum().item() / 3], rel=1e-5)
        # Margins of either sign may cancel, so their size sets the bound.
        assert metrics["dpo/margin"] == pytest.approx(margins.mean().item(), abs=1e-5 * margins.abs().mean().item())
        assert local or metrics["tokens/given"] - metrics["tokens/computed"] >= 20 + 31


def with_trl(folder, reference, output):
    import datasets
    import trl

    from megatron_rl.text.tokenizer import _null_tokenizer

    tokenizer = _null_tokenizer(oracle.VOCAB)
    tokenizer.pad_token = tokenizer.eos_token
    model = oracle.load(folder)
    trainer = trl.DPOTrainer(
        model,
        ref_model=oracle.load(reference),
        args=trl.DPOConfig(output, beta=BETA, use_cpu=True, bf16=False, gradient_checkpointing=False, report_to=[]),
        train_dataset=datasets.Dataset.from_list([{"prompt": "1", "chosen": " 2 ", "rejected": " 3 "}]),
        processing_class=tokenizer,
    )
    rows = [dict(zip(("prompt_ids", "chosen_ids", "rejected_ids"), row, strict=True)) for row in triples()]
    loss = trainer.compute_loss(trainer.model, trainer.data_collator(rows))
    loss.backward()
    return loss.item(), oracle.named(model)


@pytest.mark.slow
def test_against_trl(models, tmp_path):
    pytest.importorskip("trl")
    loss, wanted = with_trl(models["llama"], models["qwen2"], tmp_path)
    ((metrics, gradients),) = on_ranks(1, one_step, models["llama"], as_samples(oracle.load(models["qwen2"])))
    assert metrics["loss"] == pytest.approx(loss, rel=1e-5)
    oracle.assert_tensors_match(gradients, wanted)


def test_as_a_function_of_tensors_where_a_tie_is_left_out():
    logprobs = torch.tensor([[-1.0, -2.0], [-3.0, math.nan], [-1.0, -1.0], [-2.0, -2.0]], requires_grad=True)
    fields = {"reference_logprobs": -torch.ones(4, 2), "loss_mask": logprobs.isfinite().float()}
    loss, metrics = Objective("dpo")(logprobs=logprobs, reward=torch.tensor([1.0, 0, 1, 1]), **fields)
    assert (loss.item(), metrics["dpo/pairs"]) == (pytest.approx(math.log1p(math.exp(-0.1))), 1)
    with pytest.raises(InputError, match="without a partner"):
        Objective("dpo")(logprobs=logprobs[:1], reward=torch.ones(1), **{k: v[:1] for k, v in fields.items()})


def said(*turns):
    return [{"role": "assistant" if number % 2 else "user", "content": text} for number, text in enumerate(turns)]


def rows_of(tmp_path, *rows):
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    prepared = prepare_run(
        "dpo", [f"rl.samples={tmp_path / 'rows.jsonl'}", "rl.system_prompt=null"], reads_weights=False
    )
    return prepared, prepared.data["samples"].take(range(len(rows)))


def test_the_layouts_of_preference_rows(tmp_path):
    good, bad = said("Hi", "Hello", "2 + 2?", "4"), said("Hi", "Hello", "2 + 2?", "Five")
    prepared, samples = rows_of(
        tmp_path,
        {"prompt": good[:3], "chosen": "4", "rejected": "Five"},
        {"prompt": good[:3], "chosen": good[3:], "rejected": bad[3:]},
        {"chosen": good, "rejected": bad},
        {"prompt": "2 + 2?", "chosen": good, "rejected": bad, "messages": good},
    )
    tokenizer = prepared.data.encoder.tokenizer
    for sample in samples:
        for side, messages in ((sample, good), (sample["rejected"], bad)):
            assert tokenizer.apply_chat_template(messages, tokenize=False).startswith(tokenizer.decode(side["tokens"]))
            assert tokenizer.decode(side["tokens"][side.live]) == messages[-1]["content"] + "<|im_end|>"
    with pytest.raises(InputError, match="line 1: no value in the column 'rejected'"):
        rows_of(tmp_path, {"prompt": "Hi", "chosen": "Hello"})
    with pytest.raises(InputError, match="first differ outside the assistant's turns"):
        rows_of(tmp_path, {"chosen": said("Hi", "Hello"), "rejected": said("Bye", "Hello")})


@pytest.mark.slow
def test_from_a_file_through_the_command_line(tmp_path):
    rows = [{"prompt": f"1 2 3 4 5 6 1 2 {n}", "chosen": f" {n + 1}", "rejected": f" {n} 0"} for n in range(4)]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    options = ["rl.prompts=null", "rl.samples=rows.jsonl", "rl.losses=dpo", "global_batch_size=6", "train_iters=8"]
    lines = train(tmp_path, *options, "pipeline_model_parallel_size=1")
    assert (lines[0]["loss"], lines[0]["dpo/pairs"]) == (pytest.approx(math.log(2)), 6)
    assert lines[-1]["loss"] < 0.65 and lines[-1]["dpo/accuracy"] == 1
    first = json.loads((tmp_path / "run" / "metrics.jsonl").read_text().splitlines()[0])
    assert first["tokens/computed"] < 0.6 * first["tokens/given"]
    assert "line 1, rejected" in Command(tmp_path, "show", "tiny", *options, *ONE_RANK).wait()
