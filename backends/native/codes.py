"""How a backend's codes, and its zero points, are read and written."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..spec.formats import Integers
from ..spec.grid import ceil_div, round_up
from ..spec.task import Task
from .layouts import covers, cropped, reshapes, shaped
from .packing import IN_WORDS, pack, packed_shape, signed, unpack
from .returned import FormError, as_bytes, from_values, wrong_shape


class CodeForm(NamedTuple):
    """The part of a `NativeForm` that is about codes, for one task."""

    task: Task
    packed: str | None
    transposed: bool
    oversized: bool
    alignment: int | None
    unsigned: bool

    def read(self, stored: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """The canonical codes, and their padding."""
        task = self.task
        element = task.recipe.element
        rows, columns = self._matrix
        aligned = round_up(columns, self.alignment or 1)
        in_words = self.packed == "low" and stored.element_size() == 4 and not task.recipe.blocking.flat
        shape = packed_shape(rows, aligned, "int32" if in_words else self.packed, element.bits, self._block)
        if stored.is_floating_point() and stored.element_size() > 1 and not (self.packed or self.unsigned):
            stored = from_values("codes", stored, element, task).view(element.code_dtype)
        already_signed = stored.dtype == torch.int8 and not self.packed
        stored = self._bytes(stored)
        if not (self.oversized and covers(stored, *shape)):
            if not reshapes(stored, *shape, task.recipe.blocking.flat):
                raise self._wrong_shape(stored, shape)
            stored = shaped(stored, shape)
        codes = unpack(stored, self.packed, element.bits, self._block) if self.packed else stored
        if isinstance(element, Integers):
            codes = signed(codes, 8 if already_signed and not self.unsigned else element.bits, self.unsigned)
        padding = {"codes": codes[:rows, columns:].flatten().view(torch.uint8)} if aligned > columns else {}
        codes = cropped(codes, rows, columns)
        return shaped(codes.T if self.transposed else codes, task.grid.shape).contiguous(), padding

    def write(self, codes: Tensor) -> Tensor:
        codes = codes.reshape(self.task.grid.rows, self.task.grid.columns)
        if self.transposed:
            codes = codes.T.contiguous()
        if self.unsigned:
            codes = codes.view(torch.uint8) + self._lowest_as_unsigned
        return self._pack(codes.view(torch.uint8)) if self.packed else codes

    def place(self, stored: Tensor, row: int, column: int) -> tuple[int, int | None] | None:
        """Where a code sits in the flattened native bytes and, if they are packed, by how many bits it is shifted.

        None for the forms in which a code is not simply a byte or a nibble.
        """
        if self.packed not in (None, "low", "high") or self.unsigned or stored.element_size() != 1:
            return None
        if self.transposed:
            row, column = column, row
        width = stored.shape[1] if self.oversized else stored.numel() // self._matrix[0]
        if not self.packed:
            return row * width + column, None
        in_high_nibble = (column % 2 == 0) == (self.packed == "high")
        return row * width + column // 2, 4 if in_high_nibble else 0

    def read_zero_points(self, stored: Tensor, shape: torch.Size) -> Tensor:
        """As int32 in the scales' shape. Beside codes in words, words of zero points run down the rows."""
        down, across = shape
        if self.packed in IN_WORDS and stored.dtype == torch.int32:
            bits = self.task.recipe.element.bits
            words = ceil_div(down * bits, 32)
            expected = (across, words) if self.transposed else (words, across)
            if not reshapes(stored, *expected):
                raise wrong_shape("zero_points", expected, stored)
            by_column = stored.reshape(expected) if self.transposed else stored.reshape(expected).T
            return signed(unpack(as_bytes(by_column), self.packed, bits), bits, self.unsigned)[:, :down].T.int()
        if not reshapes(stored, down, across):
            raise wrong_shape("zero_points", shape, stored)
        if stored.is_floating_point() and (stored.frac().abs() > 0).any():
            raise FormError("zero_points must be whole numbers")
        return stored.reshape(shape).int() - (self._lowest_as_unsigned if self.unsigned else 0)

    def write_zero_points(self, zero_points: Tensor) -> Tensor:
        narrow = zero_points.to(torch.int8)
        if self.unsigned:
            narrow = narrow.view(torch.uint8) + self._lowest_as_unsigned
        if self.packed not in IN_WORDS:
            return narrow
        by_column = self._pack(narrow.view(torch.uint8).T)
        return by_column if self.transposed else by_column.T.contiguous()

    @property
    def _matrix(self) -> tuple[int, int]:
        grid = self.task.grid
        return (grid.columns, grid.rows) if self.transposed else (grid.rows, grid.columns)

    @property
    def _block(self) -> int:
        return self.task.grid.block_rows if self.transposed else self.task.grid.block_columns

    @property
    def _lowest_as_unsigned(self) -> int:
        return 2 ** (self.task.recipe.element.bits - 1)

    def _pack(self, codes: Tensor) -> Tensor:
        assert self.packed
        packed = pack(codes, self.packed, self.task.recipe.element.bits, self._block)
        return packed.contiguous().view(torch.int32) if self.packed in IN_WORDS else packed

    def _bytes(self, stored: Tensor) -> Tensor:
        if stored.element_size() == 1 and stored.dtype != torch.bool:
            return as_bytes(stored)
        if self.packed and stored.dtype in (torch.int32, torch.uint32):
            return as_bytes(stored)
        wanted = str(self.task.recipe.element.code_dtype).removeprefix("torch.")
        hint = "; for several codes a word, declare packed=int32" if stored.dtype == torch.int32 else ""
        raise FormError(f"codes must be {wanted}, one code per element, not {stored.dtype}{hint}")

    def _wrong_shape(self, stored: Tensor, shape: tuple[int, int]) -> FormError:
        rows, columns = self._matrix
        expected = shape if self.packed or self.transposed else self.task.grid.shape
        if not self.packed and stored.numel() == rows * ceil_div(columns, 2):
            return wrong_shape("codes", expected, stored, "for two codes a byte, declare packed=low or packed=high")
        if covers(stored, *shape):
            return wrong_shape("codes", expected, stored, "if they are padded, declare align=N or oversized=true")
        return wrong_shape("codes", expected, stored)
