"""Kept ids and the sampler's top-k, on their way from completions to a run's updates and checkpoints."""

import json
from unittest import mock

import numpy as np
import pytest
import torch.distributed as dist
from support.commands import ONE_RANK, train, write
from support.ranks import layout, new_engine, on_ranks

from megatron_rl import InputError
from megatron_rl.commands.check import plan_lines
from megatron_rl.config.load import load_config
from megatron_rl.rollout.distributions import DistributionRecorder
from megatron_rl.samplers.servers.server import ServerReply
from megatron_rl.training.prepare import prepare_run
from megatron_rl.types import kept_memory
from megatron_rl.types.samples import as_sample
from megatron_rl.types.sampling import Completion, Distribution, Drawn


def completion(tokens, logprob, other):
    """Each token was drawn from itself and `other`."""
    return Completion.of(
        [Drawn(one, logprob, np.array([one, other]), [other], [-0.1]) for one in tokens], truncated=False
    )


def test_each_token_gets_the_distribution_that_it_was_drawn_from():
    recorder = DistributionRecorder()
    recorder.record([1], completion([2, 3], -0.3, 20))
    recorder.record([1], completion([2, 3], -0.7, 21))  # the same ids, from other weights
    recorder.record([1], completion([2, 9], -0.9, 22))
    recorder.record([1, 2, 3, 4], completion([5, 6], -0.1, 23))
    for logprob, other in ((-0.3, 20), (-0.7, 21)):
        fields = {"tokens": [1, 2, 3, 4, 5], "loss_mask": [0, 1, 1, 0, 1]}
        sample = recorder.added_to(as_sample(fields | {"sampling_logprobs": [0, logprob, logprob, 0, -0.1]}, "row 1"))
        assert sample.kept.as_lists() == [[], [2, other], [3, other], [], [5, 23]]
        assert sample["sampling_topk_ids"][sample.live].tolist() == [[other], [other], [23]]
    with pytest.raises(InputError, match="row 1: token 3 has a loss, but the sampler never drew it"):
        recorder.added_to(as_sample({"tokens": [1, 2, 3, 4]}, "row 1"))


FUNCTIONS = """
    def rollout(prompts, sample, tokenizer):
        first = sample([prompt.tokens for prompt in prompts])
        contexts = [[*prompt.tokens, *one.tokens, 3] for prompt, one in zip(prompts, first)]
        return [
            {
                "tokens": context + two.tokens,
                "loss_mask": [0] * len(prompt.tokens) + [1] * len(one.tokens) + [0] + [1] * len(two.tokens),
                "sampling_logprobs": [0] * len(prompt.tokens) + one.logprobs + [0] + two.logprobs,
            }
            for prompt, one, context, two in zip(prompts, first, contexts, sample(contexts))
        ]
"""
CUT = ["rl.top_p=0.6", "rl.temperature=0.5", "rl.rewards={regex: {pattern: '^[0-3]'}, last_number: false}"]
SMALL = ["global_batch_size=8", "rl.group_size=4"]


def assert_fresh(line):
    assert line["mean_ratio"] == pytest.approx(1, abs=1e-5) and line["policy_drift_abs_p_q90"] < 1e-5
    assert 1 < line["kept_ids_mean"] <= line["kept_ids_max"] < 7 and line["grad_norm"] > 0


@pytest.mark.slow
def test_a_rollout_function_resumes_in_mid_rollout_with_a_critic_and_a_reference(tmp_path):
    write(tmp_path, "mine.py", FUNCTIONS)
    options = [*CUT, *SMALL, *ONE_RANK, "rl.rollout=mine.py:rollout", "rl.prompts_per_rollout=4", "rl.critic={}"]
    options += ["rl.advantage=gae", "rl.losses={ppo: {}, value: {}, kl: {}, score_centered: {top_k: 3}}"]
    whole = train(tmp_path, *options, "train_iters=2", save="whole")
    train(tmp_path, *options, "train_iters=2", "exit_interval=1")
    assert train(tmp_path, *options, "train_iters=2") == whole
    assert_fresh(whole[0])
    assert whole[0]["loss/kl"] == pytest.approx(0, abs=1e-9) and whole[1]["loss/kl"] > 0


def test_self_distillation_under_a_cut(tmp_path):
    options = [*CUT, *SMALL, *ONE_RANK, "rl.losses=distill", "rl.teacher.kind=ema", "train_iters=1"]
    options += ["rl.self_distillation={template: '{solution} {question}', solution_template: '{solution}'}"]
    (line,) = train(tmp_path, *options, "rl.eval_prompts=generated:successors")
    assert line["policy_drift_abs_p_mean"] < 1e-5 and line["grad_norm"] > 0


def test_a_sample_file_whose_tokens_had_no_choice_has_no_gradient(tmp_path):
    row = {"tokens": [1, 2, 3], "kept_ids": [[], [2], [3]], "sampling_logprobs": [0, 0, 0], "advantages": 1}
    row |= {"sampling_topk_ids": [[], [2, 0], [3, 0]], "sampling_topk_logprobs": [[], [0, -9999], [0, -9999]]}
    write(tmp_path, "rows.jsonl", json.dumps(row))
    options = ["rl.samples=rows.jsonl", "rl.losses=[ppo, score_centered]", "global_batch_size=1", "train_iters=1"]
    (line,) = train(tmp_path, *ONE_RANK, *options)
    assert (line["mean_ratio"], line["kept_ids_max"], line["grad_norm"]) == (1, 1, 0)


def test_evaluation_cuts_as_training_does_unless_it_has_a_cut_of_its_own():
    def evaluated(*overrides):
        rl = load_config("tiny", ["rl.top_p=0.9", "rl.top_k=5", "rl.eval_prompts=generated:successors", *overrides])
        return rl.config.rl.eval.distribution(rl.config.rl.distribution)

    assert evaluated() == Distribution(top_p=0.9, top_k=5)
    assert evaluated("rl.eval.top_p=1") == Distribution()
    with pytest.raises(InputError, match="rl.eval.top_p: .* the whole vocabulary"):
        evaluated("rl.eval.top_p=1", "rl.sampler=vllm")


FLAT = ["rl.top_p=0.99", "vocab_size=3000"]
SMALL_HOST = """
    from megatron_rl.types import kept_memory

    kept_memory.limit_bytes = lambda: 40_000
"""


@pytest.mark.slow
@pytest.mark.parametrize("sampler", ["sharded", "embedded"])
def test_kept_ids_that_outgrow_the_host_stop_all_ranks_and_the_run_goes_on_with_top_k(tmp_path, sampler):
    write(tmp_path, "small_host.py", SMALL_HOST)
    options = [*SMALL, *FLAT, "train_iters=2", f"rl.sampler={sampler}"]
    train(tmp_path, *options, "exit_interval=1")
    options.append("rl.imports=small_host.py")
    assert "Bound them with rl.top_k" in train(tmp_path, *options, code=2)
    exact, bounded = train(tmp_path, *options, "rl.top_k=50")
    assert exact["kept_ids_max"] > 2000 and bounded["kept_ids_max"] <= 50


def sample_on_a_small_host(model, **options):
    engine = new_engine(model, **options)
    prompts, cut = [[5], [7]], {"max_new_tokens": 8, "top_p": 0.99, "stop_ids": []}
    for limit in (100, 4000):  # passed while decoding, and only by the lists
        with mock.patch.object(kept_memory, "limit_bytes", return_value=limit + dist.get_rank()):
            with pytest.raises(InputError, match="top_k in Engine.sample"):
                engine.sample(prompts, **cut)
            assert len(engine.sample(prompts, **cut | {"max_new_tokens": 1, "top_k": 1})) == 2


def test_the_engine_stops_sampling_on_all_ranks_and_can_sample_again(models):
    size, options = layout(pp=2, dp=2)
    on_ranks(size, sample_on_a_small_host, models["llama"], **options)


def test_a_servers_kept_ids_count_for_as_long_as_they_are_held(monkeypatch):
    monkeypatch.setattr(kept_memory, "limit_bytes", lambda: 10**6)
    kept_ids = [list(range(300_000))]
    draws = ServerReply(
        tokens=[1], logprobs=[-1], finish_reason="stop", weight_versions=set(), kept_ids=kept_ids
    ).draws(0)
    assert kept_memory.excess()
    del draws
    assert kept_memory.excess() is None


def test_the_plan_gives_the_worst_case_of_the_kept_ids():
    large = [*ONE_RANK, *FLAT, "vocab_size=150000", "global_batch_size=131072", "rl.max_new_tokens=8"]
    assert "150,000 a token, and 585.9 GiB" in plan_lines(prepare_run("tiny", large), 1)["kept ids"]
