# pyright: reportMissingImports=false
"""compressed-tensors, as llm-compressor drives it: a min-max observer, and then the checkpoint's compressor."""

from typing import Any

import torch

from ..machine.library import Library
from ..native.form import NativeForm
from ..spec import Recipe, Task
from .base import Adapter, Call

# By family: the preset that its settings start from, and the checkpoint format.
_FORMATS = {
    "nvfp4": ("NVFP4A16", "nvfp4-pack-quantized"),
    "mxfp4": ("MXFP4A16", "mxfp4-pack-quantized"),
    "mxfp8": ("MXFP8A16", "mxfp8-quantized"),
    "fp8": ("FP8", "float-quantized"),
    "int8": ("W8A8", "int-quantized"),
    "int4": ("W4A16", "pack-quantized"),
}


def quantize(
    x: torch.Tensor,
    preset: str,
    format: str,
    settings: dict[str, Any],
    block: tuple[int, int],
    global_scale: torch.Tensor | None = None,
) -> dict[str, Any]:
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    usual: Any = preset_name_to_scheme(preset, ["Linear"]).weights
    weights = type(usual)(**usual.model_dump() | settings)
    state = {"weight": x}
    if preset == "NVFP4A16":
        state["weight_global_scale"] = (
            generate_gparam(*x.aminmax()) if global_scale is None else global_scale.reshape(1)
        )
    tiles = x.reshape(len(x) // block[0], block[0], -1, block[1])
    scales, state["weight_zero_point"] = calculate_qparams(
        tiles.amin((1, 3)), tiles.amax((1, 3)), weights, state.get("weight_global_scale")
    )
    state["weight_scale"] = scales.to(x.dtype)  # The module's parameter has the weight's dtype.
    compressor: Any = BaseCompressor.get_value_from_registry(format)
    saved = compressor.compress(state, QuantizationScheme(targets=["Linear"], weights=weights))
    return {
        "codes": saved.get("weight_packed", saved.get("weight")),
        "scales": saved["weight_scale"],
        "zero_points": saved.get("weight_zero_point"),
        "global_scale": saved.get("weight_global_scale"),
    }


def _settings(recipe: Recipe) -> dict[str, Any]:
    if recipe.scale_format:
        return {}
    rows, columns = recipe.block
    settings = {"symmetric": not recipe.has_zero_points, "group_size": None, "block_structure": None}
    if recipe.per_tensor or recipe.blocking.whole_row:
        return settings | {"strategy": "tensor" if recipe.per_tensor else "channel"}
    if rows == 1:
        return settings | {"strategy": "group", "group_size": columns}
    return settings | {"strategy": "block", "block_structure": [rows, columns]}


class CompressedTensors(Adapter):
    name = "compressed_tensors"
    device = "cpu"
    library = Library(
        "compressed-tensors",
        "compressed_tensors.compressors",
        "0.20.1",
        "pip install compressed-tensors",
        newest="0.21.0",
    )
    offered = (
        "nvfp4:scale=dynamic|given",
        "mxfp4:rule=even",
        "mxfp8:rule=even",
        "fp8:block=tensor|row|128x128",
        "int8:rule=centered|minmax,block=row|1x128",
        "int4:rule=centered|minmax,block=row|1x32|1x64|1x128",
    )
    dialects = {
        "nvfp4": {
            "tensor-scale": "T(N*T(1/A))",
            "tensor-guard": "1-if-overflow",
            "scale-type": "T(b/Q)",
            "element-order": "x/(s/G)",
            "zero-scale": "0.125",
            "negative-zero": "dropped-if-exact",
        },
        "mx": {
            "even-threshold": "1.75",
            "zero-scale": "1-if-fp16-subnormal",
            "scaled-type": "input",
            "negative-zero": "dropped-if-exact",
        },
        "fp8": {
            "scale-order": "b/Q",
            "scale-type": "input",
            "zero-scale": "input-epsilon",
            "element-order": "x/s",
            "scaled-type": "input",
            "negative-zero": "dropped-if-exact",
        },
        "integer": {
            "scale-type": "input",
            "zero-scale": "input-epsilon",
            "element-order": "x/s",
            "scaled-type": "input",
        },
        "integer minmax": {"range-type": "input", "zero-point": "round(T(L-T(m/s)))", "shift": "before-rounding"},
    }
    tried_on = "0.21.0, CPU (torch 2.13 and 2.11)"
    note = "It computes in the weight's dtype, so in 16 bits it rounds twice."

    def call(self, task: Task) -> Call:
        recipe = task.recipe
        grid = task.grid
        preset, format = _FORMATS[recipe.family]
        block = (grid.rows, grid.columns) if recipe.per_tensor else (grid.block_rows, grid.block_columns)
        arguments = {"preset": preset, "format": format, "settings": _settings(recipe), "block": block}
        if recipe.family == "int4":
            return Call(quantize, arguments, NativeForm("int32", unsigned=True))
        return Call(quantize, arguments, NativeForm("low" if recipe.element.bits == 4 else None))
