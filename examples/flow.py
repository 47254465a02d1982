"""Flow-GRPO: a small denoiser, split over two pipeline stages, learns to move noise toward a target point.

    torchrun --nproc-per-node 2 examples/flow.py

A sample's `tokens` number its denoising steps, and entry i of `latents` is the state after step i.
"""

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.enums import ModelType
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from torch import nn

import megatron_rl

STEPS, WIDTH, STD, TARGET = 4, 32, 0.3, torch.tensor([1.5, -1.0])


def make_halves():
    torch.manual_seed(0)
    return nn.ModuleList([nn.Sequential(nn.Linear(3, WIDTH), nn.Tanh()), nn.Linear(WIDTH, 2)])


def features(latents, steps):
    return torch.cat([latents, steps[..., None] / STEPS], -1)


def next_mean(halves, latents, steps):
    return latents + halves[1](halves[0](features(latents, steps))) / STEPS


def step_logprobs(mean, reached):
    return torch.distributions.Normal(mean, STD).log_prob(reached).mean(-1)


class Stage(nn.Module):
    """The halves of the denoiser that this pipeline stage holds, with what Megatron's schedule asks of a model."""

    model_type, share_embeddings_and_output_weights = ModelType.encoder_or_decoder, False

    def __init__(self, config):
        super().__init__()
        self.config = config
        self.pre_process, self.post_process = (
            parallel_state.is_pipeline_first_stage(),
            parallel_state.is_pipeline_last_stage(),
        )
        self.halves = nn.ModuleDict(
            {str(i): h for i, h in enumerate(make_halves()) if (self.pre_process, self.post_process)[i]}
        )

    def set_input_tensor(self, received):
        self.received = received[0]

    def forward(self, inputs):
        # Between stages, Megatron sends [positions, rows, width].
        hidden = self.halves["0"](inputs).transpose(0, 1).contiguous() if self.pre_process else self.received
        return self.halves["1"](hidden).transpose(0, 1) if self.post_process else hidden


def forward(model, batch):
    output = model(features(batch.inputs("latents"), batch.input_ids))
    if not parallel_state.is_pipeline_last_stage():
        return output
    mean = batch.inputs("latents") + output / STEPS
    return {
        "logprobs": step_logprobs(mean, batch.targets("latents")),
        "mean": mean,
        "std": torch.full_like(mean[..., 0], STD),
    }


def build():
    config = TransformerConfig(
        num_layers=2,
        hidden_size=WIDTH,
        num_attention_heads=2,
        pipeline_model_parallel_size=parallel_state.get_pipeline_model_parallel_world_size(),
        pipeline_dtype=torch.float32,
        finalize_model_grads_func=finalize_model_grads,
    )
    return DistributedDataParallel(config, DistributedDataParallelConfig(), Stage(config).cuda())


@torch.no_grad()
def roll_out(halves, reference, generator, groups=4, group_size=16):
    """Each group starts from one noise. Every rank draws the same samples."""
    path = [torch.randn(groups, 2, generator=generator).repeat_interleave(group_size, 0)]
    logprobs, reference_means = [torch.zeros(len(path[0]))], [torch.zeros_like(path[0])]
    for step in torch.arange(STEPS)[:, None].expand(-1, len(path[0])):
        mean = next_mean(halves, path[-1], step)
        reference_means.append(next_mean(reference, path[-1], step))
        path.append(mean + STD * torch.randn(mean.shape, generator=generator))
        logprobs.append(step_logprobs(mean, path[-1]))
    fields = {"latents": path, "sampling_logprobs": logprobs, "reference_mean": reference_means}
    return [
        {name: torch.stack(values, 1)[row] for name, values in fields.items()}
        | {"tokens": range(STEPS + 1), "reward": -(path[-1][row] - TARGET).norm().item(), "group": row // group_size}
        for row in range(len(path[0]))
    ]


def train(iterations=30):
    parallel_state.initialize_model_parallel(pipeline_model_parallel_size=2)
    model, sampler, reference = build(), make_halves(), make_halves()
    optimizer = get_megatron_optimizer(OptimizerConfig(lr=2e-2, weight_decay=0.0), [model])
    hooks = megatron_rl.Hooks(model, micro_batch_size=16, forward=forward)
    objective = megatron_rl.Objective({"flow_grpo": {}, "gaussian_kl": {"weight": 0.01}})
    generator, rewards = torch.Generator().manual_seed(0), []
    for _ in range(iterations):
        stages = [None] * dist.get_world_size()
        dist.all_gather_object(stages, {name: value.cpu() for name, value in model.module.halves.state_dict().items()})
        sampler.load_state_dict({name: value for stage in stages for name, value in stage.items()})
        samples = roll_out(sampler, reference, generator)
        step = hooks.step(samples, objective)
        model.zero_grad_buffer()
        get_forward_backward_func()(**step.schedule_arguments)
        optimizer.step()
        metrics = step.metrics()
        rewards.append(sum(sample["reward"] for sample in samples) / len(samples))
        if dist.get_rank() == 0:
            print(f"reward {rewards[-1]:.2f}  KL {metrics['loss/gaussian_kl/unweighted']:.3f}")
    return rewards


if __name__ == "__main__":
    megatron_rl.enable_cpu()
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    if torch.cuda.is_available():
        torch.cuda.set_device(dist.get_rank() % torch.cuda.device_count())
    train()
    dist.destroy_process_group()
