"""A model, its optimizer and Tinker's verbs, for someone who writes their own RL loop."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from megatron.core import parallel_state
from torch import Tensor

from megatron_rl.base.errors import require
from megatron_rl.base.options import convert
from megatron_rl.data.formats import tokenized
from megatron_rl.decoding.decoder import Decoder
from megatron_rl.distributed import ranks
from megatron_rl.distributed.agreement import check_same_on_all_ranks
from megatron_rl.distributed.data_parallel import data_parallel_group_of
from megatron_rl.learner import state
from megatron_rl.learner.builder import Builder
from megatron_rl.learner.critic import Critic, CriticOptions
from megatron_rl.learner.lora import adapters
from megatron_rl.learner.lora.merge import declare_float32, in_float32, merged, warn_of_rounding
from megatron_rl.learner.lora.plan import LoraOptions, plan_lora
from megatron_rl.learner.lora.state import AdapterWeights, ReferenceAdapters, write_adapter
from megatron_rl.learner.optimizer import Optimizer
from megatron_rl.learner.teachers import (
    MovingAverage,
    NamedTeacher,
    TeacherOptions,
    build_teachers,
    fit_teachers,
    frozen_teachers,
)
from megatron_rl.models import parallelism
from megatron_rl.models.abilities import abilities_of
from megatron_rl.models.arguments import as_arguments
from megatron_rl.models.build import Provider, initialize
from megatron_rl.models.moe import balance_experts
from megatron_rl.models.replay import replay_routes
from megatron_rl.models.spec import find_model_spec
from megatron_rl.objectives.losses.tinker import objective_for, tinker_objective
from megatron_rl.objectives.objective import Objective
from megatron_rl.schedule.batching.planner import PassOptions
from megatron_rl.schedule.runner import Runner
from megatron_rl.text import tokenizer
from megatron_rl.text.encoder import Encoder
from megatron_rl.types.requests import as_fields, check_requests, requests_for, what_is_asked
from megatron_rl.types.samples import Sample
from megatron_rl.types.sampling import Completion, SamplingRequest
from megatron_rl.types.tinker import as_adam_params, as_samples, is_datum, lined_up
from megatron_rl.weights import checkpoint
from megatron_rl.weights.export import Export, gradients_of, set_weights
from megatron_rl.weights.gather import WeightGatherer
from megatron_rl.weights.hf_assets import HFAssets
from megatron_rl.weights.shards import Shard, shards_of

CustomLoss = Callable[[list[Any], list[Tensor]], tuple[Tensor, Mapping[str, float]]]


class Engine:
    """Every rank runs the same script, and calls each method together with the same arguments. See docs/engine.md.

    `arguments` are Megatron's own, such as `tensor_model_parallel_size`, `micro_batch_size`, `bf16` and `lr`.
    With `local=True`, a method takes only the samples of this `data_parallel_rank`.
    """

    def __init__(
        self,
        hf_model: str | Path | None = None,
        *,
        temperature: float = 1.0,
        teacher: Mapping[str, object] | None = None,
        teachers: Mapping[str, object] | None = None,
        critic: Mapping[str, object] | None = None,
        router_replay: bool = False,
        packing: bool = True,
        share_prefixes: bool = True,
        max_tokens_per_micro_batch: int | None = None,
        chunk_size: int | None = None,
        model_provider: Provider | None = None,
        lora: Mapping[str, object] | None = None,
        **arguments: object,
    ) -> None:
        a = as_arguments({"hf_model": hf_model, **arguments})
        teacher_options: TeacherOptions | None = convert(TeacherOptions | None, teacher, "teacher")
        architecture = find_model_spec(a, has_provider=model_provider is not None)
        self._arguments = a = parallelism.with_required_settings(a, architecture.shape)
        self._lora, architecture = plan_lora(convert(LoraOptions | None, lora, "lora"), a, architecture)
        self._architecture = architecture
        critic_options: CriticOptions | None = convert(CriticOptions | None, critic, "critic")
        folders = frozen_teachers(teacher_options, convert(dict[str, NamedTeacher] | None, teachers, "teachers"))
        taught_by, self.vocab_size = fit_teachers(a, architecture, folders)
        options = PassOptions(
            micro_batch_size=a.micro_batch_size,
            vocab_size=self.vocab_size,
            temperature=temperature,
            packing=packing,
            share_prefixes=share_prefixes,
            max_tokens_per_micro_batch=max_tokens_per_micro_batch,
            chunk_size=chunk_size,
            skip_zero_advantages=True,
            most_positions=architecture.shape.most_positions,
        )
        initialize(a, architecture, packing=packing)

        widest = max(found.shape.vocab_size for found in (architecture, *taught_by.values()))
        builder = Builder(a, architecture, parallelism.padded_vocab_size(a, widest), model_provider)
        self._policy = builder.initial()
        self._abilities = abilities_of(self._policy, architecture.shape)
        options = self._abilities.narrowed(options, [found.shape for found in taught_by.values()])
        if a.aux_loss_coeff and architecture.shape.num_experts:
            cause = self._abilities.packing_unsupported_reason or "packing: false"
            require(options.packing, f"moe_aux_loss_coeff: it needs packed rows, which {cause} rules out. Set it to 0.")
            balance_experts(self._policy, a.aux_loss_coeff)
        if self._lora:
            require(not teacher_options or teacher_options.kind == "frozen", "lora: its teacher must be a frozen one.")
            adapters.adapt(self._policy, architecture, self._lora, a.seed)
        if router_replay:
            replay_routes(self._policy, packing=options.packing)
        self._optimizer = Optimizer(self._policy, a)
        starting_policy = adapters.StartingPolicy(self._policy) if self._lora else None
        reference = state.Reference(builder.initial, builder.blank, starting_policy)
        self._average = MovingAverage(teacher_options, builder.initial)
        frozen = {name: builder.teacher(taught_by[name], folder) for name, folder in folders.items()}
        self._critic = (
            Critic(critic_options, a, architecture, self._policy, builder.initial) if critic_options else None
        )
        self._runner = Runner(
            self._policy,
            options,
            teachers=build_teachers(teacher_options, frozen, self._policy, reference, self._average),
            critic=self._critic.valuer if self._critic else None,
            reference=reference.model,
            scores_old=True,
        )
        self._description = HFAssets(a, architecture)
        self._sample_calls = itertools.count()
        own = [
            state.Weights(self._policy, architecture.shape.vocab_size, self._optimizer),
            state.PassthroughMTPWeights(a.load),
        ]
        self._parts = [
            *([AdapterWeights(self._policy, self._lora, a)] if self._lora else own),
            state.OptimizerState(self._optimizer),
            state.LossScaler(self._optimizer),
            reference,
            self._average,
            self._description,
        ]
        if self._lora:
            self._parts.append(ReferenceAdapters(self._policy, is_adapted=self._lora.file is not None))
        if self._critic:
            self._parts.append(self._critic)

    @property
    def data_parallel_rank(self) -> int:
        """Ranks that have the same one pass the same samples with `local=True`."""
        return parallel_state.get_data_parallel_rank()

    @property
    def data_parallel_size(self) -> int:
        """How many such parts a global batch has."""
        return parallel_state.get_data_parallel_world_size()

    def sample(
        self,
        prompts: Iterable[Sequence[int]],
        *,
        max_new_tokens: int,
        num_samples: int = 1,
        temperature: float | None = None,
        top_p: float = 1.0,
        top_k: int | None = None,
        stop: str | Sequence[str] = (),
        stop_ids: Iterable[int] | None = None,
        seed: int | None = None,
        batch_size: int = 64,
    ) -> list[dict[str, Any]]:
        """`num_samples` answers to each prompt, from the present weights, as samples that lack only a `reward`.

        Their `group` is the prompt's number. `temperature` is the Engine's by default, and 0 is greedy. `stop_ids` are
        the model's by default. With no `seed`, each call draws anew.
        """
        trained_at = self._runner.options.temperature
        like = SamplingRequest(
            tokens=[],
            seed=0,
            max_new_tokens=max_new_tokens,
            temperature=trained_at if temperature is None else temperature,
            top_p=top_p,
            top_k=top_k,
            stop=(stop,) if isinstance(stop, str) else tuple(stop),
            stop_ids=self._stop_ids if stop_ids is None else tuple(stop_ids),
            return_routes=self._policy.replays_routes,
        )
        place = (self._arguments.seed, self._optimizer.updates, next(self._sample_calls)) if seed is None else (seed,)
        with check_same_on_all_ranks() as columns:
            requests = requests_for(prompts, like, num_samples, place)
            columns |= what_is_asked(requests)
        mark = {} if like.is_whole_at(trained_at) else {"other_distribution": True}
        pairs = enumerate(zip(requests, self.decode(requests, batch_size=batch_size), strict=True))
        return [
            as_fields(asked.tokens, one) | {"group": number // num_samples} | mark for number, (asked, one) in pairs
        ]

    def decode(
        self, requests: Sequence[SamplingRequest], *, batch_size: int = 64, local: bool = False
    ) -> list[Completion]:
        """What `sample` is built on, for requests that differ. A replica has up to `batch_size` of them in flight."""
        obstacle = self._abilities.prefix_tree_unsupported_reason
        require(obstacle is None, f"sample: the sharded sampler can't decode with {obstacle}. Use another sampler.")
        require(
            self._policy.replays_routes or not any(request.return_routes for request in requests),
            "return_routes: the routers note their choices only with router_replay=True. Give the Engine that.",
        )
        require(batch_size >= 1, f"batch_size: must be at least 1, got {batch_size}.")
        check_requests(requests, self.vocab_size, self._runner.options.most_positions)
        decodes = tokenizer.load_tokenizer(self._arguments) if any(request.stop for request in requests) else None
        return Decoder(self._policy, self.vocab_size, batch_size, decodes).sample(requests, local=local)

    def forward(self, samples: Iterable[object], *, local: bool = False) -> list[Tensor]:
        """Each sample's log-probs, in order: one a token, and 0 where there is no loss."""
        return self._runner.logprobs(self._tokenized(samples, local), local=local)

    def complete(
        self, samples: Iterable[object], objective: object, *, on_policy: bool = False, local: bool = False
    ) -> list[Sample]:
        """The samples with the other models' log-probs, the old log-probs and the old values that `objective` needs.

        `forward_backward` does this itself. Call it first where one rollout serves several updates.
        """
        items, objective = self._with_objective(samples, objective, local)
        batch = self._runner.read(items, local=local)
        self._runner.complete(batch, objective, on_policy=on_policy)
        return batch.samples

    def evaluate(self, samples: Iterable[object], objective: object, *, local: bool = False) -> dict[str, float]:
        """The metrics that `forward_backward` would return, with no gradient."""
        items, objective = self._with_objective(samples, objective, local)
        step = self._runner.step(self._runner.read(items, local=local), objective, forward_only=True)
        step.run()
        return step.metrics()

    def forward_backward(
        self,
        samples: Iterable[object],
        objective: object = "ppo",
        loss_fn_config: Mapping[str, object] | None = None,
        *,
        on_policy: bool = False,
        local: bool = False,
        loss_fn: str | None = None,
        return_logprobs: bool = False,
    ) -> dict[str, Any]:
        """Add the gradient of `objective` on this global batch to what `optim_step` will apply. Returns the metrics.

        `on_policy` says that these weights drew the samples, so the old log-probs are this pass's own. `loss_fn` is
        Tinker's spelling, which sums over tokens, as does the name of a loss that comes with datums or with a
        `loss_fn_config`. With `return_logprobs`, the metrics hold the samples' `logprobs`.
        """
        require(loss_fn is None or objective == "ppo", "loss_fn: an objective is given too. Keep one of the two.")
        if loss_fn is not None or loss_fn_config:
            objective = tinker_objective(loss_fn or objective, loss_fn_config)
        items, objective = self._with_objective(samples, objective, local)
        batch = self._runner.read(items, local=local)
        step = self._runner.step(batch, objective, on_policy=on_policy, keeps_logprobs=return_logprobs)
        with self._optimizer.accumulating():
            step.run()
        if step.logprobs is None:
            return step.metrics()
        return step.metrics() | {"logprobs": lined_up(items, step.logprobs())}

    def forward_backward_custom(
        self, samples: Iterable[object], loss_fn: CustomLoss, *, local: bool = False
    ) -> dict[str, float]:
        """Add the exact gradient of `loss_fn(samples, logprobs) -> (loss, metrics)`, which sees the whole batch."""
        require(
            not local,
            "local: a custom loss is one function of the whole batch, and may couple any two samples. Pass the whole "
            "batch on every rank, or write it as a Loss.",
        )
        data = self._tokenized(samples, local)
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

    def optim_step(self, adam_params: object = None, *, lr: float | None = None) -> dict[str, float]:
        """Clip, update and clear the gradients. A non-finite gradient is `skipped` on every rank.

        Tinker's `adam_params` replace the policy's settings for this one step.
        """
        require(adam_params is None or lr is None, "lr: adam_params has a learning rate too. Keep one of the two.")
        adam = None if adam_params is None else as_adam_params(adam_params)
        if self._critic and self._critic.is_warming_up:
            return self._optimizer.discard() | self._critic.step()
        metrics = self._optimizer.step(lr) if adam is None else self._optimizer.step_with(adam)
        if not metrics["skipped"]:
            self._average.follow(self._policy)
        return metrics | (self._critic.step() if self._critic else {})

    def save_state(self, path: str | Path, *, extra: Callable[[Path], None] | None = None) -> None:
        """Write weights, optimizer, schedule, reference and EMA teacher to a new folder, whole or not at all.

        The first rank calls `extra` with the folder before that gets its name, to add files of your own.
        """
        checkpoint.save(Path(path), self._parts, extra)

    def load_state(self, path: str | Path) -> None:
        """Go on from `save_state`, or from a run's newest checkpoint, under any layout."""
        checkpoint.restore(checkpoint.find_checkpoint(path, "load_state"), self._parts)

    def export(self, directory: str | Path, *, adapter: bool = False, float32: bool = False) -> None:
        """Write the current weights as a Hugging Face folder, which must be new or empty.

        Adapters are merged; with `adapter`, they are written alone, as a PEFT folder. With `float32`, the tensors
        have that type, so that merging into a half-precision base rounds nothing away.
        """
        require(self._lora or not adapter, "export: this model has no adapters. Leave out `adapter`.")
        self._policy.wait_for_gather()
        a = self._arguments
        shards = self._shards if adapter else self._merged
        if float32:
            shards = in_float32(shards)
        if self._lora and adapter:
            write_adapter(Path(directory), shards, self._lora, a.hf_model, a.load)
            return

        def describe(staging: Path) -> None:
            self._description.write_in(staging)
            if float32:
                declare_float32(staging)

        export = Export(shards, self._architecture, a.hf_model) if float32 else self._export
        export.write(Path(directory), describe)
        if self._lora:
            warn_of_rounding(shards)

    def weight_buckets(self) -> Iterator[dict[str, Tensor]]:
        """The current weights, whole and as an export names them, on the first rank; on the others, empty buckets.

        Every rank must iterate to the end.
        """
        self._policy.wait_for_gather()
        return self._export.tensors.gather_buckets(dict.fromkeys(self._export.tensors.specs, 0))

    def copy_weights(self, destination: Mapping[str, Tensor]) -> None:
        """Copy the current weights, whole, into a transformers model's `state_dict()` on every rank."""
        remedy = "Pass the state_dict() of an AutoModelForCausalLM with this architecture."
        require(isinstance(destination, Mapping), f"copy_weights: got a {type(destination).__name__}. {remedy}")
        views = self._architecture.require_hf_config("copy_weights").family.plain(destination)
        self._policy.wait_for_gather()
        for name, (shape, _) in self._plain_tensors.specs.items():
            fits = name in views and views[name].shape == shape
            require(fits, f"copy_weights: the destination has no {name} of shape {shape}. {remedy}")
        for name, tensor in self._plain_tensors.all_gather():
            views[name].detach().copy_(tensor)

    def set_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Take every weight from whole tensors, named as `gradients` names them. Adam's moments stay.

        A critic's may be given apart from the policy's.
        """
        if self._critic:
            weights = self._critic.take_weights(weights)
            if not weights:
                return
        require(not self._lora, "set_weights: the base is frozen. Start from lora.adapter instead.")
        set_weights(self._optimizer, self._architecture, weights)

    def gradients(self) -> dict[str, Tensor]:
        """The unclipped gradient of every weight, whole. For checks on small models.

        The names are those of transformers' files, or with no Hugging Face twin those of Megatron's checkpoints.
        """
        require(self._optimizer.has_gradients, "gradients: there are none. Call forward_backward first.")
        found = gradients_of(self._optimizer, self._architecture)
        return found | (self._critic.gradients() if self._critic else {})

    def _with_objective(self, samples: Iterable[object], given: object, local: bool) -> tuple[list[object], Objective]:
        """Tokenize the samples, and build the objective that is meant for them. Every rank must call this."""
        peers = data_parallel_group_of(local=local)
        with ranks.all_ranks_raise(), peers.all_ranks_raise():
            items = tokenized(samples, lambda: self._encoder, peers.place)
            return items, objective_for(items, given, peers)

    def _tokenized(self, samples: Iterable[object], local: bool) -> list[object]:
        peers = data_parallel_group_of(local=local)
        with ranks.all_ranks_raise(), peers.all_ranks_raise():
            return tokenized(samples, lambda: self._encoder, peers.place)

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder(tokenizer.load_tokenizer(self._arguments))

    @cached_property
    def _stop_ids(self) -> tuple[int, ...]:
        return tokenizer.stop_ids(
            self._arguments, self._architecture.end_ids, tokenizer.optional_tokenizer(self._arguments)
        )

    @cached_property
    def _shards(self) -> list[Shard]:
        return list(shards_of(self._policy, self._architecture))

    @cached_property
    def _merged(self) -> list[Shard]:
        return merged(self._policy, self._shards) if self._lora else self._shards

    @cached_property
    def _plain_tensors(self) -> WeightGatherer:
        return WeightGatherer(self._merged)

    @cached_property
    def _export(self) -> Export:
        return Export(self._merged, self._architecture, self._arguments.hf_model)
