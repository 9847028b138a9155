"""Proven bounds on a fused kernel's intermediate values: a transform's steps, taken in interval arithmetic."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ....backends.spec import Task
from ....backends.spec.formats import FLOAT32_TINY
from ....backends.spec.intermediate import in_parts, joined
from ....backends.spec.transforms.base import ULP, Arithmetic
from ..narrow import rounded


class Interval(NamedTuple):
    """For an exact value, both ends are one object."""

    low: Tensor
    high: Tensor

    @property
    def ends(self) -> tuple[Tensor, ...]:
        return (self.low,) if self.low is self.high else (self.low, self.high)

    @property
    def magnitudes(self) -> "Interval":
        return Interval(torch.maximum(self.low, -self.high).clamp(min=0), torch.maximum(-self.low, self.high))


class Intervals(Arithmetic[Interval]):
    """In float64. Each result holds whatever a float32 step can give, with or without subnormals."""

    def _round(self, exact: Tensor, dtype: torch.dtype) -> Tensor:
        return rounded(exact, dtype)

    def number(self, exact: Tensor, error: Tensor | None = None) -> Interval:
        return _held([exact]) if error is None else _held([exact - error, exact + error])

    def times(self, left: Interval, right: Interval) -> Interval:
        return _held([one * other for one in left.ends for other in right.ends])

    def through(self, monotone: Callable[[Tensor], Tensor], value: Interval, ulps: float = 0) -> Interval:
        results = [monotone(end) for end in value.ends]
        if ulps:
            results = [result * (1 + side * ulps * ULP) for result in results for side in (-1, 1)]
        return _held(results)


def _held(results: list[Tensor]) -> Interval:
    """The least interval around them, one float32 step wider wherever float32 does not hold an end."""
    low = high = results[0]
    for result in results[1:]:
        low, high = torch.minimum(low, result), torch.maximum(high, result)
    low_is_inexact = low != low.float()
    high_is_inexact = low_is_inexact if high is low else high != high.float()
    # The only question to the device: on a GPU that other processes share, each waits for its turn.
    if high is low and not (low_is_inexact | _may_be_flushed(low.abs())).any():
        return Interval(low, high)
    low = torch.where(low_is_inexact, low - low.abs() * ULP - 2.0**-149, low)
    high = torch.where(high_is_inexact, high + high.abs() * ULP + 2.0**-149, high)
    return Interval(low.masked_fill(_may_be_flushed(low), 0), high.masked_fill(_may_be_flushed(-high), 0))


def _may_be_flushed(values: Tensor) -> Tensor:
    """Which are positive and subnormal in float32."""
    return (values > 0) & (values < FLOAT32_TINY)


def bounds(task: Task, placement: str, mistake: str | None = None) -> Interval:
    """In float32 and in the output's shape. Both ends are NaN where a kernel's value need not be finite."""
    arithmetic = Intervals(task.transform, placement, task.x.dtype)
    lows, highs = [], []
    for given in in_parts(task):
        low, high = (end.float() for end in task.transform.compute(arithmetic, given, mistake))
        finite = low.isfinite() & high.isfinite()
        lows.append(low.where(finite, torch.nan))
        highs.append(high.where(finite, torch.nan))
    return Interval(joined(task, lows), joined(task, highs))
