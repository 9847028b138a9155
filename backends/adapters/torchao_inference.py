# pyright: reportMissingImports=false
"""torchao's tensor classes for inference, which `quantize_` puts in a model. Its training code is in `torchao.py`."""

from typing import Any

import torch

from ..machine.library import Library
from ..spec import Recipe, Task
from .base import FP8_DTYPES, Adapter, Call


def granularity_of(block: str) -> Any:
    from torchao.quantization import granularity

    if block in ("tensor", "row", "column"):
        return granularity.PerTensor() if block == "tensor" else granularity.PerRow(-1 if block == "row" else 0)
    rows, columns = map(int, block.split("x"))
    return granularity.PerBlock((rows, columns))


def quantize_fp8(x: torch.Tensor, element: str, block: str) -> dict[str, torch.Tensor]:
    from torchao.quantization import Float8Tensor
    from torchao.quantization.quantize_.common import KernelPreference

    dtype = getattr(torch, element)
    out = Float8Tensor.from_hp(x, dtype, granularity_of(block), kernel_preference=KernelPreference.TORCH)
    return {"codes": out.qdata, "scales": out.scale}


def quantize_int8(x: torch.Tensor, mapping: str, block: str, scales: torch.Tensor | None = None) -> dict[str, Any]:
    from torchao.quantization import Int8Tensor, MappingType

    out = Int8Tensor.from_hp(x, granularity_of(block), MappingType[mapping], scale=scales)
    return {"codes": out.qdata, "scales": out.scale, "zero_points": out.zero_point}


def quantize_int4(x: torch.Tensor, mapping: str, block: Any) -> dict[str, torch.Tensor]:
    from torchao.quantization import IntxUnpackedToInt8Tensor, MappingType

    out = IntxUnpackedToInt8Tensor.from_hp(x, block, vars(torch)["int4"], mapping_type=MappingType[mapping])
    return {"codes": out.qdata, "scales": out.scale, "zero_points": out.zero_point}


def _mapping(recipe: Recipe) -> str:
    return "ASYMMETRIC" if recipe.has_zero_points else "SYMMETRIC"


class TorchaoInference(Adapter):
    name = "torchao_inference"
    device = "any"
    library = Library("torchao", "torchao.quantization", "0.18", "pip install torchao", newest="0.18.0")
    offered = (
        "fp8:block=tensor|row|column|1x128|128x128",
        "fp8:block=row,element=e5m2|e4m3fnuz",
        "int8:rule=centered|minmax,block=tensor|row",
        "int8:block=tensor|row,scale=given",
        "int4:rule=centered|minmax,block=row|1x32|1x64|1x128",
    )
    helpers = (granularity_of,)
    dialects = {
        "fp8": {"scale-order": "b/Q", "scale-type": "input", "zero-scale": "unguarded", "element-order": "x/s"},
        "integer": {"scale-type": "input", "element-order": "x*(1/s)"},
        "integer minmax": {"range-type": "input", "zero-point": "L-round(T(m/s))"},
        "integer 8-bit": {"scale-floor": "2^-23"},
        "integer 4-bit": {"scale-floor": "input-tiny", "multiplier-type": "input", "scaled-type": "input"},
        "on cuda": {"scale-order": "b*(1/Q)"},
    }
    tried_on = "0.18.0, CPU (torch 2.13) and Hopper (torch 2.11)"
    note = "`Float8Tensor` runs its torch code, not the MSLK kernel that it prefers where that is installed."

    def call(self, task: Task) -> Call:
        recipe = task.recipe
        if recipe.family == "fp8":
            return Call(quantize_fp8, {"element": FP8_DTYPES[recipe["element"]], "block": recipe["block"]})
        if recipe.family == "int8":
            return Call(quantize_int8, {"mapping": _mapping(recipe), "block": recipe["block"]})
        return Call(quantize_int4, {"mapping": _mapping(recipe), "block": (1, task.grid.block_columns)})
