"""`inhouse_triton`: chooses tiles and launches the kernels in `triton_kernels`."""

import ctypes
import warnings
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from ..machine.hardware import HOPPER, best_device, has_gpu, missing_gpu
from ..machine.library import Availability, Library
from ..spec import Quantized, Recipe, Task
from ..spec.formats import DTYPE_NAMES, raw_bits
from ..spec.grid import ceil_div, next_power_of_two
from ..version import VERSION
from .base import Buffers, InHouse, ScaleRule, dense
from .lookup import lookup

_KERNELS = f"{__package__}.triton_kernels"
_INTERPRETED_TILE = 2**18  # The interpreter's cost is per operation, so it wants few, large tiles.
_WIDEST_TILE = 16384
_compiled: dict[tuple[object, ...], Any] = {}

# By block shape: blocks down, blocks across, and warps.
GPU_TILES = {
    (1, 16): (16, 16, 4),
    (16, 16): (1, 16, 4),
    (1, 32): (16, 8, 4),
    (1, 128): (16, 2, 4),
    (128, 128): (1, 1, 8),
    (128, 1): (1, 64, 4),
}


def _launch(kernel: str, programs: int, *arguments: Any, warps: int = 4, **constants: Any) -> None:
    """`constants` are in the kernel's own order. Tensors start on 16-byte boundaries."""
    if not has_gpu():
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # NumPy remarks on every NaN.
            getattr(import_module(_KERNELS), kernel)[(programs,)](*arguments, **constants)
        return
    # Triton's dispatch takes longer than these kernels run, so a repeated call goes straight to the compiled one.
    facts = (value.dtype if isinstance(value, Tensor) else value for value in arguments)
    key = (kernel, warps, torch.cuda.current_device(), *facts, *constants.values())
    if key in _compiled:
        _compiled[key][(programs, 1, 1)](*arguments, *constants.values())
    else:
        launcher = getattr(import_module(_KERNELS), kernel)[(programs,)]
        _compiled[key] = launcher(*arguments, **constants, num_warps=warps, enable_fp_fusion=False)


class InHouseTriton(InHouse):
    name = "inhouse_triton"
    may_use_blackwell = False

    def __init__(self) -> None:
        self.device = best_device()

    def availability(self) -> Availability:
        found = Library("triton", _KERNELS, "3.6", "pip install triton").availability()
        return found if found.reason else Availability(VERSION)

    def launch_amax(self, x: Tensor) -> Tensor:
        result = x.new_zeros((), dtype=torch.int32)
        size = 16384 if x.is_cuda else min(next_power_of_two(x.numel()), _INTERPRETED_TILE)
        programs = ceil_div(x.numel(), size)
        _launch("amax", programs, raw_bits(x), result, x.numel(), warps=8, DTYPE=DTYPE_NAMES[x.dtype], SIZE=size)
        return result.view(torch.float32)

    def launch_minifloat(self, recipe: Recipe, buffers: Buffers) -> None:
        x = buffers.x
        block_rows, block_columns = recipe.block
        rows, columns = x.shape
        blocks_down = ceil_div(rows, block_rows)
        blocks_across = ceil_div(buffers.padded_columns, block_columns)
        down, across, warps = GPU_TILES[recipe.block]
        if not x.is_cuda:
            most = _INTERPRETED_TILE // (block_rows * block_columns)
            across = min(next_power_of_two(blocks_across), most)
            down = 1 if block_columns == 1 else min(next_power_of_two(blocks_down), most // across)
        tiles_across = ceil_div(blocks_across, across)
        rule = recipe["rule"] if recipe.four_over_six else "static"
        if block_columns == 1 and rows % 128 == 0:
            rule = "whole-bands"
        _launch(
            "quantize_minifloat",
            ceil_div(blocks_down, down) * tiles_across,
            *(raw_bits(x), buffers.input_scales, buffers.of_tensor, buffers.bands, buffers.codes, buffers.scales),
            *(rows, columns, buffers.codes.shape[1], ceil_div(columns, block_columns)),
            *(buffers.scale_columns, tiles_across),
            *ScaleRule.of(recipe, x.dtype),
            warps=warps,
            SCHEME="tensor" if recipe.per_tensor else recipe.scheme,
            RULE=rule,
            GIVEN=recipe.given,
            ELEMENT=recipe["element"],
            DTYPE=DTYPE_NAMES[x.dtype],
            SWIZZLED=buffers.swizzled,
            NATIVE_FP8=missing_gpu(HOPPER) is None,  # Before Hopper, Triton's cast rounds twice.
            BLOCK_ROWS=block_rows,
            BLOCK_COLUMNS=block_columns,
            DOWN=down,
            ACROSS=across,
        )

    def launch_whole_rows(self, recipe: Recipe, x: Tensor, codes: Tensor, scales: Tensor) -> None:
        rows, columns = x.shape
        rule = ScaleRule.of(recipe, x.dtype)
        width = min(next_power_of_two(columns), _WIDEST_TILE)
        height = max(2048 // width, 1) if x.is_cuda else min(next_power_of_two(rows), _INTERPRETED_TILE // width)
        _launch(
            "quantize_whole_rows",
            ceil_div(rows, height),
            *(raw_bits(x), codes, scales, rows, columns, rule.target, rule.cap, rule.mask),
            warps=min(max(width // (512 if rows < 512 else 1024), 4), 16),
            ELEMENT=recipe["element"],
            DTYPE=DTYPE_NAMES[x.dtype],
            NATIVE_FP8=missing_gpu(HOPPER) is None,
            HEIGHT=height,
            WIDTH=width,
            MORE_TILES=columns > width,
        )

    def launch_codebook(self, recipe: Recipe, x: Tensor, codes: Tensor, scales: Tensor) -> None:
        block = recipe.block[1]
        search = lookup(recipe.element, x.device)
        blocks = max(2048 // block, 1) if x.is_cuda else min(next_power_of_two(len(scales)), _INTERPRETED_TILE // block)
        _launch(
            "quantize_codebook",
            ceil_div(len(scales), blocks),
            *(raw_bits(x), search.table, codes, scales, x.numel(), len(codes), search.shift, len(search.table) // 2),
            DTYPE=DTYPE_NAMES[x.dtype],
            PACKED=recipe.element.bits == 4,
            LOW_RANKS=ctypes.c_int32(search.permutation).value,
            HIGH_RANKS=ctypes.c_int32(search.permutation >> 32).value,
            BLOCK=block,
            BLOCKS=blocks,
        )

    def decodes(self, recipe: Recipe) -> bool:
        return recipe.scheme == "codebook"

    def dequantize(self, task: Task, quantized: Quantized) -> Tensor:
        native = self.form(task).write(quantized, task)
        if task.recipe.nested:
            nested = native["scale_codes"], native["scale_scales"]
            scales = self._decode(task.recipe.statistics, *nested, task.grid.count)
            native["scales"] = scales + native["offset"]
        return self._decode(task.recipe, native["codes"], native["scales"], task.x.numel()).view(task.x.shape)

    def _decode(self, recipe: Recipe, codes: Tensor, scales: Tensor, count: int) -> Tensor:
        values = scales.new_empty(count)
        size = 2048 if values.is_cuda else min(next_power_of_two(count), _INTERPRETED_TILE)
        entries = recipe.element.decode(torch.arange(256, device=values.device))
        if count:
            arguments = (dense(codes), dense(scales), entries, values, count)
            constants = {"PACKED": recipe.element.bits == 4, "BLOCK": recipe.block[1], "SIZE": size}
            _launch("dequantize_codebook", ceil_div(count, size), *arguments, warps=4, **constants)
        return values
