"""The clients' checkpoints: their names, their lifetime, and what a kill or a stop leaves."""

import os
import shutil
import time

import numpy as np
import pytest
from support.service import BASE, Client, generate, serve, weighted_data, write_config

from megatron_rl import InputError
from megatron_rl.service import calls
from megatron_rl.service.store import Store

DATA = weighted_data()


def save_some(service):
    client = Client(service, "s:train:0").create(train_mlp=False)
    client.train(DATA)
    client.save("state")
    client.save("brief", "sampler_weights", ttl_seconds=1e-3)
    client.train(DATA)
    for name, message in (("state", "exists already"), ("../up", "no valid name"), (".hidden", "no valid name")):
        with pytest.raises(InputError, match=message):
            client.save(name)
    client.save("state", overwrite=True, user_metadata={"step": "2"})
    sampled = generate(service, client.save("named", "sampler_weights"), seed=1).result(60)
    gone = client.save("gone")
    service.submit(calls.DeleteCheckpoint(checkpoint=gone)).result(60)
    with pytest.raises(calls.NotFoundError):
        client.load(gone)
    client.train(DATA)
    return sampled, client.logprobs(DATA)


def go_on(service, sampled, wanted, run):
    state, named, unloaded = service.checkpoints("s:train:0")
    assert [info.checkpoint.name for info in service.checkpoints()] == ["state", "named", "unloaded"]
    assert state.user_metadata == {"step": "2"} and 0 < named.size_bytes < state.size_bytes
    assert service.model_info("s:train:0").lora == calls.Lora(rank=3, seed=1, train_mlp=False)
    assert service.base_model_of(named.checkpoint) == BASE
    assert generate(service, named.checkpoint, seed=1).result(60) == sampled

    client = Client(service, "resumed").load(state.checkpoint)
    client.train(DATA)
    np.testing.assert_array_equal(client.logprobs(DATA), wanted)
    client.load(state.checkpoint, optimizer=False).train(DATA)
    assert np.abs(client.logprobs(DATA) - wanted).max() > 1e-3
    np.testing.assert_array_equal(client.load(unloaded.checkpoint).logprobs(DATA), wanted)

    with pytest.raises(InputError, match="has no optimizer"):
        client.load(named.checkpoint)
    with pytest.raises(InputError, match="other adapters"):
        Client(service, "wider").create(rank=4).load(state.checkpoint)
    for file in (run / "models/s:train:0/weights/state").glob("*.distcp"):
        file.write_bytes(b"")
    for one in (client, Client(service, "new")):
        with pytest.raises(InputError):
            one.load(state.checkpoint)
    np.testing.assert_array_equal(client.logprobs(DATA), wanted)
    with pytest.raises(calls.NotFoundError):
        service.model_info("new")


def test_a_new_server_goes_on_from_what_the_last_one_saved(models, tmp_path):
    config = write_config(tmp_path, models["llama"])
    sampled, wanted = serve(1, config, save_some)
    serve(1, config, go_on, sampled, wanted, tmp_path / "run")
    kept = [path.name for path in (tmp_path / "run/models").glob("*/*/*")]
    assert sorted(kept) == ["named", "state", "unloaded"]


def test_a_kill_during_an_overwrite_leaves_one_whole_checkpoint(tmp_path, monkeypatch):
    store, checkpoint = Store(tmp_path / "run"), calls.Checkpoint("m", "weights", "a.b")

    def publish(text):
        store.staging(checkpoint).mkdir(parents=True)
        (store.staging(checkpoint) / "data").write_text(text)
        model = calls.ModelInfo(model="m", base_model=BASE, lora=None)
        fields = {"time": time.time(), "expires_at": None, "size_bytes": 0, "user_metadata": {"text": text}}
        store.publish(calls.CheckpointInfo(checkpoint=checkpoint, model=model, **fields))

    publish("old")
    states = []

    def noting(real):
        def rename(*arguments):
            for is_done in (False, True):  # A kill would leave the folder as it is before or after a rename.
                if is_done:
                    real(*arguments)
                states.append(shutil.copytree(tmp_path / "run", tmp_path / f"state-{len(states)}"))

        return rename

    monkeypatch.setattr(os, "rename", noting(os.rename))
    monkeypatch.setattr(os, "replace", noting(os.replace))
    publish("new")
    monkeypatch.undo()
    found = []
    for state in states:
        survivor = Store(state)
        survivor.recover()
        (folder,) = state.glob("models/m/weights/*")
        found.append((folder / "data").read_text())
        assert survivor.info(checkpoint).user_metadata == {"text": found[-1]}
    assert found == ["old", "old", "old", "new"]
