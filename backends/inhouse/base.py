"""What the Triton and CUDA backends share: their output buffers, and the order in which kernels run."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..base import NativeBackend
from ..machine.nvrtc import is_dense
from ..native.form import NativeForm
from ..native.layouts import SCALE_LAYOUTS
from ..spec import Recipe, Task
from ..spec.grid import ceil_div, round_up


@dataclass(frozen=True)
class Buffers:
    """The tensors of one launch of a minifloat kernel."""

    x: Tensor
    """A contiguous matrix."""
    codes: Tensor
    scales: Tensor
    of_tensor: Tensor | None
    """The tensor's amax or, under `scale=given`, the multiplier that encodes."""
    input_scales: Tensor | None
    bands: Tensor | None
    """For 128x1 blocks, which are stored transposed: per 128 rows, their first code's offset and their row length."""
    swizzled: bool
    padded_columns: int
    scale_columns: int


class ScaleRule(NamedTuple):
    """A recipe's scale rule as the numbers that the kernels take."""

    target: float = 0.0
    numerator: float = 0.0
    cap: float = 0.0
    """What replaces an FP8 multiplier that overflows."""
    carry: int = 0
    """Added to an MX amax's bits, this leaves the scale byte in the exponent field."""
    mask: int = 0
    """Clears the mantissa of an FP8 multiplier that must be a power of two."""

    @staticmethod
    @cache
    def of(recipe: Recipe, dtype: torch.dtype) -> "ScaleRule":
        return ScaleRule(
            recipe.target,
            recipe.numerator if recipe.scheme == "nvfp4" else 0.0,
            torch.finfo(torch.float32 if dtype == torch.float32 else torch.bfloat16).max,
            _carry(recipe) if recipe.scheme == "mx" else 0,
            0x7F800000 if recipe.pow2 else 0x7FFFFFFF,
        )


def _carry(recipe: Recipe) -> int:
    """An MX exponent goes up by one from some mantissa of amax on. The carry takes that mantissa to 2."""
    element = recipe.minifloat
    ulp = 2.0**-23
    first_raised = {
        "floor": 2.0,
        "ceil": 1 + ulp,
        "rceil": 2 * math.frexp(element.largest)[0] + ulp,
        "even": 2 - 2.0 ** -(element.mantissa_bits + 1),
    }[recipe["rule"]]
    return int((2 - first_raised - element.max_exponent) / ulp)


class InHouse(NativeBackend):
    """The kernels give the reference's bits, and take no code from it."""

    trusted = True
    offered = (
        "nvfp4:rule=static6|static4|mse|mae|absmax,block=1x16|16x16,bound=448|256,scale=dynamic|given",
        "mxfp4:rule=floor|rceil|ceil|even",
        "mxfp6:rule=floor|rceil|ceil|even,element=e2m3|e3m2",
        "mxfp8:rule=floor|rceil|ceil|even,element=e4m3|e5m2",
        "fp8:block=1x128|128x128|128x1|tensor|row,pow2=false|true,element=e4m3|e5m2",
        "fp8-experts:pow2=false|true",
        "int8",
        "codebook:map=dynamic|dynamic-unsigned|nf4|fp4|fp8-e1m6|fp8-e2m5|fp8-e3m4|fp8-e4m3|fp8-e5m2|fp8-e6m1,"
        "block=32|64|128|256|512|1024|2048|4096,nested=false|true",
    )

    @abstractmethod
    def launch_amax(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def launch_minifloat(self, recipe: Recipe, buffers: Buffers) -> None: ...

    @abstractmethod
    def launch_whole_rows(self, recipe: Recipe, x: Tensor, codes: Tensor, scales: Tensor) -> None: ...

    @abstractmethod
    def launch_codebook(self, recipe: Recipe, x: Tensor, codes: Tensor, scales: Tensor) -> None: ...

    def form(self, task: Task) -> NativeForm:
        recipe = task.recipe
        packed = recipe.element.bits == 4
        if recipe.scheme == "codebook":
            return NativeForm("high" if packed else None)
        swizzled = task.layout == "128x4" and recipe.scale_format is not None and recipe.block[0] == 1
        return NativeForm(
            "low" if packed else None,
            "128x4" if swizzled else "linear",
            transposed_codes=recipe["block"] == "128x1",
            alignment=task.alignment if recipe.scheme == "mx" else None,
        )

    def bare_call(self, task: Task) -> dict[str, Any]:
        if task.recipe.scheme == "codebook":
            return self._codebook(task.recipe, dense(task.x))
        if task.recipe.blocking.whole_row:
            return self._whole_rows(task.recipe, dense(task.matrix))
        buffers = self._buffers(task)
        if task.x.numel():
            self.launch_minifloat(task.recipe, buffers)
        if task.tokens is None:
            return {
                "codes": buffers.codes,
                "scales": buffers.scales,
                "amax": buffers.of_tensor if task.recipe.has_amax else None,
            }
        width = task.grid.columns
        codes = buffers.codes.flatten().split([count * width for count in task.tokens])
        return {
            "codes": [part.view(width, count) for part, count in zip(codes, task.tokens, strict=True)],
            "scales": buffers.scales.split([count // 128 for count in task.tokens]),
        }

    def _buffers(self, task: Task) -> Buffers:
        recipe = task.recipe
        grid = task.grid
        form = self.form(task)
        x = dense(task.matrix)
        columns = round_up(grid.columns, form.alignment or 1)
        across = ceil_div(columns, grid.block_columns)
        code_shape = (grid.rows, ceil_div(columns, 2) if form.packed else columns)
        codes = x.new_empty(code_shape[::-1] if form.transposed_codes else code_shape, dtype=torch.uint8)
        scale_shape = (1, 1) if recipe.per_tensor else SCALE_LAYOUTS[form.scale_layout].padded(grid.down, across)
        scales = x.new_empty(scale_shape, dtype=torch.uint8 if recipe.scale_format else torch.float32)
        if scale_shape != grid.scale_shape or x.numel() == 0:
            scales.fill_(int(recipe.per_tensor))
        of_tensor = None if task.global_scale is None else dense(task.global_scale)
        if recipe.has_amax:
            of_tensor = self.launch_amax(x) if x.numel() else x.new_zeros((), dtype=torch.float32)
        bands = _bands(task.tokens or (grid.rows,), grid.columns, x.device) if form.transposed_codes else None
        input_scales = None if task.input_scales is None else dense(task.input_scales)
        swizzled = form.scale_layout == "128x4"
        return Buffers(x, codes, scales, of_tensor, input_scales, bands, swizzled, columns, scale_shape[1])

    def _whole_rows(self, recipe: Recipe, x: Tensor) -> dict[str, Tensor]:
        codes = torch.empty_like(x, dtype=torch.uint8)
        scales = x.new_empty((len(x), 1), dtype=torch.float32)
        if x.numel():
            self.launch_whole_rows(recipe, x, codes, scales)
        return {"codes": codes, "scales": scales}

    def _codebook(self, recipe: Recipe, x: Tensor) -> dict[str, Tensor]:
        codes = x.new_empty(ceil_div(x.numel() * recipe.element.bits, 8), dtype=torch.uint8)
        scales = x.new_empty(ceil_div(x.numel(), recipe.block[1]), dtype=torch.float32)
        if x.numel():
            self.launch_codebook(recipe, x, codes, scales)
        if not recipe.nested:
            return {"codes": codes, "scales": scales}
        offset = _mean(scales)
        inner = self._codebook(recipe.statistics, scales - offset)
        return {"codes": codes, "scale_codes": inner["codes"], "scale_scales": inner["scales"], "offset": offset}


def _mean(scales: Tensor) -> Tensor:
    """Summed in float64. It is 0 for no scales, and NaN if any is not finite."""
    count = scales.new_full((), max(scales.numel(), 1), dtype=torch.float64)
    return (scales.double().sum() / count).float().nan_to_num(math.nan, math.nan)


def dense(x: Tensor) -> Tensor:
    """`x`, or a copy if it is strided or does not start on a 16-byte boundary."""
    return x if is_dense(x) else x.clone(memory_format=torch.contiguous_format)


@lru_cache(maxsize=256)
def _bands(tokens: tuple[int, ...], width: int, device: torch.device) -> Tensor:
    rows = []
    start = 0
    for count in tokens:
        rows += [(start * width + row, count) for row in range(0, count, 128)]
        start += count
    return torch.tensor(rows, dtype=torch.int64, device=device)
