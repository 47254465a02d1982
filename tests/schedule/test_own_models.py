"""The hooks on plain megatron-core models that no Engine built."""

import inspect
import warnings

import pytest
import torch
from megatron.core.models.gpt import GPTModel
from support.oracle import assert_tensors_match
from support.plain import VOCAB, by_autograd, plain_model, through_the_schedule
from support.ranks import on_ranks

from megatron_rl import Hooks, InputError, local_layer_spec
from megatron_rl.base import compat
from megatron_rl.distributed import ranks
from megatron_rl.schedule.batching import packing

SAMPLES = [
    {"tokens": [(7 * length + i * i) % VOCAB for i in range(length)], "advantages": advantage}
    for length, advantage in ((12, 1.0), (7, -0.5), (3, 2.0), (5, 0.7), (9, -1.0))
]
EXPERTS = {"num_moe_experts": 4, "add_bias_linear": False, "moe_router_load_balancing_type": "none"}


def gradients(samples, steps=1, **settings):
    model = plain_model(**settings)
    hooks = Hooks(model, micro_batch_size=2)
    return [
        through_the_schedule(model, hooks.step(samples, "importance_sampling", on_policy=True)) for _ in range(steps)
    ][-1]


def assert_ranks_match(found, wanted):
    """Each rank holds some of the weights, and together they hold all."""
    assert {name for own in found for name in own} >= wanted.keys()
    for own in found:
        assert_tensors_match(wanted | {name: own[name] for name in own.keys() & wanted.keys()}, wanted)


@pytest.mark.parametrize("sizes", [{}, {"pipeline_model_parallel_size": 2}], ids=["dp2", "pp2"])
def test_megatrons_default_block(sizes):
    assert_ranks_match(on_ranks(2, gradients, SAMPLES, **sizes), on_ranks(1, by_autograd, SAMPLES)[0])


@pytest.mark.parametrize("dispatcher", ["allgather", "alltoall"])
def test_experts_on_two_ranks_with_uneven_lengths(dispatcher):
    options = EXPERTS | {"moe_token_dispatcher_type": dispatcher}
    found = on_ranks(2, gradients, SAMPLES, expert_model_parallel_size=2, **options)
    assert_ranks_match(found, on_ranks(1, by_autograd, SAMPLES, **options)[0])


def experts_with_their_own_tp_size():
    sizes = {"tensor_model_parallel_size": 2, "expert_tensor_parallel_size": 1, "sequence_parallel": True}
    try:
        return gradients(SAMPLES, spec=local_layer_spec, moe_token_dispatcher_type="alltoall", **sizes, **EXPERTS)
    except InputError as error:
        return str(error)


def test_experts_that_tp_replicates_get_one_gradient_or_are_refused():
    first, second = on_ranks(2, experts_with_their_own_tp_size)
    if compat.megatron_minor() == 16:
        assert first == second
        assert "over the wrong ranks" in first
    else:
        experts = [name for name in first if ".experts." in name]
        assert_tensors_match({name: first[name] for name in experts}, {name: second[name] for name in experts})


@pytest.mark.parametrize(
    "options", [{"ddp": {"overlap_grad_reduce": True}}, {"pipeline_model_parallel_size": 2}], ids=["dp2", "pp2"]
)
def test_mtp_layers_are_left_out_of_the_loss(options):
    rope = {"position_embedding_type": "rope"}
    found = on_ranks(2, gradients, SAMPLES, steps=3, mtp_num_layers=1, gpt=rope, **options)
    of_mtp = [gradient for own in found for name, gradient in own.items() if name.startswith("mtp.")]
    assert of_mtp
    assert not any(gradient.any() for gradient in of_mtp)
    assert_ranks_match(found, on_ranks(1, by_autograd, SAMPLES, gpt=rope)[0])


DELTA_NET = {"experimental_attention_variant": "gated_delta_net", "linear_attention_freq": 2, "spec": local_layer_spec}
DELTA_NET |= {"linear_conv_kernel_dim": 4, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
DELTA_NET |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "activation_func": torch.nn.functional.silu}


def test_gated_delta_net_on_packed_rows():
    wanted = on_ranks(1, by_autograd, SAMPLES, **DELTA_NET)[0]
    assert_ranks_match(on_ranks(2, gradients, SAMPLES, **DELTA_NET), wanted)


def gradient_of_delta_nets_norm(**options):
    try:
        found = gradients(SAMPLES, tensor_model_parallel_size=2, **DELTA_NET, **options)
    except InputError as error:
        return str(error)
    return found["decoder.layers.0.self_attention.out_norm.weight"]


def test_gated_delta_nets_norm_gets_its_whole_gradient_under_tp_or_is_refused():
    wanted, *others = on_ranks(2, gradient_of_delta_nets_norm, sequence_parallel=True)
    without = on_ranks(2, gradient_of_delta_nets_norm)
    if compat.megatron_minor() < 21:
        assert all(message.startswith("sequence_parallel: without it") for message in without)
    else:
        others += without
    torch.testing.assert_close(others, [wanted] * len(others))


def with_a_changed_output_layer(how):
    model = plain_model()
    layer = model.module.output_layer
    original, bias = layer.forward, torch.linspace(-3, 3, VOCAB, device=ranks.device())
    if how == "replaced":
        layer.forward = lambda *args, **kwargs: (original(*args, **kwargs)[0] + bias, None)
    else:
        layer.register_forward_hook(lambda module, args, output: (output[0] + bias, None))
    found = Hooks(model).logprobs(SAMPLES[:1])[0][1:]
    ids = torch.tensor([SAMPLES[0]["tokens"]], device=bias.device)
    logits = model(ids, torch.arange(ids.shape[1], device=bias.device)[None], None)[0, :-1]
    return found, logits.log_softmax(1).gather(1, ids[0, 1:, None])[:, 0].detach().cpu(), "forward" in vars(layer)


@pytest.mark.parametrize("how", ["replaced", "hooked"])
def test_a_changed_output_layer_is_used_and_kept(how):
    found, wanted, is_replaced = on_ranks(1, with_a_changed_output_layer, how)[0]
    torch.testing.assert_close(found, wanted, atol=1e-5, rtol=0)
    assert is_replaced == (how == "replaced")


def with_float32_logits():
    model = plain_model(bf16=True, params_dtype=torch.bfloat16, gpt={"logit_dtype": torch.float32})
    core, seen = model.module.bfloat16(), []
    core.decoder.register_forward_hook(lambda module, args, states: seen.append(states[:, 0].detach().double()))
    hooks = Hooks(model)
    found = hooks.logprobs(SAMPLES[:1])[0][1:]
    gradient = through_the_schedule(model, hooks.step(SAMPLES[:1], "cross_entropy"))["output_layer.weight"]
    weight = core.output_layer.weight.detach().double().requires_grad_()
    wanted = (seen[0] @ weight.T).log_softmax(1)[range(len(found)), SAMPLES[0]["tokens"][1:]]
    return found, wanted.detach().float().cpu(), gradient, torch.autograd.grad(-wanted.mean(), weight)[0].cpu()


@pytest.mark.skipif("logit_dtype" not in inspect.signature(GPTModel).parameters, reason="it came with 0.21")
def test_logits_have_the_models_logit_dtype():
    found, wanted, gradient, wanted_gradient = on_ranks(1, with_float32_logits)[0]
    torch.testing.assert_close(found, wanted, atol=1e-5, rtol=0)
    assert (gradient - wanted_gradient).norm() < 2**-7 * wanted_gradient.norm()  # Two roundings to bf16.


def warnings_of(losses, **settings):
    hooks = Hooks(plain_model(**settings))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        hooks.step(SAMPLES, losses, on_policy=True)
    return " ".join(str(warning.message) for warning in caught)


def refusal_unless_meant(settings, meant):
    model = plain_model(**settings)
    with pytest.raises(InputError) as refusal:
        Hooks(model).step(SAMPLES, "ppo", on_policy=True)
    Hooks(model).step(SAMPLES, "ppo", on_policy=True, forward_only=True)
    Hooks(model, **{meant: True}).step(SAMPLES, "ppo", on_policy=True)
    return str(refusal.value)


@pytest.mark.parametrize(
    ("settings", "cause", "meant"),
    [
        ({"finalize_model_grads_func": None}, "no finalize_model_grads_func", "manual_grad_sync"),
        ({"hidden_dropout": 0.1}, "has dropout", "allow_dropout"),
        ({"attention_dropout": 0.1}, "has dropout", "allow_dropout"),
        ({"num_moe_experts": 2, "add_bias_linear": False, "moe_input_jitter_eps": 0.1}, "jitter", "allow_dropout"),
    ],
)
def test_a_wrong_gradient_is_refused_unless_it_is_meant(settings, cause, meant):
    assert all(cause in text and meant in text for text in on_ranks(2, refusal_unless_meant, settings, meant))


@pytest.mark.parametrize(
    ("size", "losses", "settings"),
    [(2, "ppo", {}), (1, "ppo", {"finalize_model_grads_func": None}), (2, "cross_entropy", {"hidden_dropout": 0.1})],
)
def test_a_sound_set_up_gets_no_warning(size, losses, settings):
    assert on_ranks(size, warnings_of, losses, **settings) == [""] * size


def step_with_own_dropout():
    model = plain_model()
    model.module.own_dropout = torch.nn.Dropout(0.1)
    with pytest.raises(InputError, match="has dropout"):
        Hooks(model).step(SAMPLES, "ppo", on_policy=True)
    return Hooks(model.eval()).step(SAMPLES, "ppo", on_policy=True).num_microbatches


def test_a_dropout_module_that_the_config_does_not_show_is_refused_while_it_is_on():
    assert on_ranks(1, step_with_own_dropout) == [len(SAMPLES)]


def refusal_of(name, value):
    model = plain_model()
    setattr(model.config, name, value)  # Afterwards: building a model with these needs a GPU.
    with pytest.raises(InputError) as error:
        Hooks(model)
    return str(error.value)


@pytest.mark.parametrize(
    ("name", "value"),
    [("tp_comm_overlap", True), ("cuda_graph_impl", "local"), ("overlap_moe_expert_parallel_comm", True)],
)
def test_settings_that_need_one_shape_or_their_own_loss_are_refused(name, value):
    assert on_ranks(1, refusal_of, name, value)[0].startswith(name)


def widths_on_cuda(longest):
    padding = packing.Padding(plain_model().config, packing=False, longest=longest)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ranks, "device", lambda: torch.device("cuda"))
        return [padding.size([length])[1] for length in range(1, longest + 1)]


def test_unpacked_widths_come_in_steps_on_cuda_and_stay_within_the_positions():
    widths = on_ranks(1, widths_on_cuda, 4000)[0]
    assert len(set(widths)) <= 20
    assert all(length <= width <= min(4000, max(length + 64, 1.25 * length)) for length, width in enumerate(widths, 1))
