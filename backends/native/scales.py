"""How a backend's scales are read and written."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..spec.formats import E8M0, INPUT_DTYPES
from ..spec.grid import ceil_div, round_up
from ..spec.task import Task
from . import layouts
from .layouts import covers, cropped, reshapes
from .returned import FormError, as_bytes, from_values, wrong_shape

_BYTE_DTYPES = {"e4m3": torch.float8_e4m3fn, "e8m0": torch.float8_e8m0fnu}


class ScaleForm(NamedTuple):
    """The part of a `NativeForm` that is about scales, for one task."""

    task: Task
    layout: str
    transposed: bool
    repeated_rows: bool
    oversized: bool
    alignment: int | None

    def read(self, stored: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """The scales as a row-major grid, and their padding. Float scales keep their dtype."""
        self._check_dtype(stored)
        scales, padding = self._read_grid(stored)
        if (format := self.task.recipe.scale_format) and scales.is_floating_point():
            return from_values("scales", self._live(scales), format, self.task), {}
        if self.task.recipe.scale_format is None and scales.dtype == torch.uint8:
            return E8M0.decode(scales), padding
        return scales, padding

    def write(self, scales: Tensor) -> Tensor:
        if not self._has_a_layout:
            return scales
        grid = self.task.grid
        if self.layout == "ue8m0" and scales.is_floating_point():
            scales = (scales.view(torch.int32) >> 23).to(torch.uint8)
        if self.repeated_rows:
            scales = scales.repeat_interleave(grid.block_rows, dim=0)[: grid.rows]
        if self.transposed:
            scales = scales.T
        if self._has_tiles_by_expert:
            places, height = self._rows_by_expert()
            scales = scales.new_zeros((height, scales.shape[1])).index_copy(0, places, scales)
        arranged = layouts.arrange(scales, self.layout)
        if self.layout == "ue8m0":
            return arranged.view(torch.int32).view(ceil_div(scales.shape[1], 4), -1).T[: len(scales)]
        return arranged.T[: len(scales)] if self.layout == "tma" else arranged

    def place(self, stored: Tensor, block: int) -> int | None:
        """Where a block's scale sits in the flattened native scales. None if it is not one value of theirs."""
        task = self.task
        if stored.element_size() != (1 if task.recipe.scale_format else 4) or stored.dtype == torch.int32:
            return None
        if self.layout in ("tma", "ue8m0"):
            return None
        numbered = torch.arange(stored.numel(), device=task.x.device).view(stored.shape)
        if self.repeated_rows:
            down, across = divmod(block, task.grid.across)
            return int(self._restore(numbered, *self._matrix)[down * task.grid.block_rows, across])
        return int(task.per_block(self._read_grid(numbered)[0])[block])

    @property
    def _has_a_layout(self) -> bool:
        return not (self.task.recipe.blocking.flat or self.task.recipe.blocking.one_scale)

    @property
    def _has_tiles_by_expert(self) -> bool:
        return bool(self.task.recipe.experts) and self.layout in (*layouts.SWIZZLED, "padded") and not self.transposed

    @property
    def _matrix(self) -> tuple[int, int]:
        """The rows and columns that the layout is applied to."""
        grid = self.task.grid
        if self.transposed:
            return grid.across, ceil_div(round_up(grid.rows, self.alignment or 1), grid.block_rows)
        across = grid.across
        if self.alignment and not self.task.recipe.blocking.whole_row:
            across = ceil_div(round_up(grid.columns, self.alignment), grid.block_columns)
        return grid.rows if self.repeated_rows else grid.down, across

    def _check_dtype(self, stored: Tensor) -> None:
        recipe = self.task.recipe
        format = recipe.scale_format or (E8M0 if recipe.pow2 else None)
        if format and stored.dtype in (torch.uint8, torch.int32, _BYTE_DTYPES[format.name]):
            return
        if stored.dtype in INPUT_DTYPES.values():
            return
        if recipe.scale_format:
            name = recipe.scale_format.name.upper()
            raise FormError(f"scales must be uint8, the raw {name} bits, or floats of those values, not {stored.dtype}")
        raise FormError(f"scales must be float32 multipliers, or bf16 or fp16 ones, not {stored.dtype}")

    def _live(self, scales: Tensor) -> Tensor:
        """With ones for idle rows, which may hold anything."""
        live = self.task.live_rows
        return scales if live is None else scales.where(live[:: self.task.grid.block_rows, None], 1)

    def _read_grid(self, stored: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        task = self.task
        grid = task.grid
        if task.x.numel() == 0 and (task.recipe.blocking.whole_row or task.recipe.blocking.whole_column):
            return stored.new_empty(grid.scale_shape), {}
        if not self._has_a_layout:
            shape = (1, 1) if task.recipe.experts and stored.numel() == 1 else task.scale_shape
            if stored.numel() != math.prod(shape):
                raise wrong_shape("scales", shape, stored)
            return layouts.shaped(_unwrapped(stored), shape), {}
        rows, across = self._matrix
        padded = self._restore(stored, rows, across)
        used = grid.down if self.transposed else grid.across
        scales = cropped(padded, rows, used)
        if self.repeated_rows:
            scales = _one_per_block(scales, grid.block_rows)
        scales = (scales.T if self.transposed else scales).contiguous()
        # GEMMs read swizzled tiles whole. Other layouts are swizzled first, by code that reads only the matrix.
        consumed = padded if self.layout in layouts.SWIZZLED else cropped(padded, rows, across)
        if consumed.numel() <= rows * used or task.recipe.scale_format is None:
            return scales, {}
        used_rows = grid.down * grid.block_rows if self.repeated_rows else rows
        return scales, {"scales": layouts.margin(consumed, used_rows, used)}

    def _restore(self, stored: Tensor, rows: int, across: int) -> Tensor:
        layout = self.layout
        in_words = stored.dtype == torch.int32
        width = ceil_div(across, 4) if in_words else across
        if layout in ("tma", "ue8m0") and (view := _column_major_view(stored, rows, width)) is not None:
            return _unwrapped(view)
        if layout == "linear" and in_words:
            across = 4 * width
        stored = _unwrapped(stored)
        if self._has_tiles_by_expert and (by_expert := self._restore_by_expert(stored, across)) is not None:
            return by_expert
        shape = layouts.padded_shape(rows, across, layout)
        if layout in ("transposed", "tma"):
            shape = shape[::-1]
        if layout in ("linear", "transposed"):
            if self.oversized and covers(stored, *shape):
                return stored.T if layout == "transposed" else stored
            fits = reshapes(stored, shape[0], shape[1])
        else:
            fits = stored.numel() == math.prod(shape)
        if not fits:
            raise wrong_shape("scales", shape, stored, _layout_hint(stored, rows, across, layout))
        return layouts.restore(stored, rows, across, layout)

    def _restore_by_expert(self, stored: Tensor, across: int) -> Tensor | None:
        """None if there is no room for each expert to start a tile of its own."""
        places, height = self._rows_by_expert()
        size = math.prod(layouts.padded_shape(height, across, self.layout))
        if stored.numel() < size:
            return None
        return layouts.restore(stored.flatten()[:size], height, across, self.layout)[places]

    def _rows_by_expert(self) -> tuple[Tensor, int]:
        """Where each row of scales goes when each expert starts a tile of its own, and how many rows that makes."""
        task = self.task
        step = 1 if self.repeated_rows else task.grid.block_rows
        owner = task.expert_of_row[::step]
        heights = torch.bincount(owner, minlength=task.experts)
        gaps = -heights % layouts.padded_shape(1, 1, self.layout)[0]
        places = torch.arange(len(owner), device=owner.device) + (gaps.cumsum(0) - gaps)[owner]
        return places, len(owner) + int(gaps.sum())


def _unwrapped(stored: Tensor) -> Tensor:
    """FP8 dtypes and words as the bytes that they hold."""
    return as_bytes(stored) if stored.element_size() == 1 or stored.dtype == torch.int32 else stored


def _column_major_view(stored: Tensor, rows: int, width: int) -> Tensor | None:
    """The matrix, if torch's strides already describe the layout. They must then be the declared ones."""
    if stored.ndim < 2 or stored.shape[-1] != width or stored.numel() != rows * width:
        return None
    height = stored.shape[-2]
    pitch = round_up(height, 4)
    if (height == 1 or stored.stride(-2) == 1) and (width == 1 or stored.stride(-1) == pitch):
        return stored.reshape(rows, width)
    if stored.is_contiguous() and stored.shape == (width, pitch):  # The bare buffer, which happens to be square.
        return None
    raise FormError(f"scales must have the strides (1, {pitch}) of their layout, not {stored.stride()[-2:]}")


def _one_per_block(every_row: Tensor, block_rows: int) -> Tensor:
    scales = every_row[::block_rows]
    if not torch.equal(scales.repeat_interleave(block_rows, dim=0)[: len(every_row)], every_row):
        raise FormError(f"the {block_rows} rows of a block must repeat one scale, and they differ")
    return scales


def _layout_hint(stored: Tensor, rows: int, across: int, declared: str) -> str:
    if declared == "linear" and stored.shape == (across, rows):
        return "they look transposed: declare scales=transposed"
    for layout in ("linear", "128x4", "8x4", "amd", "tma"):
        if layout != declared and stored.numel() == math.prod(layouts.padded_shape(rows, across, layout)):
            return f"that is the size of the {layout} layout: declare scales={layout}"
    return ""
