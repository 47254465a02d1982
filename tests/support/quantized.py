"""Quantized folders in the published formats, each with the folder that the library's own decoder makes of it."""

import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from compressed_tensors.compressors import FloatQuantizationCompressor, PackedQuantizationCompressor
from compressed_tensors.quantization import QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from support import published

LINEAR = r".*(_proj|_proj_with_mqa)(\.weight)?"


# Each function takes a weight's name and values, and returns its stored tensors and the values that those stand for.
def by_transformers(block, scale_fmt="float", also=()):
    quantizer = SimpleNamespace(quantization_config=SimpleNamespace(weight_block_size=block, scale_fmt=scale_fmt))

    def encode(name, weight):
        stored = Fp8Quantize(quantizer).convert({name: weight})
        values, scales = stored.values()
        decoded = Fp8Dequantize(quantizer)._dequantize_one(values, scales, torch.float32)
        if block is None:
            stored[f"{name}_scale_inv"] = scales.reshape(())
        return stored | {name.replace("weight", end): torch.tensor(0.1) for end in also}, decoded

    return encode


def by_compressed_tensors(weights, scale_name="weight_scale", scale_dtype=torch.float32, also=()):
    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    compressor = PackedQuantizationCompressor if weights["type"] == "int" else FloatQuantizationCompressor

    def encode(name, weight):
        sizes = {"tensor": weight.shape, "channel": (1, weight.shape[1]), "group": (1, weights.get("group_size"))}
        block = tuple(weights.get("block_structure") or sizes[weights["strategy"]])
        largest = F.max_pool2d(weight.abs()[None], block, ceil_mode=True)[0]
        scales = calculate_qparams(-largest, largest, scheme.weights)[0].to(scale_dtype)
        scales = scales.reshape(()) if weights["strategy"] == "tensor" else scales
        stored = compressor.compress({"weight": weight, "weight_scale": scales}, scheme)
        decoded = compressor.decompress(stored | {"weight_scale": scales.float()}, scheme)["weight"]
        stored = {key.replace("weight_scale", scale_name): one for key, one in stored.items()}
        stored |= {end: torch.tensor(0.1) for end in also}
        return {name.removesuffix("weight") + key: one for key, one in stored.items()}, decoded

    return encode


def as_mxfp4(name, weight):
    """transformers' quantizer needs kernels from the hub. Any bytes are valid values, so random ones serve."""
    experts, columns, rows = weight.shape
    blocks = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
    scales = torch.randint(119, 124, blocks.shape[:-1], dtype=torch.uint8)
    decoded = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, decoded


def quantize(source, folder, encode, config, pattern=LINEAR, files=()):
    """Write a quantized copy of `source`, and replace the weights of `source` with what that copy decodes to."""
    shutil.copytree(source, folder)
    plain, stored = published.tensors_in(source), {}
    for name, tensor in plain.items():
        parts, plain[name] = encode(name, tensor) if re.fullmatch(pattern, name) else ({name: tensor.clone()}, tensor)
        stored |= parts
    published.rewrite(folder, stored)
    published.rewrite(source, {name: tensor.clone() for name, tensor in plain.items()})
    for name, values in {"config.json": config, **dict(files)}.items():
        Path(folder, name).write_text(json.dumps(values))
    return str(folder)
