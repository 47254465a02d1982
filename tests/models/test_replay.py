"""Router replay against transformers with its routers forced."""

import pytest
import torch
from support import oracle
from support.commands import train, write
from support.parity import ALL_TERMS, MOE_LAYOUTS, VIRTUAL
from support.ranks import layout, new_engine, on_ranks
from support.trees import assert_shared, samples_of

from megatron_rl import InputError, SamplingRequest
from megatron_rl.base import compat
from megatron_rl.samplers.embedded import EmbeddedSampler
from megatron_rl.types.requests import as_fields


def with_routes(samples):
    """Unlike the model's own. They follow the prefix, so that samples can share it, but for the last sample's."""
    routed = []
    for number, sample in enumerate(samples):
        seeds = torch.tensor(sample["tokens"][:-1]).cumsum(0) + (number == len(samples) - 1)
        routes = torch.stack([torch.rand(4, 4, generator=torch.Generator().manual_seed(int(s))) for s in seeds])
        routes = routes.topk(2).indices
        routes[1] = -1
        routed.append(sample | {"routed_experts": routes})
    return routed


def forced(folder, samples):
    """The model, which looks up each sequence's routes; and for each route it took, whether that was not its own."""
    model, current, changed = oracle.load(folder), {}, {}
    by_tokens = {tuple(sample["tokens"][:-1]): (n, sample["routed_experts"]) for n, sample in enumerate(samples)}
    model.register_forward_pre_hook(lambda _, args: current.update(sample=by_tokens[tuple(args[0][0].tolist())]))
    for number, layer in enumerate(model.model.layers):

        def choose(router, args, output, number=number):
            (logits, _, own), (index, routes) = output, current["sample"]
            given = routes[:, number]
            changed[index, number] = (own.sort().values != given.sort().values).any(1)[given[:, 0] >= 0]
            experts = torch.where(given >= 0, given, own)
            weights = logits.softmax(1).gather(1, experts)
            return logits, weights / weights.sum(1, keepdim=True) if model.config.norm_topk_prob else weights, experts

        layer.mlp.gate.register_forward_hook(choose)
    return model, changed


def one_step(model, samples, **options):
    engine = new_engine(model, router_replay=True, micro_batch_size=5, **options)
    own = samples[engine.data_parallel_rank :: engine.data_parallel_size]
    return engine.forward_backward(own, ALL_TERMS, local=True), engine.gradients()


@pytest.mark.parametrize(
    ("model", "name", "aux"),
    [
        ("moe", "ep2-pp2-recomputed", 0.0),
        ("moe_unnormalized", "ep2-folded-into-tp2", 0.5),
        pytest.param("moe", "ep2-cp2", 0.5, marks=pytest.mark.slow),
    ],
)
def test_gradients_follow_the_given_routes(models, model, name, aux):
    samples = with_routes(list({tuple(s["tokens"][:-1]): s for s in samples_of(models[model])}.values()))
    reference, changed = forced(models[model], samples)
    metrics, gradients = oracle.expected(reference, samples, ALL_TERMS, aux=aux)
    metrics["router/changed_fraction"] = torch.cat(list(changed.values())).double().mean().item()
    assert metrics["router/changed_fraction"] > 0.5
    size, options = MOE_LAYOUTS[name]
    results = on_ranks(size, one_step, models[model], samples, moe_aux_loss_coeff=aux, **options)
    oracle.assert_matches(results, (metrics, gradients))
    if "pp2" not in name:
        assert_shared(results)


PROMPTS = [[4, 5, 6, 1], [8], [4, 5, 6, 7, 8], [7] * 6]
REQUESTS = [
    SamplingRequest(tokens=PROMPTS[n % 4], max_new_tokens=2 + n % 5, stop_ids=(0, 1, 2), seed=n, return_routes=True)
    for n in range(11)
]


def from_both_samplers(model, **options):
    engine = new_engine(model, router_replay=True, **options)
    embedded = EmbeddedSampler(engine._spec, torch.float32, engine.vocab_size, 5)
    embedded.update_weights(engine)
    samples = [sample | {"advantages": 1.0} for sample in engine.sample(PROMPTS, max_new_tokens=3, num_samples=2)]
    return engine.decode(REQUESTS, batch_size=5), embedded.decode(REQUESTS), engine.forward_backward(samples)


@pytest.mark.parametrize(
    "shape",
    [
        layout(tp=2, pp=2, sequence_parallel=True, **VIRTUAL),
        pytest.param(MOE_LAYOUTS["ep2-pp2-recomputed"], marks=pytest.mark.slow),
    ],
)
def test_the_samplers_give_the_experts_that_they_went_through(models, shape):
    model = oracle.load(models["moe"])
    for sharded, embedded, metrics in on_ranks(shape[0], from_both_samplers, models["moe"], **shape[1]):
        for request, one in zip(REQUESTS * 2, sharded + embedded, strict=True):
            logits = model(torch.tensor([request.tokens + one.tokens[:-1]]), output_router_logits=True).router_logits
            wanted = torch.stack(logits, 1).topk(2).indices.sort().values
            assert torch.tensor(one.routed_experts).sort().values.tolist() == wanted.tolist()
        assert (metrics["router/changed_fraction"], metrics["mean_ratio"]) == (0, pytest.approx(1, abs=1e-5))


def replayed_in_pairs(model):
    engine = new_engine(model, router_replay=True, hybrid_layer_pattern="*E" * 4)
    embedded = EmbeddedSampler(engine._spec, torch.float32, engine.vocab_size, 5)
    embedded.update_weights(engine)
    found = []
    for decode in (engine.decode, embedded.decode):
        samples = [as_fields(asked.tokens, one) for asked, one in zip(REQUESTS, decode(REQUESTS), strict=True)]
        found.append(engine.forward_backward([sample | {"advantages": 1.0} for sample in samples]))
    return found


@pytest.mark.skipif(compat.megatron_minor() < 21, reason="needs megatron-core 0.21")
def test_a_pattern_in_pairs_replays_the_routes_of_both_samplers(models):
    """transformers counts a mixer and its experts as one layer, and the pattern as two."""
    for metrics in on_ranks(1, replayed_in_pairs, models["moe"])[0]:
        assert (metrics["router/changed_fraction"], metrics["mean_ratio"]) == (0, pytest.approx(1, abs=1e-5))


EXPERTS = ["num_experts=4", "moe_ffn_hidden_size=16", "moe_router_topk=2", "rl.router_replay=true"]


@pytest.mark.slow
def test_a_run_replays_the_routes_of_every_turn_also_after_a_resume(tmp_path):
    """A rollout's first update has the sampler's weights, and its second has moved away from them."""
    agent = """
        async def play(chat):
            await chat.reply()
            chat.add_user(" 3")
            await chat.reply()
    """
    write(tmp_path, "agent.py", agent)
    options = [
        *EXPERTS,
        "rl.episode=agent.py:play",
        "rl.epochs_per_rollout=2",
        "tensor_model_parallel_size=1",
        "lr=0.02",
    ]
    train(tmp_path, *options, "train_iters=1")
    lines = train(tmp_path, *options, "train_iters=4", "pipeline_model_parallel_size=1")
    assert [line["router/changed_fraction"] > 0 for line in lines] == [False, True, False, True]


def refusals(model, dense):
    engine, messages = new_engine(model, router_replay=True), []
    attempts = [
        lambda: new_engine(dense, router_replay=True),
        lambda: new_engine(model, router_replay=True, packing=False),
    ]
    for routes in (None, [[[0, 1]] * 3] * 2, [[[0, 1]] * 4, [[0, 4]] * 4], [[[1, 1]] * 4] * 2):
        sample = {"tokens": [1, 2, 3], "routed_experts": routes}
        attempts.append(lambda sample=sample: engine.forward_backward([sample], "cross_entropy"))
    for attempt in attempts:
        with pytest.raises(InputError) as caught:
            attempt()
        messages.append(str(caught.value))
    return messages


def test_refusals(models):
    wanted = [
        "no experts",
        "packed rows",
        "no 'routed_experts'",
        "shape (2, 4, 2)",
        "experts[1] must",
        "experts[0] must",
    ]
    for message, part in zip(on_ranks(1, refusals, models["moe"], models["llama"])[0], wanted, strict=True):
        assert part in message
