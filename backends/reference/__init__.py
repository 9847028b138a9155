"""The reference: float32 arithmetic in plain torch, with a dialect as data."""

import math

import torch
from torch import Tensor

from ..errors import choose, parse_options
from ..protocol import Availability, Quantized, Statistics, Task
from ..spec.formats import E4M3, E8M0, INPUT_DTYPES
from ..spec.grid import Blocks, chunks
from ..spec.recipes import Recipe
from ..version import VERSION
from . import codebook, fp8, mx, nvfp4
from .arithmetic import divide
from .dialects import KNOBS, Dialect, settle, without_defects
from .libraries import LIBRARIES, library_dialect

_SCHEMES = {"nvfp4": nvfp4.quantize, "mx": mx.quantize, "fp8": fp8.quantize, "codebook": codebook.quantize}


def quantize_blocks(blocks: Blocks, recipe: Recipe, dialect: Dialect) -> tuple[Tensor, Tensor]:
    """Codes, one block per row, and each block's scale."""
    settings = settle(recipe, dialect)
    count, size = blocks.x.shape
    codes = blocks.x.new_empty((count, size), dtype=torch.uint8)
    scales = blocks.x.new_empty(count, dtype=torch.uint8 if recipe.scale_format else torch.float32)
    for rows in chunks(count, size, codes.device):
        part = blocks[rows]
        codes[rows], scales[rows, None] = _SCHEMES[recipe.scheme](part, recipe, settings)
        if settings["non-finite"] == "nan":
            _poison(codes[rows], scales[rows], part.amax[:, 0].isfinite() if recipe.has_amax else part.finite, recipe)
    return codes, scales


def _poison(codes: Tensor, scales: Tensor, finite: Tensor, recipe: Recipe) -> None:
    """A block that shares a scale with NaN or Inf gets a NaN scale and zero codes, so all of it decodes to NaN."""
    if codes.is_cuda or not finite.all():
        codes.masked_fill_(~finite[:, None], recipe.element.zero_code)
        scales.masked_fill_(~finite, {"nvfp4": 0x7F, "mx": 0xFF}.get(recipe.scheme, math.nan))


def quantize(task: Task, dialect: Dialect) -> Quantized:
    recipe, grid = task.recipe, task.grid
    codes, scales = quantize_blocks(task.blocks, recipe, dialect)
    if recipe.per_tensor:
        scales = scales[:1] if grid.count else scales.new_ones(1)
    codes, scales = grid.join(codes), scales.reshape(grid.scale_shape)
    if recipe.nested:
        offset = codebook.mean(scales, dialect)
        inner = quantize(Task(recipe.statistics, scales - offset), dialect)
        statistics = Statistics(inner.codes, inner.scales, offset)
        return Quantized(codes, statistics.decode(recipe), statistics=statistics)
    return Quantized(codes, scales, task.amax.nan_to_num(math.nan, math.inf) if recipe.has_amax else None)


def dequantize(task: Task, quantized: Quantized) -> Tensor:
    """`(code * scale) * (amax / N)` in float32; the last factor is NVFP4's alone."""
    recipe, grid = task.recipe, task.grid
    scales = grid.per_block(quantized.scales)[:, None]
    scales = {"nvfp4": E4M3.decode, "mx": E8M0.decode}.get(recipe.scheme, lambda stored: stored)(scales)
    values = recipe.element.decode(grid.split(quantized.codes)) * scales
    if recipe.scheme == "nvfp4":
        values *= divide(task.amax if quantized.amax is None else quantized.amax, recipe.numerator)
    return grid.join(values)


def unsupported_input(task: Task) -> str | None:
    """Why no recipe is defined on this input, if none is."""
    if task.x.dtype not in INPUT_DTYPES.values() and task.input_scales is None:
        return f"takes bf16, fp16 or fp32, not {str(task.x.dtype).removeprefix('torch.')}"
    if task.recipe.family == "fp8-experts" and (task.x.ndim != 2 or task.x.shape[0] % 128):
        return "fp8-experts takes a matrix whose rows are a multiple of 128"
    return None


class Reference:
    """The `reference` backend. Its options are `dialect=LIBRARY` and any knob, as in `scale-floor=2^-6`."""

    device = "any"
    trusted = True

    def __init__(self, name: str = "reference", options: str = "") -> None:
        self.name = name
        choices: dict[str, list[str]] = {"dialect": list(LIBRARIES)}
        for knob in KNOBS:
            choices.setdefault(knob.name, []).extend(knob.choices)
        given = parse_options(options, choices, "reference")
        self._knobs = {
            key: value if value in choices[key] else choose(value, choices[key], f"reference {key}")
            for key, value in given.items()
        }
        self._library = self._knobs.pop("dialect", "")

    def availability(self) -> Availability:
        return Availability(VERSION)

    def offers(self, recipe: Recipe) -> bool:
        return True

    def declines(self, task: Task) -> str | None:
        return unsupported_input(task)

    def dialect(self, recipe: Recipe, device: str) -> Dialect:
        return {**without_defects(recipe, library_dialect(self._library, recipe, device)), **self._knobs}

    def quantize(self, task: Task) -> Quantized:
        return quantize(task, self.dialect(task.recipe, task.x.device.type))

    def dequantize(self, task: Task, quantized: Quantized) -> Tensor:
        return dequantize(task, quantized)
