"""Conversion between a backend's own arrangement of bytes and the canonical form."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..spec.grid import Grid, ceil_div, round_up
from ..spec.quantized import NestedScales, Quantized
from ..spec.recipes import Recipe
from ..spec.task import Task
from . import layouts
from .returned import FormError, code_bytes, join_experts, returned_tensors, scale_bits, without_layout, wrong_shape

_Padding = dict[str, Tensor]


@dataclass(frozen=True)
class NativeForm:
    """How a backend arranges its output. The default is the canonical form."""

    packed: str | None = None
    """Which nibble holds the first of two codes."""
    scale_layout: str = "linear"
    inverse: bool = False
    """The float32 scales encode rather than decode."""
    transposed_codes: bool = False
    repeated_rows: bool = False
    """The scale of a 2-D block is stored once for each of its rows."""
    oversized: bool = False
    """The codes, and linear or transposed scales, are matrices that may be larger than needed."""
    alignment: int | None = None
    """Columns are padded to this multiple with zero bytes."""

    def read(self, returned: Any, task: Task) -> Quantized:
        """The canonical form of a dict of tensors or, for `fp8-experts`, of lists with one per expert."""
        if task.tokens is not None and _holds_lists(returned):
            return replace(self, transposed_codes=True).read(join_experts(returned, task, task.tokens), task)
        native = returned_tensors(returned, task)
        codes, code_padding = self._read_codes(native["codes"], task)
        others = {
            each.name: without_layout(each, native[each.name], task)
            for each in task.recipe.fields
            if each.name in native and each.name not in ("codes", "scales")
        }
        if "scales" not in native:
            nested = NestedScales.from_fields(others)
            return Quantized(codes, nested.decode(task.recipe), statistics=nested, native=native)
        stored, scale_padding = self._read_scales(native["scales"], task)
        return Quantized(
            codes,
            stored.reciprocal() if self.inverse else stored,
            amax=others.get("amax"),
            inverse_scales=stored if self.inverse else None,
            padding=code_padding | scale_padding,
            native=native,
        )

    def write(self, quantized: Quantized, task: Task) -> dict[str, Tensor]:
        """The inverse of `read`, to feed a backend's decoder."""
        held = quantized.fields()
        native = {each.name: held[each.name] for each in task.recipe.fields if each.name in held and not each.derived}
        native["codes"] = self._write_codes(quantized.codes, task.grid)
        if "scales" in native:
            native["scales"] = self._write_scales(quantized.scales, task.grid)
        return native

    def scale_index(self, stored: Tensor, task: Task, block: int) -> int:
        """Where a block's scale sits in the flattened native scales."""
        grid = task.grid
        if not _scales_have_a_layout(task.recipe):
            return block % stored.numel()
        numbered = torch.arange(stored.numel()).view(stored.shape)
        indices = self._restore(numbered, *self._scale_matrix(grid))
        down, across = divmod(block, grid.across)
        return int(indices[down * grid.block_rows if self.repeated_rows else down, across])

    def code_index(self, stored: Tensor, task: Task, row: int, column: int) -> tuple[int, int | None]:
        """Where a code sits in the flattened native codes and, if they are packed, by how many bits it is shifted."""
        rows, _ = self._code_matrix(task.grid)
        if self.transposed_codes:
            row, column = column, row
        width = stored.shape[1] if self.oversized else stored.numel() // rows
        if not self.packed:
            return row * width + column, None
        in_high_nibble = (column % 2 == 0) == (self.packed == "high")
        return row * width + column // 2, 4 if in_high_nibble else 0

    def _code_matrix(self, grid: Grid) -> tuple[int, int]:
        return (grid.columns, grid.rows) if self.transposed_codes else (grid.rows, grid.columns)

    def _scale_matrix(self, grid: Grid) -> tuple[int, int]:
        rows = grid.rows if self.repeated_rows else grid.down
        return rows, ceil_div(self._aligned(grid.columns), grid.block_columns)

    def _aligned(self, columns: int) -> int:
        return round_up(columns, self.alignment) if self.alignment else columns

    def _write_codes(self, codes: Tensor, grid: Grid) -> Tensor:
        codes = codes.reshape(grid.rows, grid.columns)
        if self.transposed_codes:
            codes = codes.T.contiguous()
        return layouts.pack(codes, self.packed) if self.packed else codes

    def _write_scales(self, scales: Tensor, grid: Grid) -> Tensor:
        if self.inverse:
            scales = scales.reciprocal()
        if self.repeated_rows:
            scales = scales.repeat_interleave(grid.block_rows, dim=0)[: grid.rows]
        return layouts.arrange(scales, self.scale_layout) if scales.ndim == 2 else scales

    def _read_codes(self, stored: Tensor, task: Task) -> tuple[Tensor, _Padding]:
        stored = code_bytes(stored)
        rows, columns = self._code_matrix(task.grid)
        aligned = self._aligned(columns)
        width = ceil_div(aligned, 2) if self.packed else aligned
        if not (self.oversized and _covers(stored, rows, width)):
            if not _reshapes(stored, rows, width, task.recipe.blocking.flat):
                raise self._wrong_code_shape(stored, task.grid, width)
            stored = layouts.shaped(stored, (rows, width))
        codes = layouts.unpack(stored, self.packed) if self.packed else stored
        padding = {"codes": codes[:rows, columns:].flatten()} if aligned > columns else {}
        codes = _cropped(codes, rows, columns)
        if self.transposed_codes:
            codes = codes.T
        return layouts.shaped(codes, task.grid.shape).contiguous(), padding

    def _wrong_code_shape(self, stored: Tensor, grid: Grid, width: int) -> FormError:
        rows, columns = self._code_matrix(grid)
        expected = (rows, width) if self.packed or self.transposed_codes else grid.shape
        if not self.packed and stored.numel() == rows * ceil_div(columns, 2):
            return wrong_shape("codes", expected, stored, "for two codes a byte, declare packed=low or packed=high")
        return wrong_shape("codes", expected, stored)

    def _read_scales(self, stored: Tensor, task: Task) -> tuple[Tensor, _Padding]:
        grid = task.grid
        stored = scale_bits(stored, task.recipe)
        if not _scales_have_a_layout(task.recipe):
            if stored.numel() != math.prod(grid.scale_shape):
                raise wrong_shape("scales", grid.scale_shape, stored)
            return layouts.shaped(stored, grid.scale_shape), {}
        rows, across = self._scale_matrix(grid)
        padded = self._restore(stored, rows, across)
        scales = _cropped(padded, rows, grid.across)
        if self.repeated_rows:
            scales = _one_per_block(scales, grid.block_rows)
        # GEMMs read swizzled tiles whole. Other layouts are swizzled first, by code that reads only the matrix.
        consumed = padded if self.scale_layout in layouts.SWIZZLED else _cropped(padded, rows, across)
        if consumed.numel() <= rows * grid.across or task.recipe.scale_format is None:
            return scales.contiguous(), {}
        used_rows = grid.down * grid.block_rows if self.repeated_rows else rows
        return scales.contiguous(), {"scales": layouts.margin(consumed, used_rows, grid.across)}

    def _restore(self, stored: Tensor, rows: int, across: int) -> Tensor:
        layout = self.scale_layout
        shape = (across, rows) if layout == "transposed" else layouts.padded_shape(rows, across, layout)
        if layout in ("linear", "transposed"):
            if self.oversized and _covers(stored, *shape):
                return stored.T if layout == "transposed" else stored
            fits = _reshapes(stored, *shape)
        else:
            fits = stored.numel() == math.prod(shape)
        if not fits:
            raise wrong_shape("scales", shape, stored, _layout_hint(stored, rows, across, layout))
        return layouts.restore(stored, rows, across, layout)


def _holds_lists(returned: Any) -> bool:
    return isinstance(returned, Mapping) and isinstance(returned.get("codes"), list | tuple)


def _scales_have_a_layout(recipe: Recipe) -> bool:
    return not (recipe.blocking.flat or recipe.blocking.one_scale)


def _one_per_block(every_row: Tensor, block_rows: int) -> Tensor:
    scales = every_row[::block_rows]
    if not torch.equal(scales.repeat_interleave(block_rows, dim=0)[: len(every_row)], every_row):
        raise FormError(f"the {block_rows} rows of a block must repeat one scale, and they differ")
    return scales


def _cropped(matrix: Tensor, rows: int, columns: int) -> Tensor:
    return matrix if matrix.shape == (rows, columns) else matrix[:rows, :columns]


def _covers(stored: Tensor, rows: int, columns: int) -> bool:
    return stored.ndim == 2 and stored.shape[0] >= rows and stored.shape[1] >= columns


def _reshapes(stored: Tensor, rows: int, columns: int, flat: bool = False) -> bool:
    """Whether `stored` can only mean this matrix: axes may be split or merged, but not exchanged."""
    exchanged = not flat and stored.shape == (columns, rows) and rows != columns and min(rows, columns) > 1
    return stored.numel() == rows * columns and not exchanged


def _layout_hint(stored: Tensor, rows: int, across: int, declared: str) -> str:
    if declared == "linear" and stored.shape == (across, rows):
        return "they look transposed: declare scales=transposed"
    for layout in ("linear", "128x4", "8x4"):
        if layout != declared and stored.numel() == math.prod(layouts.padded_shape(rows, across, layout)):
            return f"that is the size of the {layout} layout: declare scales={layout}"
    return ""
