"""Conversion between a backend's own arrangement of bytes and the canonical form."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch

from ..protocol import Quantized, Statistics, Task
from . import layouts

_STATISTICS = ("scale_codes", "scale_scales", "offset")
_SCALE_BYTES = {"nvfp4": torch.float8_e4m3fn, "mx": torch.float8_e8m0fnu}


class FormError(TypeError):
    """An output has the wrong keys, dtype or shape. The message says what was expected."""


@dataclass(frozen=True)
class NativeForm:
    """How a backend arranges its output. The default is the canonical form."""

    packed: str | None = None
    """Which nibble holds the first of two codes."""
    scales: str = "linear"
    inverse: bool = False
    """The float32 scales encode rather than decode."""
    transposed_codes: bool = False
    repeated_rows: bool = False
    """The scale of a 2-D block is stored once for each of its rows."""
    oversized: bool = False
    """The codes, and linear or transposed scales, are matrices that may be larger than needed."""
    alignment: int | None = None
    """Columns are padded to this multiple with zero bytes."""

    def read(self, native: Any, task: Task) -> Quantized:
        """The canonical form of `native`: a dict of tensors or, for `fp8-experts`, of lists with one per expert."""
        if task.tokens is not None and isinstance(native, Mapping) and isinstance(native.get("codes"), list | tuple):
            return replace(self, transposed_codes=True).read(_join_experts(native, task, task.tokens), task)
        fields = _fields(native, task)
        codes, padding = self._read_codes(fields["codes"], task)
        amax = _scalar(fields["amax"], "amax") if "amax" in fields and task.recipe.has_amax else None
        if task.recipe.nested:
            statistics = _read_statistics(fields, task)
            return Quantized(codes, statistics.decode(task.recipe), statistics=statistics, native=fields)
        scales, scale_padding = self._read_scales(fields["scales"], task)
        inverse = scales if self.inverse else None
        scales = scales.reciprocal() if self.inverse else scales
        return Quantized(codes, scales, amax, None, inverse, padding | scale_padding, fields)

    def write(self, quantized: Quantized, task: Task) -> dict[str, torch.Tensor]:
        """The inverse of `read`, to feed a backend's decoder."""
        grid = task.grid
        codes = quantized.codes.reshape(grid.rows, grid.columns)
        codes = codes.T.contiguous() if self.transposed_codes else codes
        native = {"codes": layouts.pack(codes, self.packed) if self.packed else codes}
        if quantized.amax is not None:
            native["amax"] = quantized.amax
        if stored := quantized.statistics:
            return native | dict(zip(_STATISTICS, (stored.codes, stored.scales, stored.offset), strict=True))
        scales = quantized.scales.reciprocal() if self.inverse else quantized.scales
        if self.repeated_rows:
            scales = scales.repeat_interleave(grid.block_rows, dim=0)[: grid.rows]
        return native | {"scales": layouts.arrange(scales, self.scales) if scales.ndim == 2 else scales}

    def scale_index(self, stored: torch.Tensor, task: Task, block: int) -> int:
        """Where a block's scale sits in the flattened native scales."""
        grid = task.grid
        if task.recipe.scheme == "codebook" or task.recipe.per_tensor:
            return block % stored.numel()
        rows, step = (grid.rows, grid.block_rows) if self.repeated_rows else (grid.down, 1)
        across = math.ceil(self._aligned(grid.columns) / grid.block_columns)
        indices = self._restore(torch.arange(stored.numel()).view(stored.shape), rows, across)
        return int(indices[block // grid.across * step, block % grid.across])

    def code_index(self, stored: torch.Tensor, task: Task, row: int, column: int) -> tuple[int, int | None]:
        """Where a code sits in the flattened native codes and, if they are packed, by how many bits it is shifted."""
        rows = task.grid.columns if self.transposed_codes else task.grid.rows
        row, column = (column, row) if self.transposed_codes else (row, column)
        width = stored.shape[1] if self.oversized else stored.numel() // rows
        if not self.packed:
            return row * width + column, None
        return row * width + column // 2, 4 * ((column % 2) ^ (self.packed == "high"))

    def _read_codes(self, stored: torch.Tensor, task: Task) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        grid = task.grid
        if stored.element_size() != 1 or stored.dtype == torch.bool:
            raise FormError(f"codes must be uint8, one code per element, not {stored.dtype}")
        stored = _as_bytes(stored)
        rows, columns = (grid.columns, grid.rows) if self.transposed_codes else (grid.rows, grid.columns)
        per_byte = 2 if self.packed else 1
        width = math.ceil(self._aligned(columns) / per_byte)
        if not (self.oversized and _covers(stored, rows, width)):
            if not _reshapes(stored, rows, width, flat=task.recipe.scheme == "codebook"):
                half = not self.packed and stored.numel() == rows * math.ceil(columns / 2)
                canonical = (rows, width) if self.packed or self.transposed_codes else grid.shape
                _refuse("codes", canonical, stored, "for two codes a byte, declare packed=low or packed=high" * half)
            stored = layouts.shaped(stored, (rows, width))
        codes = layouts.unpack(stored, self.packed) if self.packed else stored
        padding = {"codes": codes[:rows, columns:].flatten()} if self._aligned(columns) > columns else {}
        codes = _cropped(codes, rows, columns)
        return layouts.shaped(codes.T if self.transposed_codes else codes, grid.shape).contiguous(), padding

    def _read_scales(self, stored: torch.Tensor, task: Task) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        grid, recipe = task.grid, task.recipe
        stored = _scale_bits(stored, task)
        if recipe.scheme == "codebook" or recipe.per_tensor:
            if stored.numel() != math.prod(grid.scale_shape):
                _refuse("scales", grid.scale_shape, stored)
            return layouts.shaped(stored, grid.scale_shape), {}
        rows = grid.rows if self.repeated_rows else grid.down
        across = math.ceil(self._aligned(grid.columns) / grid.block_columns)
        full = self._restore(stored, rows, across)
        scales = _cropped(full, rows, grid.across)
        if self.repeated_rows:
            scales, every_row = scales[:: grid.block_rows], scales
            if not torch.equal(scales.repeat_interleave(grid.block_rows, dim=0)[:rows], every_row):
                raise FormError(f"the {grid.block_rows} rows of a block must repeat one scale, and they differ")
        # GEMMs read swizzled tiles whole. Other layouts are swizzled first, by code that reads only the matrix.
        consumed = full if self.scales in layouts.SWIZZLED else _cropped(full, rows, across)
        used = grid.down * grid.block_rows if self.repeated_rows else rows
        padded = consumed.numel() > rows * grid.across and recipe.scale_format is not None
        return scales.contiguous(), {"scales": layouts.margin(consumed, used, grid.across)} if padded else {}

    def _restore(self, stored: torch.Tensor, rows: int, across: int) -> torch.Tensor:
        shape = layouts.padded_shape(rows, across, self.scales)
        if self.scales in ("linear", "transposed"):
            shape = (across, rows) if self.scales == "transposed" else shape
            if self.oversized and _covers(stored, *shape):
                return stored.T if self.scales == "transposed" else stored
            fits = _reshapes(stored, *shape)
        else:
            fits = stored.numel() == math.prod(shape)
        if not fits:
            _refuse("scales", shape, stored, _layout_hint(stored, rows, across, self.scales))
        return layouts.restore(stored, rows, across, self.scales)

    def _aligned(self, columns: int) -> int:
        return columns + -columns % (self.alignment or 1)


def _fields(native: Any, task: Task) -> dict[str, torch.Tensor]:
    required = ("codes", *(_STATISTICS if task.recipe.nested else ("scales",)))
    is_dict = isinstance(native, Mapping)
    if not is_dict or any(native.get(key) is None for key in required):
        expected = ", ".join(required) + " and, if exposed, amax" * task.recipe.has_amax
        got = f"the keys {', '.join(map(str, native)) or 'none'}" if is_dict else type(native).__name__
        raise FormError(f"expected a dict with {expected}; got {got}")
    fields = {}
    for key in (*required, "amax"):
        value = native.get(key)
        if isinstance(value, torch.Tensor):
            ready = not value.requires_grad and value.device == task.x.device
            fields[key] = value if ready else value.detach().to(task.x.device)
        elif key in ("amax", "offset") and isinstance(value, int | float):
            fields[key] = torch.tensor(value, dtype=torch.float32, device=task.x.device)
        elif value is not None:
            raise FormError(f"{key} must be a torch.Tensor, not {type(value).__name__}")
    return fields


def _join_experts(native: Mapping[str, Any], task: Task, tokens: tuple[int, ...]) -> dict[str, torch.Tensor]:
    width = task.grid.columns
    shapes = {"codes": [(width, count) for count in tokens], "scales": [(count // 128, width) for count in tokens]}
    if task.x.numel() == 0 and not native["codes"]:
        empty = task.x.new_empty(0, dtype=torch.float32)
        return {"codes": empty.to(torch.uint8), "scales": empty}
    for key, expected in shapes.items():
        parts = native.get(key)
        found = [tuple(getattr(part, "shape", ())) for part in parts] if isinstance(parts, list | tuple) else None
        if found != expected:
            raise FormError(f"{key} must be a list of one tensor per expert, with shapes {expected}, not {found}")
    codes = [part.view(torch.uint8) if part.element_size() == 1 else part for part in native["codes"]]
    return {"codes": torch.cat(codes, dim=1), "scales": torch.cat(list(native["scales"]))}


def _scalar(stored: torch.Tensor, name: str) -> torch.Tensor:
    if stored.numel() != 1 or stored.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise FormError(f"{name} must be a float32 scalar, not {stored.dtype} of shape {tuple(stored.shape)}")
    return layouts.shaped(stored, ()).float()


def _scale_bits(stored: torch.Tensor, task: Task) -> torch.Tensor:
    format = task.recipe.scale_format
    if format is None:
        if stored.dtype != torch.float32:
            raise FormError(f"scales must be float32 multipliers, not {stored.dtype}")
        return stored
    if stored.dtype not in (torch.uint8, _SCALE_BYTES[task.recipe.scheme]):
        raise FormError(f"scales must be uint8, the raw {format.name.upper()} bits, not {stored.dtype}")
    return _as_bytes(stored)


def _read_statistics(fields: Mapping[str, torch.Tensor], task: Task) -> Statistics:
    count = task.grid.count
    expected = {
        "scale_codes": (torch.uint8, count),
        "scale_scales": (torch.float32, math.ceil(count / task.recipe.statistics.block[1])),
    }
    for name, (dtype, length) in expected.items():
        if fields[name].dtype != dtype:
            raise FormError(f"{name} must be {dtype}, not {fields[name].dtype}")
        if fields[name].numel() != length:
            _refuse(name, (length,), fields[name])
    codes, scales = (fields[name].flatten() for name in expected)
    return Statistics(codes, scales, _scalar(fields["offset"], "offset"))


# A view that changes nothing still costs microseconds, and a fast kernel's whole call takes about fifty.
def _as_bytes(stored: torch.Tensor) -> torch.Tensor:
    return stored if stored.dtype == torch.uint8 else stored.view(torch.uint8)


def _cropped(matrix: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    return matrix if matrix.shape == (rows, columns) else matrix[:rows, :columns]


def _covers(stored: torch.Tensor, rows: int, columns: int) -> bool:
    return stored.ndim == 2 and stored.shape[0] >= rows and stored.shape[1] >= columns


def _reshapes(stored: torch.Tensor, rows: int, columns: int, flat: bool = False) -> bool:
    """Whether `stored` can only mean this matrix: axes may be split or merged, but not exchanged."""
    exchanged = not flat and stored.shape == (columns, rows) and rows != columns and min(rows, columns) > 1
    return stored.numel() == rows * columns and not exchanged


def _layout_hint(stored: torch.Tensor, rows: int, across: int, declared: str) -> str:
    if declared == "linear" and stored.shape == (across, rows):
        return "they look transposed: declare scales=transposed"
    for layout in ("linear", "128x4", "8x4"):
        if layout != declared and stored.numel() == math.prod(layouts.padded_shape(rows, across, layout)):
            return f"that is the size of the {layout} layout: declare scales={layout}"
    return ""


def _refuse(name: str, shape: tuple[int, ...], stored: torch.Tensor, hint: str = "") -> NoReturn:
    raise FormError(f"{name} must have shape {tuple(shape)}, not {tuple(stored.shape)}" + (f"; {hint}" if hint else ""))
