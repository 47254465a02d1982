"""The peft package as the oracle for LoRA."""

import functools
import tempfile

import peft
import torch
from safetensors.torch import load_file

from support import oracle

EVERY_LINEAR = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj", "lm_head")
_FOLDER = tempfile.TemporaryDirectory()


class Experts(torch.nn.ModuleList):
    """transformers stacks a layer's experts. Adapters in the servers' format need each as modules of its own."""

    def __init__(self, stacked):
        super().__init__()
        for gate_up, down in zip(stacked.gate_up_proj, stacked.down_proj, strict=True):
            expert = torch.nn.Module()
            for name, weight in zip(("gate_proj", "up_proj", "down_proj"), (*gate_up.chunk(2), down), strict=True):
                setattr(expert, name, torch.nn.Linear(*reversed(weight.shape), bias=False))
                getattr(expert, name).weight.data.copy_(weight)
            self.append(expert)

    def forward(self, states, chosen, weights):
        outputs = [one.down_proj(torch.nn.functional.silu(one.gate_proj(states)) * one.up_proj(states)) for one in self]
        return (torch.stack(outputs, 1).take_along_dim(chosen[..., None], 1) * weights[..., None]).sum(1)


def base_of(folder):
    model = oracle.load(folder)
    for layer in model.model.layers:
        if hasattr(layer.mlp, "experts"):
            layer.mlp.experts = Experts(layer.mlp.experts)
            model.config.model_type = "unstacked"  # Or peft would look for the stacked form.
    return model


@functools.cache
def adapted(folder, targets=EVERY_LINEAR):
    """A PEFT model whose B is not 0, and the folder that it was saved to."""
    torch.manual_seed(0)
    config = peft.LoraConfig(r=3, lora_alpha=5, target_modules=list(targets), init_lora_weights=False)
    model = peft.get_peft_model(base_of(folder), config).eval()
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data /= 4
    saved = tempfile.mkdtemp(dir=_FOLDER.name)
    model.save_pretrained(saved)
    return model, saved


def expected(model, samples, losses):
    metrics, gradients = oracle.expected(model, samples, losses)
    return metrics, {name.replace(".default", ""): tensor for name, tensor in gradients.items() if "lora_" in name}


def tensors_in(folder):
    return {
        name: tensor for name, tensor in load_file(f"{folder}/adapter_model.safetensors").items() if "lora_" in name
    }
