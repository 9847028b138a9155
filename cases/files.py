"""Real tensors as input: safetensors, .npy and .pt files, read one tensor at a time and never unpickled freely."""

import fnmatch
import math
import pickle
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from ..backends.documents import DEEPEST, too_deep
from ..backends.errors import UsageError, choose, one_line
from ..backends.spec import Recipe, Task
from .case import MOST_ELEMENTS
from .model_folders import tensor_files
from .source import SMALL_INPUT, Source

_KINDS = {".safetensors": "safetensors", ".npy": "npy", ".pt": "torch", ".pth": "torch", ".bin": "torch"}
_LARGEST_HEADER = 100_000_000
_MOST_ENTRIES = 1_000_000
"""In a .pt file, where one list may hold another many times over."""

_QUANTIZED_DTYPES = re.compile(r"F8|F6|F4|U8|I8|U32|I32|float8|float4|uint8|int8|uint32|int32")
_SCALE_NAMES = re.compile(r"scale|absmax|quant_state|\.SCB$")


class _Listed(NamedTuple):
    name: str
    dtype: str
    elements: int


@dataclass(frozen=True)
class StoredTensor(Source):
    path: Path
    name: str
    label: str
    """The file's name, with as much of its folder as tells it from the other files."""
    elements: int

    @property
    def id(self) -> str:
        return f"{self.label}:{self.name}" if self.name else self.label

    @property
    def is_small(self) -> bool:
        return self.elements <= SMALL_INPUT

    @property
    def options(self) -> tuple[str, ...]:
        return ("--input", str(self.path), *(("--tensors", self.name) if self.name else ()))

    def task(self, recipe: Recipe, device: str) -> Task:
        return Task.of(recipe, self._load().detach().contiguous().to(device))

    def _load(self) -> Tensor:
        with reading(self.path):
            if _kind(self.path) == "npy":
                array = _open_npy(self.path)
                return torch.from_numpy(np.array(array, dtype=array.dtype.newbyteorder("=")))
            if _kind(self.path) == "safetensors":
                return held_open(self.path).get_tensor(self.name).clone()
            tensor = held_open(self.path)[self.name]
            if tensor.is_meta:
                raise UsageError(f"{self.path}: {self.name} is a meta tensor, which holds no values")
            return tensor.to_dense().clone()


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns whatever goes wrong with a file into one line that names it."""
    if not path.is_file():
        raise UsageError(f"{path}: {'is a folder, not a file' if path.is_dir() else 'no such file'}")
    if path.stat().st_size == 0:
        raise UsageError(f"{path}: the file is empty")
    try:
        yield
    except UsageError:
        raise
    except pickle.UnpicklingError as error:
        raise UsageError(f"{path}: holds more than tensors or is damaged, so weights_only refuses it") from error
    except PermissionError as error:
        raise UsageError(f"{path}: permission denied") from error
    except RecursionError:
        raise too_deep(path) from None
    except Exception as error:
        raise UsageError(f"{path}: truncated or damaged ({one_line(error)})") from error


def open_safetensors(path: Path) -> Any:
    """Use inside `reading`. The header's length is checked before anything is read or allocated on its word."""
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"version https://git-lfs"):
        raise UsageError(f"{path}: is a Git LFS pointer, not the file itself; run git lfs pull")
    claimed = int.from_bytes(start[:8], "little")
    size = path.stat().st_size
    if claimed > size - 8:
        sizes = f"its header claims {claimed:,} bytes, the file has {size:,}"
        raise UsageError(f"{path}: truncated or not safetensors: {sizes}")
    if claimed > _LARGEST_HEADER:
        raise UsageError(f"{path}: its header is larger than the limit of {_LARGEST_HEADER:,} bytes")
    return safe_open(path, "pt")


def held_open(path: Path) -> Any:
    """A safetensors file, or a .pt file's tensors by name. Opening one takes as long as its list of tensors is."""
    status = path.stat()
    return _opened(path, status.st_ino, status.st_mtime_ns, status.st_size)


@lru_cache(maxsize=2)
def _opened(path: Path, *version: int) -> Any:
    if _kind(path) == "safetensors":
        return open_safetensors(path)
    with path.open("rb") as file:
        zipped = file.read(2) == b"PK"
    return _tensors_in(path, torch.load(path, map_location="cpu", weights_only=True, mmap=zipped))


def find_tensors(paths: Sequence[Path], patterns: Sequence[str] = ()) -> list[StoredTensor]:
    """The tensors in files or model folders whose names match a pattern: a glob, or else a substring."""
    files = list(dict.fromkeys(file for path in paths for file in tensor_files(path.expanduser())))
    found = [(file, listed) for file in files for listed in _listing(file)]
    for pattern in patterns:
        if not any(name_matches(listed.name, pattern) for _, listed in found):
            names = ", ".join(listed.name or file.name for file, listed in found[:3])
            raise UsageError(f"no tensor's name matches {pattern!r}; the {len(found)} names begin {names}")
    has_scales = any(_SCALE_NAMES.search(listed.name) for _, listed in found)
    labels = _labels(files)
    chosen = []
    for file, listed in found:
        if patterns and not any(name_matches(listed.name, pattern) for pattern in patterns):
            continue
        if listed.elements > MOST_ELEMENTS:
            raise UsageError(f"{file}: {listed.name} has more than the limit of 2^32 elements")
        if has_scales and _QUANTIZED_DTYPES.match(listed.dtype) and _is_a_weight(listed.name):
            raise UsageError(
                f"{file}: its tensors are already quantized ({listed.name} is {listed.dtype}). Give the original "
                "model, or choose the others with --tensors"
            )
        chosen.append(StoredTensor(file, listed.name, labels[file], listed.elements))
    return chosen


def _is_a_weight(name: str) -> bool:
    """Not the integers that any model has, such as position ids and masks."""
    return not re.search(r"_ids$|mask|bias$|index$|step$", name)


def _labels(files: Sequence[Path]) -> dict[Path, str]:
    parts = {file: file.absolute().parts for file in files}
    labels = {}
    for depth in range(max(map(len, parts.values())), 0, -1):
        tails = Counter(each[-depth:] for each in parts.values())
        labels |= {file: str(Path(*each[-depth:])) for file, each in parts.items() if tails[each[-depth:]] == 1}
    return {file: labels.get(file, str(file)) for file in files}


def name_matches(name: str, pattern: str) -> bool:
    return pattern in name or fnmatch.fnmatchcase(name, pattern)


def _kind(path: Path) -> str:
    return _KINDS[choose(path.suffix or path.name, _KINDS, f"file type of {path}:")]


def _listing(path: Path) -> list[_Listed]:
    with reading(path):
        if _kind(path) == "safetensors":
            with open_safetensors(path) as file:
                slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
                listing = [_Listed(key, one.get_dtype(), math.prod(one.get_shape())) for key, one in slices.items()]
        elif _kind(path) == "npy":
            array = _open_npy(path)
            listing = [_Listed("", array.dtype.name, array.size)] if array.dtype.kind in "fiub" else []
        else:
            tensors = held_open(path).items()
            listing = [_Listed(name, str(each.dtype).removeprefix("torch."), each.numel()) for name, each in tensors]
    if not listing:
        raise UsageError(f"{path}: the file holds no tensor of numbers")
    return listing


def _open_npy(path: Path) -> np.ndarray:
    return np.lib.format.open_memmap(path, mode="r")


def _tensors_in(path: Path, loaded: Any) -> dict[str, Tensor]:
    tensors = {}
    pending = [("", loaded, 0)]
    entries = 0
    while pending:
        name, value, depth = pending.pop()
        if isinstance(value, Tensor):
            tensors[name] = value
        elif isinstance(value, Mapping | list | tuple):
            entries += len(value)
            if depth == DEEPEST:
                raise too_deep(path)
            if entries > _MOST_ENTRIES:
                raise UsageError(f"{path}: holds more than the limit of {_MOST_ENTRIES:,} entries")
            items = list(value.items() if isinstance(value, Mapping) else enumerate(value))
            pending += [(f"{name}.{key}" if name else str(key), item, depth + 1) for key, item in reversed(items)]
    return tensors
