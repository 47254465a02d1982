"""Whether a teacher fits its student."""

import pytest

from megatron_rl import InputError
from megatron_rl.training.job import Job


def test_teachers_are_matched_by_their_tokenizers(models, tmp_path):
    import shutil

    from megatron_rl.models.tokenizer import _null_tokenizer

    def job(teacher_ids):
        for name, size in (("wide", 37), ("narrow_teacher", teacher_ids)):
            _null_tokenizer(size).save_pretrained(shutil.copytree(models[name], tmp_path / f"{name}{teacher_ids}"))
        folders = [
            f"hf_model={tmp_path}/wide{teacher_ids}",
            f"rl.teacher.hf_model={tmp_path}/narrow_teacher{teacher_ids}",
        ]
        return Job("distill", folders)

    assert job(37).vocab_size == 37
    with pytest.raises(InputError, match="rl.teacher.hf_model: .* another tokenizer"):
        job(36)
