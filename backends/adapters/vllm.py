"""vLLM's quantizers, plain and fused."""

import torch

from ..base import needs
from ..errors import parse_flag
from ..machine.hardware import ADA, BLACKWELL, capability
from ..machine.library import Library
from ..native.form import NativeForm
from ..spec import Recipe, Task
from . import vllm_operators as calls
from .base import FP8_DTYPES, HALF, Adapter, Call


class Vllm(Adapter):
    name = "vllm"
    device = "cuda"
    capability = ADA
    library = Library("vllm", None, "0.35", "pip install --no-deps vllm", newest="0.35.0")
    offered = (
        "fp8:block=row|tensor",
        "fp8:block=1x64|1x128,pow2=false|true",
        "fp8:block=tensor|row|column|1x128|128x128,scale=given",
        "int8:rule=absmax|minmax",
        "int8:block=1x64|1x128",
        "int8:rule=absmax|minmax,block=tensor,scale=given",
        "nvfp4:scale=given,before=none|silu-mul",
        "fp8:block=tensor,scale=given,before=silu-mul|rmsnorm",
        "fp8:block=1x64|1x128,before=silu-mul|rmsnorm",
        "fp8:block=row,before=rmsnorm",
        "fp8:pow2=false|true,experts=masked,before=silu-mul",
        "int8:block=1x64|1x128,before=silu-mul|rmsnorm",
        "int8:before=rmsnorm",
    )
    never_run = ("nvfp4",)
    options = ("packed",)
    helpers = (calls.operators,)
    dialects = {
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
        "fp8 tensor": {"zero-scale": "0", "largest-multiplier": "inf"},
        "fp8 given": {"element-order": "x*(1/s)"},
        "integer": {"zero-scale": "unguarded", "largest-multiplier": "inf"},
        "integer minmax": {"range": "as-is-unguarded", "element-order": "x*(1/s)"},
        "integer groups": {"epsilon": "1e-10", "element-order": "x*(1/s)", "rounding": "truncate"},
        "integer given absmax": {"element-order": "x/s"},
        "nvfp4 silu-mul": {"placement": "T(silu(g)*u)"},
        "fp8 fused": {"epsilon": "0", "scale-floor": "1/229376"},
        "integer fused": {"epsilon": "0", "scale-floor": "2^-23", "rounding": "ties-even", "element-order": "x*(1/s)"},
        "groups silu-mul": {"element-order": "x/s"},
        "fp8 given silu-mul": {"placement": "T(T(silu(g))*u)"},
        "fp8 experts silu-mul": {
            "placement": "T(T(silu(g))*u)",
            "epsilon": "1e-10",
            "epsilon-type": "input",
            "scale-floor": "0",
            "exponent-method": "log2-in-bf16",
            "scale-type": "T(b*T(1/Q))",
            "element-order": "x*(1/s)",
            "multiplier-type": "bf16",
        },
        "fp8 experts silu-mul not-pow2": {"scaled-type": "input"},
        "rmsnorm": {"placement": "T(T(x*r)*w)"},
        "given rmsnorm": {"placement": "T(x*r*w)"},
    }
    variables = ("VLLM_",)
    tried_on = "0.35.0, Hopper"
    note = (
        "With `packed=true`, `pow2=true` runs the operator that packs UE8M0 scales for DeepGEMM. Its FP4 operators "
        "are machine code for Blackwell, which cannot be emulated, so the NVFP4 and MX dialects are from its source."
    )

    def __init__(self, packed: str = "false") -> None:
        self._packed = parse_flag(packed, "packed")

    def load(self) -> None:
        calls.operators()

    def cannot_run(self, recipe: Recipe) -> str | None:
        if recipe.two_level and (capability() or ADA)[0] < BLACKWELL[0]:
            return "needs a real Blackwell GPU for NVFP4"
        return None

    def limits(self, task: Task) -> str | None:
        recipe = task.recipe
        if recipe.transform:
            return _limits_when_fused(task)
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
        if recipe.transform:
            return _fused_call(task)
        if recipe.two_level:
            return Call(calls.quantize_nvfp4, {}, NativeForm("low", "128x4"))
        if recipe.given:
            return Call(calls.quantize_static_fp8 if recipe.family == "fp8" else calls.quantize_static_int8, {})
        if recipe.family == "int8":
            if in_groups:
                return Call(calls.quantize_int8_groups, {"size": size})
            return Call(calls.quantize_int8, {"asymmetric": recipe.has_zero_points})
        if not in_groups:
            return Call(calls.quantize_fp8, {"by_row": recipe.blocking.whole_row})
        if self._packed and recipe.pow2:
            return Call(calls.quantize_packed_groups, {"size": size}, NativeForm(scale_layout="ue8m0"))
        arguments = {"size": size, "element": FP8_DTYPES[recipe["element"]], "pow2": recipe.pow2}
        return Call(calls.quantize_fp8_groups, arguments)


def _limits_when_fused(task: Task) -> str | None:
    recipe = task.recipe
    if recipe["before"] == "rmsnorm" and (recipe.per_tensor or recipe.blocking.whole_row):
        return needs(task)
    dtypes = (torch.bfloat16,) if recipe.experts else HALF
    return needs(task, columns=8 if recipe.per_tensor else recipe.block[1], dtypes=dtypes)


def _fused_call(task: Task) -> Call:
    recipe = task.recipe
    element = {"element": FP8_DTYPES.get(recipe["element"], "int8")}
    groups = element | {"size": recipe.block[1]}
    if recipe["before"] == "rmsnorm":
        if recipe.given:
            return Call(calls.rmsnorm_static_fp8, {"eps": task.eps})
        if recipe.blocking.whole_row:
            return Call(calls.rmsnorm_rows, element | {"eps": task.eps})
        return Call(calls.rmsnorm_groups, groups | {"eps": task.eps})
    if recipe.two_level:
        return Call(calls.silu_mul_nvfp4, {}, NativeForm("low", "128x4"))
    if recipe.experts:
        return Call(calls.silu_mul_masked, {"pow2": recipe.pow2})
    if recipe.given:
        return Call(calls.silu_mul_static_fp8, {})
    return Call(calls.silu_mul_groups, groups)
