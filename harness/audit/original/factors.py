"""What is left of the difference once factors are fitted: one for the weight, for each block, or for rows and columns.

Each difference is in the original's units, so that its error can be held against the others.
"""

import torch
from torch import Tensor

from ..weight import Slice

_ROUNDS = 6
_LARGEST_FACTOR = 2.0**12
_LARGEST_GROWTH = 2.0**10
"""Of the whole weight's norm. An inverted scale gives more, and must not pass for smoothing."""


def constant_factor(part: Slice) -> float:
    """By least squares, how many times the original the checkpoint's weight is."""
    x = part.task.x.double()
    return float(((part.decoded * x).sum() / x.square().sum()).nan_to_num(1.0))


def block_factors(part: Slice) -> Tensor:
    """A column: for each block, the factor that brings it nearest to the original."""
    decoded, x = (part.task.split(each.double()) for each in (part.decoded, part.task.x))
    return _ratio((decoded * x).sum(dim=1, keepdim=True), decoded.square().sum(dim=1, keepdim=True)).float()


def rescaled_difference(part: Slice) -> Tensor:
    return part.task.grid.join(part.task.split(part.decoded) * block_factors(part)) - part.task.x


def smoothed_difference(part: Slice) -> Tensor:
    """Smoothing moves factors from a layer's input into its columns, and into the rows of the layer before."""
    x = part.task.x.float()
    if not 1 / _LARGEST_GROWTH < part.decoded.norm() / x.norm() < _LARGEST_GROWTH:
        return x
    products = part.decoded * x
    sizes = x.square()
    rows = x.new_ones(len(x))
    columns = x.new_ones(x.shape[1])
    for _ in range(_ROUNDS):
        columns = _bounded(_ratio(rows @ products, rows.square() @ sizes))
        rows = _bounded(_ratio(products @ columns, sizes @ columns.square()))
    smoothed = x * rows[:, None] * columns
    return (part.decoded - smoothed) * (x.norm() / smoothed.norm().minimum(part.decoded.norm()))


def _ratio(above: Tensor, below: Tensor) -> Tensor:
    return torch.where(below > 0, above / below, 1.0)


def _bounded(factors: Tensor) -> Tensor:
    return factors.clamp(1 / _LARGEST_FACTOR, _LARGEST_FACTOR)
