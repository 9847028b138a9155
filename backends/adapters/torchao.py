# pyright: reportMissingImports=false
"""torchao: NVFP4, MX and FP8 in plain torch, as its training uses them, and its Triton kernels."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any

import torch

from ..base import needs
from ..errors import parse_flag
from ..machine.hardware import ADA
from ..machine.library import Library, import_error
from ..native.form import NativeForm
from ..spec import Quantized, Recipe, Task
from .base import FP8_DTYPES, Adapter, Call

_ELEMENTS = FP8_DTYPES | {"e2m1": "float4_e2m1fn_x2", "e2m3": "fp6_e2m3", "e3m2": "fp6_e3m2"}
_BLOCKWISE = {"1x128": "act_quant_lhs", "128x1": "act_quant_rhs", "128x128": "weight_quant"}


def quantize_nvfp4(x: torch.Tensor, dynamic: bool, tensor_scale: torch.Tensor | None = None) -> dict[str, torch.Tensor]:
    from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize, per_tensor_amax_to_scale

    scales, codes = nvfp4_quantize(x, 16, per_tensor_amax_to_scale(x.abs().max()) if dynamic else tensor_scale)
    return {"codes": codes, "scales": scales}


def quantize_mx(x: torch.Tensor, element: str, rule: str, swizzled: bool) -> dict[str, torch.Tensor]:
    from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_mx

    layout = {"is_swizzled_scales": True} if swizzled else {}  # Older releases have another argument in its place.
    scales, codes = to_mx(x, getattr(torch, element, element), 32, ScaleCalculationMode[rule.upper()], **layout)
    return {"codes": codes, "scales": scales}


def quantize_per_tensor(x: torch.Tensor, element: str, pow2: bool) -> dict[str, torch.Tensor]:
    from torchao.float8.float8_scaling_utils import LinearMMConfig, hp_tensor_to_float8_dynamic

    out = hp_tensor_to_float8_dynamic(x, getattr(torch, element), LinearMMConfig(), round_scales_to_power_of_2=pow2)
    return {"codes": out._data, "scales": out._scale}


def quantize_axiswise(x: torch.Tensor, element: str, pow2: bool, axis: int) -> dict[str, torch.Tensor]:
    from torchao.float8.config import ScalingGranularity
    from torchao.float8.float8_scaling_utils import LinearMMConfig, hp_tensor_to_float8_dynamic

    out = hp_tensor_to_float8_dynamic(
        x,
        getattr(torch, element),
        LinearMMConfig(),
        scaling_granularity=ScalingGranularity.AXISWISE,
        axiswise_dim=axis,
        round_scales_to_power_of_2=pow2,
    )
    return {"codes": out._data, "scales": out._scale}


def quantize_mxfp8(x: torch.Tensor, entry_point: str, rule: str) -> dict[str, torch.Tensor]:
    from torchao.prototype.mx_formats import kernels

    codes, scales = getattr(kernels, entry_point)(x, 32, rule)
    return {"codes": codes, "scales": scales}


def quantize_blockwise(x: torch.Tensor, entry_point: str, element: str) -> dict[str, torch.Tensor]:
    from torchao.prototype.blockwise_fp8_training import kernels

    codes, scales = getattr(kernels, entry_point)(x, 128, dtype=getattr(torch, element))
    return {"codes": codes, "scales": scales}


def _blockwise_limits(task: Task) -> str | None:
    return needs(task, rows=task.grid.block_rows, columns=128)


class Torchao(Adapter):
    name = "torchao"
    device = "any"
    library = Library(
        "torchao", "torchao.prototype.mx_formats.nvfp4_tensor", "0.18", "pip install torchao triton", newest="0.18.0"
    )
    offered = (
        "nvfp4:scale=dynamic|given|none",
        "mxfp4:rule=floor|rceil|ceil|even",
        "mxfp6:rule=floor|rceil|ceil|even,element=e2m3|e3m2",
        "mxfp8:rule=floor|rceil|ceil|even,element=e4m3|e5m2",
        "fp8:block=1x128|128x128,element=e4m3|e5m2",
        "fp8:block=128x1",
        "fp8:block=tensor|row|column,pow2=false|true,element=e4m3|e5m2",
        "fp8:block=tensor|row|column,pow2=false|true,element=e4m3fnuz",
    )
    dialects = {
        "nvfp4": {
            "tensor-guard": "none",
            "scale-order": "(b/Q)/D",
            "element-order": "x*((1/D)/s)",
            "scale-floor": "2^-6",
            "non-finite": "arithmetic",
            "nan-code": "12",
        },
        "nvfp4 on cuda": {"tensor-scale": "N*(1/A)", "scale-order": "(b*(1/Q))/D", "nan-code": "4"},
        "mx": {"byte-0-multiplier": "2^126"},
        "mx rceil": {"exponent-method": "log2(b/Q)", "byte-0-multiplier": "1"},
        "mx rceil on cuda": {"exponent-method": "log2(b*(1/Q))"},
        "fp8": {"epsilon": "1e-12", "epsilon-type": "fp64", "exponent-method": "log2"},
        "fp8 128x1": {"epsilon-type": "input", "zero-scale": "unguarded"},
    }
    tried_on = "0.18.0, CPU (torch 2.13) and Hopper (torch 2.11)"

    def cannot_run(self, recipe: Recipe) -> str | None:
        if recipe["block"] in _BLOCKWISE and import_error("triton"):
            return "keeps its FP8 block functions in a module that needs Triton: pip install triton"
        return None

    def limits(self, task: Task) -> str | None:
        if task.recipe.scheme != "fp8":
            return needs(task, columns=task.grid.block_columns, dtypes=(torch.bfloat16, torch.float32))
        if task.recipe["block"] == "128x1" and task.grid.columns > 4096:
            return "loops over columns in Python, which takes too long beyond 4096"
        return _blockwise_limits(task) if task.recipe["block"] in _BLOCKWISE else needs(task)

    def call(self, task: Task) -> Call:
        recipe = task.recipe
        element = _ELEMENTS[task.recipe["element"]]
        packed = "low" if recipe.element.bits == 4 else None
        if recipe.scheme == "nvfp4":
            return Call(quantize_nvfp4, {"dynamic": recipe.has_amax}, NativeForm(packed))
        if recipe.scheme == "mx":
            swizzled = task.layout == "128x4"
            arguments = {"element": element, "rule": recipe["rule"], "swizzled": swizzled}
            return Call(quantize_mx, arguments, NativeForm(packed, "128x4" if swizzled else "linear"))
        if recipe.per_tensor:
            return Call(quantize_per_tensor, {"element": element, "pow2": recipe.pow2}, NativeForm(inverse=True))
        if not all(recipe.block):
            arguments = {"element": element, "pow2": recipe.pow2, "axis": -1 if recipe.blocking.whole_row else 0}
            return Call(quantize_axiswise, arguments, NativeForm(inverse=True))
        entry_point = f"torch_blockwise_scale_{_BLOCKWISE[recipe['block']]}"
        return Call(quantize_blockwise, {"entry_point": entry_point, "element": element})

    def decodes(self, recipe: Recipe) -> bool:
        return recipe.scheme != "fp8"

    def dequantize(self, task: Task, quantized: Quantized) -> torch.Tensor:
        from torchao.prototype.mx_formats import mx_tensor, nvfp4_tensor

        native = NativeForm(self.call(task).form.packed).write(quantized, task)
        codes = native["codes"]
        scales = native["scales"]
        if task.recipe.scheme == "nvfp4":
            tensor_scale = native["tensor_scale"]
            if "amax" in native:
                tensor_scale = nvfp4_tensor.per_tensor_amax_to_scale(native["amax"])
            tensor_class: Any = nvfp4_tensor.NVFP4Tensor
            values = tensor_class(codes, scales.view(torch.float8_e4m3fn), 16, torch.float32, tensor_scale).dequantize()
        else:
            name = _ELEMENTS[task.recipe["element"]]
            element: Any = getattr(torch, name, name)
            codes = codes.view(element) if task.recipe.element.bits == 8 else codes
            values = mx_tensor.to_dtype(codes, scales, element, 32, torch.float32)
        return values.reshape(task.x.shape)


class TorchaoTriton(Adapter):
    """Autotuning takes about 20 s for each width and dtype, so one launch configuration is used unless
    `autotune=true`. Configurations differ in tiling, not in arithmetic."""

    name = "torchao_triton"
    device = "cuda"
    capability = ADA
    library = Library(
        "torchao", "torchao.prototype.blockwise_fp8_training.kernels", "0.18", Torchao.library.install, newest="0.18.0"
    )
    offered = ("fp8:block=1x128|128x128|128x1", "mxfp8:rule=floor|rceil,block=1x32|32x1")
    may_use_blackwell = True
    blackwell_only = ("mxfp8",)
    options = ("autotune",)
    dialects = {
        "fp8": {"epsilon": "1e-12"},
        "mx floor": {"byte-0-multiplier": "1"},
        "mx rceil": {"exponent-method": "bits(b*(1/Q))", "byte-0-multiplier": "0"},
    }
    tried_on = "0.18.0, Hopper"
    note = (
        "It runs in one launch configuration unless `autotune=true`, which costs about 20 s per width. For MXFP8 that "
        "is the 128x128 tile. The `32x1` kernel accepts any multiple of 128 and stores without a mask, so its larger "
        "tiles, which autotuning tries too, [write out of bounds](https://github.com/pytorch/ao/pull/4627)."
    )

    def __init__(self, autotune: str = "false") -> None:
        self._autotune = parse_flag(autotune, "autotune")

    def limits(self, task: Task) -> str | None:
        if task.recipe.family == "mxfp8":
            multiples = (1, 32) if task.recipe["block"] == "1x32" else (128, 128)
            return needs(task, *multiples, dtypes=(torch.bfloat16,))
        return needs(task, columns=128) if task.recipe["block"] == "128x1" else _blockwise_limits(task)

    def call(self, task: Task) -> Call:
        if task.recipe.family == "mxfp8":
            by_column = task.recipe["block"] == "32x1"
            arguments = {"entry_point": f"triton_to_mxfp8_dim{int(by_column)}", "rule": task.recipe["rule"]}
            return Call(quantize_mxfp8, arguments, NativeForm(scale_layout="transposed" if by_column else "linear"))
        entry_point = "triton_fp8_blockwise_" + _BLOCKWISE[task.recipe["block"]]
        if task.recipe["block"] == "128x128":
            entry_point += "_rhs"
        return Call(quantize_blockwise, {"entry_point": entry_point, "element": FP8_DTYPES["e4m3"]})

    def bare_call(self, task: Task) -> Mapping[str, Any]:
        package = "mx_formats" if task.recipe.family == "mxfp8" else "blockwise_fp8_training"
        name = self.call(task).arguments["entry_point"].replace("triton_to_", "to_")
        kernel = getattr(import_module(f"torchao.prototype.{package}.kernels"), f"{name}_kernel")
        configs = kernel.configs
        if not self._autotune:
            kernel.configs = [configs[0 if task.recipe.family == "mxfp8" else len(configs) // 2]]
        try:
            return super().bare_call(task)
        finally:
            kernel.configs = configs
