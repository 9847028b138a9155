"""Tensors in safetensors files, read a piece at a time.

The library checks each header. It maps a file whole, so that every page read would stay in this process's memory;
the pieces are therefore read by their offsets.
"""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ....backends.errors import UsageError
from ....cases.files import open_safetensors, reading

FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64}
_INTEGERS = {"I8": torch.int8, "I16": torch.int16, "I32": torch.int32, "U32": torch.int32, "I64": torch.int64}
_PIECE = 2**21


@dataclass(frozen=True, slots=True)
class Stored:
    name: str
    path: Path
    dtype: str
    """As safetensors spells it."""
    shape: tuple[int, ...]
    start: int
    size: int
    """In bytes, as is `start`."""
    device: str = field(default="cpu", compare=False)
    """To which it is read."""
    held: tuple[int, Tensor] | None = field(default=None, compare=False)
    """Some of its bytes that have been read already, after the place of the first. They must not be changed."""

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def read_as(self) -> torch.dtype:
        """Floats of 8 bits are read as bytes."""
        return FLOATS.get(self.dtype) or _INTEGERS.get(self.dtype, torch.uint8)

    def read_bytes(self, first: int, size: int) -> Tensor:
        if self.holds(first, size):
            assert self.held
            return self.held[1][first - self.held[0] :][:size]
        data = torch.empty(size, dtype=torch.uint8, pin_memory=self.device != "cpu")
        if size:
            with reading(self.path), self.path.open("rb") as file:
                file.seek(self.start + first)
                if file.readinto(data.numpy().data) < size:
                    raise UsageError(f"{self.path}: truncated while it was being read")
        return data.to(self.device, non_blocking=True)

    def holds(self, first: int, size: int) -> bool:
        return self.held is not None and self.held[0] <= first <= self.held[0] + len(self.held[1]) - size

    def read(self, elements: range | None = None) -> Tensor:
        """Flat."""
        elements = range(self.count) if elements is None else elements
        width = self.read_as.itemsize
        return self.read_bytes(elements.start * width, len(elements) * width).view(self.read_as)

    def pieces(self) -> Iterator[range]:
        return runs_of(self.count, _PIECE)

    def holds_the_same_as(self, other: "Stored") -> bool:
        if (self.shape, self.dtype) != (other.shape, other.dtype):
            return False
        return self == other or all(torch.equal(self.read(piece), other.read(piece)) for piece in self.pieces())


@dataclass(frozen=True, slots=True)
class StoredMatrix:
    """One matrix of a stored tensor."""

    stored: Stored
    rows: int
    columns: int
    index: int = 0
    """Its place in a stack."""
    transposed: bool = False
    """Whether it is stored column by column."""

    @property
    def T(self) -> "StoredMatrix":
        return StoredMatrix(self.stored, self.columns, self.rows, self.index, not self.transposed)

    @property
    def size(self) -> int:
        return self.rows * self.columns * self.stored.read_as.itemsize

    def held(self) -> "StoredMatrix":
        first = self.index * self.size
        return replace(self, stored=replace(self.stored, held=(first, self.stored.read_bytes(first, self.size))))

    def read(self, rows: range) -> Tensor:
        first = self.index * self.rows * self.columns
        if self.transposed:
            return self._read_by_columns(first, rows)
        span = range(first + rows[0] * self.columns, first + (rows[-1] + 1) * self.columns)
        return self.stored.read(span).view(-1, self.columns)[:: rows.step].contiguous()

    def _read_by_columns(self, first: int, rows: range) -> Tensor:
        stored = self.stored
        width = stored.read_as.itemsize
        if stored.holds(first * width, self.size):
            whole = stored.read(range(first, first + self.rows * self.columns)).view(self.columns, self.rows)
            strip = whole[:, rows.start : rows.stop : rows.step].contiguous()  # torch turns only such a one quickly.
            return strip.T.clone(memory_format=torch.contiguous_format)
        bands = []
        with reading(stored.path):
            for band in runs_of(self.columns, max(16 * _PIECE // self.rows, 1)):
                start = stored.start + (first + band.start * self.rows) * width
                mapped = np.memmap(stored.path, f"i{width}", "r", start, (len(band), self.rows))
                bands.append(np.array(mapped[:, rows.start : rows.stop : rows.step]))
        return (
            torch.from_numpy(np.concatenate(bands))
            .to(stored.device)
            .view(stored.read_as)
            .T.clone(memory_format=torch.contiguous_format)
        )


def runs_of(count: int, step: int) -> Iterator[range]:
    return (range(start, min(start + step, count)) for start in range(0, count, step))


def metadata_in(path: Path) -> dict[str, str]:
    return _header(path)[0].get("__metadata__") or {}


def tensors_in(path: Path) -> list[Stored]:
    header, length = _header(path)
    header.pop("__metadata__", None)
    found = []
    for name, entry in header.items():
        start, end = entry["data_offsets"]
        found.append(Stored(name, path, entry["dtype"], tuple(entry["shape"]), 8 + length + start, end - start))
    return found


def _header(path: Path) -> tuple[dict[str, Any], int]:
    """With its length in bytes."""
    with reading(path), open_safetensors(path), path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        return json.loads(file.read(length)), length
