"""Small recurrences, and a reference for them that goes token by token in float64."""

import torch
import torch.nn.functional as F

from megatron_rl.attention.recurrent.delta_rule import GatedDeltaRule
from megatron_rl.attention.recurrent.ssd import SSD

KINDS = {"delta_rule": GatedDeltaRule, "ssd": SSD}


def random_recurrence(name, heads=4, groups=2, keys=6, values=5, width=4):
    """Return it with its parameters. Its first head remembers a thousand tokens, and its last one next to none."""
    channels = 2 * groups * keys + heads * values
    parameters = {
        "conv_weight_CW": torch.randn(channels, width) / 2,
        "conv_bias_C": torch.randn(channels) / 2,
        "A_log_H": torch.linspace(-7, 4, heads),
        "dt_bias_H": torch.randn(heads),
    } | ({"D_H": torch.randn(heads)} if name == "ssd" else {})
    sizes = {"groups": groups, "key_channels": keys, "value_channels": values}
    leaves = [parameter.requires_grad_() for parameter in parameters.values()]
    return KINDS[name](activation=F.silu, **parameters, **sizes), leaves


def random_inputs(layer, tokens):
    gates = layer.heads * (1 if isinstance(layer, SSD) else 2)
    return torch.randn(tokens, len(layer.conv_weight_CW) + gates)


def token_by_token(layer, inputs):
    """Run one sequence from its start."""
    weight, inputs = layer.conv_weight_CW.double(), inputs.double()
    (channels, width), heads, keys = weight.shape, layer.heads, layer.groups * layer.key_channels
    padded = F.pad(inputs[:, :channels], (0, 0, width - 1, 0))
    state, outputs = torch.zeros(heads, layer.key_channels, layer.value_channels, dtype=torch.float64), []

    def by_head(part):
        return part.view(layer.groups, -1).repeat_interleave(heads // layer.groups, 0)

    for position, gates in enumerate(inputs[:, channels:]):
        mixed = F.silu((padded[position : position + width].T * weight).sum(1) + layer.conv_bias_C)
        dt = F.softplus(gates[-heads:] + layer.dt_bias_H)
        state = state * torch.exp(-layer.A_log_H.double().exp() * dt)[:, None, None]
        if isinstance(layer, SSD):
            x, B, C = mixed[: -2 * keys].view(heads, -1), by_head(mixed[-2 * keys : -keys]), by_head(mixed[-keys:])
            state = state + torch.einsum("h,hk,hv->hkv", dt, B, x)
            outputs.append(torch.einsum("hk,hkv->hv", C, state) + layer.D_H[:, None] * x)
        else:
            q, k, v = by_head(mixed[:keys]), by_head(mixed[keys : 2 * keys]), mixed[2 * keys :].view(heads, -1)
            q, k = (part / (part.square().sum(1, keepdim=True) + 1e-6).sqrt() for part in (q, k))
            error = v - torch.einsum("hk,hkv->hv", k, state)
            state = state + torch.einsum("h,hk,hv->hkv", gates[:heads].sigmoid(), k, error)
            outputs.append(torch.einsum("hk,hkv->hv", q, state) / layer.key_channels**0.5)
    return torch.stack(outputs).flatten(1)


def assert_close_to(found, wanted, tolerance=1e-5):
    """Compare tensors by their largest error, against the largest wanted entry."""
    for ours, theirs in zip(found, wanted, strict=True):
        assert (ours.double() - theirs).abs().max() <= tolerance * theirs.abs().max()
