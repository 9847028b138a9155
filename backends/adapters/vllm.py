# pyright: reportAttributeAccessIssue=false, reportCallIssue=false
"""vLLM's compiled operators. They load alone, so none of its Python is imported.

Each function allocates its outputs as vLLM's own wrapper of that operator does.
"""

from typing import Any, ClassVar

import torch

from ..base import needs
from ..errors import one_line, parse_flag
from ..machine.hardware import ADA, BLACKWELL, capability
from ..machine.library import Availability, Library
from ..native.form import NativeForm
from ..reference.libraries import DialectTable
from ..spec.recipes import Recipe
from ..spec.task import Task
from .base import FP8_DTYPES, HALF, Adapter, Call


def operators() -> Any:
    import importlib.util

    if not hasattr(torch.ops._C, "dynamic_scaled_int8_quant"):
        package: Any = importlib.util.find_spec("vllm")
        torch.ops.load_library(f"{package.submodule_search_locations[0]}/_C_stable_libtorch.abi3.so")
    return torch.ops._C


def quantize_fp8(x: torch.Tensor, by_row: bool) -> dict[str, torch.Tensor]:
    codes = x.new_empty(x.shape, dtype=torch.float8_e4m3fn)
    scales = x.new_empty((len(x), 1) if by_row else 1, dtype=torch.float32)
    if by_row:
        operators().dynamic_per_token_scaled_fp8_quant(codes, x, scales, None)
    else:
        operators().dynamic_scaled_fp8_quant(codes, x, scales)
    return {"codes": codes, "scales": scales}


def quantize_static_fp8(x: torch.Tensor, scales: torch.Tensor) -> dict[str, torch.Tensor]:
    codes = x.new_empty(x.shape, dtype=torch.float8_e4m3fn)
    operators().static_scaled_fp8_quant(codes, x, scales, None)
    return {"codes": codes}


def quantize_fp8_groups(x: torch.Tensor, size: int, element: str, pow2: bool) -> dict[str, torch.Tensor]:
    codes = x.new_empty(x.shape, dtype=getattr(torch, element))
    scales = x.new_empty((len(x), x.shape[1] // size), dtype=torch.float32)
    largest = torch.finfo(codes.dtype).max
    operators().per_token_group_fp8_quant(x, codes, scales, size, 1e-10, -largest, largest, pow2, False, False)
    return {"codes": codes, "scales": scales}


def quantize_packed_groups(x: torch.Tensor, size: int) -> dict[str, torch.Tensor]:
    codes = x.new_empty(x.shape, dtype=torch.float8_e4m3fn)
    shape = (len(x), -(-x.shape[1] // (4 * size)))
    scales = x.new_empty_strided(shape, (1, -(-len(x) // 4) * 4), dtype=torch.int32)
    operators().per_token_group_fp8_quant_packed(x, codes, scales, size, 1e-10, -448.0, 448.0)
    return {"codes": codes, "scales": scales}


def quantize_int8(x: torch.Tensor, asymmetric: bool) -> dict[str, Any]:
    codes = x.new_empty(x.shape, dtype=torch.int8)
    scales = x.new_empty((len(x), 1), dtype=torch.float32)
    zero_points = torch.empty_like(scales, dtype=torch.int32) if asymmetric else None
    operators().dynamic_scaled_int8_quant(codes, x.contiguous(), scales, zero_points)
    return {"codes": codes, "scales": scales, "zero_points": zero_points}


def quantize_static_int8(
    x: torch.Tensor, scales: torch.Tensor, zero_points: torch.Tensor | None = None
) -> dict[str, torch.Tensor]:
    codes = x.new_empty(x.shape, dtype=torch.int8)
    operators().static_scaled_int8_quant(codes, x, scales, None if zero_points is None else zero_points.int())
    return {"codes": codes}


def quantize_int8_groups(x: torch.Tensor, size: int) -> dict[str, torch.Tensor]:
    codes = x.new_empty(x.shape, dtype=torch.int8)
    scales = x.new_empty((len(x), x.shape[1] // size), dtype=torch.float32)
    operators().per_token_group_quant_int8(x, codes, scales, size, 1e-10, -128.0, 127.0)
    return {"codes": codes, "scales": scales}


def quantize_nvfp4(x: torch.Tensor, global_scale: torch.Tensor) -> dict[str, torch.Tensor]:
    codes, scales = operators().scaled_fp4_quant(x, global_scale, True)
    return {"codes": codes, "scales": scales}


class Vllm(Adapter):
    name = "vllm"
    device = "cuda"
    capability = ADA
    library = Library("vllm", None, "0.35", "pip install --no-deps vllm")
    offered = (
        "fp8:block=row|tensor",
        "fp8:block=1x64|1x128,pow2=false|true",
        "fp8:block=tensor|row|column|1x128|128x128,scale=given",
        "int8:rule=absmax|minmax",
        "int8:block=1x64|1x128",
        "int8:rule=absmax|minmax,block=tensor,scale=given",
        "nvfp4:scale=given",
    )
    never_run = ("nvfp4",)
    options = ("packed",)
    helpers = (operators,)
    dialects: ClassVar[DialectTable] = {
        "nvfp4": {
            "scale-order": "G*(b*(1/Q))",
            "element-order": "x*rcp~(s*rcp~(G))",
            "zero-scale-codes": "signed-zero",
        },
        "mx": {"byte-0-multiplier": "0"},
        "fp8": {"scale-order": "b/Q", "element-order": "x*(1/s)"},
        "fp8 groups": {"epsilon": "1e-10"},
        "fp8 pow2": {"scale-floor": "1e-10", "exponent-method": "log2"},
        "fp8 row": {"scale-floor": "1/229376", "element-order": "x/s"},
        "fp8 tensor": {"zero-scale": "0"},
        "fp8 given": {"element-order": "x*(1/s)"},
        "integer": {"zero-scale": "unguarded", "largest-multiplier": "inf"},
        "integer minmax": {"range": "as-is-unguarded", "element-order": "x*(1/s)"},
        "integer groups": {"epsilon": "1e-10", "element-order": "x*(1/s)", "rounding": "truncate"},
        "integer given absmax": {"element-order": "x/s"},
    }
    variables = ("VLLM_",)
    tried_on = "0.35.0, Hopper"
    note = (
        "With `packed=true`, `pow2=true` runs the operator that packs UE8M0 scales for DeepGEMM. Its FP4 operators "
        "are machine code for Blackwell, which cannot be emulated, so the NVFP4 and MX dialects are from its source."
    )

    def __init__(self, packed: str = "false") -> None:
        self._packed = parse_flag(packed, "packed")

    def availability(self) -> Availability:
        found = super().availability()
        try:
            if found.reason is None:
                operators()
        except Exception as error:
            reason = f"vllm {found.version} has operators that do not load: {one_line(error)}"
            return Availability(found.version, reason, self.library.install)
        return found

    def cannot_run(self, recipe: Recipe) -> str | None:
        if recipe.two_level and (capability() or ADA) < BLACKWELL:
            return "needs a real Blackwell GPU for NVFP4"
        return None

    def limits(self, task: Task) -> str | None:
        recipe = task.recipe
        if recipe.two_level or (self._packed and recipe.pow2):
            return needs(task, columns=recipe.block[1], dtypes=HALF)
        if recipe.per_tensor or not all(recipe.block):
            return needs(task)
        if not recipe.given and not task.x.is_contiguous():
            return "sends a strided tensor to a Triton kernel, which is part of its Python"
        return needs(task, *recipe.block)

    def call(self, task: Task) -> Call:
        recipe = task.recipe
        size = recipe.block[1]
        in_groups = not recipe.per_tensor and not recipe.blocking.whole_row
        if recipe.two_level:
            return Call(quantize_nvfp4, {}, NativeForm("low", "128x4"))
        if recipe.given:
            return Call(quantize_static_fp8 if recipe.family == "fp8" else quantize_static_int8, {}, NativeForm())
        if recipe.family == "int8":
            if in_groups:
                return Call(quantize_int8_groups, {"size": size}, NativeForm())
            return Call(quantize_int8, {"asymmetric": recipe.has_zero_points}, NativeForm())
        if not in_groups:
            return Call(quantize_fp8, {"by_row": recipe.blocking.whole_row}, NativeForm())
        if self._packed and recipe.pow2:
            return Call(quantize_packed_groups, {"size": size}, NativeForm(scale_layout="ue8m0"))
        arguments = {"size": size, "element": FP8_DTYPES[recipe["element"]], "pow2": recipe.pow2}
        return Call(quantize_fp8_groups, arguments, NativeForm())
