"""Measures that a few outliers do not sway."""

import math

from torch import Tensor

BEYOND_CHANCE = 7
"""Standard deviations. Chance goes so far once in 10^11 tries."""


def ranks(values: Tensor) -> Tensor:
    """Equal values get the same rank, so that their order in the tensor counts for nothing."""
    _, places, counts = values.unique(return_inverse=True, return_counts=True)
    return (counts.cumsum(0) - counts / 2)[places]


def correlation(one: Tensor, other: Tensor) -> float:
    """Zero where either is constant."""
    one, other = one.flatten() - one.mean(), other.flatten() - other.mean()
    lengths = float(one.norm() * other.norm())
    return float(one @ other) / lengths if lengths > 0 else 0.0


def significance(correlation: float, count: int) -> float:
    """Of a correlation among so many pairs, in standard deviations."""
    return math.atanh(min(abs(correlation), 0.999)) * math.sqrt(max(count - 3, 0))


def one_sidedness(terms: Tensor) -> float:
    """Their sum in standard deviations, if each is as likely to have one sign as the other, whatever their sizes."""
    length = float(terms.norm())
    return abs(float(terms.sum())) / length if length > 0 else 0.0
