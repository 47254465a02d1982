"""Reads `hybrid_layer_pattern`, such as "M*-|M*E": one symbol for each layer, and | between pipeline stages."""

from megatron_rl.base.errors import InputError, require
from megatron_rl.models.mixers import MIXERS

DENSE, EXPERTS, STAGE_END = "-", "E", "|"

_UNSUPPORTED = {
    "K": "Kimi delta attention",
    "D": "DeepSeek's sparse attention",
    "C": "DeepSeek-V4's compressed sparse attention",
    "H": "DeepSeek-V4's heavily compressed attention",
    "W": "DeepSeek-V4's window attention",
}


def layer_symbols(pattern: str) -> str:
    """Return the pattern without its stages and MTP layers. Refuse a symbol that can't be built here."""
    supported = {kind.symbol: kind.name for kind in MIXERS if kind.symbol} | {DENSE: "MLP", EXPERTS: "experts"}
    symbols = "".join(_stages(pattern))
    require(symbols, "hybrid_layer_pattern: it has no layers. Give a symbol for each, as in 'M*-|M*E'.")
    for symbol in symbols:
        if symbol not in supported:
            meaning = (
                f"{_UNSUPPORTED[symbol]}, which is not supported" if symbol in _UNSUPPORTED else "no kind of layer"
            )
            choices = ", ".join(f"{known} ({name})" for known, name in supported.items())
            raise InputError(f"hybrid_layer_pattern: '{symbol}' is {meaning}. Use {choices}.")
    require(
        not {"*", "+"} <= set(symbols),
        "hybrid_layer_pattern: Megatron builds no model with both '*' and '+' layers. Keep one kind of attention.",
    )
    return symbols


def stage_sizes(pattern: str) -> list[int]:
    """Count the layers on each stage that the pattern marks."""
    return [len(stage) for stage in _stages(pattern)]


def _stages(pattern: str) -> list[str]:
    """Split a pattern into its stages. MTP layers follow a /: their weights are passed through, and never built."""
    return pattern.partition("/")[0].split(STAGE_END)


def with_stages(symbols: str, split: list[int]) -> str:
    """Mark stages of `split` layers each in a pattern that has none."""
    stages, start = [], 0
    for size in split:
        stages.append(symbols[start : start + size])
        start += size
    return STAGE_END.join(stages)
