"""The sharded sampler's speed, and a training pass beside Megatron's own pretraining pass on the same tokens."""

import statistics

import torch
from megatron.core.pipeline_parallel import get_forward_backward_func

from benchmarks.engines import seconds_of
from benchmarks.gpu_check.runner import row
from benchmarks.gpu_check.shapes import QWEN3_1_7B, SMALL
from megatron_rl import Engine


def pretraining_pass(engine, tokens_BS, rows_at_once):
    """Run Megatron's schedule on the Engine's model as pretrain_gpt.py does, and return the loss."""
    batches = tokens_BS.cuda().split(rows_at_once)
    length = tokens_BS.shape[1] - 1

    def forward_step(batches, model):
        batch_BS = next(batches)
        positions_BS = torch.arange(length, device=batch_BS.device).expand(len(batch_BS), -1)
        losses_BS = model(batch_BS[:, :-1], positions_BS, None, labels=batch_BS[:, 1:].contiguous())
        return losses_BS, lambda losses_BS: (losses_BS.mean(), {"loss": losses_BS.detach().mean()})

    with engine._optimizer.accumulating():
        reports = get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=iter(batches),
            model=engine._policy.chunks,
            num_microbatches=len(batches),
            seq_length=length,
            micro_batch_size=rows_at_once,
        )
    return statistics.fmean(float(report["loss"]) for report in reports)


def rows(folder, small):
    model, length, new, repeats = (SMALL, 8, 2, 1) if small else (QWEN3_1_7B, 2048, 256, 3)
    engine = Engine(**model, lr=0.0, micro_batch_size=4)
    tokens_BS = torch.randint(model["vocab_size"], (16, length + 1), generator=torch.Generator().manual_seed(0))

    prompts = tokens_BS[:8, :256].tolist()
    engine.sample(prompts, num_samples=8, max_new_tokens=1, stop_ids=[])
    seconds, _ = seconds_of(lambda: engine.sample(prompts, num_samples=8, max_new_tokens=new, stop_ids=[]))
    yield row("tokens sampled a second, 64 at once", 64 * new / seconds)

    samples = [{"tokens": tokens} for tokens in tokens_BS.tolist()]
    passes = {
        "ours": lambda: engine.forward_backward(samples, "cross_entropy")["loss"],
        "megatron": lambda: pretraining_pass(engine, tokens_BS, 4),
    }
    times, losses = {name: [] for name in passes}, {}
    for _ in range(1 + repeats):
        for name, run in passes.items():
            seconds, losses[name] = seconds_of(run)
            times[name].append(seconds)
            engine.optim_step()  # At lr 0 this only clears the gradients.
    ours, megatrons = (statistics.median(found[1:]) for found in times.values())
    yield row("training pass over Megatron's own, in time (target 1.05)", ours / megatrons)
    ratio = losses["ours"] / losses["megatron"]
    yield row("its loss over Megatron's", ratio, abs(ratio - 1) < 0.01)
