# pyright: reportMissingImports=false, reportAttributeAccessIssue=false
"""FlashInfer's kernels, and its MXFP8 host code. On the device, NVFP4 and MX need Blackwell, or its emulation."""

import os
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch

from ..machine.hardware import ADA, BLACKWELL, missing_gpu, target
from ..machine.library import Library
from ..native.form import NativeForm
from ..protocol import Availability, Quantized, Task
from ..reference.dialects import Dialect
from ..reference.libraries import library_dialect
from ..spec.formats import E4M3
from ..spec.recipes import Recipe
from .base import FP8_DTYPES, HALF, Adapter, Call, needs

# Where an index lacks the nccl-extensions that 0.7.8 asks for, pip settles for an older release. No quantizer needs it.
_INSTALL = "pip install flashinfer-python && pip install --no-deps 'flashinfer-python>=0.7.8'"
_LIBRARY = Library("flashinfer-python", "flashinfer", "0.7.8", _INSTALL)
_MXFP8_MODULE = "mxfp8_quantization_sm100"


def quantize_groups(x: torch.Tensor, element: str, pow2: bool) -> dict[str, torch.Tensor]:
    from flashinfer.quantization.fp8_quantization import per_token_group_quant_8bit

    codes, scales = per_token_group_quant_8bit(
        x, 128, dst_dtype=getattr(torch, element), column_major_scales=pow2, scale_ue8m0=pow2, backend="cuda"
    )
    return {"codes": codes, "scales": scales}


def quantize_mxfp8(x: torch.Tensor, layout: str, alignment: int) -> dict[str, torch.Tensor]:
    import flashinfer

    swizzle = flashinfer.SfLayout[f"layout_{layout}"]
    codes, scales = flashinfer.mxfp8_quantize(x, alignment=alignment, sf_swizzle_layout=swizzle)
    return {"codes": codes, "scales": scales}


def quantize_mxfp4(x: torch.Tensor, layout: str) -> dict[str, torch.Tensor]:
    import flashinfer

    codes, scales = flashinfer.mxfp4_quantize(x, backend="cuda", sfLayout=flashinfer.SfLayout[f"layout_{layout}"])
    return {"codes": codes, "scales": scales}


def quantize_nvfp4(x: torch.Tensor, layout: str, bound: int, metric: str | None) -> dict[str, torch.Tensor]:
    import flashinfer

    # The caller supplies the tensor's scale. This is Transformer Engine's, guards included.
    amax = x.abs().max().float()
    scale = (torch.full_like(amax, 6 * bound) / amax).clamp(max=torch.finfo(torch.float32).max)
    codes, scales = flashinfer.fp4_quantize(
        x,
        torch.where((amax == 0) | (scale == 0), 1, scale).reshape(1),
        is_sf_swizzled_layout=layout != "linear",
        is_sf_8x4_layout=layout == "8x4",
        backend="cuda",
        nvfp4_4over6=flashinfer.NVFP44Over6Config(bound, metric) if metric else None,
    )
    return {"codes": codes, "scales": scales}


def _is_mxfp8(recipe: Recipe) -> bool:
    return recipe.family == "mxfp8" and recipe["rule"] == "rceil" and recipe.element is E4M3


@cache
def _decline_unless_buildable(module: str) -> None:
    """Its wheel holds sources. A module that no other package has prebuilt is compiled at first use."""
    from flashinfer.jit import cpp_ext, env

    with suppress(RuntimeError):  # It raises if it finds no toolkit.
        if env.get_aot_path(module).exists() or Path(cpp_ext.get_cuda_path(), "bin", "nvcc").exists():
            return
    raise NotImplementedError("compiles its kernels at first use, and finds no nvcc: set CUDA_HOME to a CUDA toolkit")


class Flashinfer(Adapter):
    name, device, capability, library = "flashinfer", "cuda", ADA, _LIBRARY

    def offers(self, recipe: Recipe) -> bool:
        if recipe.family == "nvfp4":
            return recipe["block"] == "1x16" and recipe["rule"] in ("static6", "mse", "mae")
        if recipe.family == "mxfp4":
            return recipe["rule"] == "rceil"
        return _is_mxfp8(recipe) or (recipe.family == "fp8" and recipe["block"] == "1x128")

    def limits(self, task: Task) -> str | None:
        if task.recipe.scheme != "fp8" and (reason := missing_gpu(BLACKWELL)):
            return reason
        if task.recipe.element.bits == 4 and task.matrix.stride(0) == 1:
            return "quantizes a column-major matrix along its other axis"
        return needs(task, columns=task.grid.block_columns, dtypes=HALF, empty=task.recipe.scheme == "fp8")

    def native(self, task: Task) -> Mapping[str, Any]:
        major, minor = target() or ADA
        modules = {"fp8": "quantization", "mxfp8": _MXFP8_MODULE}
        _decline_unless_buildable(modules.get(task.recipe.family, f"fp4_quantization_{major}{minor}"))
        return super().native(task)

    def dialect(self, recipe: Recipe, device: str) -> Dialect:
        exact = any(
            os.environ.get(f"{prefix}_DISABLE_FP4_QUANT_FAST_MATH") == "1" for prefix in ("FLASHINFER", "TRTLLM")
        )
        return library_dialect(self.name, recipe, device, ["exact-math"] if exact else [])

    def call(self, task: Task) -> Call:
        recipe, layout = task.recipe, task.layout or "128x4"
        if recipe.family == "fp8":
            return Call(quantize_groups, {"element": FP8_DTYPES[recipe["element"]], "pow2": recipe.pow2}, NativeForm())
        options: dict[str, Any] = {"layout": layout}
        if recipe.family == "mxfp8":
            options["alignment"] = task.alignment or 32
            return Call(quantize_mxfp8, options, NativeForm(scales=layout, alignment=options["alignment"]))
        if recipe.family == "mxfp4":
            return Call(quantize_mxfp4, options, NativeForm("low", layout))
        options |= {"bound": int(recipe["bound"]), "metric": recipe["rule"] if recipe.four_over_six else None}
        return Call(quantize_nvfp4, options, NativeForm("low", layout))


class FlashinferHost(Adapter):
    name, device, library = "flashinfer_host", "cpu", _LIBRARY

    def availability(self) -> Availability:
        reason = missing_gpu()
        return self.library.availability(reason and f"its host code is part of a CUDA module, which {reason}")

    def native(self, task: Task) -> Mapping[str, Any]:
        _decline_unless_buildable(_MXFP8_MODULE)
        return super().native(task)

    def offers(self, recipe: Recipe) -> bool:
        return _is_mxfp8(recipe)

    def limits(self, task: Task) -> str | None:
        if task.layout == "8x4":
            return "has no 8x4 layout on the host"
        return needs(task, columns=32, dtypes=(torch.float32,))

    def call(self, task: Task) -> Call:
        layout = task.layout or "128x4"
        return Call(quantize_mxfp8, {"layout": layout, "alignment": 32}, NativeForm(scales=layout))

    def dequantize(self, task: Task, quantized: Quantized) -> torch.Tensor:
        import flashinfer

        _decline_unless_buildable(_MXFP8_MODULE)
        form = self.call(task).form
        native = form.write(quantized, task)
        values = flashinfer.mxfp8_dequantize_host(native["codes"], native["scales"].flatten(), form.scales == "128x4")
        return values.reshape(task.x.shape)
