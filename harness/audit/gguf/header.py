"""A GGUF file's metadata and list of tensors, held to the checks that llama.cpp makes of them.

The `gguf` package has a reader too. It believes any count, and takes seconds and gigabytes for a large tokenizer.
"""

import math
import mmap
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from ....backends.errors import UsageError
from ....backends.spec.grid import round_up
from ....cases.files import reading
from ..files.tensors import Stored

MOST_TENSORS = 2**16
MOST_KEYS = 2**12
MOST_ITEMS = 2**22
LARGEST_HEADER = 2**27

_MOST_PARTS = 2**12
_MOST_AXES = 4
_LONGEST_NAME = 256
_KEPT = 1024
"""Longer lists belong to the tokenizer."""
_LONGEST_TEXT = 2**16
_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf", re.IGNORECASE)
_NUMBERS = {
    GGUFValueType[name]: letter
    for name, letter in zip(
        ("UINT8", "INT8", "UINT16", "INT16", "UINT32", "INT32", "UINT64", "INT64", "FLOAT32", "FLOAT64", "BOOL"),
        "BbHhIiQqfd?",
        strict=True,
    )
}


class Skipped(NamedTuple):
    """Stands for a list that was not kept."""

    length: int
    kind: int
    start: int


@dataclass(frozen=True)
class GgufHeader:
    metadata: dict[str, Any]
    types: dict[str, str]
    """Of each key's value."""
    tensors: list[Stored]
    files: list[Path]


def first_part(path: Path) -> Path:
    numbered = _PART.fullmatch(path.name)
    return path.with_name(f"{numbered[1]}-00001-of-{numbered[3]}{path.suffix}") if numbered else path


def header_of(path: Path) -> GgufHeader:
    """With the tensors of all its parts, any of which may be given."""
    numbered = _PART.fullmatch(path.name)
    count = int(numbered[3]) if numbered else 1
    if not 0 < count <= _MOST_PARTS:
        raise UsageError(f"{path}: its name counts {count:,} parts, and the limit is {_MOST_PARTS:,}")
    files = [path]
    if numbered:
        files = [path.with_name(f"{numbered[1]}-{each + 1:05}-of-{count:05}{path.suffix}") for each in range(count)]
    first = None
    tensors: dict[str, Stored] = {}
    for number, file in enumerate(files):
        if numbered and not file.exists():
            raise UsageError(f"{file}: part {number + 1} of {count} is missing")
        part = _of_one_file(file, MOST_TENSORS - len(tensors))
        first = first or part
        _check_place(file, part.metadata, number, count)
        for stored in part.tensors:
            if tensors.setdefault(stored.name, stored) is not stored:
                raise UsageError(f"{file}: the model has two tensors named {stored.name}")
    assert first
    if (stated := first.metadata.get("split.tensors.count", len(tensors))) != len(tensors):
        raise UsageError(f"{files[0]}: it counts {stated} tensors, and its parts hold {len(tensors):,}")
    return GgufHeader(first.metadata, first.types, list(tensors.values()), files)


def items_of(path: Path, skipped: Skipped) -> list[Any]:
    with _mapped(path) as data:
        return _Cursor(path, data).items(skipped)


@contextmanager
def _mapped(path: Path) -> Iterator[mmap.mmap]:
    with reading(path), path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        yield data


def _check_place(file: Path, metadata: dict[str, Any], number: int, count: int) -> None:
    """llama.cpp finds the other parts by their names."""
    stated = metadata.get("split.no", 0), metadata.get("split.count") or 1
    if stated != (number, count):
        part = f"part {stated[0] + 1} of {stated[1]}" if isinstance(stated[0], int) else "a part with no number"
        by_name = f"part {number + 1} of {count}" if count > 1 else "a whole model"
        raise UsageError(f"{file}: it is {part}, and its name is that of {by_name}")


def _of_one_file(path: Path, most_tensors: int) -> GgufHeader:
    with _mapped(path) as data:
        cursor = _Cursor(path, data)
        cursor.check_version()
        tensors, keys = cursor.count("tensors", most_tensors), cursor.count("keys", MOST_KEYS)
        metadata: dict[str, Any] = {}
        types = {}
        for _ in range(keys):
            if (key := cursor.name()) in metadata:
                raise cursor.damaged(f"it has the key {key} twice")
            metadata[key] = cursor.value(kind := cursor.number("I"))
            types[key] = GGUFValueType(kind).name
        descriptors = [cursor.descriptor() for _ in range(tensors)]
        alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
            raise cursor.damaged("its general.alignment is no power of two")
        placed = _placed(path, descriptors, round_up(cursor.place, alignment), alignment, len(data))
        return GgufHeader(metadata, types, placed, [path])


class _Descriptor(NamedTuple):
    name: str
    type: GGMLQuantizationType
    shape: tuple[int, ...]
    offset: int


def _placed(path: Path, descriptors: list[_Descriptor], start: int, alignment: int, length: int) -> list[Stored]:
    """A descriptor has no size. Each tensor must start where the one before it ends."""
    tensors: list[Stored] = []
    end = start
    for name, kind, shape, offset in descriptors:
        values, size = GGML_QUANT_SIZES[kind]
        if shape[-1] % values:
            raise UsageError(f"{path}: {name} has rows of {shape[-1]:,}, which {kind.name} cannot cut into {values}s")
        if start + offset != start + round_up(end - start, alignment):
            if not tensors:
                raise UsageError(f"{path}: damaged: its first tensor, {name}, does not start where the data does")
            last = tensors[-1]
            room = f"{last.name} has {start + offset - last.start:,} bytes before the next tensor"
            raise UsageError(f"{path}: damaged: {room}, and {list(last.shape)} in {last.dtype} takes {last.size:,}")
        tensors.append(Stored(name, path, kind.name, shape, start + offset, math.prod(shape) // values * size))
        end = tensors[-1].start + tensors[-1].size
    if tensors and end > length:
        cut = next(each.name for each in tensors if each.start + each.size > length)
        raise UsageError(f"{path}: truncated in {cut}: it has {length:,} bytes, and its tensors need {end:,}")
    return tensors


class _Cursor:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path = path
        self._data = data
        self.place = 0

    def damaged(self, problem: str) -> UsageError:
        return UsageError(f"{self._path}: its header is damaged: {problem}")

    def check_version(self) -> None:
        if self._data[:4] != b"GGUF":
            is_a_pointer = self._data[:23] == b"version https://git-lfs"
            why = "a Git LFS pointer; run git lfs pull" if is_a_pointer else "no GGUF file: it does not start with GGUF"
            raise UsageError(f"{self._path}: it is {why}")
        self._skip(4)
        if (version := self.number("I")) not in (2, 3):
            found = f"version {version}" if version % 2**16 else "big-endian files"
            raise UsageError(f"{self._path}: audit does not read GGUF's {found}; it reads versions 2 and 3")

    def number(self, letter: str) -> Any:
        return self._numbers(letter, 1)[0]

    def count(self, what: str, most: int, letter: str = "Q") -> int:
        if (count := self.number(letter)) > most:
            raise self.damaged(f"it counts {count:,} {what}, and the limit is {most:,}")
        return count

    def name(self) -> str:
        start = self._skip(self.count("bytes in a name", _LONGEST_NAME))
        return self._data[start : self.place].decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind in _NUMBERS:
            return self.number(_NUMBERS[GGUFValueType(kind)])
        if kind == GGUFValueType.STRING:
            start = self._skip(self.number("Q"))
            return self._data[start : min(self.place, start + _LONGEST_TEXT)].decode(errors="replace")
        if kind != GGUFValueType.ARRAY:
            raise self.damaged(f"a value has the unknown type {kind}")
        kind, length = self.number("I"), self.count("items in a list", MOST_ITEMS)
        skipped = Skipped(length, kind, self.place)
        if kind == GGUFValueType.STRING:
            for _ in range(length):
                self._skip(self.number("Q"))
            return skipped
        if kind not in _NUMBERS:
            raise self.damaged(f"a list has items of type {kind}")
        if length <= _KEPT:
            return self.items(skipped)
        self._skip(length * struct.calcsize(_NUMBERS[GGUFValueType(kind)]))
        return skipped

    def items(self, skipped: Skipped) -> list[Any]:
        self.place = skipped.start
        if skipped.kind == GGUFValueType.STRING:
            return [self.value(skipped.kind) for _ in range(skipped.length)]
        return list(self._numbers(_NUMBERS[GGUFValueType(skipped.kind)], skipped.length))

    def descriptor(self) -> _Descriptor:
        name = self.name()
        sides = self._numbers("Q", self.count(f"axes in {name}", _MOST_AXES, "I"))
        kind, offset = self.number("I"), self.number("Q")
        if kind not in GGML_QUANT_SIZES:
            raise UsageError(f"{self._path}: {name} has the unknown type {kind}: it is newer than gguf, or damaged")
        return _Descriptor(name, GGMLQuantizationType(kind), sides[::-1] or (1,), offset)

    def _numbers(self, letter: str, count: int) -> tuple[Any, ...]:
        layout = f"<{count}{letter}"
        return struct.unpack_from(layout, self._data, self._skip(struct.calcsize(layout)))

    def _skip(self, size: int) -> int:
        """Gives where those bytes start."""
        self.place += size
        if self.place > LARGEST_HEADER:
            raise self.damaged(f"it counts more bytes than the limit, {LARGEST_HEADER >> 20} MiB")
        if self.place > len(self._data):
            raise UsageError(f"{self._path}: truncated in its header, after {len(self._data):,} bytes")
        return self.place - size
