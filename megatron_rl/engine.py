"""A model, its optimizer and Tinker's verbs, for someone who writes their own RL loop."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_rl import ranks
from megatron_rl.errors import require
from megatron_rl.models import checkpoint, hugging_face, layout, weights
from megatron_rl.models.architecture import HFConfig, architecture
from megatron_rl.models.arguments import Arguments
from megatron_rl.models.build import build_model, initialize
from megatron_rl.models.hub import hub_file
from megatron_rl.models.moe import balance_experts
from megatron_rl.models.optimizer import Optimizer
from megatron_rl.models.teachers import MovingAverage, TeacherOptions, fit_teacher
from megatron_rl.models.tokenizer import find_tokenizer
from megatron_rl.objectives.objective import Objective, as_objective
from megatron_rl.options import build, convert
from megatron_rl.samples import Sample, as_samples, is_datum
from megatron_rl.schedule.batch import agreed_samples, check_needs
from megatron_rl.schedule.hooks import Hooks
from megatron_rl.schedule.output_layer import unwrap
from megatron_rl.schedule.prepare import lacks
from megatron_rl.schedule.teacher import Mixture

CustomLoss = Callable[[Any, list[Tensor]], tuple[Tensor, Mapping[str, Any]]]


class Engine:
    """Every rank runs the same script, and calls each method together with the same arguments. See docs/engine.md.

    `arguments` are Megatron's own, such as `tensor_model_parallel_size`, `micro_batch_size`, `bf16` and `lr`.
    """

    def __init__(
        self,
        hf_model: str | Path | None = None,
        *,
        temperature: float = 1.0,
        teacher: Mapping[str, Any] | None = None,
        packing: bool = True,
        max_tokens_per_micro_batch: int | None = None,
        chunk_size: int | None = None,
        **arguments: Any,
    ) -> None:
        self._arguments = a = build(Arguments, {"hf_model": hf_model, **arguments})
        self._teacher_options: TeacherOptions | None = convert(TeacherOptions | None, teacher, "teacher")
        self._config = architecture(a)
        self._teacher_config, self.vocab_size = fit_teacher(a, self._config, self._teacher_options)
        widest = max(config.vocab_size for config in (self._config, self._teacher_config) if config)
        self._padded_vocab_size = layout.padded_vocab_size(a, widest)
        balancing = a.aux_loss_coeff and self._config.model_type == "qwen3_moe"
        require(packing or not balancing, "packing: the MoE balancing loss needs it. Leave it on.")
        initialize(a, self._config, packing=packing)

        chunks = self._initial_model()
        for chunk in chunks if balancing else []:
            balance_experts(unwrap(chunk), a.aux_loss_coeff)
        self._optimizer = Optimizer(chunks, a)
        self._hook_options: dict[str, Any] = {
            "micro_batch_size": a.micro_batch_size,
            "vocab_size": self.vocab_size,
            "temperature": temperature,
            "packing": packing,
            "max_tokens_per_micro_batch": max_tokens_per_micro_batch,
            "chunk_size": chunk_size,
        }
        self._hooks = Hooks(self._optimizer.chunks, skip_zero_advantages=True, **self._hook_options)
        self._reference: list[Any] | None = None
        self._average: MovingAverage | None = None
        self._teacher = self._build_teacher()

    def forward(self, samples: Iterable[Any]) -> list[Tensor]:
        """Each sample's log-probs, in order: one a token, and 0 where there is no loss."""
        self._optimizer.note_forward()
        return self._hooks.logprobs(samples)

    def forward_backward(
        self, samples: Iterable[Any], objective: Any = "ppo", *, on_policy: bool = False
    ) -> dict[str, float]:
        """Add the gradient of `objective` on this global batch to what `optim_step` will apply. Returns the metrics.

        `on_policy` says that these weights drew the samples, so the old log-probs are this pass's own.
        """
        objective = as_objective(objective)
        batch = self._complete(agreed_samples(samples, self.vocab_size), objective, on_policy=on_policy)
        self._optimizer.note_forward()
        step = self._hooks.step(batch, objective, teacher=self._teacher, on_policy=on_policy)
        with self._optimizer.accumulating():
            step._run()
        return step.metrics()

    def forward_backward_custom(self, samples: Iterable[Any], loss_fn: CustomLoss) -> dict[str, Any]:
        """Add the exact gradient of `loss_fn(samples, logprobs) -> (loss, metrics)`, which sees the whole batch."""
        data = list(samples)
        logprobs = [values.requires_grad_() for values in self.forward(data)]
        with torch.enable_grad():
            result = loss_fn(data, logprobs)
        loss, metrics = result if isinstance(result, tuple | list) and len(result) == 2 else (None, {})
        require(
            isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad and isinstance(metrics, Mapping),
            "loss_fn must return (loss, metrics): one number computed from the log-probs it was given, and a dict.",
        )
        slopes = torch.autograd.grad(loss, logprobs, materialize_grads=True)
        weighted = []
        for item, sample, slope in zip(data, as_samples(data), slopes, strict=True):
            slope = torch.cat([slope.new_zeros(1), slope]) if is_datum(item) else torch.where(sample.live, slope, 0)
            weighted.append(sample.updated(loss_mask=-slope))
        is_finite = all(sample["loss_mask"].isfinite().all() for sample in weighted)
        # The sum of slope x log-prob has the same gradient as the loss.
        self.forward_backward(weighted if is_finite else [], Objective("cross_entropy", aggregation="token-sum"))
        if not is_finite:
            self._optimizer.spoil_gradients()
        return {"loss": loss.item(), **metrics}

    def optim_step(self, *, lr: float | None = None) -> dict[str, float]:
        """Clip, update and clear the gradients. A non-finite gradient is `skipped` on every rank."""
        metrics = self._optimizer.step(lr)
        if self._average is not None and not metrics["skipped"]:
            self._optimizer.finish_gather()
            self._average.follow(self._optimizer.chunks)
        return metrics

    def save_state(self, path: str | Path) -> None:
        """Write weights, optimizer, schedule, reference and EMA teacher to a new folder, whole or not at all."""
        self._save(Path(path), lambda _: None)

    def load_state(self, path: str | Path) -> None:
        """Go on from `save_state`, or from a run's newest checkpoint, under any layout."""
        directory = checkpoint.find_checkpoint(path, "load_state")
        manifest, optimizer = checkpoint.read_manifest(directory), self._optimizer
        require(
            manifest["optimizer"] == self._arguments.optimizer,
            f"optimizer: {directory} was trained with {manifest['optimizer']}. Use that, or `load` its weights alone.",
        )
        optimizer.finish_gather()
        checkpoint.load_model(directory, optimizer.chunks, self._config.vocab_size, "load_state")
        checkpoint.load_optimizer(directory, optimizer, manifest["optimizer_state"], manifest["updates"])
        for part in optimizer.parts if manifest["loss_scaler"] and self._dynamic_scaler() else []:
            scale = torch.tensor([manifest["loss_scaler"]["scale"]], device=ranks.device())
            part.grad_scaler.load_state_dict(manifest["loss_scaler"] | {"scale": scale})
        if manifest["reference"]:
            self._reference = self._reference or _frozen(self._blank_model(self._config))
            checkpoint.load(directory, checkpoint.sharded(self._reference, "reference."), "load_state")
        if self._average is not None:
            prefix = "ema." if manifest["ema"] else ""  # Without one, the average starts from the student.
            checkpoint.load(
                directory, checkpoint.sharded(self._average.chunks, prefix, self._average.masters), "load_state"
            )
            self._average.publish()

    def export(self, directory: str | Path) -> None:
        """Write the current weights as a Hugging Face folder, which must be new or empty."""
        self._optimizer.finish_gather()
        hugging_face.write_folder(Path(directory), self._whole_tensors(), self._describe_in)

    def copy_weights(self, destination: Mapping[str, Tensor]) -> None:
        """Copy the current weights, whole, into a transformers model's `state_dict()` on every rank."""
        remedy = "Pass the state_dict() of an AutoModelForCausalLM with this architecture."
        require(isinstance(destination, Mapping), f"copy_weights: got a {type(destination).__name__}. {remedy}")
        self._optimizer.finish_gather()
        views = hugging_face.by_file_name(destination)
        for name, tensor in self._whole_tensors():
            fits = name in views and views[name].shape == tensor.shape
            require(fits, f"copy_weights: the destination has no {name} of shape {tuple(tensor.shape)}. {remedy}")
            views[name].detach().copy_(tensor)

    def gradients(self) -> dict[str, Tensor]:
        """The unclipped gradient of every weight, whole and by its Hugging Face name. For checks on small models."""
        require(self._optimizer.has_gradients, "gradients: there are none. Call forward_backward first.")
        self._optimizer.gather_gradients()
        scale = self._optimizer.megatron.get_loss_scale()
        return {name: (tensor / scale).cpu() for name, tensor in self._whole_tensors(lambda p: p.main_grad)}

    @cached_property
    def _whole_tensors(self) -> weights.WholeTensors:
        return weights.WholeTensors(self._optimizer.chunks, self._config)

    def _blank_model(self, config: HFConfig) -> list[Any]:
        a = self._arguments if config is self._config else self._arguments.with_even_stages()
        return build_model(a, config, self._padded_vocab_size)

    def _initial_model(self) -> list[Any]:
        a, chunks = self._arguments, self._blank_model(self._config)
        if a.load is not None:
            checkpoint.load_model(checkpoint.find_checkpoint(a.load, "load"), chunks, self._config.vocab_size, "load")
        else:
            read = weights.file_reader(a.hf_model) if a.hf_model else weights.random_reader(a.seed, a.init_method_std)
            ranks.on_every_rank(lambda: weights.load_weights(chunks, self._config, read))
        return chunks

    def _reference_model(self) -> list[Any]:
        """The weights that training began from. They are held only once something needs them."""
        self._reference = self._reference or _frozen(self._initial_model())
        return self._reference

    def _build_teacher(self) -> Any:
        options = self._teacher_options
        if options is None:
            return None
        if options.kind == "trust_region":
            return Mixture([(1 - options.tau, self._reference_model()), (options.tau, self._optimizer.chunks)])
        if options.kind == "ema":
            self._average = MovingAverage(_frozen(self._initial_model()), options.tau)
            return self._average.chunks
        assert options.hf_model is not None
        chunks = self._blank_model(self._teacher_config)
        read = weights.file_reader(options.hf_model, "teacher.hf_model")
        ranks.on_every_rank(lambda: weights.load_weights(chunks, self._teacher_config, read))
        return _frozen(chunks)

    def _evaluate(self, samples: list[Sample], objective: Objective) -> dict[str, float]:
        batch = self._complete(samples, objective, on_policy=False)
        self._optimizer.note_forward()
        step = self._hooks.step(batch, objective, teacher=self._teacher, forward_only=True)
        step._run()
        return step.metrics()

    def _complete(self, batch: list[Sample], objective: Objective, *, on_policy: bool) -> list[Sample]:
        """Compute the log-probs that the objective needs and the samples lack, once the rest is known to be there."""
        needs = objective._needs(live_teacher=self._teacher is not None and objective._distill is not None)
        if "advantages" in needs and lacks(batch, "advantages"):
            needs.pop("advantages")
            if not any("advantages" in sample for sample in batch):
                needs |= dict.fromkeys(objective._advantage.needs, "the advantage, without `advantages`,")
        sources: dict[str, Callable[[Sequence[Sample]], list[Tensor]]] = {
            "reference_logprobs": lambda b: Hooks(self._reference_model(), **self._hook_options).logprobs(b)
        }
        if self._teacher is not None:
            sources["teacher_logprobs"] = lambda b: self._hooks._teacher_logprobs(b, self._teacher)
        if objective._compares_with_old:
            sources["old_logprobs"] = self.forward
        elif on_policy:
            needs.pop("old_logprobs", None)
        for sample in batch:
            check_needs(sample, {name: user for name, user in needs.items() if name not in sources})
        for name, compute in sources.items():
            if name in needs and lacks(batch, name):
                self._optimizer.note_forward()
                batch = fill(batch, name, compute(batch))
        return batch

    def _describe_in(self, directory: Path) -> None:
        a = self._arguments
        generation = hub_file(a.hf_model, "generation_config.json", "hf_model") if a.hf_model else None
        hugging_face.describe_in(directory, self._config, a.dtype, find_tokenizer(a), generation)

    def _dynamic_scaler(self) -> Any:
        a = self._arguments
        return self._optimizer.parts[0].grad_scaler if a.fp16 and not a.loss_scale else None

    def _save(self, directory: Path, extra: Callable[[Path], None]) -> None:
        a, optimizer = self._arguments, self._optimizer
        optimizer.finish_gather()
        kinds = checkpoint.optimizer_kinds(optimizer, a.optimizer, a.dtype)
        entries = checkpoint.sharded(optimizer.chunks)
        for kind in kinds:
            entries |= checkpoint.optimizer_entries(optimizer, kind)
        if self._reference is not None:
            entries |= checkpoint.sharded(self._reference, "reference.")
        if self._average is not None:
            entries |= checkpoint.sharded(self._average.chunks, "ema.", self._average.masters)
        scaler = self._dynamic_scaler()
        manifest = {
            "optimizer": a.optimizer,
            "optimizer_state": kinds,
            "updates": optimizer.updates,
            "loss_scaler": scaler and scaler.state_dict() | {"scale": float(scaler.scale)},
            "reference": self._reference is not None,
            "ema": self._average is not None,
        }

        def write_rest(staging: Path) -> None:
            self._describe_in(staging / "hugging_face")  # So that export needs nothing but the checkpoint.
            extra(staging)

        checkpoint.save(directory, entries, manifest, write_rest)


def fill(batch: Sequence[Sample], name: str, values: Sequence[Tensor]) -> list[Sample]:
    """Set a field on the samples that lack it."""
    return [s if name in s else s.updated(**{name: v}) for s, v in zip(batch, values, strict=True)]


def _frozen(chunks: list[Any]) -> list[Any]:
    return [chunk.eval().requires_grad_(False) for chunk in chunks]
