# pyright: reportMissingImports=false
"""bitsandbytes: blockwise 8-bit and 4-bit codebooks with its own maps, and LLM.int8(), on the GPU and the CPU."""

from functools import cache
from typing import Any

import torch

from ..base import needs
from ..machine.library import Library
from ..native.form import NativeForm
from ..spec import Quantized, Recipe, Task
from .base import Adapter, Call

_EIGHT_BIT = "codebook:map=dynamic|dynamic-unsigned|fp8-e1m6|fp8-e2m5|fp8-e3m4|fp8-e4m3|fp8-e5m2|fp8-e6m1"
_FOUR_BIT_RECIPES = "codebook:map=nf4|fp4,block=32|64|128|256|512|1024|2048|4096,nested=false|true"


def quantize(x: torch.Tensor, code: torch.Tensor | str, block: int, nested: bool) -> dict[str, Any]:
    from bitsandbytes import functional

    if isinstance(code, str):
        codes, state = functional.quantize_4bit(x, blocksize=block, quant_type=code, compress_statistics=nested)
    else:
        codes, state = functional.quantize_blockwise(x, code, blocksize=block, nested=nested)
    if state.state2 is None:
        return {"codes": codes, "scales": state.absmax}
    return {"codes": codes, "scale_codes": state.absmax, "scale_scales": state.state2.absmax, "offset": state.offset}


def quantize_int8(x: torch.Tensor) -> dict[str, torch.Tensor]:
    from bitsandbytes import functional

    codes, amaxes, _ = functional.int8_vectorwise_quant(x)
    return {"codes": codes, "scales": amaxes}


@cache
def library_map(name: str, device: torch.device) -> torch.Tensor:
    """Kept for good: the CPU kernel caches a table by the map's address, which a freed map would pass on."""
    from bitsandbytes import functional

    if name in ("nf4", "fp4"):
        return functional.get_4bit_type(name, device)
    if name.startswith("dynamic"):
        return functional.create_dynamic_map(signed=name == "dynamic").to(device)
    return functional.create_fp8_map(True, int(name[-3]), int(name[-1])).to(device)


class Bitsandbytes(Adapter):
    name = "bitsandbytes"
    device = "cuda"
    library = Library("bitsandbytes", "bitsandbytes.functional", "0.50", "pip install bitsandbytes", newest="0.50.2")
    offered = (f"{_EIGHT_BIT},block=64|128|256|512|1024|2048|4096,nested=false|true", _FOUR_BIT_RECIPES, "int8")
    dialects = {
        "codebook": {
            "input": "flush-subnormals",
            "block-amax": "skips-nan",
            "epsilon": "0",
            "element-order": "x*rcp~(b)",
            "search": "ties-even-index",
            "nan-code": "0",
            "mean": "torch",
        },
        "codebook 4-bit": {"search": "thresholds"},
        "integer": {"block-amax": "skips-nan", "zero-scale": "0", "element-order": "x*(Q*rcp~(b))"},
    }
    variables = ("BNB_",)
    tried_on = "0.50.0 and 0.50.2, Hopper"

    def limits(self, task: Task) -> str | None:
        only_fp16 = task.recipe.family == "int8" and self.device == "cuda"
        return needs(task, dtypes=(torch.float16,) if only_fp16 else ())

    def operands(self, task: Task) -> dict[str, torch.Tensor]:
        if task.recipe.family == "int8" or task.recipe.element.bits == 4:
            return super().operands(task)
        return {"x": task.x, "code": library_map(task.recipe["map"], task.x.device)}

    def call(self, task: Task) -> Call:
        recipe = task.recipe
        if recipe.family == "int8":
            return Call(quantize_int8, {}, NativeForm(amaxes_for_scales=True))
        options = {"block": recipe.block[1], "nested": recipe.nested}
        if recipe.element.bits == 8:
            return Call(quantize, options)
        return Call(quantize, options | {"code": recipe["map"]}, NativeForm(packed="high"))

    def decodes(self, recipe: Recipe) -> bool:
        return recipe.family == "codebook"

    def dequantize(self, task: Task, quantized: Quantized) -> torch.Tensor:
        from bitsandbytes import functional

        recipe = task.recipe
        device = task.x.device
        native = self.call(task).form.write(quantized, task)
        stored: dict[str, Any] = {"absmax": native.get("scales")}
        if recipe.nested:
            inner_code, inner_block = library_map("dynamic", device), recipe.statistics.block[1]
            inner = functional.QuantState(native["scale_scales"], None, inner_code, inner_block, None, torch.float32)
            stored = {"absmax": native["scale_codes"], "offset": native["offset"], "state2": inner}
        code = library_map(recipe["map"], device)
        state = functional.QuantState(
            **stored,
            shape=task.x.shape,
            code=code,
            blocksize=recipe.block[1],
            quant_type=recipe["map"],
            dtype=torch.float32,
        )
        if recipe.element.bits == 8:
            return functional.dequantize_blockwise(native["codes"], state).reshape(task.x.shape)
        with torch.compiler.set_stance("force_eager"):  # The CPU's fallback would compile itself for every shape.
            return functional.dequantize_4bit(native["codes"].reshape(-1, 1), state).reshape(task.x.shape)


class BitsandbytesCpu(Bitsandbytes):
    name = "bitsandbytes_cpu"
    device = "cpu"
    offered = (f"{_EIGHT_BIT},block=*,nested=false|true", _FOUR_BIT_RECIPES, "int8")
    dialects = {
        "codebook 8-bit": {"epsilon": "0", "search": "grid", "nan-code": "0", "mean": "torch"},
        "codebook 4-bit": {"short-block": "x/b-floored", "mean": "torch"},
        "integer": {"zero-scale": "0", "element-order": "x*(Q*(1/b))", "largest-multiplier": "0"},
    }
    tried_on = "0.50.0 and 0.50.2, CPU"
