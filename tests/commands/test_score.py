"""`megatron-rl score`."""

import json

import pytest
from support import oracle
from support.commands import Command, history, train


def test_scored_samples_distil_as_the_live_teacher_does(tmp_path, models):
    samples = [{key: s[key] for key in ("tokens", "loss_mask")} for s in oracle.make_samples(models["llama"])]
    samples[1]["teacher_prompt_tokens"] = [3, 4]
    (tmp_path / "plain.jsonl").write_text("".join(json.dumps(sample) + "\n" for sample in samples))
    options = [
        f"hf_model={models['llama']}",
        "global_batch_size=4",
        "train_iters=3",
        "lr=1e-3",
        "rl.losses.distill.top_k=6",
    ]
    live = [*options, "rl.samples=plain.jsonl", f"rl.teacher.hf_model={models['teacher']}"]
    Command(tmp_path, "score", "distill_offline", "scored.jsonl", *live, "pipeline_model_parallel_size=2").wait()
    stored = train(
        tmp_path, *options, "rl.samples=scored.jsonl", "rl.eval_samples=scored.jsonl", config="distill_offline"
    )
    assert stored == [
        pytest.approx(line, rel=1e-4) for line in train(tmp_path, *live, config="distill_offline", save="live")
    ]
    first, last = history(tmp_path / "run", "eval.jsonl")
    assert last["eval/loss"] < first["eval/loss"]
    hotter = [*options, "rl.samples=scored.jsonl", "rl.temperature=2"]
    assert "scored it at temperature 1.0" in train(tmp_path, *hotter, config="distill_offline", save="hot", code=2)
