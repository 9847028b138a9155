"""Nested codebooks, taken apart into two plain ones and a mean."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ...backends.spec import Quantized, Task
from ...backends.spec.formats import FLOAT32_TINY
from . import allowances
from .evidence import Evidence


class Layer(NamedTuple):
    """An output that is not nested, with its input."""

    task: Task
    output: Quantized
    span: int = 1
    """How many of the whole output's blocks rest on each of its own."""

    def evidence(self) -> Evidence:
        return Evidence.of(self.task, self.output)


def layers(task: Task, output: Quantized, scales: Tensor | None = None) -> list[Layer]:
    """The output itself or, if nested, its codes under the scales before nesting, and then those scales' own codes.

    The scales before nesting are not stored. Unless `scales` guesses them, they are the exact block amaxes.
    """
    nested = output.nested_scales
    if nested is None:
        return [Layer(task, output)]
    if scales is None:
        scales = _block_amaxes(task)
    outer = Task(task.recipe.without_nesting, task.x)
    inner = Task(task.recipe.statistics, _as_averaged(scales, nested.offset) - nested.offset)
    return [
        Layer(outer, Quantized(output.codes, scales)),
        Layer(inner, Quantized(nested.codes, nested.scales), inner.grid.size),
    ]


def offset_is_valid(task: Task, output: Quantized) -> bool:
    nested = output.nested_scales
    return nested is None or _is_mean(nested.offset, _as_averaged(_block_amaxes(task), nested.offset))


def _block_amaxes(task: Task) -> Tensor:
    return task.blocks.x.abs().amax(dim=1).float()


def _as_averaged(amaxes: Tensor, offset: Tensor) -> Tensor:
    """The amaxes with the floor or stand-in, if any, that makes the offset their mean. It shows nowhere else."""
    return next((scales for scales in _guarded_forms(amaxes) if _is_mean(offset, scales)), amaxes)


def _guarded_forms(amaxes: Tensor) -> Iterator[Tensor]:
    yield amaxes
    yield torch.where(amaxes == 0, 1, amaxes)
    yield torch.where(amaxes < FLOAT32_TINY, 1, amaxes)
    for floor in allowances.HIDDEN_FLOORS:
        yield amaxes.clamp(min=floor)


def _is_mean(offset: Tensor, scales: Tensor) -> bool:
    """To within what a float32 sum in any order can lose."""
    mean = scales.double().mean()
    lost = mean * (len(scales) + 16) * (allowances.SUMMATION.limit / 2) + FLOAT32_TINY
    return bool(((offset.double() - mean).abs() <= lost) | ~mean.isfinite())
