"""A fused kernel's values between its transform and its quantizer."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .grid import chunks
from .tensors import HoldsTensors
from .transforms.base import Floats, Operands

if TYPE_CHECKING:
    from .task import Task


@dataclass(frozen=True, eq=False)
class Intermediate(HoldsTensors):
    values: Tensor
    """Float32, in the output's shape."""
    placement: str
    bounds: Tensor | None = None
    """The least and the greatest that the kernel's own values may be, stacked."""
    extremes: Tensor | None = None
    """Two rows that stand in for `Task.extremes`, where the kernel's own show in its output."""


def transformed(task: "Task", placement: str | None = None) -> Tensor:
    """By correctly rounded float32 steps, and unless a placement is named with no rounding to 16 bits."""
    transform = task.transform
    arithmetic = Floats(transform, placement or next(iter(transform.placements)), task.x.dtype)
    return joined(task, [transform.compute(arithmetic, given) for given in in_parts(task)])


def in_parts(task: "Task") -> Iterator[Operands]:
    """A few rows at a time, which bounds memory."""
    if not task.x.numel():
        return
    matrix = task.inputs.reshape(task.grid.rows, -1)
    together = len(task.signs) if task.signs is not None else 1
    for part in chunks(-(-len(matrix) // together), 2 * together * matrix.shape[1], matrix.device):
        rows = matrix[part.start * together : part.stop * together]
        yield Operands(rows.double(), task.weight, task.eps, task.signs, task.recipe.run_axis)


def joined(task: "Task", parts: list[Tensor]) -> Tensor:
    """The results for `in_parts`, in the output's shape and with zeros in idle rows."""
    if not parts:
        return task.x.new_zeros(task.grid.shape, dtype=torch.float32)
    matrix = torch.cat(parts)
    if task.live_rows is not None:
        matrix = torch.where(task.live_rows[:, None], matrix, 0)
    return matrix.reshape(task.grid.shape)
