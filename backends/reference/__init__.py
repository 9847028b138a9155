"""The reference: float32 arithmetic in plain torch, with a dialect as data."""

import math

import torch
from torch import Tensor

from ..spec.grid import Blocks, chunks
from ..spec.quantized import NestedScales, Quantized
from ..spec.recipes import Recipe
from ..spec.task import Task
from . import codebook
from .arithmetic import divide
from .dialects import REFERENCE_SCHEMES, settle
from .knobs import Dialect


def quantize_blocks(blocks: Blocks, recipe: Recipe, dialect: Dialect) -> tuple[Tensor, Tensor]:
    """Codes, one block per row, and each block's scale."""
    settings = settle(recipe, dialect)
    count, size = blocks.x.shape
    codes = blocks.x.new_empty((count, size), dtype=torch.uint8)
    scales = blocks.x.new_empty(count, dtype=torch.uint8 if recipe.scale_format else torch.float32)
    for rows in chunks(count, size, codes.device):
        part = blocks[rows]
        codes[rows], scales[rows, None] = REFERENCE_SCHEMES[recipe.scheme].quantize(part, recipe, settings)
        if settings["non-finite"] == "nan":
            finite = part.amax[:, 0].isfinite() if recipe.has_amax else part.finite
            _poison(codes[rows], scales[rows], finite, recipe)
    return codes, scales


def _poison(codes: Tensor, scales: Tensor, finite: Tensor, recipe: Recipe) -> None:
    """A block that shares a scale with NaN or Inf gets a NaN scale and zero codes, so all of it decodes to NaN."""
    if codes.is_cuda or not finite.all():
        nan = recipe.scale_format.nan_codes[0] if recipe.scale_format else math.nan
        codes.masked_fill_(~finite[:, None], recipe.element.zero_code)
        scales.masked_fill_(~finite, nan)


def quantize(task: Task, dialect: Dialect) -> Quantized:
    recipe = task.recipe
    codes, scales = quantize_blocks(task.blocks, recipe, dialect)
    if recipe.per_tensor:
        scales = scales[:1] if task.grid.count else scales.new_ones(1)
    codes = task.grid.join(codes)
    scales = scales.reshape(task.grid.scale_shape)
    if recipe.nested:
        offset = codebook.mean(scales, dialect)
        inner = quantize(Task(recipe.statistics, scales - offset), dialect)
        nested = NestedScales(inner.codes, inner.scales, offset)
        return Quantized(codes, nested.decode(recipe), statistics=nested)
    return Quantized(codes, scales, task.amax.nan_to_num(math.nan, math.inf) if recipe.has_amax else None)


def dequantize(task: Task, quantized: Quantized) -> Tensor:
    """`code * scale` in float32, and then times the tensor's scale where there are two levels."""
    recipe = task.recipe
    scales = task.grid.per_block(quantized.scales)[:, None]
    if recipe.scale_format:
        scales = recipe.scale_format.decode(scales)
    values = recipe.element.decode(task.grid.split(quantized.codes)) * scales
    if recipe.two_level:
        values *= divide(task.amax if quantized.amax is None else quantized.amax, recipe.numerator)
    return task.grid.join(values)
