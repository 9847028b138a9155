"""Shrinks an input to the smallest one that still shows the same cause."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...backends.spec import Task, cutting
from ...backends.spec.grid import ceil_div, round_up

_MOST_ATTEMPTS = 120


def shrink(task: Task, block: int | None, still_fails: Callable[[Task], bool], has_time: Callable[[], bool]) -> Task:
    """First the failing block alone, then with the tensor's amax; failing that, halves. Then zeros for what is left."""
    attempts = 0

    def accept(candidate: Task) -> bool:
        nonlocal task, attempts
        attempts = attempts + 1 if has_time() else _MOST_ATTEMPTS + 1
        if attempts > _MOST_ATTEMPTS or not still_fails(candidate):
            return False
        task = candidate
        return True

    alone = (task.with_input(x.contiguous()) for x in _isolated(task, block) if x.numel() < task.x.numel())
    if not any(map(accept, alone)):
        while any(map(accept, _halves(task))):
            pass
    size = task.x.numel()
    while size and task.input_scales is None and attempts < _MOST_ATTEMPTS:
        for start in range(0, task.x.numel(), size):
            x = task.x.flatten().clone()
            if attempts < _MOST_ATTEMPTS and x[start : start + size].any():
                x[start : start + size] = 0
                accept(task.with_input(x.view(task.x.shape)))
        size = size // 2 if size < 4 else ceil_div(size, 2)
    return task


def _isolated(task: Task, block: int | None) -> Iterator[Tensor]:
    """The block at the top left of ever larger matrices, for kernels that insist on whole tiles."""
    if block is None or not task.recipe.takes_any_matrix or not all(task.recipe.block):
        return
    columns = task.grid.block_columns
    tile = task.blocks.x[block].view(-1, columns)
    tiles = [tile]
    if task.recipe.has_amax:
        tiles.append(pad(tile, (0, columns)))
        tiles[1][0, columns] = task.blocks.amax[block, 0]
    for row_step, column_step in ((1, 1), (1, 128), (16, 16), (32, 32), (128, 128), (128, 256)):
        for x in tiles:
            yield pad(x, (0, -x.shape[1] % column_step, 0, -x.shape[0] % row_step))


def _halves(task: Task) -> Iterator[Task]:
    """Either half along each axis, cut between blocks. Or just a ragged tail and the block before it."""
    for axis, (length, step) in enumerate(zip(cutting.lengths(task), cutting.steps(task), strict=True)):
        half = round_up(length // 2, step)
        if 0 < half < length:
            yield _part(task, axis, 0, half)
            yield _part(task, axis, half, length)
        if length % step and length > 2 * step:
            yield _part(task, axis, length - length % step - step, length)


def _part(task: Task, axis: int, start: int, stop: int) -> Task:
    if not task.recipe.takes_any_matrix:
        return cutting.cut(task, axis, start, stop)
    matrix = task.values.reshape(task.grid.rows, task.grid.columns)
    return task.with_input(torch.narrow(matrix, axis - cutting.ROWS, start, stop - start).contiguous())
