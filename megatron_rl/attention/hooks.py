"""Hooks that make Megatron's layers take their attention and their RoPE positions from a row's context."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import MegatronModule
from torch import Tensor

from megatron_rl.attention.context import ContextParams
from megatron_rl.attention.kernels import AttentionOptions
from megatron_rl.attention.modules import core_attention_of, decoder_layers
from megatron_rl.attention.recurrent.hooks import install_recurrent_hooks


def install_attention_hooks(chunk: MegatronModule) -> None:
    """Make each layer of an unwrapped chunk attend through the row's context, whenever a row carries one.

    Any other row goes to the layer's own attention. A second call changes nothing.
    """
    install_recurrent_hooks(chunk)
    for layer in decoder_layers(chunk):
        attention = core_attention_of(layer)
        if attention is None:
            continue
        is_installed = getattr(vars(attention).get("forward"), "func", None) is _attend
        if is_installed:
            continue
        attention.forward = functools.partial(_attend, attention.forward, layer)
        if getattr(layer.self_attention, "rotary_pos_emb", None) is not None:
            _LayerRopeHook(layer.self_attention)


def _attend(
    original_forward: Callable[..., Tensor],
    layer: MegatronModule,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *args: object,
    **kwargs: object,
) -> Tensor:
    """Stand in for the `forward` of a layer's `core_attention`."""
    params = kwargs.get("packed_seq_params")
    if not isinstance(params, ContextParams) or params.context is None:
        return original_forward(query, key, value, *args, **kwargs)
    query, key, value = (part.reshape(len(part), *part.shape[-2:]) for part in (query, key, value))
    scale = getattr(layer.self_attention, "softmax_scale", layer.config.softmax_scale)
    sinks_H = getattr(layer.self_attention.core_attention, "softmax_offset", None)
    options = AttentionOptions.of(layer.config, layer.layer_number, scale, sinks_H)
    number = getattr(layer.self_attention, "kv_layer_number", layer.layer_number)  # It may reuse an earlier one's keys.
    return params.context.attend(query, key, value, number, options).flatten(1)[:, None]


class _LayerRopeHook:
    """Gives the context's positions to an attention module that has a RoPE table of its own.

    The positions come from the module's arguments, so that a recomputed layer finds them too.
    """

    def __init__(self, attention: MegatronModule) -> None:
        self._params: object = None
        self._original_forward = attention.rotary_pos_emb.forward
        attention.rotary_pos_emb.forward = self._angles
        attention.register_forward_pre_hook(self._remember_params, with_kwargs=True)

    def _remember_params(self, attention: MegatronModule, args: object, kwargs: dict[str, object]) -> None:
        self._params = kwargs.get("packed_seq_params")

    def _angles(self, *args: object, **kwargs: object) -> Tensor | tuple[Tensor, float]:
        if not isinstance(self._params, ContextParams) or self._params.context is None:
            return self._original_forward(*args, **kwargs)
        table = self._original_forward(self._params.max_seqlen_q, packed_seq=True)
        position_S = self._params.context.position_S
        if isinstance(table, tuple):  # YaRN's table comes with its scale.
            return table[0][position_S, 0], table[1]
        return table[position_S, 0]


@contextmanager
def explicit_positions(chunk: MegatronModule, params: PackedSeqParams | None) -> Iterator[None]:
    """Give an unwrapped chunk's RoPE the positions of the row's context, if the row carries one.

    Megatron would count them from the start of the row, or of a packed sequence.
    """
    if not isinstance(params, ContextParams) or params.context is None or not hasattr(chunk, "rotary_pos_emb"):
        yield
        return
    table = chunk.rotary_pos_emb(params.max_seqlen_q, packed_seq=True)
    if isinstance(table, tuple):  # YaRN's table comes with its scale.
        table = table[0]
    angles = table[params.context.position_S]

    def with_angles(module: MegatronModule, args: tuple, kwargs: dict[str, object]) -> tuple[tuple, dict[str, object]]:
        return args, kwargs | {"rotary_pos_emb": angles}

    with chunk.decoder.register_forward_pre_hook(with_angles, with_kwargs=True):
        yield
