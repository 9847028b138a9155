# pyright: reportMissingImports=false
"""NVIDIA's Model Optimizer: the tensor classes with which it packs weights."""

from typing import Any

import torch

from ..base import needs
from ..machine.library import Library
from ..native.form import NativeForm
from ..spec import Task
from .base import Adapter, Call


def quantize_nvfp4(x: torch.Tensor, tensor_scale: torch.Tensor | None = None) -> dict[str, torch.Tensor]:
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    out: Any = NVFP4QTensor.quantize(x, 16, weights_scaling_factor_2=tensor_scale)
    return {"codes": out[0]._quantized_data, "scales": out[1], "tensor_scale": out[2]}


def quantize(x: torch.Tensor, kind: str, **options: Any) -> dict[str, torch.Tensor]:
    from modelopt.torch.quantization import qtensor

    out, scales = getattr(qtensor, kind).quantize(x, **options)
    return {"codes": out._quantized_data, "scales": scales}


class Modelopt(Adapter):
    name = "modelopt"
    device = "cpu"
    library = Library(
        "nvidia-modelopt", "modelopt.torch.quantization.qtensor", "0.49", "pip install nvidia-modelopt", newest="0.49.0"
    )
    offered = (
        "nvfp4:scale=dynamic|given",
        "mxfp4:rule=rceil",
        "mxfp8:rule=rceil",
        "fp8:block=tensor|row|128x128",
        "int8:block=tensor|row",
    )
    dialects = {
        "nvfp4": {
            "tensor-guard": "none",
            "scale-order": "b/(Q*D)",
            "element-order": "x/(s*D)",
            "scale-floor": "2^-9",
            "zero-scale": "1-if-t=0",
            "negative-zero": "dropped-if-exact",
        },
        "mx rceil": {"exponent-method": "log2(b/Q)"},
        "mx 4-bit": {"rounding": "ties-toward-zero", "negative-zero": "set-if-exact"},
        "fp8": {
            "scale-order": "b/Q",
            "scale-type": "input",
            "zero-scale": "unguarded",
            "element-order": "x/s",
            "scaled-type": "input",
        },
        "fp8 old-cast": {"overflow": "carry"},
        "integer": {"zero-scale": "0", "element-order": "x/s"},
    }
    tried_on = "0.49.0, CPU (torch 2.13 and 2.11)"

    def limits(self, task: Task) -> str | None:
        return needs(task, columns=task.recipe.block[1] if task.recipe.scale_format else 1)

    def call(self, task: Task) -> Call:
        recipe = task.recipe
        form = NativeForm("low" if recipe.element.bits == 4 else None)
        if recipe.two_level:
            return Call(quantize_nvfp4, {}, form)
        arguments: dict[str, Any] = {"kind": f"{recipe.family.upper()}QTensor"}
        if recipe.family == "mxfp4":
            arguments["block_size"] = 32
        elif recipe.blocking.whole_row:
            arguments["axis"] = 0
        elif recipe["block"] == "128x128":
            arguments["block_sizes"] = {-1: 128, -2: 128}
        return Call(quantize, arguments, form)
