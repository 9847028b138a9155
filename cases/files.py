"""Real tensors as input: safetensors, .npy and .pt files, read one tensor at a time and never unpickled freely."""

import fnmatch
import json
import pickle
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open

from ..backends.errors import UsageError, choose, one_line
from ..backends.spec.recipes import Recipe
from ..backends.spec.task import Task
from .source import Source

_KINDS = {".safetensors": "safetensors", ".npy": "npy", ".pt": "torch", ".pth": "torch", ".bin": "torch"}
_LARGEST_HEADER = 100_000_000


@dataclass(frozen=True)
class StoredTensor(Source):
    path: Path
    name: str

    @property
    def id(self) -> str:
        return f"{self.path.name}:{self.name}" if self.name else self.path.name

    def task(self, recipe: Recipe, device: str) -> Task:
        return Task.of(recipe, self._load().detach().contiguous().to(device))

    def _load(self) -> torch.Tensor:
        with reading(self.path):
            if _kind(self.path) == "safetensors":
                with safe_open(self.path, "pt") as file:
                    return file.get_tensor(self.name)
            if _kind(self.path) == "npy":
                array = _open_npy(self.path)
                return torch.from_numpy(np.array(array, dtype=array.dtype.newbyteorder("=")))
            return _open_torch(self.path)[self.name].to_dense().clone()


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
    if claimed > min(size - 8, _LARGEST_HEADER):
        raise UsageError(
            f"{path}: truncated or not safetensors: its header claims {claimed:,} bytes, the file has {size:,}"
        )
    return safe_open(path, "pt")


def find_tensors(paths: Sequence[Path], patterns: Sequence[str] = ()) -> list[StoredTensor]:
    """The tensors in files or model folders whose names match a pattern: a glob, or else a substring."""
    found = [StoredTensor(file, name) for path in paths for file in _files(path.expanduser()) for name in _names(file)]
    for pattern in patterns:
        if not any(_matches(tensor.name, pattern) for tensor in found):
            names = ", ".join(tensor.name or tensor.id for tensor in found[:3])
            raise UsageError(f"no tensor's name matches {pattern!r}; the {len(found)} names begin {names}")
    return [tensor for tensor in found if not patterns or any(_matches(tensor.name, p) for p in patterns)]


def _matches(name: str, pattern: str) -> bool:
    return pattern in name or fnmatch.fnmatchcase(name, pattern)


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    index = path / "model.safetensors.index.json"
    if index.is_file():  # Read so that a missing shard is an error, not a shorter run.
        with reading(index):
            return [path / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    for patterns in (("*.safetensors",), ("*.npy", "*.pt", "*.pth", "pytorch_model*.bin")):
        if files := sorted(file for pattern in patterns for file in path.glob(pattern)):
            return files
    raise UsageError(f"{path}: the folder holds no .safetensors, .npy or .pt file")


def _kind(path: Path) -> str:
    return _KINDS[choose(path.suffix or path.name, _KINDS, f"file type of {path}:")]


def _names(path: Path) -> list[str]:
    with reading(path):
        if _kind(path) == "safetensors":
            with open_safetensors(path) as file:
                names = list(file.keys())
        elif _kind(path) == "npy":
            names = [""] if _open_npy(path).dtype.kind in "fiub" else []
        else:
            names = list(_open_torch(path))
    if not names:
        raise UsageError(f"{path}: the file holds no tensor of numbers")
    return names


def _open_npy(path: Path) -> np.ndarray:
    return np.lib.format.open_memmap(path, mode="r")


def _open_torch(path: Path) -> dict[str, torch.Tensor]:
    with path.open("rb") as file:
        zipped = file.read(2) == b"PK"
    return dict(_flatten(torch.load(path, map_location="cpu", weights_only=True, mmap=zipped), ""))


def _flatten(value: Any, name: str) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield name, value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _flatten(item, f"{name}.{key}" if name else str(key))
