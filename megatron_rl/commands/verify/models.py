"""The small, unsharded models that `verify` takes for the truth: transformers' if it has one, or else Megatron's."""

import math
import re
from abc import ABC, abstractmethod
from dataclasses import fields, replace
from pathlib import Path

import torch
import transformers
from megatron.core import parallel_state
from torch import Tensor

from megatron_rl.distributed import ranks
from megatron_rl.learner.lora.plan import LoraPlan
from megatron_rl.learner.lora.stacked import factor_names
from megatron_rl.learner.plan import ModelPlan
from megatron_rl.models.arguments import ArchitectureArguments, Arguments
from megatron_rl.models.build import Provider
from megatron_rl.models.extensions import arguments as extensions
from megatron_rl.models.extra_arguments import PATTERNS, Block
from megatron_rl.models.families.family import Shape
from megatron_rl.models.spec import ModelSpec
from megatron_rl.weights.export import write_tensors
from megatron_rl.weights.shards import shards_of

VOCAB = 251  # A prime, so that every TP size pads it.


def small_shape(a: Arguments, shape: Shape, *, layers: int, dtype: torch.dtype) -> Shape:
    """Shrink a shape to be as narrow as the layout allows, and keep all of its features."""
    tp = a.tensor_model_parallel_size
    per_group = min(2, shape.num_attention_heads // shape.num_query_groups)
    groups = tp * (2 if per_group == 1 else 1)
    sizes = {
        "moe_shared_expert_intermediate_size": 16 * tp,
        "moe_latent_size": 24,
        "window_size": [6, 0],
        "moe_router_num_groups": 4,
        "moe_router_group_topk": 2 if dtype == torch.float32 else 4,
    }
    further: Block = {name: sizes.get(name, value) for name, value in shape.block.items()}
    if shape.pattern:  # Every kind of layer, in as many layers on each stage as that takes.
        kinds = "".join(dict.fromkeys(shape.pattern))
        layers *= math.ceil(len(kinds) / layers)
        further["hybrid_layer_pattern"] = (kinds * layers)[:layers]
    for name in PATTERNS.keys() & further.keys():  # One layer like the first, and the rest of the other kind.
        first = further[name][0]
        other = 1 - first if 1 - first in further[name] else first
        further[name] = [first] + [other] * (layers - 1)
    for mixer in ModelSpec(shape).mixers:
        further |= mixer.small_arguments(tp, a.context_parallel_size)
    further |= extensions.small_arguments(shape, tp=tp, layers=layers, groups=groups)
    small = replace(shape, num_layers=layers, block=further).plus(
        vocab_size=VOCAB,
        hidden_size=32 * tp,
        ffn_hidden_size=48 * tp,
        kv_channels=16,
        num_attention_heads=groups * per_group,
        num_query_groups=groups,
        max_position_embeddings=64 if shape.most_positions else shape.max_position_embeddings,
    )
    if not shape.num_experts:
        return small
    experts = (12 if shape["moe_router_num_groups"] else 4) * a.expert_model_parallel_size
    chosen = 4 if shape["moe_router_num_groups"] else 2
    return small.plus(
        num_experts=experts,
        # In half precision, rounding would send some tokens to other experts, so there each goes to all.
        moe_router_topk=chosen if dtype == torch.float32 else experts,
        moe_ffn_hidden_size=16 * tp * (a.expert_tensor_parallel_size or 1),
    )


class Reference(ABC):
    """A small model that computes in float32, with random weights that the tested dtype can hold exactly."""

    shape: Shape
    module: torch.nn.Module
    output_layer: torch.nn.Module

    def states(self, tokens_BT: Tensor) -> Tensor:
        """Return the final hidden states, lined up as the logits are."""
        return self._states(tokens_BT).roll(1, 1)

    def _states(self, tokens_BT: Tensor) -> Tensor:
        """Run the model, and return the output layer's input."""
        found = []
        with self.output_layer.register_forward_pre_hook(lambda _, arguments: found.append(arguments[0])):
            self.logits(tokens_BT)
        return found[0]

    @abstractmethod
    def logits(self, tokens_BT: Tensor) -> Tensor:
        """Return logits in which entry i predicts token i. Entry 0 has no loss."""

    @abstractmethod
    def router_logits(self, tokens_S: Tensor) -> list[Tensor]:
        """Return each MoE layer's router logits for one sequence."""

    @abstractmethod
    def gradients(self, loss: Tensor) -> dict[str, Tensor]:
        """Return the gradients of `loss`, by the names of `Engine.gradients`."""

    @torch.no_grad()
    def _randomise(self, tensors: dict[str, Tensor], dtype: torch.dtype, seed: int) -> None:
        """Draw every weight anew. None is exactly 0 or 1, which could hide a mistake."""
        generator = torch.Generator().manual_seed(seed)
        for name, tensor in tensors.items():
            is_scale = any(part in name for part in ("norm", "ln_", "scal")) and not name.endswith("bias")
            mean = float(is_scale and not self.shape["layernorm_zero_centered_gamma"])
            noise = torch.randn(tensor.shape, generator=generator) * self.shape.hidden_size**-0.5
            centre = float(is_scale) - mean
            tensor.copy_(((mean + noise + centre) * self._damping(name, len(tensor)) - centre).to(dtype))

    def _damping(self, name: str, size: int) -> float:
        """Choose a factor for a norm's weight where a weight of 1 would make rounding look like a mistake."""
        if self.shape["softmax_scale"] == 1 and re.search(r"k_(layer)?norm", name):
            return size**-0.5  # The scores have no other scale.
        return 0.25 if self.shape["post_norms"] and ".post_" in name else 1.0


class TransformersReference(Reference):
    """A small transformers model of the `real` one's family, which writes itself to `folder` for the Engine."""

    def __init__(self, real: ModelSpec, shape: Shape, folder: Path, *, dtype: torch.dtype, seed: int) -> None:
        rope = {name: value for name, value in vars(real.hf_config).items() if name == "rope_parameters"}
        self._family = real.require_family("verify")
        self._adapters: tuple[LoraPlan, dict[str, Tensor]] | None = None
        self.spec = ModelSpec.in_family(self._family, shape, **rope)
        self.shape = self.spec.shape
        config = self.spec.hf_config
        assert config is not None
        self.module = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
        self.output_layer = self.module.get_submodule("lm_head")
        tensors = self.module.state_dict()
        self._randomise(tensors, dtype, seed)
        config.save_pretrained(folder)  # The model's own method would write on rank 0 alone.
        write_tensors(folder / "model.safetensors", {name: tensor.clone() for name, tensor in tensors.items()})

    def adapt(self, plan: LoraPlan, folder: Path, dtype: torch.dtype) -> None:
        """Write random adapters as a PEFT folder, and merge them into this model."""
        generator = torch.Generator().manual_seed(2)
        weights = self._family.plain(self.module.state_dict())
        tensors: dict[str, Tensor] = {}
        for name, (rows, columns) in plan.modules.items():
            sizes = ((plan.rank, columns), (rows, plan.rank))
            first, second = ((torch.randn(size, generator=generator) / 16).to(dtype).float() for size in sizes)
            for part, own_rows in zip(plan.parts[name], second.chunk(len(plan.parts[name])), strict=True):
                weights[part] += plan.scale * own_rows @ first
            tensors.update(zip(factor_names(name), (first, second), strict=True))
        folder.mkdir()
        replace(plan, stacks=[]).write(folder, tensors, None)  # Stacking would join the adapters of gate and up.
        self._adapters = plan, tensors

    def logits(self, tokens_BT: Tensor) -> Tensor:
        return self.module(tokens_BT, use_cache=False).logits.roll(1, 1)

    def router_logits(self, tokens_S: Tensor) -> list[Tensor]:
        recorded = self.module(tokens_S[None], output_router_logits=True, use_cache=False).router_logits
        return [one.log() if self._family.records_router_probabilities else one for one in recorded]

    def gradients(self, loss: Tensor) -> dict[str, Tensor]:
        names, parameters = zip(*self.module.named_parameters(), strict=True)
        found = dict(zip(names, torch.autograd.grad(loss, parameters, materialize_grads=True), strict=True))
        if self._adapters is None:
            return self._family.plain(found) if self._family.stores_plain_tensors else found
        (plan, tensors), plain = self._adapters, self._family.plain(found)
        gradients = {}
        for name, parts in plan.parts.items():  # By the chain rule, through the merged weight.
            (first, second), whole = factor_names(name), torch.cat([plain[part] for part in parts])
            gradients[first] = plan.scale * tensors[second].T @ whole
            gradients[second] = plan.scale * whole @ tensors[first].T
        return gradients


class MegatronReference(Reference):
    """Megatron's model with no parallelism. Every rank must build it, and gets the whole of it."""

    def __init__(self, a: Arguments, shape: Shape, provider: Provider | None, *, dtype: torch.dtype) -> None:
        self.shape = shape
        alone = Arguments(transformer_impl="local")
        if a.has_own_spec:
            alone = Arguments(spec=a.spec, transformer_impl=a.transformer_impl)
        parallel_state.destroy_model_parallel()
        plan = ModelPlan.from_spec(alone, ModelSpec(shape), provider=provider)
        plan.initialize()
        model = plan.build_blank()
        self.module = model.chunks[0]
        self.output_layer = next(iter(model.unwrapped_chunks())).output_layer
        self._shards = list(shards_of(model, plan.spec))
        self._randomise({shard.pieces[0].name: shard.weight for shard in self._shards}, dtype, 0)
        self.weights = self._whole([shard.weight for shard in self._shards])

    def states(self, tokens_BT: Tensor) -> Tensor:
        return self._states(tokens_BT).transpose(0, 1).roll(1, 1).cpu()

    def close(self) -> None:
        """Free Megatron's process groups for the tested layout. The model can't be run after this."""
        parallel_state.destroy_model_parallel()

    def logits(self, tokens_BT: Tensor) -> Tensor:
        ids_BT = ranks.to_device(tokens_BT)
        positions_BT = torch.arange(ids_BT.shape[1], device=ids_BT.device).expand_as(ids_BT)
        return self.module(ids_BT, positions_BT, None)[..., :VOCAB].roll(1, 1).cpu()

    def router_logits(self, tokens_S: Tensor) -> list[Tensor]:
        found = []

        def note(module: torch.nn.Module, arguments: tuple[Tensor, ...]) -> None:
            if callable(gating := getattr(module, "gating", None)):
                found.append(gating(arguments[0]).flatten(0, 1).cpu())

        with torch.nn.modules.module.register_module_forward_pre_hook(note):
            self.logits(tokens_S[None])
        return found

    def gradients(self, loss: Tensor) -> dict[str, Tensor]:
        self.module.zero_grad()
        loss.backward()
        weights = [shard.weight for shard in self._shards]
        wholes = self._whole([torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in weights])
        trained = {piece.name for shard in self._shards if shard.weight.requires_grad for piece in shard.pieces}
        return {name: gradient for name, gradient in wholes.items() if name in trained}

    def _whole(self, tensors: list[Tensor]) -> dict[str, Tensor]:
        """Name and shape one tensor for each shard as `Engine.gradients` does."""
        wholes: dict[str, Tensor] = {}
        for shard, tensor in zip(self._shards, tensors, strict=True):
            for piece in shard.pieces:
                whole = wholes.setdefault(piece.name, torch.zeros(piece.shape))
                whole[piece.of_whole()] = piece.of_shard(tensor.detach()).cpu()
        return wholes


def arguments_of(shape: Shape) -> dict[str, object]:
    """Return the Engine's keywords that describe this shape."""
    named = {option.name: getattr(shape, option.name) for option in fields(ArchitectureArguments)}
    return named | shape.block | {"group_query_attention": True}
