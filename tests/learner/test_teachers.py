"""Whether a teacher fits its student."""

import json

import pytest
from support.commands import ONE_RANK, Command, train

from megatron_rl import InputError
from megatron_rl.training.prepare import prepare_run


def test_teachers_are_matched_by_their_tokenizers(models, tmp_path):
    import shutil

    from megatron_rl.text.tokenizer import _null_tokenizer

    def prepared(teacher_ids):
        for name, size in (("wide", 37), ("narrow_teacher", teacher_ids)):
            _null_tokenizer(size).save_pretrained(shutil.copytree(models[name], tmp_path / f"{name}{teacher_ids}"))
        folders = [
            f"hf_model={tmp_path}/wide{teacher_ids}",
            f"rl.teacher.hf_model={tmp_path}/narrow_teacher{teacher_ids}",
            "seq_length=128",
            "rl.max_new_tokens=8",
        ]
        return prepare_run("distill", folders)

    assert prepared(37).plan.vocab_size == 37
    with_added_tokens = prepared(39).plan
    assert with_added_tokens.vocab_size == 37 and with_added_tokens.teachers[None].is_live
    with pytest.raises(InputError, match="rl.teacher.hf_model: .* another tokenizer"):
        prepared(36)


@pytest.mark.slow
@pytest.mark.parametrize("key", ["prompts", "samples"])
def test_a_row_names_its_teacher_by_a_column_or_by_its_set(models, tmp_path, key):
    """Only `same` is the student's own start, so only its rows have no loss."""
    options = [*ONE_RANK, f"hf_model={models['llama']}", "tokenizer_type=NullTokenizer", "vocab_size=37"]
    config = {"micro_batch_size": 4, "global_batch_size": 4, "train_iters": 1, "lr": 0.0, "seq_length": 16}
    teachers = {"same": {"hf_model": models["llama"]}, "other": {"hf_model": models["teacher"]}}

    def run(name, source, code=0, **columns):
        (tmp_path / f"{name}.jsonl").write_text(json.dumps({"prompt": "1 2", "completion": " 3"} | columns))
        rl = {key: {source: f"{name}.jsonl"}, "teachers": teachers, "losses": "distill"}
        if key == "prompts":
            rl |= {"group_size": 1, "max_new_tokens": 2}
        (tmp_path / "run.yaml").write_text(json.dumps(config | {"rl": rl}))
        return train(tmp_path, *options, config="run.yaml", save=name, code=code)

    assert run("by_set", "same")[0]["loss"] < 1e-6
    assert run("by_column", "same", teacher="other")[0]["loss"] > 1e-2
    assert "other: " in Command(tmp_path, "check", "run.yaml", *options).wait()
    assert "line 1: there is no teacher 'sane'. Did you mean 'same'?" in run("misspelt", "sane", code=2)
