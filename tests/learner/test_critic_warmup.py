"""The critic's warm-up ends after its number of steps, whatever was trained in them."""

import torch
from support.ranks import new_engine, on_ranks


def policy_moves(model):
    engine = new_engine(model, critic={"kind": "head", "warmup_steps": 2}, lr=1e-2)
    samples, moves = [{"tokens": [3, 9, 4, 20]}], []
    for _ in range(4):
        before = engine.forward(samples)[0]
        engine.forward_backward(samples, "cross_entropy")
        engine.optim_step()
        moves.append(not torch.equal(engine.forward(samples)[0], before))
    return moves


def test_the_warmup_ends_though_the_critic_has_no_gradient(models):
    assert on_ranks(1, policy_moves, models["llama"])[0] == [False, False, True, True]
