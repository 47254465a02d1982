"""What `verify` compares with: an uneven batch, and its gradient by plain autograd on models that are not sharded."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.overrides import TorchFunctionMode

from megatron_rl.commands.verify.models import VOCAB, Reference
from megatron_rl.config.schema import Config
from megatron_rl.models.families.family import Shape
from megatron_rl.models.moe import balancing_scores
from megatron_rl.models.spec import ModelSpec
from megatron_rl.types.samples import ROUTES


@dataclass(frozen=True)
class Unsharded:
    """Computes a config's loss and gradients with small, unsharded models."""

    config: Config
    policy: Reference
    teachers: dict[str | None, Reference]  # They take the samples in turn.
    critic: Reference | None  # The value head lies on it. It may be the policy.

    @property
    def value_head(self) -> Tensor:
        """A random value head, with its bias last. A real one starts at 0, but no gradient would pass through that."""
        size = self.policy.shape.hidden_size
        return torch.randn(size + 1, generator=torch.Generator().manual_seed(3)) / size**0.5

    @torch.no_grad()
    def uneven_batch(self, count: int) -> dict[str, Tensor]:
        """Make padded [B, T] fields, with very uneven `lengths` and one sample that is fully masked."""
        rl, generator = self.config.rl, torch.Generator().manual_seed(0)
        lengths = torch.randint(2, 48, (count,), generator=generator)
        tokens = torch.randint(VOCAB, (count, int(lengths.max())), generator=generator)
        tokens[2:, :16] = tokens[2, :16]  # Enough of a shared prefix to be worth sharing.
        mask = pad_sequence([torch.arange(n) >= max(1, n // 3) for n in lengths.tolist()], batch_first=True)
        mask[1] = False
        with self._routing():
            logits = self.policy.logits(tokens)
        logprobs = logits.div(rl.temperature).log_softmax(-1).gather(2, tokens[..., None])[..., 0]
        batch = {"lengths": lengths, "tokens": tokens, "loss_mask": mask.float()}
        for name in sorted({"advantages", "sampling_logprobs", *rl.inputs.needs}):
            if "logprobs" in name:
                # Log-ratios lie well inside or outside any usual clip, where rounding can't flip them.
                log_ratios = torch.tensor([-0.7, -0.03, 0.02, 0.04, 0.6])
                chosen = torch.randint(len(log_ratios), tokens.shape, generator=generator)
                batch[name] = (logprobs + log_ratios[chosen]).clamp(max=-1e-3)
            else:
                batch[name] = torch.randn(tokens.shape, generator=generator)
        if "teacher_topk_ids" in batch and (teaching := rl.objective.total().teaching):
            stored = torch.randn(*tokens.shape, VOCAB, generator=generator).log_softmax(-1)
            batch["teacher_topk_logprobs"], batch["teacher_topk_ids"] = stored.topk(min(teaching.top_k, VOCAB))
        if rl.objective.total().couples:
            batch["reward"] = torch.randn(count, generator=generator)
        return batch

    @torch.no_grad()
    def samples(self, batch: dict[str, Tensor]) -> list[dict[str, object]]:
        """Turn a padded batch into the samples that the Engine takes."""
        samples = []
        names = list(self.teachers) or [None]
        for row, length in enumerate(batch["lengths"]):
            sample: dict[str, object] = {
                name: values[row, :length] for name, values in batch.items() if values.ndim > 1
            }
            sample["teacher"] = names[row % len(names)]
            if "reward" in batch:
                sample |= {"reward": batch["reward"][row], "group": 0}
            if self.config.rl.router_replay:
                with _SkipBestExpert(self.policy.shape) as routing:
                    self.policy.logits(batch["tokens"][row, None])
                sample[ROUTES] = routing.routes()[:length]
            samples.append(sample)
        return samples

    def loss_and_gradients(self, batch: dict[str, Tensor]) -> tuple[float, dict[str, Tensor]]:
        """Return the objective's loss on a batch, and its gradients by the names of `Engine.gradients`."""
        fields = self._objective_inputs(batch)
        head = self.value_head.requires_grad_()
        head_is_on_policy = self.config.rl.critic is not None and self.config.rl.critic.kind == "head"
        if self.critic is not None:
            with self._routing() if head_is_on_policy else nullcontext():
                values = self.critic.states(batch["tokens"]) @ head[:-1] + head[-1]
            fields["values"] = values.detach().requires_grad_()
        total = loss = self.config.rl.objective(**fields)[0]
        if self.config.aux_loss_coeff and self.policy.shape.num_experts:
            imbalances = [
                self._balancing_loss(ids[: n - 1]) for ids, n in zip(batch["tokens"], batch["lengths"], strict=True)
            ]
            total = loss + self.config.aux_loss_coeff * torch.stack(imbalances).mean()
        if self.critic is None:
            return loss.item(), self.policy.gradients(total)

        through_values = (values * torch.autograd.grad(total, fields["values"], retain_graph=True)[0]).sum()
        gradients = {"critic.value_head": torch.autograd.grad(through_values, head, retain_graph=True)[0]}
        if head_is_on_policy:
            return loss.item(), gradients | self.policy.gradients(total + through_values)
        gradients |= {f"critic.{name}": tensor for name, tensor in self.critic.gradients(through_values).items()}
        return loss.item(), gradients | self.policy.gradients(total)

    def _objective_inputs(self, batch: dict[str, Tensor]) -> dict[str, Any]:
        """Run the policy and the teachers on a batch, and return the keywords that the objective takes."""
        tokens, temperature = batch["tokens"], self.config.rl.temperature
        fields: dict[str, Any] = {name: values for name, values in batch.items() if name not in ("lengths", "tokens")}
        with self._routing():
            logits = self.policy.logits(tokens)
        if not self.config.rl.objective.total().teaching:
            everything = (logits / temperature).log_softmax(-1)
            fields["logprobs"] = everything.gather(2, tokens[..., None])[..., 0]
            return fields | {"entropy": -(everything.exp() * everything).sum(-1)}
        if self.teachers:
            taught = [teacher.logits(tokens).detach() for teacher in self.teachers.values()]
            fields["teacher_logits"] = torch.stack([taught[row % len(taught)][row] for row in range(len(tokens))])
        return fields | {"logits": logits, "targets": tokens, "temperature": temperature}

    def _routing(self) -> AbstractContextManager[object]:
        """Return a context in which the routers choose the experts that the samples' routes name."""
        return _SkipBestExpert(self.policy.shape) if self.config.rl.router_replay else nullcontext()

    def _balancing_loss(self, tokens_S: Tensor) -> Tensor:
        """Compute one sample's load-balancing loss, summed over the layers."""
        shape, total = self.policy.shape, torch.zeros(())
        with self._routing():
            routers = self.policy.router_logits(tokens_S)
        for router_SE in routers:
            scores_SE = balancing_scores(router_SE, shape["moe_router_score_function"])
            chosen = scores_SE.topk(shape.moe_router_topk or 1).indices.flatten()
            load_E = torch.bincount(chosen, minlength=scores_SE.shape[1]) / len(chosen)
            total = total + len(load_E) * (load_E * scores_SE.mean(0)).sum()
        return total


class _SkipBestExpert(TorchFunctionMode):
    """Makes every router pass over its best expert, so that the Engine agrees only if it replays the routes."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self._shape = shape
        self._chosen: list[Tensor] = []

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Sequence[Tensor] = (), kwargs: dict | None = None
    ) -> object:
        is_routing = func is torch.topk and args[0].shape[1:] == (self._shape.num_experts,)
        if not is_routing:
            return func(*args, **(kwargs or {}))
        scores_SE, count = args[0], self._shape.moe_router_topk or 1
        chosen_SK = scores_SE.argsort(descending=True)[:, : count + 1][:, -count:]
        self._chosen.append(chosen_SK)
        return torch.return_types.topk((scores_SE.gather(1, chosen_SK), chosen_SK))

    def routes(self) -> Tensor:
        """Return the chosen experts of one sequence, as [positions, layers, experts of a token]."""
        chosen = iter(self._chosen)
        no_experts = torch.full_like(self._chosen[0], -1)
        layers = [next(chosen) if layer.has_experts else no_experts for layer in ModelSpec(self._shape).layers]
        return torch.stack(layers, 1).cpu()
