"""The real service on a test's ranks, with a script in the place of a server."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import peft
import torch
import yaml

from megatron_rl.commands.export import export
from megatron_rl.commands.serve import plan_service
from megatron_rl.config.serve import load_serve_config
from megatron_rl.service import calls
from megatron_rl.service.worker import Worker
from megatron_rl.types.tinker import AdamParams
from support import adapters
from support.commands import Command, wait_until
from support.oracle import VOCAB
from support.ranks import on_ranks, use_layout

BASE, KEY = "base", "tml-test"
ADAM = {"learning_rate": 0.01, "eps": 1e-3}
# Adam then subtracts the gradient itself, so a step shows it.
PLAIN_STEP = {"learning_rate": 1e9, "eps": 1e9, "beta1": 0.0, "beta2": 0.0}


def write_config(folder, model, **settings):
    """A config for one of the small models, under the name BASE, which saves in the folder's `run`."""
    config = {"hf_model": model, "save": str(folder / "run"), "bf16": False, "make_vocab_size_divisible_by": 4}
    config |= {"micro_batch_size": 2, "seq_length": 64, **settings}
    config["serve"] = {"model_name": BASE, **settings.get("serve", {})}
    path = Path(folder) / "serve.yaml"
    path.write_text(yaml.safe_dump(config))
    return str(path)


def run_service(config, script, *args):
    """Serve on these ranks while `script(service, *args)` runs on the first, and return its result there."""
    loaded = load_serve_config(config)[0]
    use_layout(yaml.safe_load(Path(config).read_text()))
    running = []
    worker = Worker(plan_service(loaded), lambda: bool(running) and running[0].done())
    with ThreadPoolExecutor(1) as pool:
        if worker.queue is not None:
            running.append(pool.submit(script, worker.queue, *args))
        worker.run()
    return running[0].result() if running else None


def serve(size, config, script, *args):
    return on_ranks(size, run_service, config, script, *args)[0]


def start_server(folder, config, *arguments, environment=None, **options):
    """Start `megatron-rl serve` on a free port of loopback, and return the command and its URL."""
    environment = {"TINKER_API_KEY": KEY, **(environment or {})}
    command = Command(folder, "serve", config, *arguments, "--port", "0", environment=environment, **options)

    def announced():
        return command.log.exists() and re.search(r" at (http://\S+)\. ", command.log.read_text())

    wait_until(announced, command)
    return command, announced()[1]


class Client:
    """Makes one model's calls, and waits for each."""

    def __init__(self, service, model):
        self.service, self.model = service, model

    def call(self, kind, /, **fields):
        return self.service.submit(kind(model=self.model, **fields)).result(60)

    def create(self, rank=3, seed=1, **options):
        self.call(calls.CreateModel, base_model=BASE, lora=calls.Lora(rank=rank, seed=seed, **options))
        return self

    def backward(self, data, loss_fn="cross_entropy", **options):
        return self.call(calls.ForwardBackward, data=data, loss_fn=loss_fn, **options)

    def logprobs(self, data):
        return np.concatenate(self.backward(data, forward_only=True).logprobs)

    def step(self, settings=ADAM):
        return self.call(calls.OptimStep, adam=AdamParams(**settings))

    def train(self, data):
        self.backward(data)
        return self.step()

    def save(self, name, kind="weights", **options):
        return self.call(calls.Save, kind=kind, name=name, **options).checkpoint

    def load(self, checkpoint, optimizer=True):
        self.call(calls.LoadState, checkpoint=checkpoint, optimizer=optimizer)
        return self


def generate(service, source, prompt=(1, 2, 3), **options):
    return service.submit(calls.Generate(source=source, prompt=list(prompt), **{"max_tokens": 6, **options}))


def datum(tokens, **inputs):
    return calls.Datum(model_input=np.array(tokens), loss_fn_inputs={k: np.array(v) for k, v in inputs.items()})


def weighted_data(seed=0, lengths=(1, 17, 6, 11, 4), width=None):
    """Weights of either sign with holes, and targets that are not the shifted input. With `width`, soft targets."""
    rng, data = np.random.default_rng(seed), []
    for length in lengths:
        shape = (length, width) if width else (length,)
        weights = (rng.normal(size=shape) * (rng.random(shape) < 0.7)).astype("float32")
        data.append(
            datum(rng.integers(VOCAB, size=length), target_tokens=rng.integers(VOCAB, size=shape), weights=weights)
        )
    return data


def exported(run, checkpoint, *, adapter=True):
    """Export a client's checkpoint as `megatron-rl export` does, and return the new folder."""
    source = run / "models" / checkpoint.model / checkpoint.kind / checkpoint.name
    out = run.parent / f"{checkpoint.model}-{checkpoint.name}".replace(":", "-")
    on_ranks(1, _export, source, out, adapter)
    return out


def _export(source, out, adapter):
    use_layout({})
    export(source, out, adapter)


def peft_model(base, folder):
    return peft.PeftModel.from_pretrained(adapters.base_of(base), folder, is_trainable=True).eval()


def distribution(model, tokens):
    """Row i has the log-probs after token i."""
    return model(torch.tensor([list(tokens)])).logits[0].double().log_softmax(-1)


def target_logprobs(model, one):
    targets = torch.tensor(one.loss_fn_inputs["target_tokens"])
    return distribution(model, one.model_input).gather(1, targets.reshape(len(targets), -1)).reshape(targets.shape)


def gradient_of(model, loss):
    factors = {name.replace(".default", ""): weight for name, weight in model.named_parameters() if "lora_" in name}
    return dict(zip(factors, torch.autograd.grad(loss, list(factors.values())), strict=True))


def step_between(before, after):
    """The gradient that a PLAIN_STEP between two exported adapters applied."""
    later = adapters.tensors_in(after)
    return {name: tensor - later[name] for name, tensor in adapters.tensors_in(before).items()}
