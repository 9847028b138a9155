"""How codes, scales and zero points are stored, in a kernel's output, a decoder's input or a checkpoint."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..spec import Quantized, Recipe
from ..spec.formats import E8M0, Integers
from ..spec.grid import Grid, round_up
from .bits import as_bytes, signed
from .layouts import Packing, grown
from .scale_storage import ROW_MAJOR, Frame, ScaleStorage
from .shapes import FormError, covers, cropped, reshapes, shaped, wrong_shape

_ONE_A_BYTE = Packing(widths=(8,))


class CodePlace(NamedTuple):
    """Where a code lies among the flattened bytes."""

    byte: int
    shift: int
    width: int


@dataclass(frozen=True)
class Storage:
    """The default is the canonical form."""

    packing: Packing | None = None
    transposed_codes: bool = False
    oversized: bool = False
    """The codes are the top left of a matrix that may be larger than needed."""
    alignment: int = 1
    """Each stored row of codes is padded to this multiple with zero bytes, or with the code of zero."""
    unsigned: bool = False
    """Integer codes and zero points are counted up from the lowest."""

    scales: ScaleStorage = ROW_MAJOR
    inverse: bool = False
    """The scales encode rather than decode."""
    amaxes_for_scales: bool = False
    """Each block's amax is stored, and its reader divides by the largest code."""
    exponent_bias: int = 127

    zero_points: ScaleStorage | None = None
    """Where they do not lie as the scales do."""
    zero_point_packing: Packing | None = None
    """Where words of them are not packed as the codes are."""
    zero_point_offset: int = 0
    """What is added to each before it is stored. A symmetric recipe's are zeros, which are not stored."""
    zero_point_sign: int = 1
    zero_points_wrap: bool = False
    """Only as many of their bits count as a code has."""
    zero_points_borrow: bool = False
    """An offset of -1 is taken from a word of them as one number, so that a field of 0 borrows from the next."""

    def read(self, tensors: Mapping[str, Tensor], frame: Frame, **known: Any) -> Quantized:
        """`known` holds the other attributes of `Quantized`, and stands in for scales that are not stored."""
        codes, padding = self.read_codes(tensors["codes"], frame)
        if "scales" in tensors:
            scales, scale_padding = self.read_scales(tensors["scales"], frame)
            known |= scales
            padding |= scale_padding
        if "zero_points" in tensors:
            known["zero_points"] = self.read_zero_points(tensors["zero_points"], known["scales"].shape, frame)
        return Quantized(codes, **known, padding=padding)

    def write(self, quantized: Quantized, frame: Frame) -> dict[str, Tensor]:
        tensors = {"codes": self.write_codes(quantized.codes, frame)}
        if not frame.recipe.nested:
            tensors["scales"] = self.write_scales(quantized, frame)
        if quantized.zero_points is not None:
            tensors["zero_points"] = self.write_zero_points(quantized.zero_points, frame)
        return tensors

    def read_codes(self, stored: Tensor, frame: Frame) -> tuple[Tensor, dict[str, Tensor]]:
        """The canonical codes, and their padding."""
        element = frame.recipe.element
        packing, width = self._fields(frame, stored.element_size())
        rows, columns, aligned = self._matrix(frame.grid)
        shape = packing.byte_shape(rows, aligned, width)
        data = as_bytes(stored)
        if not (self.oversized and covers(data, *shape)):
            if not reshapes(data, *shape, frame.recipe.blocking.flat):
                is_canonical = not self.packing and shape == (frame.grid.rows, frame.grid.columns)
                in_words = (shape[0], shape[1] // stored.element_size())
                raise wrong_shape("codes", frame.grid.shape if is_canonical else in_words, stored)
            data = shaped(data, shape)
        codes = packing.unpack(data, rows, aligned, width)
        padding = {}
        if aligned > columns and not frame.recipe.has_zero_points:  # Under a zero point any code may stand for zero.
            margin = codes[:rows, columns:aligned].flatten()
            padding["codes"] = margin.where(margin != half_range(frame.recipe), 0) if self.unsigned else margin
        codes = cropped(codes, rows, columns)
        if isinstance(element, Integers):
            has_its_sign = stored.dtype == torch.int8 and not (self.packing or self.unsigned)
            codes = signed(codes, 8 if has_its_sign else element.bits, self.unsigned)
        return shaped(codes.T if self.transposed_codes else codes, frame.grid.shape).contiguous(), padding

    def write_codes(self, codes: Tensor, frame: Frame) -> Tensor:
        matrix = codes.reshape(frame.grid.rows, frame.grid.columns)
        if self.transposed_codes:
            matrix = matrix.T
        matrix = grown(matrix, len(matrix), round_up(matrix.shape[1], self.alignment)).contiguous()
        if self.unsigned:
            matrix = matrix.view(torch.uint8) + half_range(frame.recipe)
        packing, width = self._fields(frame)
        return packing.pack(matrix.view(torch.uint8), width) if self.packing else matrix

    def code_shape(self, frame: Frame) -> tuple[int, int]:
        """In bytes."""
        packing, width = self._fields(frame)
        rows, _, aligned = self._matrix(frame.grid)
        return packing.byte_shape(rows, aligned, width)

    def locate_code(self, stored: Tensor, row: int, column: int, frame: Frame) -> CodePlace | None:
        """None for a code that lies across two bytes."""
        packing, width = self._fields(frame, stored.element_size())
        rows, _, aligned = self._matrix(frame.grid)
        height, fields = packing.stored_shape(rows, aligned)
        place = packing.places(rows, aligned)[(column, row) if self.transposed_codes else (row, column)]
        stored_row, field = divmod(int(place), fields)
        byte, shift = divmod(field * width, 8)
        if shift + width > 8:
            return None
        data = as_bytes(stored)
        pitch = data.shape[1] if self.oversized and data.ndim == 2 else data.numel() // height
        return CodePlace(stored_row * pitch + byte, 8 - width - shift if packing.high_first else shift, width)

    def read_scales(self, stored: Tensor, frame: Frame) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The attributes of `Quantized` that hold them, and their padding."""
        recipe = frame.recipe
        in_words = stored.dtype == torch.int32
        if stored.element_size() == 1:
            stored = as_bytes(stored)
        scales, padding = self.scales.read("scales", stored, frame, in_words)
        if recipe.scale_format:
            if recipe.scale_format is E8M0 and (self.inverse or self.exponent_bias != 127):
                scales = 254 - scales if self.inverse else scales + (127 - self.exponent_bias) % 256
            return {"scales": scales}, {} if padding is None else {"scales": padding}
        found: dict[str, Any] = {"narrow_scales": scales if scales.element_size() == 2 else None}
        scales = E8M0.decode(scales) if scales.dtype == torch.uint8 else scales.float()
        found["inverse_scales"] = scales if self.inverse else None
        if self.inverse:
            scales = scales.reciprocal()
        if self.amaxes_for_scales:
            scales = scales / torch.full_like(scales, recipe.target)
        return found | {"scales": scales}, {}

    def write_scales(self, quantized: Quantized, frame: Frame) -> Tensor:
        scales = quantized.scales
        if frame.recipe.scale_format is E8M0:
            scales = 254 - scales if self.inverse else scales + (self.exponent_bias - 127) % 256
        elif quantized.narrow_scales is not None:
            scales = quantized.narrow_scales
        elif self.inverse:
            scales = scales.reciprocal() if quantized.inverse_scales is None else quantized.inverse_scales
        elif self.amaxes_for_scales:
            scales = scales * frame.recipe.target
        if self.scales.layout.exponents and scales.is_floating_point():
            scales = (scales.view(torch.int32) >> 23).to(torch.uint8)
        return self.scales.write(scales, frame)

    def read_zero_points(self, stored: Tensor | None, shape: tuple[int, ...], frame: Frame) -> Tensor | None:
        """As int32, in the scales' `shape`. Beside codes in words, words of zero points run down the rows."""
        width = frame.recipe.element.bits
        half = half_range(frame.recipe)
        if stored is None:
            offset = self.zero_point_offset
            return torch.full(shape, -offset, dtype=torch.int32, device=frame.device) if offset else None
        offset = self.zero_point_offset
        if (packing := self.zero_point_words) and stored.dtype == torch.int32:
            if ones := self._ones_taken(width):
                stored, offset = stored + ones, 0
            down, across = shape
            words = packing.byte_shape(across, down, width)[1] // 4
            expected = (across, words) if self._zero_point_storage.runs_down_the_rows else (words, across)
            if not reshapes(stored, *expected):
                raise wrong_shape("zero_points", expected, stored)
            stored = stored.reshape(expected)
            by_column = stored if self._zero_point_storage.runs_down_the_rows else stored.T
            fields = packing.unpack(as_bytes(by_column), across, down, width)
            points = signed(fields, width, self.unsigned)[:, :down].T.int().contiguous()
        else:
            points, _ = self._zero_point_storage.read("zero_points", stored, frame)
            if points.numel() != math.prod(shape):
                raise wrong_shape("zero_points", shape, stored)
            if points.is_floating_point() and (points.frac().abs() > 0).any():
                raise FormError("zero_points must be whole numbers")
            points = points.int() - half if self.unsigned else points.int()
        if offset or self.zero_point_sign < 0:
            points = (points - offset) * self.zero_point_sign
        return (points + half) % (2 * half) - half if self.zero_points_wrap else points

    def write_zero_points(self, zero_points: Tensor, frame: Frame) -> Tensor:
        """As bytes, unless some do not fit one."""
        ones = self._ones_taken(frame.recipe.element.bits)
        points = zero_points * self.zero_point_sign + (0 if ones else self.zero_point_offset)
        if self.unsigned:
            points = points + half_range(frame.recipe)
        if self.zero_points_wrap:
            points = points % (2 * half_range(frame.recipe))
        narrow = points.to(torch.uint8 if self.unsigned else torch.int8)
        if packing := self.zero_point_words:
            by_column = packing.pack(narrow.view(torch.uint8).T, frame.recipe.element.bits) - ones
            return by_column if self._zero_point_storage.runs_down_the_rows else by_column.T.contiguous()
        return self._zero_point_storage.write(narrow if (narrow == points).all() else points, frame)

    @property
    def _zero_point_storage(self) -> ScaleStorage:
        return self.zero_points or self.scales

    @property
    def zero_point_words(self) -> Packing | None:
        """The packing of zero points, if they may have one."""
        packing = self.zero_point_packing or self.packing
        return packing if packing and packing.word == 4 else None

    def _ones_taken(self, width: int) -> int:
        """A word with 1 in each field, if that is taken from each word of zero points, and otherwise 0."""
        if self.zero_points_borrow and self.zero_point_offset == -1 and self.zero_point_words and not 32 % width:
            return (2**32 - 1) // (2**width - 1)
        return 0

    def _matrix(self, grid: Grid) -> tuple[int, int, int]:
        """The rows and columns of the codes as they are packed, and the columns with their padding."""
        rows, columns = (grid.columns, grid.rows) if self.transposed_codes else (grid.rows, grid.columns)
        return rows, columns, round_up(columns, self.alignment)

    def _fields(self, frame: Frame, itemsize: int = 1) -> tuple[Packing, int]:
        """The packing of the codes, which come in a dtype of that size, and the bits that each takes."""
        if not self.packing:
            return _ONE_A_BYTE, 8
        grid = frame.grid
        packing = self.packing.in_blocks_of(grid.block_rows if self.transposed_codes else grid.block_columns)
        if itemsize > packing.word:
            packing = replace(packing, word=itemsize)
        return packing, frame.recipe.element.bits


def half_range(recipe: Recipe) -> int:
    return 2 ** (recipe.element.bits - 1)
