"""Read from a folder's configs how its weights are quantized. Any format that can't be decoded is refused by name.

A config's list of the modules that it leaves alone is not needed, since the tensors' types say the same.
"""

from dataclasses import dataclass
from typing import Any, Literal

from megatron_rl.base.errors import InputError, brief
from megatron_rl.base.hub import file_names, read_json
from megatron_rl.base.options import convert
from megatron_rl.models.families.wrapper import config_sections

REMEDY = (
    "The formats that load are FP8, MXFP4 and compressed-tensors' symmetric INT4. Name the model in one of those, or "
    "in bf16."
)
# These keys concern activations, the KV cache, the choice of modules, or the program that wrote the folder.
_HARMLESS = {
    "quant_method", "activation_scheme", "act_per_tensor", "kv_cache_scheme", "kv_cache_quant_algo", "dequantize",
    "modules_to_not_convert", "modules_to_convert", "ignored_layers", "ignore", "exclude_modules", "producer",
    "version", "global_compression_ratio",
}  # fmt: skip


@dataclass(frozen=True)
class Quantization:
    """How a folder encodes its quantized matrices: each value is a small number, times the scale of its block."""

    encoding: Literal["FP8", "MXFP4", "INT4"]
    block: tuple[int | None, int | None] = (None, None)
    """The rows and the columns that share one scale. None stands for all of them."""


class _UnsupportedError(Exception):
    """Names the part of a quantization config that can't be decoded."""


def read_quantization(model: str, where: str = "hf_model") -> Quantization | None:
    """Say how a folder's weights are quantized, or return None if they are not. This reads no weight file."""
    configs = [
        section.get("quantization_config") for section in config_sections(read_json(model, "config.json", where))
    ]
    if "hf_quant_config.json" in file_names(model, where):  # ModelOpt's own file may be the only one that says so.
        configs.insert(0, read_json(model, "hf_quant_config.json", where).get("quantization"))
    config = next(filter(None, configs), None)
    try:
        return None if config is None else _parse(convert(dict[str, Any], config, f"{where}: quantization_config"))
    except _UnsupportedError as error:
        raise InputError(f"{where}: {model} is quantized with {error}, which can't be loaded. {REMEDY}") from None


def _parse(config: dict[str, Any]) -> Quantization:
    method = "modelopt" if "quant_algo" in config else config.get("quant_method")
    if method == "fp8":
        _expect(config, "fp8", fmt=(None, "e4m3"), scale_fmt=(None, "float", "ue8m0"), any_of="weight_block_size")
        return Quantization("FP8", _block(config.get("weight_block_size") or [None, None]))
    if method == "mxfp4":
        _expect(config, "mxfp4")
        return Quantization("MXFP4", (1, 32))
    if method == "modelopt":  # Without an algorithm, only the KV cache has scales.
        _expect(config, "ModelOpt", quant_algo=(None, "FP8"), any_of="config_groups group_size")
        return Quantization("FP8")
    if method == "compressed-tensors":
        formats, states = ("pack-quantized", "float-quantized"), ("compressed",)
        _expect(config, method, format=formats, quantization_status=states, any_of="config_groups")
        groups = convert(dict[str, dict[str, Any]], config.get("config_groups") or {}, "config_groups")
        schemes = {_compressed_scheme(group.get("weights") or {}, config["format"]) for group in groups.values()}
        if len(schemes) != 1:
            raise _UnsupportedError(f"compressed-tensors' config_groups of {len(schemes)} kinds")
        return schemes.pop()
    raise _UnsupportedError(brief(method or config))


def _compressed_scheme(weights: dict[str, Any], layout: str) -> Quantization:
    """Read the `weights` of one of compressed-tensors' config groups."""
    blocks = {
        "tensor": [None, None],
        "channel": [1, None],
        "group": [1, weights.get("group_size")],
        "block": weights.get("block_structure"),
    }
    is_packed = layout == "pack-quantized"
    _expect(
        weights,
        "compressed-tensors",
        type=("int" if is_packed else "float",),
        num_bits=(4 if is_packed else 8,),
        symmetric=(True,),
        strategy=tuple(blocks),
        actorder=(None, False, "weight", "static"),  # These leave the columns in their order.
        any_of="group_size block_structure observer observer_kwargs scale_dtype zp_dtype",
    )
    return Quantization("INT4" if is_packed else "FP8", _block(blocks[weights["strategy"]]))


def _expect(config: dict[str, Any], method: str, any_of: str = "", **allowed: tuple[object, ...]) -> None:
    """Require that each key has one of its `allowed` values, or is named in `any_of`, or is harmless, or is off."""
    for key, values in allowed.items():
        if config.get(key) not in values:
            raise _UnsupportedError(f"{method}, with {key}: {brief(config.get(key))}")
    for key, value in config.items():
        if value and key not in {*allowed, *any_of.split(), *_HARMLESS}:
            raise _UnsupportedError(f"{method}, with {key}: {brief(value)}")


def _block(sizes: object) -> tuple[int | None, int | None]:
    match sizes:
        case [int() | None as rows, int() | None as columns] if all(n is None or n > 0 for n in (rows, columns)):
            return rows, columns
    raise _UnsupportedError(f"blocks of size {brief(sizes)}")
