"""DPO through `Engine.forward_backward_custom`. Its loss couples two sequences, wherever the layout puts them.

python examples/dpo.py [MODEL]
"""

import sys

import torch
from transformers import AutoTokenizer

from megatron_rl import Engine

PREFERENCES = [
    ("The capital of France is", " Paris.", " a matter of opinion."),
    ("Two plus two makes", " four.", " twenty-two, of course."),
]


def dpo_loss(reference, beta=0.1):
    """For samples that alternate between the chosen and the rejected response."""

    def loss_fn(samples, logprobs):
        gains = torch.stack([(now - before).sum() for now, before in zip(logprobs, reference, strict=True)])
        margins = beta * (gains[0::2] - gains[1::2])
        return -torch.nn.functional.logsigmoid(margins).mean(), {"margin": margins.mean().item()}

    return loss_fn


def train(engine, samples, steps=5):
    loss_fn = dpo_loss(reference=engine.forward(samples))
    return [engine.forward_backward_custom(samples, loss_fn) | engine.optim_step() for _ in range(steps)]


if __name__ == "__main__":
    model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer, samples = AutoTokenizer.from_pretrained(model), []
    for prompt, *responses in PREFERENCES:
        for response in responses:
            asked, answered = tokenizer.encode(prompt), tokenizer.encode(response, add_special_tokens=False)
            samples.append({"tokens": asked + answered, "loss_mask": [0] * len(asked) + [1] * len(answered)})
    for metrics in train(Engine(model, micro_batch_size=4, lr=1e-5), samples):
        print(f"loss {metrics['loss']:.3f}  margin {metrics['margin']:.3f}")
