"""Where the passes over whole weights run."""

from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from ..files.tensors import Stored, StoredMatrix, runs_of
from ..weight import Matrix, PlainWeight, Weight
from .changes import Change
from .rows import OriginalRows

T = TypeVar("T")

_MOST_HELD = 2**27
_BANDS = {"cpu": 1, "cuda": 32}
"""How many of a matrix's runs make one part."""
_WORTH_A_GPU = 2**30
"""Bytes of the original. Less is done before a GPU has started."""
_ROOM = 12 * 2**30


def device_for(original_size: int, is_gguf: bool) -> str:
    """It does not start CUDA, so that workers can.

    GGUF's blocks are decoded on the CPU, where more of them run side by side than can share a GPU.
    """
    return "cuda" if original_size >= _WORTH_A_GPU and not is_gguf and torch.cuda.device_count() else "cpu"


def with_room(device: str) -> str:
    """The CPU in place of a GPU that is nearly full, as when it serves a model, or that cannot be started."""
    try:
        return device if device == "cpu" or torch.cuda.mem_get_info()[0] >= _ROOM else "cpu"
    except RuntimeError:
        return "cpu"


def runs_on(matrix: Matrix, device: str) -> Iterator[range]:
    return runs_of(matrix.shape[0], len(next(matrix.runs())) * _BANDS[device])


def moved(record: T, device: str) -> T:
    """A weight or its source, to be read to that device in a pass. What is slow to read in parts is read now."""
    found: Any = record
    if isinstance(found, Stored):
        found = replace(found, device=device)
    elif isinstance(found, Tensor):
        found = found.to(device)
    elif type(found) is tuple:
        found = tuple(moved(each, device) for each in found)
    elif isinstance(found, Weight | PlainWeight | OriginalRows | Change | StoredMatrix):
        found = replace(found, **{each.name: moved(getattr(found, each.name), device) for each in fields(found)})
    if isinstance(found, Weight) and found.storage.transposed_codes:
        found = replace(found, codes=_held(found.codes))
    elif isinstance(found, OriginalRows) and found.transposed:
        found = replace(found, bands=tuple((_held(matrix), rows) for matrix, rows in found.bands))
    elif isinstance(found, StoredMatrix) and found.transposed:
        found = _held(found)
    return cast(T, found)


def _held(matrix: StoredMatrix) -> StoredMatrix:
    return matrix.held() if matrix.size <= _MOST_HELD else matrix
