"""A part of a task, with the operands that belong to that part."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from .grid import ceil_div
from .task import Task

EXPERTS, ROWS, COLUMNS = range(3)
"""The axes along which a task is cut. With masked experts, the rows are those of each expert."""


def lengths(task: Task) -> tuple[int, int, int]:
    rows = task.x.shape[1] if task.counts is not None else task.grid.rows
    return task.experts, rows, task.grid.columns


def steps(task: Task) -> tuple[int, int, int]:
    """The multiples at which each axis may be cut. A block that spans its axis keeps its scale when it is cut."""
    blocking = task.recipe.blocking
    if task.signs is not None:
        return 1, task.grid.block_rows, task.grid.block_columns
    return 1, 1 if blocking.whole_column else blocking.rows, 1 if blocking.whole_row else blocking.columns


def widened(task: Task, columns: int) -> Task:
    """With zeros up to so many columns of output. Given scales stay as they are."""
    margin = (0, columns - task.grid.columns)
    weight = None if task.weight is None else pad(task.weight, margin)
    return replace(task.with_input(torch.cat([pad(half, margin) for half in _halves(task)], dim=-1)), weight=weight)


def _halves(task: Task) -> tuple[Tensor, ...]:
    """The parts of the input that each have the output's shape."""
    return task.x.chunk(task.recipe.halves, dim=-1)


def cut(task: Task, axis: int, start: int, stop: int) -> Task:
    if axis == EXPERTS and task.offsets is not None:
        part = _cut_matrices(task, ROWS, int(task.offsets[start]), int(task.offsets[stop]))
    else:
        part = _cut_matrices(task, axis, start, stop)
    changes = {}
    if axis == EXPERTS:
        by_expert = ["counts", "tensor_scale", "global_scale"]
        if task.recipe.per_tensor:
            by_expert += ["scales", "zero_points"]
        for name in by_expert:
            if (tensor := getattr(task, name)) is not None and tensor.numel() == task.experts and tensor.ndim:
                changes[name] = tensor[start:stop].clone()
        if task.offsets is not None:
            changes["offsets"] = task.offsets[start : stop + 1] - task.offsets[start]
    elif axis == ROWS:
        for name in ("counts", "offsets"):
            if (tensor := getattr(task, name)) is not None:
                changes[name] = (tensor - start).clamp(0, stop - start)
    return replace(part, **changes)


def _cut_matrices(task: Task, axis: int, start: int, stop: int) -> Task:
    """The input, and the operands that have a value for each block or row."""
    grid = task.grid
    stacked = task.experts if task.counts is not None else 1

    def part_of(tensor: Tensor, width: int, block: tuple[int, int]) -> Tensor:
        step = (1, *block)[axis]
        part = tensor.reshape(stacked, -1, width).narrow(axis, start // step, ceil_div(stop, step) - start // step)
        return (part if task.counts is not None else part[0]).clone(memory_format=torch.contiguous_format)

    changes = {"x": torch.cat([part_of(half, grid.columns, (1, 1)) for half in _halves(task)], dim=-1)}
    if task.weight is not None and axis == COLUMNS:
        changes["weight"] = task.weight[start:stop].clone()
    for name in () if task.recipe.per_tensor else ("scales", "zero_points"):
        if (tensor := getattr(task, name)) is not None:
            changes[name] = part_of(tensor, grid.across, (grid.block_rows, grid.block_columns))
    for name in ("tensor_scale", "global_scale"):
        tensor = getattr(task, name)
        if tensor is not None and tensor.numel() not in (1, task.experts) and axis != COLUMNS:
            changes[name] = part_of(tensor, 1, (1, 1)).flatten()
    return replace(task, **changes, intermediate=None)
