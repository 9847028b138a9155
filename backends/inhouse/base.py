"""What the Triton and CUDA backends share: their output buffers, and the order in which kernels run."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..native.form import NativeForm
from ..native.layouts import padded_shape
from ..protocol import Quantized, Task
from ..reference import codebook, mx, unsupported_input
from ..spec.grid import ceil_div, round_up
from ..spec.recipes import Recipe


@dataclass(frozen=True)
class Buffers:
    """The tensors of one launch of a minifloat kernel."""

    x: Tensor
    """A contiguous matrix."""
    codes: Tensor
    scales: Tensor
    amax: Tensor | None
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
            mx.carry(recipe) - (recipe.minifloat.max_exponent << 23) if recipe.scheme == "mx" else 0,
            0x7F800000 if recipe.pow2 else 0x7FFFFFFF,
        )


class InHouse(ABC):
    name: str
    device: str
    trusted = True

    @abstractmethod
    def launch_amax(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def launch_minifloat(self, recipe: Recipe, buffers: Buffers) -> None: ...

    @abstractmethod
    def launch_codebook(self, recipe: Recipe, x: Tensor, codes: Tensor, scales: Tensor) -> None: ...

    def offers(self, recipe: Recipe) -> bool:
        return recipe.scheme != "codebook" or recipe.block[1] in [2**power for power in range(5, 13)]

    def declines(self, task: Task) -> str | None:
        return unsupported_input(task)

    def dialect(self, recipe: Recipe, device: str) -> dict[str, str]:
        return {}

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

    def quantize(self, task: Task) -> Quantized:
        return self.form(task).read(self.native(task), task)

    def native(self, task: Task) -> dict[str, Any]:
        if task.recipe.scheme == "codebook":
            return self._codebook(task.recipe, dense(task.x))
        buffers = self._buffers(task)
        if task.x.numel():
            self.launch_minifloat(task.recipe, buffers)
        if task.tokens is None:
            return {"codes": buffers.codes, "scales": buffers.scales, "amax": buffers.amax}
        width = task.grid.columns
        codes = buffers.codes.flatten().split([count * width for count in task.tokens])
        return {
            "codes": [part.view(width, count) for part, count in zip(codes, task.tokens, strict=True)],
            "scales": buffers.scales.split([count // 128 for count in task.tokens]),
        }

    def _buffers(self, task: Task) -> Buffers:
        recipe, grid, form, x = task.recipe, task.grid, self.form(task), dense(task.matrix)
        columns = round_up(grid.columns, form.alignment or 1)
        across = ceil_div(columns, grid.block_columns)
        code_shape = (grid.rows, ceil_div(columns, 2) if form.packed else columns)
        codes = x.new_empty(code_shape[::-1] if form.transposed_codes else code_shape, dtype=torch.uint8)
        scale_shape = (1, 1) if recipe.per_tensor else padded_shape(grid.down, across, form.scales)
        scales = x.new_empty(scale_shape, dtype=torch.uint8 if recipe.scale_format else torch.float32)
        if scale_shape != grid.scale_shape or x.numel() == 0:
            scales.fill_(int(recipe.per_tensor))
        amax = None
        if recipe.has_amax:
            amax = self.launch_amax(x) if x.numel() else x.new_zeros((), dtype=torch.float32)
        bands = _bands(task.tokens or (grid.rows,), grid.columns, x.device) if form.transposed_codes else None
        input_scales = None if task.input_scales is None else dense(task.input_scales)
        return Buffers(x, codes, scales, amax, input_scales, bands, form.scales == "128x4", columns, scale_shape[1])

    def _codebook(self, recipe: Recipe, x: Tensor) -> dict[str, Tensor]:
        codes = x.new_empty(ceil_div(x.numel() * recipe.element.bits, 8), dtype=torch.uint8)
        scales = x.new_empty(ceil_div(x.numel(), recipe.block[1]), dtype=torch.float32)
        if x.numel():
            self.launch_codebook(recipe, x, codes, scales)
        if not recipe.nested:
            return {"codes": codes, "scales": scales}
        offset = codebook.mean(scales, {})
        inner = self._codebook(recipe.statistics, scales - offset)
        return {"codes": codes, "scale_codes": inner["codes"], "scale_scales": inner["scales"], "offset": offset}


def dense(x: Tensor) -> Tensor:
    """`x`, or a copy if it is strided or does not start on a 16-byte boundary."""
    return x if x.is_contiguous() and x.data_ptr() % 16 == 0 else x.clone(memory_format=torch.contiguous_format)


@lru_cache(maxsize=256)
def _bands(tokens: tuple[int, ...], width: int, device: torch.device) -> Tensor:
    starts = accumulate(tokens, initial=0)
    rows = [(start * width + row, count) for start, count in zip(starts, tokens) for row in range(0, count, 128)]  # noqa: B905
    return torch.tensor(rows, dtype=torch.int64, device=device)
