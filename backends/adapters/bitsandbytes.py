# pyright: reportMissingImports=false
"""bitsandbytes: blockwise 8-bit and 4-bit codebooks, on the GPU and on the CPU. Maps are the library's own."""

from functools import cache
from typing import Any

import torch

from ..machine.library import Library
from ..native.form import NativeForm
from ..protocol import Quantized, Task
from ..spec.recipes import Recipe
from .base import Adapter, Call, needs


def quantize(x: torch.Tensor, code: torch.Tensor | str, block: int, nested: bool) -> dict[str, Any]:
    from bitsandbytes import functional

    if isinstance(code, str):
        codes, state = functional.quantize_4bit(x, blocksize=block, quant_type=code, compress_statistics=nested)
    else:
        codes, state = functional.quantize_blockwise(x, code, blocksize=block, nested=nested)
    if state.state2 is None:
        return {"codes": codes, "scales": state.absmax}
    return {"codes": codes, "scale_codes": state.absmax, "scale_scales": state.state2.absmax, "offset": state.offset}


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
    name, device = "bitsandbytes", "cuda"
    library = Library("bitsandbytes", "bitsandbytes.functional", "0.50", "pip install bitsandbytes")

    def offers(self, recipe: Recipe) -> bool:
        if recipe.scheme != "codebook":
            return False
        if recipe.element.bits == 8 and self.device == "cpu":
            return True
        return recipe.block[1] in [2**power for power in range(5 if recipe.element.bits == 4 else 6, 13)]

    def limits(self, task: Task) -> str | None:
        return needs(task)

    def operands(self, task: Task) -> dict[str, torch.Tensor]:
        eight_bit = task.recipe.element.bits == 8
        return {"x": task.x} | ({"code": library_map(task.recipe["map"], task.x.device)} if eight_bit else {})

    def call(self, task: Task) -> Call:
        recipe = task.recipe
        options = {"block": recipe.block[1], "nested": recipe.nested}
        if recipe.element.bits == 8:
            return Call(quantize, options, NativeForm())
        return Call(quantize, options | {"code": recipe["map"]}, NativeForm(packed="high"))

    def dequantize(self, task: Task, quantized: Quantized) -> torch.Tensor:
        from bitsandbytes import functional

        recipe, device = task.recipe, task.x.device
        native = self.call(task).form.write(quantized, task)
        stored: dict[str, Any] = {"absmax": native.get("scales")}
        if recipe.nested:
            inner = functional.QuantState(
                native["scale_scales"],
                None,
                library_map("dynamic", device),
                recipe.statistics.block[1],
                None,
                torch.float32,
            )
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
    name, device = "bitsandbytes_cpu", "cpu"
