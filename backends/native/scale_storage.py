"""Where the values lie that each block has one of: scales, and zero points."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..spec import Recipe, Task
from ..spec.grid import Grid, ceil_div, round_up
from .bits import as_bytes
from .layouts import LINEAR, ScaleLayout, grown
from .shapes import FormError, covers, cropped, reshapes, shaped, wrong_shape


class Frame(NamedTuple):
    """What is stored, as far as storage must know. Unlike a task it needs no input, which a checkpoint lacks."""

    recipe: Recipe
    grid: Grid
    device: torch.device | str = "cpu"
    experts: int = 1
    expert_of_row: Tensor | None = None

    @staticmethod
    def of(task: Task) -> "Frame":
        owners = task.expert_of_row if task.recipe.experts else None
        return Frame(task.recipe, task.grid, task.x.device, task.experts, owners)

    @property
    def has_a_scale_matrix(self) -> bool:
        return not (self.recipe.blocking.flat or self.recipe.blocking.one_scale)


@dataclass(frozen=True)
class ScaleStorage:
    layout: ScaleLayout = LINEAR
    transposed: bool = False
    """The layout is applied to the transposed matrix."""
    repeated_rows: bool = False
    """The value of a 2-D block is stored once for each of its rows."""
    oversized: bool = False
    """In a layout without tiles, they are the top left of a matrix that may be larger than needed."""
    alignment: int = 1
    """There are values for the columns that pad the codes to this multiple."""
    shift: int = 0
    """Each is stored so many places before its own."""
    undone: bool = False
    """They were row-major, and have been read as if they had the layout. That takes whole tiles."""

    @property
    def runs_down_the_rows(self) -> bool:
        return self.transposed != self.layout.order.startswith("c0")

    def read(self, name: str, stored: Tensor, frame: Frame, in_words: bool = False) -> tuple[Tensor, Tensor | None]:
        """The row-major matrix, and the padding that its consumers read. `in_words` is for four bytes to an int32."""
        values, padding = self._read(name, stored, frame, in_words)
        return values.flatten().roll(self.shift).view(values.shape) if self.shift else values, padding

    def write(self, values: Tensor, frame: Frame) -> Tensor:
        values = values.flatten().roll(-self.shift).view(values.shape)
        if not frame.has_a_scale_matrix:
            return values
        layout = self.layout
        rows, columns, _ = self._matrix(frame)
        if self.transposed:
            values = values.T
        if self.repeated_rows:
            values = values.repeat_interleave(self._block_rows(frame), dim=0)[:rows]
        values = grown(values, rows, columns)
        if self.undone:
            return layout.restore(values, rows, columns).contiguous()
        if by_expert := self._rows_by_expert(frame):
            places, height = by_expert
            values = values.new_zeros((height, columns)).index_copy(0, places, values)
        stored = layout.arrange(values)
        if layout.exponents:
            stored = stored.flatten().view(torch.int32).view(len(stored), stored.shape[1] // 4)
        if layout.strided:
            return stored.T[:rows]
        return stored.flatten() if layout.is_swizzled else stored

    def locate(self, stored: Tensor, frame: Frame) -> Tensor:
        """The row-major matrix of each value's place in the flattened tensor, which must not hold words."""
        numbers = torch.arange(stored.numel(), device=frame.device).view(stored.shape)
        if self.layout.strided:
            numbers = numbers.new_empty_strided(stored.shape, stored.stride()).copy_(numbers)
        return self._read("scales", numbers, frame, in_words=False, checks_repeats=False)[0]

    def _read(
        self, name: str, stored: Tensor, frame: Frame, in_words: bool, checks_repeats: bool = True
    ) -> tuple[Tensor, Tensor | None]:
        grid = frame.grid
        blocking = frame.recipe.blocking
        if not grid.count and (blocking.whole_row or blocking.whole_column):
            return stored.new_empty(grid.scale_shape), None
        if not frame.has_a_scale_matrix:
            shape = (frame.experts, 1) if blocking.one_scale and stored.numel() != 1 else grid.scale_shape
            if stored.numel() != math.prod(shape) or in_words:
                raise wrong_shape(name, shape, as_bytes(stored) if in_words else stored)
            return shaped(stored, shape), None

        rows, columns, used = self._matrix(frame)
        padded = self._restore(name, stored, rows, columns, frame, in_words)
        values = cropped(padded, rows, used)
        used_rows = rows
        if self.repeated_rows:
            step = self._block_rows(frame)
            every_row, values = values, values[::step]
            used_rows = round_up(rows, step)
            if checks_repeats and not torch.equal(values.repeat_interleave(step, dim=0)[:rows], every_row):
                raise FormError(f"the {step} rows of a block must repeat one scale, and they differ")
        values = (values.T if self.transposed else values).contiguous()
        consumed = padded if self.layout.read_whole else cropped(padded, rows, columns)
        if consumed.numel() <= rows * used:
            return values, None
        return values, torch.cat((consumed[:used_rows, used:].flatten(), consumed[used_rows:].flatten()))

    def _restore(self, name: str, stored: Tensor, rows: int, columns: int, frame: Frame, in_words: bool) -> Tensor:
        """The matrix to which the layout was applied, with its padding."""
        layout = self.layout
        if layout.strided and _is_a_view(name, stored, rows, ceil_div(columns, 4) if in_words else columns, layout):
            view = stored.reshape(rows, stored.shape[-1])
            return as_bytes(view) if in_words else view
        if in_words:
            stored = as_bytes(stored)
            columns = round_up(columns, 4) if layout.is_row_major else columns
        if by_expert := self._rows_by_expert(frame):
            places, height = by_expert
            size = math.prod(layout.padded(height, columns))
            if stored.numel() >= size:  # Otherwise there is no room for each expert to start a tile.
                return layout.restore(stored.flatten()[:size], height, columns)[places]
        shape = layout.padded(rows, columns) if layout.is_swizzled else layout.stored_shape(rows, columns)
        has_tiles = layout.tile != (1, 1)
        if self.oversized and not has_tiles and covers(stored, *shape):
            return stored if layout.is_row_major else stored.T
        if not reshapes(stored, *shape, flat=has_tiles):
            raise wrong_shape(name, shape, stored)
        if self.undone:
            return layout.arrange(stored.reshape(rows, columns)).view(rows, columns)
        return layout.restore(stored, rows, columns)

    def _matrix(self, frame: Frame) -> tuple[int, int, int]:
        """The rows and columns that the layout is applied to, and how many of the columns are not alignment."""
        grid, blocking = frame.grid, frame.recipe.blocking
        if self.transposed:
            rows = grid.columns if self.repeated_rows else grid.across
            aligned = ceil_div(round_up(grid.rows, self.alignment), grid.block_rows)
            return rows, grid.down if blocking.whole_column else aligned, grid.down
        rows = grid.rows if self.repeated_rows else grid.down
        aligned = ceil_div(round_up(grid.columns, self.alignment), grid.block_columns)
        return rows, grid.across if blocking.whole_row else aligned, grid.across

    def _block_rows(self, frame: Frame) -> int:
        return frame.grid.block_columns if self.transposed else frame.grid.block_rows

    def _rows_by_expert(self, frame: Frame) -> tuple[Tensor, int] | None:
        """Where each expert may start a tile of its own: the place of each row then, and how many rows that makes."""
        if frame.expert_of_row is None or not self.layout.by_expert or self.transposed:
            return None
        owners = frame.expert_of_row[:: 1 if self.repeated_rows else frame.grid.block_rows]
        gaps = -torch.bincount(owners, minlength=frame.experts) % self.layout.tile[0]
        places = torch.arange(len(owners), device=owners.device) + (gaps.cumsum(0) - gaps)[owners]
        return places, len(owners) + int(gaps.sum())


ROW_MAJOR = ScaleStorage()


def _is_a_view(name: str, stored: Tensor, rows: int, width: int, layout: ScaleLayout) -> bool:
    """Whether it has the matrix's own shape. Its strides must then describe the layout."""
    if stored.ndim < 2 or stored.shape[-1] != width or stored.numel() != rows * width:
        return False
    height = stored.shape[-2]
    pitch = round_up(height, layout.tile[0])
    if not stored.numel() or ((height == 1 or stored.stride(-2) == 1) and (width == 1 or stored.stride(-1) == pitch)):
        return True
    if stored.is_contiguous() and stored.shape == (width, pitch):  # The bare buffer, which happens to be square.
        return False
    raise FormError(f"{name} must have the strides (1, {pitch}) of their layout, not {stored.stride()[-2:]}")
