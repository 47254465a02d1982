"""Host waits, launches and memory, counted by the difference between two sizes of the same work."""

import pytest
import torch
from support.device import on_device
from support.device.ledger import LEDGER
from support.device_models import rollout

from megatron_rl import Engine
from megatron_rl.attention import kernels
from megatron_rl.distributed import ranks


def of_one_more(work):
    """Return the counts that `work(3)` has beyond `work(2)`."""
    work(1)
    fewer = LEDGER.count(lambda: work(2))
    return LEDGER.count(lambda: work(3)) - fewer


def counts(path):
    from support.device import patches

    patches.skip_the_interpreter()
    engine = Engine(path, max_tokens_per_micro_batch=32)
    packed = Engine(path, micro_batch_size=4, share_prefixes=False)
    padded = Engine(path, micro_batch_size=4, share_prefixes=False, packing=False)

    def decode(steps, **options):
        engine.sample([[5, 17, 9, 3], [7, 2]], num_samples=2, max_new_tokens=steps, stop_ids=[], **options)

    return {
        "shared": of_one_more(lambda groups: engine.forward_backward(rollout(groups), "ppo")),
        "packed": of_one_more(lambda groups: packed.forward_backward(rollout(groups), "ppo")),
        "padded": of_one_more(lambda groups: padded.forward_backward(rollout(groups), "ppo")),
        "decoding": of_one_more(decode),
        "greedy": of_one_more(lambda steps: decode(steps, temperature=0)),
    }


@pytest.mark.parametrize(("with_te", "most_launches"), [(False, (460, 220)), (True, (400, 175))], ids=["local", "te"])
def test_a_micro_batch_never_waits_and_a_decoding_step_waits_once(model, with_te, most_launches):
    [found] = on_device(1, counts, model("dense"), with_te=with_te)
    for name in ("shared", "packed", "padded"):
        assert not found[name].waits, name
        assert 0 < found[name].launches.total() <= most_launches[0]
    for name in ("decoding", "greedy"):
        assert found[name].waits.total() == 1
        assert found[name].launches.total() <= most_launches[1]
    assert not any("scatter_add" in where for where in found["greedy"].launches)
    calls = sum(
        n for where, n in found["packed"].launches.items() if "attention_forward" in where or "attn_fwd" in where
    )
    assert calls == 2  # one a layer


def bytes_of_attention(length, dtype):
    shapes = ((length, 2, 8), (length, 1, 8), (length, 1, 8), (2,))
    *inputs, sinks = (ranks.to_device(torch.randn(shape).to(dtype)).requires_grad_() for shape in shapes)
    before = LEDGER.live_bytes
    output = kernels.attend(*inputs, kernels.Lengths([length], [length]), kernels.AttentionOptions(sinks_H=sinks))
    saved = LEDGER.live_bytes - before
    output.sum().backward()
    return saved


def growth_of_attention(dtype):
    kernels._QUERY_BLOCK = 32
    return bytes_of_attention(512, dtype) / bytes_of_attention(128, dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_attention_with_sinks_saves_memory_in_proportion_to_the_tokens(dtype):
    assert on_device(1, growth_of_attention, dtype)[0] <= 4.01


def teachers_states(path):
    from megatron_rl.schedule.teacher import TeacherStates

    kept, take = [], TeacherStates.take

    def noting(states, number, micro_batch):
        kept.append(states._stored[number][1].values.untyped_storage().nbytes())
        return take(states, number, micro_batch)

    TeacherStates.take = noting
    engine = Engine(path, teacher={"hf_model": path}, tensor_model_parallel_size=2, micro_batch_size=4)
    engine.forward_backward(rollout(1), {"distill": {"top_k": 4}})
    return sum(kept)


def test_each_tp_rank_keeps_one_slice_of_a_teachers_states(model):
    loss_tokens = sum(sum(sample["loss_mask"]) for sample in rollout(1))
    assert on_device(2, teachers_states, model("dense")) == [loss_tokens * 64 * 2 // 2] * 2


def objects_over_nccl(path):
    """Return the lines that sent one, in an Engine's sampling and training."""
    from support.device.dispatch import GLOO_GROUPS

    engine = Engine(path, lr=1e-3)
    timeouts, new_group = set(), torch.distributed.distributed_c10d.new_group

    def noting(*args, timeout=None, **kwargs):
        timeouts.add(timeout.total_seconds())
        return new_group(*args, timeout=timeout, **kwargs)

    torch.distributed.distributed_c10d.new_group = noting

    def work():
        engine.sample([[5, 17], [7]], max_new_tokens=2, stop_ids=[])
        engine.forward_backward(rollout(1, seed=engine.data_parallel_rank), "ppo", local=True)
        engine.optim_step()

    launches = LEDGER.count(work).launches
    assert all(group.group_name in GLOO_GROUPS for group in ranks._host_groups.values())
    return [where for where in launches if "NCCL" in where and "megatron_rl.distributed.ranks" in where], timeouts


def test_replicas_wait_for_each_other_in_a_patient_gloo_group(model):
    assert on_device(2, objects_over_nccl, model("dense")) == [([], {4 * 3600})] * 2
