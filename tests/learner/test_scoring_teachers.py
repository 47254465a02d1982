"""Teachers behind servers, and teachers with another tokenizer, through the real schedule against the oracle."""

import json
import shutil

import pytest
import torch
import transformers
from support import oracle, teachers
from support.chats import assistant, user
from support.commands import Command, history, train, wait_until, write
from support.device import on_device
from support.ranks import layout, new_engine, on_ranks
from support.teachers import TeacherServer, byte_level, save_model, sentencepiece

from megatron_rl import Engine, InputError, Objective
from megatron_rl.base.errors import MissingHereError
from megatron_rl.commands.serve import plan_service
from megatron_rl.config.serve import load_serve_config
from megatron_rl.text.conversation import Conversation
from megatron_rl.text.encoder import Encoder
from megatron_rl.text.tokenizer import _null_tokenizer
from megatron_rl.training.prepare import check_machine, prepare_run

SAMPLED = {"distill": {"support": "sampled", "alpha": 1}}
TOP_K = {"distill": {"support": "teacher_top_k", "top_k": 6}}
QUESTION = user("Tell me of the quick fox, at length")
LONG_SPANS = " caf" * 24  # Each has four of the student's tokens, so CP cuts through some.
ROWS = [
    ("other", [QUESTION, assistant("the quick fox 🙂" + LONG_SPANS)]),
    ("other", [QUESTION, assistant("the the thick ox 你好"), user("And?"), assistant("a quick café")]),
    ("served", [QUESTION, assistant("the quick quick fox, the ox" + LONG_SPANS)]),
    ("same", [user("Hi"), assistant("the fox")]),
    ("other", [user("Hi"), assistant("the quick fox and the quick ox")]),  # It is cut off.
    ("served", [user("Bye"), assistant("")]),
]
LAYOUTS = {
    "tp2-cp2": (layout(tp=2, cp=2, sequence_parallel=True, micro_batch_size=4), False),
    "pp2-dp2-local": (layout(pp=2, dp=2, share_prefixes=False), True),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folder, ours = tmp_path_factory.mktemp("teachers"), byte_level("smollm2")
    return {
        "student": save_model(folder / "student", ours, 0),
        "same": save_model(folder / "same", ours, 1),
        "other": save_model(folder / "other", sentencepiece("tinyllama"), 2, hidden_size=48, num_hidden_layers=3),
    }


@pytest.fixture(scope="module")
def other_server(folders):
    with TeacherServer("vllm", folders["other"]) as server:
        yield server


def gradients(model, samples, objectives, local, **options):
    engine, results = new_engine(model, lr=0.0, chunk_size=5, **options), []
    own = (samples[:2], samples[2:])[engine.data_parallel_rank] if local else samples
    for objective in objectives:
        results.append((engine.forward_backward(own, objective, local=local), engine.gradients()))
        engine.optim_step()
    return results


def samples_and_spans(folders):
    ours, theirs = (transformers.AutoTokenizer.from_pretrained(folders[name]) for name in ("student", "other"))
    same, other = oracle.load(folders["same"]), oracle.load(folders["other"])
    samples, rows = [], []
    for index, (name, messages) in enumerate(ROWS):
        sample = Encoder(ours).sample(Conversation(messages))
        sample = {key: values[: -5 if index == 4 else None] for key, values in sample.items()}
        tokens, mask = sample["tokens"], sample["loss_mask"]
        if name == "same":
            taught = teachers.log_probs(same, tokens).detach()
            spans = [([place], taught[place]) for place, weight in enumerate(mask) if weight]
        else:
            starts = [place for place, weight in enumerate(mask) if weight and not mask[place - 1]]
            spans = []
            for turn, start in enumerate(starts):
                spans += teachers.spans_of_reply(ours, theirs, other, tokens, start, messages[: 2 * turn + 1])
        rows.append((tokens, sum(mask), spans))
        # Rows of text need no more. Ids need their messages, which may end before the last reply.
        samples.append({"messages": messages} if index % 2 else sample | {"teacher_messages": messages[:-1]})
        samples[-1]["teacher"] = name
    return samples, rows


@pytest.mark.parametrize("name", LAYOUTS)
def test_spans_give_the_gradient_of_their_summed_logprobs(folders, other_server, name):
    (size, options), local = LAYOUTS[name]
    samples, rows = samples_and_spans(folders)
    named = {name: {"hf_model": folders[name]} for name in ("same", "other")}
    named["served"] = {"hf_model": folders["other"], "vllm": {"urls": [other_server.url]}}
    metrics, wanted = teachers.expected_from_spans(folders["student"], rows)
    assert metrics["distill/span_tokens"] > 1.05 and metrics["distill/untaught_fraction"] > 0
    other_server.asked.clear()
    for [(found, gradient)] in on_ranks(
        size, gradients, folders["student"], samples, [SAMPLED], local, teachers=named, **options
    ):
        assert {key: found[key] for key in metrics} == pytest.approx(metrics, rel=1e-5)
        oracle.assert_tensors_match(gradient, wanted)
        assert (found["tokens/computed"] < found["tokens/given"]) == options.get("share_prefixes", True)
    assert len(other_server.asked) == 1 + 2  # the check at the start, and each sample on one rank alone


def test_a_span_that_loses_a_token_to_rejection_is_left_out():
    logprobs = torch.full((1, 5), -1.0, requires_grad=True)
    fields = {"teacher_spans": [[1, 1, 2, 2, 0]], "teacher_logprobs": [[-3, 0, -4, 0, -6]], "loss_mask": [[1] * 5]}
    fields |= {"old_logprobs": [[-1] * 5], "sampling_logprobs": [[-1, -1, -1, -9, -1]]}
    correction = {"rollout_rs": "token_k2", "rollout_rs_threshold": 1}
    objective = Objective(SAMPLED, aggregation="token-sum", rollout_correction=correction)
    loss, _ = objective(logprobs=logprobs, **{name: torch.tensor(values).float() for name, values in fields.items()})
    loss.backward()
    assert logprobs.grad.tolist() == [[1, 1, 0, 0, 5]]


def with_null_tokenizer(folder, to, size):
    _null_tokenizer(size, 36).save_pretrained(shutil.copytree(folder, to))
    return str(to)


@pytest.mark.parametrize(("name", "kind"), zip(LAYOUTS, ["sglang", "vllm"], strict=True))
def test_a_served_teacher_gives_the_oracles_gradient(models, tmp_path, name, kind):
    (size, options), local = LAYOUTS[name]
    student, teacher = (with_null_tokenizer(models[key], tmp_path / key, 37) for key in ("llama", "teacher"))
    samples = [dict(sample) for sample in oracle.make_samples(models["llama"])]  # Their own teacher_logprobs are stale.
    samples[3]["teacher_prompt_tokens"], samples[6]["distill_mask"] = [3, 4], 0
    samples.append(samples[1] | {"tokens": [*samples[1]["tokens"][:-3], 1, 2, 3]})
    all_losses = [SAMPLED, TOP_K | {"gspo": {}}]
    with TeacherServer(kind, teacher) as server:
        server.drop_every = 5
        served = {kind: {"urls": [server.url]}}
        results = on_ranks(size, gradients, student, samples, all_losses, local, teacher=served, **options)
    for losses, found in zip(all_losses, zip(*results, strict=True), strict=True):
        oracle.assert_matches(found, oracle.expected(student, samples, losses, teacher=[(1, oracle.load(teacher))]))


def completed(model, samples, objective, **options):
    return [dict(sample) for sample in new_engine(model, **options).complete(samples, objective)]


def test_a_servers_added_tokens_give_way_to_the_next_best(models, tmp_path):
    student = with_null_tokenizer(models["llama"], tmp_path / "student", 37)
    teacher, tokens = with_null_tokenizer(models["wide"], tmp_path / "teacher", 48), list(range(1, 12))
    with TeacherServer("vllm", teacher) as server:
        [[sample]] = on_ranks(
            1, completed, student, [{"tokens": tokens}], TOP_K, teacher={"vllm": {"urls": server.url}}
        )
    rows = oracle.log_distribution(oracle.load(teacher), tokens, vocab=48).detach()
    assert rows.topk(6).indices.max() >= 37
    assert sample["teacher_topk_ids"][1:].equal(rows[:, :37].topk(6).indices)
    torch.testing.assert_close(sample["teacher_topk_logprobs"][1:], rows[:, :37].topk(6).values.float())


def config_for(folders, tmp_path, teacher, **rl):
    rows = [{"prompt": f"the fox {number}"} for number in range(8)]
    (tmp_path / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    config = {"hf_model": folders["student"], "micro_batch_size": 4, "global_batch_size": 4, "train_iters": 3}
    config |= {"lr": 1e-3, "lr_decay_style": "constant", "seq_length": 256, "make_vocab_size_divisible_by": 4}
    own = {"prompts": str(tmp_path / "prompts.jsonl"), "group_size": 1, "max_new_tokens": 6, "losses": SAMPLED}
    (tmp_path / "run.yaml").write_text(json.dumps(config | {"rl": own | {"teacher": teacher} | rl}))
    return str(tmp_path / "run.yaml")


def test_what_a_teacher_cannot_serve_is_refused_at_the_start(folders, other_server, tmp_path, monkeypatch):
    def check(teacher, *overrides, **rl):
        run = prepare_run(config_for(folders, tmp_path, teacher, **rl), overrides)
        check_machine(run.config, run.plan, download=False)

    other, urls = {"hf_model": folders["other"]}, {"vllm": {"urls": [other_server.url]}}
    check(other | urls)
    with pytest.raises(InputError, match="rl.teacher.vllm: serve loads each teacher"):
        plan_service(load_serve_config(str(tmp_path / "run.yaml"))[0])
    with TeacherServer("vllm", folders["same"]) as server:
        same = {"vllm": {"urls": [server.url]}}
        check(same, losses=TOP_K)
        for message, teacher, overrides, rl in [
            ("mean other text than those of the student.* set the teacher's hf_model", urls, [], {}),
            ("mean other text than those of .*other", other | same, [], {}),
            ("rl.teacher.vllm: .* at temperature 1 alone", same, [], {"temperature": 0.7}),
            ("support is student_top_k. Set that to teacher_top_k", same, [], {"losses": "distill"}),
            ("--max-logprobs", same, ["rl.losses.distill.top_k=21"], {"losses": TOP_K}),
            ("the sampler has that server too", same, [], {"sampler": same}),
            ("rl.teacher.hf_model: .* only on the sampled text", other, [], {"losses": TOP_K}),
            ("no jsd advantage", other, [], {"losses": "ppo", "advantage": "jsd"}),
            ("self_distillation: its teacher", other, [], {"self_distillation": True, "rewards": "last_number"}),
        ]:
            with pytest.raises(InputError, match=message):
                check(teacher, *overrides, **rl)
        server.max_length = 256
        with pytest.raises(InputError, match="sequences of 255 tokens, but seq_length is 256"):
            check(same)
        server.gives_logits = True
        with pytest.raises(InputError, match="not log-probs"):
            check(same)
        server.keys["/v1/models"] = "right"
        monkeypatch.setenv("VLLM_API_KEY", "wrong")
        with pytest.raises(MissingHereError, match="Set VLLM_API_KEY"):
            check(same)
    with pytest.raises(MissingHereError, match="raise the teacher's retries"):
        check(same)


def on_a_device(folders, url):
    named = {"other": {"hf_model": folders["other"]}, "same": {"hf_model": folders["same"]}}
    named["served"] = {"hf_model": folders["other"], "vllm": {"urls": [url]}}
    engine = Engine(folders["student"], teachers=named, micro_batch_size=2, lr=1e-3)
    metrics = engine.forward_backward([{"messages": messages, "teacher": name} for name, messages in ROWS], SAMPLED)
    return metrics | engine.optim_step()


@pytest.mark.slow
def test_on_a_simulated_gpu(folders, other_server):
    [metrics] = on_device(1, on_a_device, folders, other_server.url)
    assert metrics["distill/span_tokens"] > 1 and metrics["grad_norm"] > 0


@pytest.mark.slow
def test_forked_episodes_learn_from_a_server_through_its_outage_and_a_resume_at_another_address(folders, tmp_path):
    write(
        tmp_path,
        "agent.py",
        """
        import openai

        async def episode(chat):
            client = openai.AsyncOpenAI(base_url=chat.base_url, api_key=chat.api_key)
            messages = [{"role": "user", "content": chat.prompt.content}]
            first = await client.chat.completions.create(model="m", messages=messages)
            messages.append({"role": "assistant", "content": first.choices[0].message.content})
            for text in ("the ox</s>", "café"):
                await client.chat.completions.create(model="m", messages=[*messages, {"role": "user", "content": text}])
        """,
    )
    rl = {"episode": "agent.py:episode", "prompts_per_rollout": 8, "eval_prompts": "prompts.jsonl"}
    other = {"hf_model": folders["other"]}
    local = train(tmp_path, "train_iters=4", config=config_for(folders, tmp_path, other, **rl), save="local")
    assert local[0]["rollout/forks"] == 8 and local[0]["distill/span_tokens"] >= 1

    def through(server, *overrides, code=0):
        served = other | {"sglang": {"urls": [server.url], "retries": 1}}
        return train(tmp_path, *overrides, config=config_for(folders, tmp_path, served, **rl), code=code)

    with TeacherServer("sglang", folders["other"]) as server:
        through(server, "train_iters=4", "exit_interval=1")  # Half of its rollout is pending.
    with TeacherServer("sglang", folders["other"]) as server:
        config = config_for(folders, tmp_path, other | {"sglang": {"urls": [server.url], "retries": 1}}, **rl)
        server.delay_next = [0, 0, *[1] * 64]
        command = Command(tmp_path, "train", config, "save=run", "train_iters=4")
        wait_until(lambda: server.counts["requests"] > 2, command)  # The two checks have passed.
    assert "Step 2 is saved" in command.wait(2)
    with TeacherServer("sglang", folders["other"]) as server:
        served = through(server, "train_iters=4")
    assert served == [pytest.approx(line, rel=1e-3, abs=1e-5) for line in local]
    held_out = [history(tmp_path / name, "eval.jsonl")[-1]["eval/sampled_kl_to_teacher"] for name in ("run", "local")]
    assert held_out[0] == pytest.approx(held_out[1], rel=1e-3)


@pytest.mark.slow
def test_an_episode_goes_to_the_teacher_while_others_still_sample(folders, tmp_path):
    write(
        tmp_path,
        "agent.py",
        """
        import asyncio, os

        async def episode(chat):
            while not (chat.prompt.content.endswith("0") or os.path.exists("asked")):
                await asyncio.sleep(0.01)
            await chat.reply()
        """,
    )
    with TeacherServer("vllm", folders["same"]) as server:
        rl = {"episode": "agent.py:episode", "shuffle": False, "episode_timeout_seconds": 60, "losses": TOP_K}
        config = config_for(folders, tmp_path, {"vllm": {"urls": [server.url]}}, **rl)
        command = Command(tmp_path, "train", config, "save=run", "train_iters=1")
        wait_until(lambda: len(server.asked) > 2, command)  # after the two checks
        (tmp_path / "asked").touch()
        command.wait()
    assert len(server.asked) == 2 + 4 and history(tmp_path / "run")[0]["distill/teacher_top_k_mass"] > 0


@pytest.mark.slow
def test_single_turns_on_two_ranks_and_a_scored_file(folders, other_server, tmp_path):
    other = {"hf_model": folders["other"]}
    served, two = other | {"vllm": {"urls": [other_server.url]}}, "pipeline_model_parallel_size=2"
    online = [
        train(tmp_path, two, config=config_for(folders, tmp_path, teacher, top_p=0.9), save=name)
        for name, teacher in {"local": other, "served": served}.items()
    ]
    assert [line["loss"] for line in online[1]] == pytest.approx([line["loss"] for line in online[0]], rel=1e-3)

    (tmp_path / "chats.jsonl").write_text("".join(json.dumps({"messages": messages}) + "\n" for _, messages in ROWS))
    config = json.loads((tmp_path / "run.yaml").read_text())
    config["rl"] = {"samples": "chats.jsonl", "losses": SAMPLED, "teacher": served}
    (tmp_path / "run.yaml").write_text(json.dumps(config))
    assert "compared span by span" in Command(tmp_path, "check", "run.yaml").wait()
    Command(tmp_path, "score", "run.yaml", "scored.jsonl").wait()
    stored = train(tmp_path, "rl.samples=scored.jsonl", "rl.teacher=null", config="run.yaml", save="stored")
    assert stored == [pytest.approx(line, rel=1e-4) for line in train(tmp_path, config="run.yaml", save="offline")]


@pytest.mark.slow
def test_gpt2_moves_towards_smollm2(tmp_path):
    options = ["hf_model=distilbert/distilgpt2", "rl.teacher.hf_model=HuggingFaceTB/SmolLM2-135M-Instruct"]
    options += ["rl.losses.distill.support=sampled", "rl.max_new_tokens=8", "global_batch_size=8", "train_iters=8"]
    lines = train(tmp_path, *options, "lr=5e-5", config="distill")
    before, after = (line["eval/sampled_kl_to_teacher"] for line in history(tmp_path / "run", "eval.jsonl"))
    assert 0 < after < 0.8 * before
    assert all(line["distill/untaught_fraction"] < 0.3 for line in lines) and lines[0]["distill/span_tokens"] >= 1
