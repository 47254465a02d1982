"""Recurrent layers on the simulated device: in plain torch, and with the libraries' real kernels."""

import importlib
import types
from dataclasses import replace
from unittest import mock

import pytest
import torch
from support import recurrent_kernels
from support.device import on_device
from support.device.ledger import LEDGER
from support.device_models import rollout
from support.recurrences import KINDS, assert_close_to, random_inputs, random_recurrence, token_by_token

from megatron_rl import Engine
from megatron_rl.attention.recurrent import layers, recurrence
from megatron_rl.attention.recurrent.segments import Segments
from megatron_rl.attention.tree import PrefixTree
from megatron_rl.distributed.ranks import to_device
from megatron_rl.models.mixers import gated_delta_net

slow = pytest.mark.slow
needs_release = pytest.mark.skipif(not gated_delta_net.is_in_megatron(), reason="needs megatron-core 0.21")
HYBRID = {"hybrid_layer_pattern": "MG*-", "hidden_size": 32, "num_attention_heads": 2, "vocab_size": 37, "bf16": True}
HYBRID |= {"mamba_num_groups": 2, "mamba_head_dim": 16, "mamba_state_dim": 8, "linear_key_head_dim": 8}
HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_value_head_dim": 8, "swiglu": True}
HYBRID |= {"num_layers": 4, "normalization": "RMSNorm", "position_embedding_type": "rope", "add_bias_linear": False}


def waits_of_recurrent_layers(**options):
    from support.device import patches

    patches.skip_the_interpreter()
    waits = []
    for rows in ({}, {"share_prefixes": False}, {"share_prefixes": False, "packing": False}):
        engine = Engine(**HYBRID, micro_batch_size=4, **options, **rows)
        engine.forward_backward(rollout(1), "ppo")
        counts = LEDGER.count(lambda engine=engine: engine.forward_backward(rollout(1), "ppo"))
        assert any("megatron_rl.attention.recurrent" in where for where in counts.launches)
        waits += [where for where in counts.waits if "megatron_rl.attention" in where or "megatron.core.ssm" in where]
    return waits


@needs_release
@pytest.mark.parametrize(
    ("size", "options"),
    [
        (1, {}),
        pytest.param(2, {"context_parallel_size": 2}, marks=slow),
        pytest.param(1, {"with_te": True}, marks=slow),
    ],
)
def test_no_kind_of_row_makes_a_recurrent_layer_wait(size, options):
    assert on_device(size, waits_of_recurrent_layers, **options) == [[]] * size


def on_the_device(layer, dtype):
    """Return a copy of a recurrence with its parameters on the device, and those parameters."""
    names = ["conv_weight_CW", "conv_bias_C", *layer.head_parameters]
    moved = {name: to_device(getattr(layer, name).detach()) for name in names}
    moved |= {name: moved[name].to(dtype) for name in names[:2]}
    return replace(layer, **moved), [parameter.requires_grad_() for parameter in moved.values()]


def with_the_real_kernels(name):
    recurrent_kernels.load()
    torch.manual_seed(0)
    layer, leaves = random_recurrence(name, heads=2, groups=1, keys=16, values=32)
    moved, moved_leaves = on_the_device(layer, torch.float16)
    # The layer's own first check is made in float32, where it can be strict. The tree below covers fp16.
    check_kernels = recurrence.check_kernels
    recurrence.check_kernels = lambda layer, dtype: check_kernels(layer, torch.float32, tolerance=1e-4)

    # Two roots and three levels. The second level has lengths that need padding, and some that need a batch apart.
    lengths, reused = [75, 74, 72, 72, 6], [0, 66, 68, 66, 0]
    tree = PrefixTree(lengths, reused, sum(lengths) - sum(reused))
    inputs = random_inputs(layer, tree.width).half().float().requires_grad_()
    wanted = torch.cat([token_by_token(layer, inputs[columns]) for columns in tree.column_T.split(lengths)])
    upstream = torch.randn(wanted.shape)
    wanted_gradients = torch.autograd.grad((wanted * upstream).sum(), [inputs, *leaves])
    moved_inputs = to_device(inputs.detach().half()).requires_grad_()
    column_T, upstream = to_device(tree.column_T), to_device(upstream)
    slot_B = to_device(torch.tensor([1]))
    found = []

    def train_and_decode():
        output = tree.scan(moved_inputs, 1, moved).index_select(0, column_T)
        found.extend([output, *torch.autograd.grad((output * upstream).sum(), [moved_inputs, *moved_leaves])])
        with torch.no_grad():
            _, state = Segments([3, 2], [-1, 0]).prefill(moved, moved_inputs[:5], None)
            found.extend(moved.step(moved_inputs[at : at + 1], state, slot_B) for at in (5, 6))

    assert moved._fuses(moved_inputs)
    counts = LEDGER.count(train_and_decode)
    assert_close_to([one.cpu() for one in found], [wanted, *wanted_gradients, wanted[5:6], wanted[6:7]], 1e-2)
    assert any("triton" in where for where in counts.launches)
    return list(counts.waits)


@slow
@recurrent_kernels.needs_kernels
@pytest.mark.parametrize("name", KINDS)
def test_the_libraries_kernels_train_and_decode_a_tree_without_waiting(name):
    assert on_device(1, with_the_real_kernels, name) == [[]]


def uses_a_kernel_whose_gradient_is_scaled(of_state, of_decay):
    """Install plain torch as mamba-ssm's kernels, with factors on the gradients of the first states and of A_log."""
    layer, _ = on_the_device(random_recurrence("ssd")[0], torch.bfloat16)

    def scaled(tensor, factor):
        return tensor.detach() + factor * (tensor - tensor.detach())

    def scan(self, mixed, gates, sequences, first, *, needs_final):
        first = None if first is None else scaled(first, of_state)
        return replace(self, A_log_H=scaled(self.A_log_H, of_decay)).torch_scan(mixed, gates, sequences, first)

    type(layer).fused_scan, type(layer).fused_step = scan, type(layer).torch_step
    return layer._fuses(layer.conv_weight_CW)


@pytest.mark.parametrize(("of_state", "of_decay", "is_used"), [(1, 1.1, True), (0.9, 1, False), (1, 0, False)])
def test_a_kernel_is_used_only_if_rounding_explains_its_error(of_state, of_decay, is_used):
    assert on_device(1, uses_a_kernel_whose_gradient_is_scaled, of_state, of_decay) == [is_used]


def uses_the_kernels_after_running_out_of_memory():
    layer, _ = on_the_device(random_recurrence("ssd")[0], torch.bfloat16)
    with mock.patch.object(recurrence, "check_kernels", side_effect=[torch.OutOfMemoryError, None]):
        with pytest.raises(torch.OutOfMemoryError):
            layer._fuses(layer.conv_weight_CW)
        return layer._fuses(layer.conv_weight_CW)


def test_running_out_of_memory_is_not_held_against_the_kernels():
    assert on_device(1, uses_the_kernels_after_running_out_of_memory) == [True]


def beside_megatrons_mamba():
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.core.ssm import mamba_context_parallel, mamba_mixer
    from megatron.core.transformer import TransformerConfig

    from megatron_rl.attention.packed import PackedParams
    from megatron_rl.attention.recurrent.hooks import install_recurrent_hooks
    from megatron_rl.weights.checkpoint import parts

    recurrent_kernels.load()
    importlib.reload(mamba_context_parallel)
    importlib.reload(mamba_mixer)
    parallel_state.initialize_model_parallel(tensor_model_parallel_size=2)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    sizes = {"mamba_num_groups": 2, "mamba_num_heads": 4, "mamba_head_dim": 16, "mamba_state_dim": 16}
    config = TransformerConfig(
        num_layers=1, hidden_size=16, num_attention_heads=2, tensor_model_parallel_size=2, init_method_std=0.2, **sizes
    )
    config.use_mamba_mem_eff_path = False  # That path needs a CUDA extension.
    linears = mamba_mixer.MambaMixerSubmodules(tensor_parallel.ColumnParallelLinear, tensor_parallel.RowParallelLinear)
    options = {"d_model": 16, "layer_number": 1, "pg_collection": ProcessGroupCollection.use_mpu_process_groups()}
    theirs, ours = (kind(config, linears, **options) for kind in (mamba_mixer.MambaMixer, layers.MambaMixer))

    def stored(mixer):
        entries = [one for one in mixer.sharded_state_dict("mixer.").values() if hasattr(one.data, "shape")]
        return sorted(str((p.key, p.global_shape, p.global_offset, p.dtype)) for one in entries for p in parts(one))

    assert [name for name, _ in ours.named_parameters()] == [name for name, _ in theirs.named_parameters()]
    assert stored(ours) == stored(theirs)
    ours.load_state_dict(theirs.state_dict())
    hidden = to_device(torch.randn(9, 2, 16, generator=torch.Generator().manual_seed(0)))

    def results(mixer, states, **options):
        output = mixer(states, **options)[0]
        gradients = torch.autograd.grad(output.square().sum(), list(mixer.parameters()))
        return [output.transpose(0, 1).flatten(), *gradients]

    wanted = results(theirs, hidden)
    assert_close_to(results(ours, hidden), wanted)
    install_recurrent_hooks(
        types.SimpleNamespace(decoder=types.SimpleNamespace(layers=[types.SimpleNamespace(mixer=theirs)]))
    )
    packed = hidden.transpose(0, 1).reshape(18, 1, 16)
    assert_close_to(results(theirs, packed, packed_seq_params=PackedParams.of([9, 9])), wanted)


@slow
@needs_release
@recurrent_kernels.needs_kernels
def test_our_mamba_has_the_parameters_checkpoint_and_gradients_of_megatrons():
    on_device(2, beside_megatrons_mamba)
