"""A plain megatron-core training loop that gains RL from the lines marked `# RL`.

    torchrun --nproc-per-node 2 examples/plain_loop.py

The model learns to follow a token with its successor. Two ranks make two pipeline stages.
"""

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig

import megatron_rl  # RL

VOCAB = 8


def build():
    stages = torch.distributed.get_world_size()
    parallel_state.initialize_model_parallel(pipeline_model_parallel_size=stages)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    config = TransformerConfig(
        num_layers=2,
        hidden_size=32,
        num_attention_heads=4,
        init_method_std=0.1,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        pipeline_model_parallel_size=stages,
        pipeline_dtype=torch.float32,
        finalize_model_grads_func=finalize_model_grads,
    )
    ends = {
        "pre_process": parallel_state.is_pipeline_first_stage(),
        "post_process": parallel_state.is_pipeline_last_stage(),
    }
    model = GPTModel(config, get_gpt_layer_local_spec(), vocab_size=VOCAB, max_sequence_length=8, **ends).cuda()
    model = DistributedDataParallel(config, DistributedDataParallelConfig(), model)
    return model, get_megatron_optimizer(OptimizerConfig(lr=3e-3, weight_decay=0.0), [model])


def roll_out(hooks, generator):
    """Stands for your sampler. With so small a vocabulary, it can score every continuation and draw from those."""
    pairs = [{"tokens": [prompt, token]} for prompt in range(VOCAB) for token in range(VOCAB)]
    logprobs = torch.stack(hooks.logprobs(pairs))[:, 1].view(VOCAB, VOCAB)
    return [
        {
            "tokens": [prompt, token],
            "loss_mask": [0, 1],
            "sampling_logprobs": [0, logprobs[prompt, token].item()],
            "reward": float(token == (prompt + 1) % VOCAB),
            "group": prompt,
        }
        for prompt, tokens in enumerate(logprobs.exp().multinomial(16, True, generator=generator).tolist())
        for token in tokens
    ]


def train(steps=30):
    model, optimizer = build()
    generator, rewards = torch.Generator().manual_seed(0), []
    hooks = megatron_rl.Hooks(model, micro_batch_size=64, vocab_size=VOCAB)  # RL
    objective = megatron_rl.Objective({"ppo": {}, "entropy": {"weight": 0.03}}, advantage="grpo")  # RL
    for _ in range(steps):
        samples = roll_out(hooks, generator)  # RL
        step = hooks.step(samples, objective)  # RL
        model.zero_grad_buffer()
        optimizer.zero_grad()
        get_forward_backward_func()(**step.schedule_arguments)  # RL
        optimizer.step()
        metrics = step.metrics()  # RL
        rewards.append(sum(sample["reward"] for sample in samples) / len(samples))
        if torch.distributed.get_rank() == 0:
            print(f"reward {rewards[-1]:.2f}  entropy {metrics['entropy']:.2f}")
    return rewards


if __name__ == "__main__":
    megatron_rl.enable_cpu()  # Does nothing where there is a GPU.
    torch.distributed.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    if torch.cuda.is_available():
        torch.cuda.set_device(torch.distributed.get_rank() % torch.cuda.device_count())
    train()
    torch.distributed.destroy_process_group()
