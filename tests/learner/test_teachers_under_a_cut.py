"""Teachers that score samples first, with a student that is renormalised over its kept ids."""

import shutil

import transformers
from support import oracle, teachers
from support.chats import assistant, user
from support.ranks import layout, new_engine, on_ranks

from megatron_rl.text.conversation import Conversation
from megatron_rl.text.encoder import Encoder
from megatron_rl.text.tokenizer import _null_tokenizer

SAMPLED = {"distill": {"support": "sampled", "alpha": 1}}
SIZE, OPTIONS = layout(tp=2, cp=2, sequence_parallel=True, micro_batch_size=4)


def gradients(model, samples, objectives, teacher):
    engine, results = new_engine(model, lr=0.0, chunk_size=5, teacher=teacher, **OPTIONS), []
    for objective in objectives:
        results.append((engine.forward_backward(samples, objective), engine.gradients()))
        engine.optim_step()
    return results


def test_a_served_teacher_is_not_cut(models, tmp_path):
    student, teacher = (str(shutil.copytree(models[key], tmp_path / key)) for key in ("llama", "teacher"))
    for folder in (student, teacher):
        _null_tokenizer(37, 36).save_pretrained(folder)
    samples = oracle.with_kept_ids(oracle.make_samples(student), student)
    objectives = [SAMPLED, {"distill": {"support": "teacher_top_k", "top_k": 6}, "score_centered": {}}]
    with teachers.TeacherServer("vllm", teacher) as server:
        results = on_ranks(SIZE, gradients, student, samples, objectives, {"vllm": {"urls": [server.url]}})
    for losses, found in zip(objectives, zip(*results, strict=True), strict=True):
        oracle.assert_matches(found, oracle.expected(student, samples, losses, teacher=[(1, oracle.load(teacher))]))


def test_spans_sum_the_logprobs_over_the_kept_ids(tmp_path):
    student = teachers.save_model(tmp_path / "student", teachers.byte_level("smollm2"), 0)
    teacher = teachers.save_model(tmp_path / "teacher", teachers.sentencepiece("tinyllama"), 2)
    ours, theirs = map(transformers.AutoTokenizer.from_pretrained, (student, teacher))
    messages = [user("Tell me of the fox"), assistant("the quick fox 🙂 café")]
    sample = Encoder(ours).sample(Conversation(messages)) | {"teacher_messages": messages[:1]}
    tokens, mask = sample["tokens"], sample["loss_mask"]
    sample["kept_ids"] = [
        sorted({token, 3, 100 + place, 250}) * bool(mask[place]) for place, token in enumerate(tokens)
    ]

    model = oracle.load(student)
    rows = oracle.log_distribution(model, tokens, vocab=None)
    spans = teachers.spans_of_reply(ours, theirs, oracle.load(teacher), tokens, mask.index(1), messages[:1])
    assert max(len(places) for places, _ in spans) > 1
    total = 0
    for places, taught in spans:
        summed = sum(rows[i - 1, tokens[i]] - rows[i - 1, sample["kept_ids"][i]].logsumexp(0) for i in places)
        total = total + (summed.detach() - taught) * summed
    (total / sum(mask)).backward()
    for [(_, gradient)] in on_ranks(SIZE, gradients, student, [sample], [SAMPLED], {"hf_model": teacher}):
        oracle.assert_tensors_match(gradient, oracle.named(model))
