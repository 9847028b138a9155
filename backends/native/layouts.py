"""Where each element of a matrix lies in memory, and the tables of scale layouts and of packings."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..spec.grid import ceil_div, round_up
from . import bits
from .shapes import cropped, shaped

HALF_A_BLOCK = -1
"""Among a packing's splits, for a size that the recipe gives."""


@dataclass(frozen=True)
class Layout:
    """Each axis is split into smaller ones, as by `reshape`, and these are stored in some order.

    Under `rows=(4, 32)` a row's number is `128 * r0 + 32 * r1 + r2`, and `columns` gives c0, c1 and so on alike.
    """

    order: str = "r0 c0"
    """The axes as they are stored. The last one runs fastest."""
    rows: tuple[int, ...] = ()
    columns: tuple[int, ...] = ()
    pad: tuple[int, int] = (1, 1)
    """The multiples to which rows and columns are padded, where that is more than the splits need."""

    def places(self, rows: int, columns: int) -> Tensor:
        """Each element's position in the flat storage. Every other position is padding.

        This defines the layout. `arrange` and `restore` do the same faster.
        """
        sizes = self._sizes(rows, columns)
        row_axes = 1 + len(self.rows)
        indices = [
            *torch.unravel_index(torch.arange(rows)[:, None], sizes[:row_axes]),
            *torch.unravel_index(torch.arange(columns), sizes[row_axes:]),
        ]
        place = torch.zeros((rows, columns), dtype=torch.int64)
        for axis in self._axes:
            place = place * sizes[axis] + indices[axis]
        return place

    def arrange(self, matrix: Tensor) -> Tensor:
        """Padded with zeros, in the shape that `stored_shape` gives."""
        rows, columns = self.padded(*matrix.shape)
        split = grown(matrix, rows, columns).reshape(self._sizes(rows, columns))
        return split.permute(self._axes).reshape(self.stored_shape(rows, columns)).contiguous()

    def restore(self, stored: Tensor, rows: int, columns: int) -> Tensor:
        """The matrix of `rows` by `columns`, with its padding still on."""
        if not self.is_row_major:
            sizes = self._sizes(rows, columns)
            stored = stored.reshape([sizes[axis] for axis in self._axes]).permute(self._axes_undone)
        return shaped(stored, self.padded(rows, columns))

    def padded(self, rows: int, columns: int) -> tuple[int, int]:
        return round_up(rows, self.tile[0]), round_up(columns, self.tile[1])

    def stored_shape(self, rows: int, columns: int) -> tuple[int, int]:
        """The size of the slowest axis, and that of all the others together."""
        if self.is_row_major:
            return self.padded(rows, columns)
        sizes = self._sizes(rows, columns)
        return sizes[self._axes[0]], math.prod(sizes[axis] for axis in self._axes[1:])

    @cached_property
    def tile(self) -> tuple[int, int]:
        return math.lcm(self.pad[0], math.prod(self.rows)), math.lcm(self.pad[1], math.prod(self.columns))

    @cached_property
    def is_row_major(self) -> bool:
        return self.order == "r0 c0"

    @cached_property
    def is_swizzled(self) -> bool:
        return bool(self.rows or self.columns)

    @cached_property
    def _axes(self) -> list[int]:
        """In the order in which they are stored, each by its number in row-major order."""
        return [int(name[1]) + (1 + len(self.rows) if name[0] == "c" else 0) for name in self.order.split()]

    @cached_property
    def _axes_undone(self) -> list[int]:
        return [self._axes.index(axis) for axis in range(len(self._axes))]

    def _sizes(self, rows: int, columns: int) -> tuple[int, ...]:
        """Of each axis, in row-major order."""
        rows, columns = self.padded(rows, columns)
        return rows // math.prod(self.rows), *self.rows, columns // math.prod(self.columns), *self.columns


@dataclass(frozen=True)
class ScaleLayout(Layout):
    read_whole: bool = False
    """Whether a GEMM reads it as it is, padding included. Others are swizzled first, by code that skips padding."""
    by_expert: bool = False
    """Whether each expert may start a tile of its own."""
    strided: bool = False
    """Whether it may also be given as a column-major view of the matrix."""
    exponents: bool = False
    """Whether it holds E8M0 bytes, four to an int32, even for a recipe with float scales."""


@dataclass(frozen=True)
class Packing(Layout):
    """A layout whose elements are bit fields. Each index of its slowest axis is one row of bytes."""

    widths: tuple[int, ...] = (4,)
    """The numbers of bits of the codes that it holds."""
    high_first: bool = False
    """Whether a byte is filled from its highest bit down."""
    word: int = 1
    """The number of bytes in the stored dtype. Each row is filled up to whole words."""
    transposed: bool = False
    """Whether it holds the transposed matrix, whose scales and zero points are then transposed too."""

    def in_blocks_of(self, block: int) -> Self:
        if HALF_A_BLOCK not in self.columns:
            return self
        half = max(block // 2, 1)
        return replace(self, columns=tuple(half if size == HALF_A_BLOCK else size for size in self.columns))

    def byte_shape(self, rows: int, columns: int, width: int) -> tuple[int, int]:
        height, fields = self.stored_shape(rows, columns)
        return height, round_up(fields * width, 8 * self.word) // 8

    def pack(self, fields: Tensor, width: int) -> Tensor:
        data = bits.pack(self.arrange(fields), width, self.high_first)
        data = grown(data, *self.byte_shape(len(fields), fields.shape[1], width))
        return data if self.word == 1 else data.flatten().view(torch.int32).view(len(data), data.shape[1] // 4)

    def unpack(self, data: Tensor, rows: int, columns: int, width: int) -> Tensor:
        """A matrix whose top left is the `rows` by `columns` fields."""
        fields = bits.unpack(data, width, self.high_first)
        if self.is_row_major:
            return fields
        return self.restore(cropped(fields, *self.stored_shape(rows, columns)), rows, columns)


@dataclass(frozen=True)
class Planes(Packing):
    """Each run of 32 codes is stored as planes of 4, 2 or 1 of their bits, the lowest plane first."""

    def pack(self, fields: Tensor, width: int) -> Tensor:
        runs = self.arrange(fields).unflatten(1, (-1, 32))
        planes = [bits.pack(runs >> lowest, size) for lowest, size in _planes_of(width)]
        return torch.cat(planes, dim=2).flatten(1).view(torch.int32)

    def unpack(self, data: Tensor, rows: int, columns: int, width: int) -> Tensor:
        runs = data.unflatten(1, (-1, 4 * width))
        fields = data.new_zeros((*runs.shape[:2], 32))
        for lowest, size in _planes_of(width):
            fields |= bits.unpack(runs[..., 4 * lowest : 4 * (lowest + size)].contiguous(), size) << lowest
        return fields.flatten(1)


def _planes_of(width: int) -> list[tuple[int, int]]:
    """For each plane, the lowest of its bits and their number."""
    sizes = [size for size in (8, 4, 2, 1) if width & size]
    return [(sum(sizes[:position]), size) for position, size in enumerate(sizes)]


@dataclass(frozen=True)
class WholeFields(Packing):
    """No code lies across two words, so that some bits of each may be left over."""

    def byte_shape(self, rows: int, columns: int, width: int) -> tuple[int, int]:
        return rows, 4 * ceil_div(columns, 32 // width)

    def pack(self, fields: Tensor, width: int) -> Tensor:
        by_word = grown(fields, len(fields), round_up(fields.shape[1], 32 // width)).unflatten(1, (-1, 32 // width))
        return bits.pack(by_word, width).flatten(1).view(torch.int32)

    def unpack(self, data: Tensor, rows: int, columns: int, width: int) -> Tensor:
        return bits.unpack(data.unflatten(1, (-1, 4)), width)[..., : 32 // width].flatten(1)


def grown(matrix: Tensor, rows: int, columns: int) -> Tensor:
    """With zeros below it and to its right."""
    return pad(matrix, (0, columns - matrix.shape[1], 0, rows - matrix.shape[0]))


# docs/functions.md describes each row of these two tables.

SCALE_LAYOUTS = {
    "linear": ScaleLayout(),
    "128x4": ScaleLayout("r0 c0 r2 r1 c1", rows=(4, 32), columns=(4,), read_whole=True, by_expert=True),
    "8x4": ScaleLayout("r0 c0 r1 c1", rows=(8,), columns=(4,), read_whole=True, by_expert=True),
    "padded": ScaleLayout(pad=(128, 4), by_expert=True),
    "transposed": ScaleLayout("c0 r0"),
    "tma": ScaleLayout("c0 r0", pad=(4, 1), strided=True),
    "ue8m0": ScaleLayout("c0 r0 c1", columns=(4,), pad=(4, 4), strided=True, exponents=True),
    "amd": ScaleLayout("r0 c0 c2 r2 c1 r1", rows=(2, 16), columns=(2, 4), pad=(256, 8)),
}

PACKINGS = {
    "low": Packing(),
    "high": Packing(high_first=True),
    "gguf": Packing("r0 c0 c2 c1", columns=(2, HALF_A_BLOCK)),
    "rows": Packing("r0 c0 r1", rows=(2,)),
    "int32": Packing(widths=(2, 3, 4, 5, 6, 7, 8), word=4),
    "awq": Packing("r0 c0 c2 c1", columns=(4, 2), word=4, transposed=True),
}

LINEAR = SCALE_LAYOUTS["linear"]

# Only checkpoints have these.
PLANES = Planes(pad=(1, 32), widths=(3, 5, 6, 7), word=4)
WHOLE_FIELDS = WholeFields(widths=(3, 5, 6, 7), word=4)
