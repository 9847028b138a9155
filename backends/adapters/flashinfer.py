# pyright: reportMissingImports=false, reportAttributeAccessIssue=false
"""FlashInfer's kernels, and its MXFP8 host code. On the device, NVFP4 and MX need Blackwell, or its emulation."""

import os
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch

from ..base import needs
from ..errors import choose, parse_flag
from ..machine.hardware import ADA, missing_gpu, target
from ..machine.library import Availability, Library
from ..native.form import NativeForm
from ..reference.knobs import Dialect
from ..reference.libraries import dialect_from
from ..spec import Quantized, Recipe, Task
from .base import FP8_DTYPES, HALF, Adapter, Call

# Where an index lacks the nccl-extensions that 0.7.8 asks for, pip settles for an older release. No quantizer needs it.
_INSTALL = "pip install flashinfer-python && pip install --no-deps 'flashinfer-python>=0.7.8'"
_LIBRARY = Library("flashinfer-python", "flashinfer", "0.7.6", _INSTALL, newest="0.7.8")
_EXACT_MATH = ("FLASHINFER_DISABLE_FP4_QUANT_FAST_MATH", "TRTLLM_DISABLE_FP4_QUANT_FAST_MATH")
_MXFP8_MODULE = "mxfp8_quantization_sm100"


def quantize_groups(x: torch.Tensor, element: str, pow2: bool, backend: str) -> dict[str, torch.Tensor]:
    from flashinfer.quantization.fp8_quantization import per_token_group_quant_8bit

    codes, scales = per_token_group_quant_8bit(
        x, 128, dst_dtype=getattr(torch, element), column_major_scales=pow2, scale_ue8m0=pow2, backend=backend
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


def quantize_nvfp4(
    x: torch.Tensor, layout: str, bound: int, metric: str | None, global_scale: torch.Tensor | None = None
) -> dict[str, torch.Tensor]:
    import flashinfer

    if global_scale is None:  # The caller has to supply one. This is Transformer Engine's, guards included.
        amax = x.abs().max().float()
        scale = (torch.full_like(amax, 6 * bound) / amax).clamp(max=torch.finfo(torch.float32).max)
        global_scale = torch.where((amax == 0) | (scale == 0), 1, scale)
    codes, scales = flashinfer.fp4_quantize(
        x,
        global_scale.reshape(1),
        is_sf_swizzled_layout=layout != "linear",
        is_sf_8x4_layout=layout == "8x4",
        backend="cuda",
        nvfp4_4over6=flashinfer.NVFP44Over6Config(bound, metric) if metric else None,
    )
    return {"codes": codes, "scales": scales}


def quantize_nvfp4_rows(x: torch.Tensor, layout: str) -> dict[str, torch.Tensor]:
    import flashinfer

    swizzle = flashinfer.SfLayout[f"layout_{layout}"]
    out: Any = flashinfer.nvfp4_quantize(x, 1 / 2688, swizzle, backend="cuda", per_token_activation=True)
    codes, scales, by_row = out
    return {"codes": codes, "scales": scales, "tensor_scale": by_row}


def quantize_nvfp4_experts(
    x: torch.Tensor, counts: torch.Tensor, global_scale: torch.Tensor
) -> dict[str, torch.Tensor]:
    import flashinfer

    codes, scales = flashinfer.scaled_fp4_grouped_quantize(x, counts, global_scale)
    # It returns views with the experts last. These are the axes in the order of memory.
    return {"codes": codes.permute(2, 0, 1), "scales": scales.permute(5, 2, 4, 0, 1, 3)}


def silu_mul_nvfp4_experts(
    x: torch.Tensor, counts: torch.Tensor, global_scale: torch.Tensor
) -> dict[str, torch.Tensor]:
    from flashinfer.activation import silu_and_mul_scaled_nvfp4_experts_quantize

    codes, scales = silu_and_mul_scaled_nvfp4_experts_quantize(x, counts, global_scale)
    return {"codes": codes.permute(2, 0, 1), "scales": scales.permute(5, 2, 4, 0, 1, 3)}


def silu_mul_mxfp8_experts(x: torch.Tensor, counts: torch.Tensor) -> dict[str, torch.Tensor]:
    from flashinfer.quantization.fp8_quantization import silu_and_mul_mxfp8_experts_quantize

    codes, scales = silu_and_mul_mxfp8_experts_quantize(x, counts)
    return {"codes": codes.permute(2, 0, 1).flatten(0, 1), "scales": scales.permute(5, 2, 4, 0, 1, 3)}


def rmsnorm_fp8(
    x: torch.Tensor, weight: torch.Tensor, scales: torch.Tensor, eps: float, element: str
) -> dict[str, torch.Tensor]:
    from flashinfer.norm import rmsnorm_quant

    codes = x.new_empty(x.shape, dtype=getattr(torch, element))
    rmsnorm_quant(codes, x, weight, scales.reshape(1), eps)
    return {"codes": codes}


@cache
def _decline_unless_buildable(module: str) -> None:
    """Its wheel holds sources. A module that no other package has prebuilt is compiled at first use."""
    from flashinfer.jit import cpp_ext, env

    with suppress(RuntimeError):  # It raises if it finds no toolkit.
        if env.get_aot_path(module).exists() or Path(cpp_ext.get_cuda_path(), "bin", "nvcc").exists():
            return
    raise NotImplementedError("compiles its kernels at first use, and finds no nvcc: set CUDA_HOME to a CUDA toolkit")


class Flashinfer(Adapter):
    name = "flashinfer"
    device = "cuda"
    capability = ADA
    library = _LIBRARY
    offered = (
        "nvfp4:rule=static6|mse|mae,bound=448|256,scale=dynamic|given",
        "nvfp4:scale=row",
        "nvfp4:scale=given,experts=masked,before=none|silu-mul",
        "mxfp8:rule=rceil,experts=masked,before=silu-mul",
        "fp8:block=tensor,element=e4m3|e5m2,scale=given,before=rmsnorm",
        "mxfp4:rule=rceil",
        "mxfp8:rule=rceil",
        "fp8:pow2=false|true,element=e4m3|e5m2",
    )
    may_use_blackwell = True
    blackwell_only = ("nvfp4", "mxfp4", "mxfp8")
    dialects = {
        "nvfp4": {
            "input": "flush-subnormals",
            "block-amax": "skips-nan",
            "subnormal-steps": "flushed",
            "scale-order": "G*(b*(1/Q))",
            "element-order": "x*rcp~(s*rcp~(G))",
            "zero-scale-codes": "signed-zero",
        },
        "nvfp4 four-over-six": {
            "zero-scale-codes": "unguarded-if-b>0",
            "reconstruction": "(q*s)*rcp~(G)",
            "summation": "sequential",
        },
        "nvfp4 row-scaled": {"tensor-scale": "rcp~(A*(1/N))"},
        "nvfp4 exact-math": {
            "tensor-scale": "N/A",
            "scale-order": "b*(G*(1/Q))",
            "element-order": "x*(1/(s*(1/G)))",
            "zero-scale-codes": "saturated",
        },
        "nvfp4 four-over-six exact-math": {
            "scale-order": "(b/Q)*G",
            "zero-scale-codes": "saturated-if-b>0",
            "reconstruction": "(q*s)*(1/G)",
        },
        "mx": {"exponent-method": "bits(b*(1/Q))", "byte-0-multiplier": "0", "block-amax": "skips-nan"},
        "fp8": {"scale-order": "b/Q", "element-order": "x/s", "epsilon": "1e-10", "block-amax": "skips-nan"},
        "fp8 pow2": {"scale-floor": "1e-10"},
        "fp8 groups!=cuda": {"element-order": "x*(1/s)"},
        "fp8 rmsnorm": {"element-order": "x*(1/s)"},
        "silu-mul": {"placement": "T(silu(g)*u)"},
    }
    conditions = ("exact-math", "groups!=cuda")
    options = ("fast_math", "groups")
    variables = ("FLASHINFER_", "TRTLLM_")
    tried_on = "0.7.8, Hopper"
    note = (
        "`exact-math` holds under `fast-math=false`, or where `FLASHINFER_DISABLE_FP4_QUANT_FAST_MATH` or "
        "`TRTLLM_DISABLE_FP4_QUANT_FAST_MATH` is 1. FP8 groups run on its CUDA kernel; `groups=auto` leaves the choice "
        "to the library, as a plain call does. Of its other two kernels, that in cuTile has not been run. The shipped "
        "known differences are for the defaults."
    )

    def __init__(self, fast_math: str | None = None, groups: str = "cuda") -> None:
        self._groups = choose(groups, ("cuda", "auto", "specialized", "cutile"), "flashinfer groups")
        if fast_math is not None:
            self.switches = dict.fromkeys(_EXACT_MATH, "0" if parse_flag(fast_math, "fast-math") else "1")

    def limits(self, task: Task) -> str | None:
        if task.recipe.element.bits == 4 and task.matrix.stride(0) == 1:
            return "quantizes a column-major matrix along its other axis"
        if task.weight is not None:
            return needs(task, dtypes=HALF)
        return needs(task, columns=task.grid.block_columns, dtypes=HALF, empty=task.recipe.scheme == "fp8")

    def bare_call(self, task: Task) -> Mapping[str, Any]:
        major, minor = target() or ADA
        modules = {"fp8": "quantization", "mxfp8": _MXFP8_MODULE}
        if task.weight is None:  # The norms have kernels in the CuTe DSL too, which need no nvcc.
            _decline_unless_buildable(modules.get(task.recipe.family, f"fp4_quantization_{major}{minor}"))
        try:
            return super().bare_call(task)
        except ModuleNotFoundError as error:
            if error.name != "cuda.tile":
                raise
            raise NotImplementedError("sends this input to its cuTile kernel: pip install cuda-tile") from error

    def dialect(self, recipe: Recipe, device: str) -> Dialect:
        exact = any(self.switches.get(name, os.environ.get(name)) == "1" for name in _EXACT_MATH)
        holds = {"exact-math": exact, "groups!=cuda": self._groups != "cuda"}
        return dialect_from(self.dialects, recipe, device, filter(holds.get, self.conditions))

    def call(self, task: Task) -> Call:
        recipe = task.recipe
        layout = task.layout or "128x4"
        if task.weight is not None:
            return Call(rmsnorm_fp8, {"eps": task.eps, "element": FP8_DTYPES[recipe["element"]]})
        if recipe.transform and recipe.two_level:
            return Call(silu_mul_nvfp4_experts, {}, NativeForm("low", "128x4"))
        if recipe.transform:
            return Call(silu_mul_mxfp8_experts, {}, NativeForm(scale_layout="128x4", oversized=True))
        if recipe.family == "fp8":
            arguments = {"element": FP8_DTYPES[recipe["element"]], "pow2": recipe.pow2}
            return Call(quantize_groups, arguments | {"backend": self._groups})
        options: dict[str, Any] = {"layout": layout}
        if recipe.family == "mxfp8":
            options["alignment"] = task.alignment or 32
            return Call(quantize_mxfp8, options, NativeForm(scale_layout=layout, alignment=options["alignment"]))
        if recipe.family == "mxfp4":
            return Call(quantize_mxfp4, options, NativeForm("low", layout))
        if recipe.experts:
            return Call(quantize_nvfp4_experts, {}, NativeForm("low", "128x4"))
        if recipe["scale"] == "row":
            return Call(quantize_nvfp4_rows, options, NativeForm("low", layout))
        options |= {"bound": recipe.bound, "metric": recipe["rule"] if recipe.four_over_six else None}
        return Call(quantize_nvfp4, options, NativeForm("low", layout))


class FlashinferHost(Adapter):
    name = "flashinfer_host"
    device = "cpu"
    library = _LIBRARY
    offered = ("mxfp8:rule=rceil",)
    dialects = {"mx": {"exponent-method": "bits(b*(1/Q))", "byte-0-multiplier": "1"}}
    tried_on = "0.7.8, the CPU of a Hopper machine"

    def ruled_out(self) -> str | None:
        return self.availability().reason if missing_gpu() else super().ruled_out()

    def availability(self) -> Availability:
        reason = missing_gpu()
        return self.library.availability(reason and f"its host code is part of a CUDA module, which {reason}")

    def bare_call(self, task: Task) -> Mapping[str, Any]:
        _decline_unless_buildable(_MXFP8_MODULE)
        return super().bare_call(task)

    def limits(self, task: Task) -> str | None:
        if task.layout == "8x4":
            return "has no 8x4 layout on the host"
        return needs(task, columns=32, dtypes=(torch.float32,))

    def call(self, task: Task) -> Call:
        layout = task.layout or "128x4"
        return Call(quantize_mxfp8, {"layout": layout, "alignment": 32}, NativeForm(scale_layout=layout))

    def dequantize(self, task: Task, quantized: Quantized) -> torch.Tensor:
        import flashinfer

        _decline_unless_buildable(_MXFP8_MODULE)
        form = self.call(task).form
        native = form.write(quantized, task)
        is_swizzled = form.scale_layout == "128x4"
        values = flashinfer.mxfp8_dequantize_host(native["codes"], native["scales"].flatten(), is_swizzled)
        return values.reshape(task.x.shape)
