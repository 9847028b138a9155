"""`inhouse_cuda`: picks a variant of the kernels in the .cu files beside this one, and launches it."""

from dataclasses import replace
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from ..machine import nvrtc
from ..machine.library import Availability
from ..spec import Recipe
from ..spec.grid import ceil_div, round_up
from ..version import VERSION
from .base import Buffers, InHouse, ScaleRule
from .lookup import lookup

_HERE = Path(__file__).parent
_THREADS = 256
_FEW_ROWS = 512


@cache
def amax_kernel(dtype: torch.dtype) -> nvrtc.Kernel:
    return nvrtc.kernel(_HERE / "tensor_amax.cu", under_test=True, DTYPE=nvrtc.DTYPE_MACROS[dtype])


@cache
def quantize_kernel(recipe: Recipe, dtype: torch.dtype, swizzled: bool = False, flat: bool = True) -> nvrtc.Kernel:
    element = f"MAP{recipe.element.bits}" if recipe.scheme == "codebook" else recipe["element"].upper()
    if recipe["block"] in ("128x1", "row"):
        source = _HERE / ("quantize_whole_rows.cu" if recipe.blocking.whole_row else "quantize_columns.cu")
        return nvrtc.kernel(source, under_test=True, DTYPE=nvrtc.DTYPE_MACROS[dtype], ELEMENT=element)
    return nvrtc.kernel(
        _HERE / "quantize_rows.cu",
        under_test=True,
        DTYPE=nvrtc.DTYPE_MACROS[dtype],
        ELEMENT=element,
        SCHEME="TENSOR" if recipe.per_tensor else recipe.scheme.upper(),
        RULE=recipe["rule"].upper() if recipe.four_over_six else "STATIC",
        GIVEN=recipe.given,
        BLOCK_ROWS=recipe.block[0],
        BLOCK_COLUMNS=recipe.block[1],
        SWIZZLED=swizzled,
        FLAT=flat,
        PERMUTED=recipe.get("map") == "fp4",
    )


def _thread_blocks(recipe: Recipe, blocks: int) -> int:
    lanes = min(recipe.block[0] * recipe.block[1] // 16, _THREADS)
    return ceil_div(blocks, _THREADS // lanes)


class InHouseCuda(InHouse):
    name = "inhouse_cuda"
    device = "cuda"

    def availability(self) -> Availability:
        found = nvrtc.availability()
        return replace(found, version=VERSION)

    def launch_amax(self, x: Tensor) -> Tensor:
        result = x.new_zeros((), dtype=torch.float32)
        amax_kernel(x.dtype).launch(ceil_div(x.numel(), _THREADS * 64), _THREADS, x, result, x.numel())
        return result

    def launch_minifloat(self, recipe: Recipe, buffers: Buffers) -> None:
        x = buffers.x
        rule = ScaleRule.of(recipe, buffers.x.dtype)
        rows, columns = x.shape
        # Rows of whole blocks with no padding are one long row, which spares each thread a division.
        flat = recipe.block[0] == 1 and columns % recipe.block[1] == 0 and columns == buffers.padded_columns
        flat &= not buffers.swizzled
        kernel = quantize_kernel(recipe, x.dtype, buffers.swizzled, flat)
        if buffers.bands is not None:
            tensors = (x, buffers.input_scales, buffers.bands, buffers.codes, buffers.scales)
            tiles = ceil_div(rows, 128) * ceil_div(columns, 128)
            kernel.launch(tiles, _THREADS, *tensors, rows, columns, rule.target, rule.cap, rule.mask)
            return
        across = ceil_div(buffers.padded_columns, recipe.block[1])
        code_columns = buffers.codes.shape[1]
        if flat:
            rows, columns, code_columns, across = 1, rows * columns, rows * code_columns, rows * across
        kernel.launch(
            _thread_blocks(recipe, ceil_div(rows, recipe.block[0]) * across),
            _THREADS,
            *(x, buffers.codes, buffers.scales, buffers.of_tensor),
            *(rows, columns, code_columns, across, buffers.scale_columns),
            *rule,
            *(None, 0, 0),
        )

    def launch_whole_rows(self, recipe: Recipe, x: Tensor, codes: Tensor, scales: Tensor) -> None:
        rows, columns = x.shape
        rule = ScaleRule.of(recipe, x.dtype)
        # Too few rows to fill the GPU are done soonest with more threads, each with one run of 16 and not two.
        threads = min(round_up(ceil_div(columns, 16 if rows < _FEW_ROWS else 32), 32), 1024)
        quantize_kernel(recipe, x.dtype).launch(
            rows, threads, x, codes, scales, columns, rule.target, rule.cap, rule.mask
        )

    def launch_codebook(self, recipe: Recipe, x: Tensor, codes: Tensor, scales: Tensor) -> None:
        search = lookup(recipe.element, x.device)
        quantize_kernel(recipe, x.dtype).launch(
            _thread_blocks(recipe, len(scales)),
            _THREADS,
            *(x, codes, scales, None),
            *(1, x.numel(), len(codes), len(scales), len(scales)),
            *ScaleRule(),
            *(search.middle, search.shift, search.permutation),
        )
