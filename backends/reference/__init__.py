"""The reference: float32 arithmetic in plain torch, with a dialect as data."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ..spec import Quantized, Recipe, Task
from ..spec.grid import Blocks, chunks
from ..spec.intermediate import Intermediate, transformed
from ..spec.quantized import NestedScales
from . import codebook, nvfp4_tensor
from .arithmetic import Encoded, divide
from .dialects import REFERENCE_SCHEMES, for_dtype, settle
from .knobs import Dialect


def quantize_blocks(blocks: Blocks, recipe: Recipe, dialect: Dialect) -> Encoded:
    """Codes as bytes, one block per row, and each block's scale and zero point."""
    settings = for_dtype(settle(recipe, dialect), blocks.dtype)
    count, size = blocks.x.shape
    codes = blocks.x.new_empty((count, size), dtype=torch.uint8)
    scales = blocks.x.new_empty(count, dtype=torch.uint8 if recipe.scale_format else torch.float32)
    zero_points = blocks.x.new_empty(count, dtype=torch.int32) if recipe.has_zero_points else None
    for rows in chunks(count, size, codes.device):
        part = blocks[rows]
        encoded = REFERENCE_SCHEMES[recipe.scheme].quantize(part, recipe, settings)
        codes[rows] = encoded.codes
        scales[rows, None] = encoded.scales
        if zero_points is not None and encoded.zero_points is not None:
            zero_points[rows, None] = encoded.zero_points
        if settings.get("non-finite") == "nan":
            finite = part.amax[:, 0].isfinite() if recipe.has_amax else part.finite
            _poison(codes[rows], scales[rows], finite, recipe)
    return Encoded(codes, scales, zero_points)


def _poison(codes: Tensor, scales: Tensor, finite: Tensor, recipe: Recipe) -> None:
    """A block that shares a scale with NaN or Inf gets a NaN scale and zero codes, so all of it decodes to NaN."""
    if codes.is_cuda or not finite.all():
        nan = recipe.scale_format.nan_codes[0] if recipe.scale_format else math.nan
        codes.masked_fill_(~finite[:, None], recipe.element.zero_code)
        scales.masked_fill_(~finite, nan)


def stored_dtype(recipe: Recipe, dialect: Dialect) -> torch.dtype:
    """That in which the dialect returns float scales."""
    return torch.bfloat16 if settle(recipe, dialect).get("scale-type") == "returned-as-bf16" else torch.float32


def quantize(task: Task, dialect: Dialect) -> Quantized:
    recipe = task.recipe
    if recipe.transform and not task.intermediate:
        placement = settle(recipe, dialect)["placement"]
        task = replace(task, intermediate=Intermediate(transformed(task, placement), placement))
    blocks = task.blocks
    if recipe.stochastic:  # Drawn on the CPU, so that every device gives the same bits.
        noise = torch.rand(blocks.x.shape, generator=torch.Generator().manual_seed(task.seed or 0))
        blocks = replace(blocks, noise=noise.to(task.x.device))
    codes, scales, zero_points = quantize_blocks(blocks, recipe, dialect)
    output = Quantized(
        task.grid.join(codes).view(recipe.element.code_dtype),
        _as_stored(scales, task),
        zero_points=None if zero_points is None else _as_stored(zero_points, task),
    )
    if recipe.nested:
        offset = codebook.mean(output.scales, dialect)
        inner = quantize(Task(recipe.statistics, output.scales - offset), dialect)
        nested = NestedScales(inner.codes, inner.scales, offset)
        return Quantized(output.codes, nested.decode(recipe), nested_scales=nested)
    if recipe.has_amax and not recipe.has_zero_points:
        amax = task.amaxes.nan_to_num(math.nan, math.inf).squeeze()
        output = replace(output, amax=amax, **nvfp4_tensor.stored(amax, task.x.dtype, recipe, settle(recipe, dialect)))
    if stored_dtype(recipe, dialect) != torch.float32:
        output = replace(output, narrow_scales=output.scales.to(stored_dtype(recipe, dialect)))
    return output.without_idle_rows(task)


def _as_stored(by_block: Tensor, task: Task) -> Tensor:
    """Where blocks share a scale, it is that of the tensor's first block, or of each expert's."""
    if not task.recipe.per_tensor:
        return by_block.reshape(task.scale_shape)
    if not task.grid.count:
        return by_block.new_ones(task.scale_shape)
    return task.first_of_each_expert(by_block).reshape(task.scale_shape)


def dequantize(task: Task, quantized: Quantized) -> Tensor:
    """`(code - zero point) * scale` in float32, and then times the tensor's scale where there are two levels."""
    recipe = task.recipe
    scales = task.per_block(quantized.scales)[:, None]
    if recipe.scale_format:
        scales = recipe.scale_format.decode(scales)
    values = recipe.element.decode(task.grid.split(quantized.codes))
    if quantized.zero_points is not None:
        values -= task.per_block(quantized.zero_points)[:, None]
    values *= scales
    if recipe.two_level:
        values *= task.spread(_tensor_scale(task, quantized))[:, None]
    return task.grid.join(values)


def _tensor_scale(task: Task, quantized: Quantized) -> Tensor:
    if quantized.tensor_scale is not None:
        return quantized.tensor_scale
    if quantized.global_scale is not None:
        return quantized.global_scale.reciprocal()
    if task.recipe.has_amax:
        return divide(task.amaxes if quantized.amax is None else quantized.amax, task.recipe.numerator)
    return torch.ones((), device=task.x.device) if task.tensor_scale is None else task.tensor_scale
