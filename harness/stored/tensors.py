"""How a task and an output go into a file and come out again."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...backends.errors import UsageError
from ...backends.spec import Task
from ...backends.spec.task import SETTINGS
from ...cases.files import open_safetensors, reading
from ...reports import json_report


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Every tensor of a file that holds an input, and its metadata."""
    with reading(path), open_safetensors(path) as file:
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if "x" not in tensors:
            others = ", ".join(list(tensors)[:8]) or "none"
            raise UsageError(f"{path}: has no tensor named x, the input; it has {others}")
        return tensors, file.metadata() or {}


def storable(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copies that share no memory, as safetensors wants them."""
    return {name: each.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, each in tensors.items()}


def fingerprint(task: Task) -> str:
    """Identifies an input by its bits, and by the settings that its stored output depends on."""
    digest = hashlib.sha256(repr((tuple(task.x.shape), str(task.x.dtype), task.layout, task.alignment)).encode())
    for tensor in storable(task.operands()).values():
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:32]


def spread_settings(record: dict[str, Any]) -> dict[str, Any]:
    """In a file, a task's settings stand beside the record's other keys."""
    return {key: value for key, value in record.items() if key != "settings"} | record["settings"]


def gather_settings(record: dict[str, Any]) -> dict[str, Any]:
    """The inverse of `spread_settings`."""
    types = Task.__annotations__
    settings = {name: json_report.rebuild(types[name], record[name]) for name in SETTINGS if name in record}
    return record | {"settings": settings}
