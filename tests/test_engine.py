"""What the Engine says of mistakes."""

import json
import math
import shutil

import pytest
from support.ranks import holds_reference, new_engine, on_ranks

from megatron_rl import InputError


def mistakes(model, damaged):
    engine, messages = new_engine(model), []
    calls = [
        lambda: engine.forward_backward([{"tokens": [1, 2], "sampling_logprobs": [0, -1]}], ["ppo", "kl"]),
        lambda: engine.forward_backward([{"tokens": [1, 2], "advantages": 1, "old_logprobs": [0, math.nan]}]),
        lambda: engine.forward_backward([{"tokens": [1, 2]}], "distill"),
        lambda: engine.optim_step(),
        lambda: engine.load_state(model),
        lambda: new_engine(model, micro_batchsize=2),
        lambda: new_engine(model, hidden_size=64),
        lambda: new_engine(damaged),
        lambda: new_engine(model, load=damaged / "absent"),
        lambda: engine.load_state(damaged.parent),
        lambda: engine.copy_weights({}),
        lambda: engine.forward_backward_custom([{"tokens": [1, 2]}], lambda _, logprobs: logprobs[0].sum()),
        lambda: engine.forward_backward_custom([{"tokens": [1, 2]}], lambda _, logprobs: (logprobs[0].sum(), None)),
        lambda: engine.optim_step(),
    ]
    for call in calls:
        with pytest.raises(InputError) as error:
            call()
        messages.append(str(error.value))
    assert not holds_reference(engine)  # The missing input was named before any pass.
    return messages


def test_mistakes_are_named(models, tmp_path):
    damaged = shutil.copytree(models["llama"], tmp_path / "damaged")
    (damaged / "config.json").write_text(
        json.dumps(json.loads((damaged / "config.json").read_text()) | {"intermediate_size": 64})
    )
    wanted = [
        "sample 0: no 'advantages', which the loss 'ppo' needs, and no 'reward'",
        "old_logprobs[1] is not a finite",
        "needs a live teacher",
        "Call forward_backward first",
    ]
    wanted += ["is a Hugging Face folder", "Did you mean 'micro_batch_size'", "has 32", "config.json implies"]
    wanted += ["set load to null", "no Megatron distributed checkpoint"]
    wanted += ["Pass the state_dict()", "must return", "must return", "there are no gradients"]
    for message, part in zip(on_ranks(1, mistakes, models["llama"], damaged)[0], wanted, strict=True):
        assert part in message
