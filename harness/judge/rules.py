"""The rules that a block can break, and the exact interval of values that each code stands for."""

from enum import IntEnum
from functools import cache
from itertools import pairwise

import torch

from ...backends.spec import Recipe
from ...backends.spec.formats import Format


class Rule(IntEnum):
    """Higher is graver."""

    TIE = 1
    FIXED_POINT = 2
    SELECTION = 3
    NEAREST = 4
    NEIGHBOUR = 5
    SATURATION = 6
    ZERO_POINT = 7
    SCALE = 8
    VALUE = 9
    NOT_FINITE = 10
    NO_SUCH_CODE = 11

    @property
    def cause(self) -> str:
        """What a block that breaks it is put down to, when diagnosis finds nothing."""
        if self is Rule.FIXED_POINT:
            return "moved-fixed-point"
        return "unexplained-" + self.name.lower().replace("_", "-")

    @property
    def text(self) -> str:
        return {
            Rule.TIE: "an exact tie must go to the even code",
            Rule.SELECTION: "the candidate with the smaller error must be chosen",
            Rule.NEAREST: "a code must be the nearest one under the stored scale",
            Rule.NEIGHBOUR: "a code must be one of the value's two neighbours under the stored scale",
            Rule.FIXED_POINT: "a value that the format holds exactly must never move",
            Rule.SATURATION: "a value beyond the largest code must saturate to it",
            Rule.ZERO_POINT: "a zero point must put the block's range onto the codes",
            Rule.VALUE: "a value must be a code times a scale that the recipe's rule gives",
            Rule.SCALE: "a scale must be what the recipe's rule gives for the block",
            Rule.NOT_FINITE: "finite input must not give NaN or Inf",
            Rule.NO_SUCH_CODE: "a code must fit the element format's bits",
        }[self]


@cache
def intervals(format: Format, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """For each byte, the exact ends of the interval of values that are nearest to it. NaN if it is no finite code."""
    cuts = [-torch.inf, *((low + high) / 2 for low, high in pairwise(format.levels)), torch.inf]
    ends = dict(zip(format.levels, pairwise(cuts), strict=True))
    rows = [ends.get(value, (torch.nan, torch.nan)) for value in format.values]
    table = torch.tensor(rows + [(torch.nan, torch.nan)] * (256 - len(rows)), dtype=torch.float64, device=device)
    return table[:, 0].contiguous(), table[:, 1].contiguous()


def interval_of(format: Format, codes: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    low, high = intervals(format, codes.device)
    index = codes.long()
    return low.take(index), high.take(index)


@cache
def _neighbours(format: Format, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Each lies as far beyond the end of a code's interval as the code's own value lies within it."""
    values = format.decode(torch.arange(256, device=device), torch.float64)
    low, high = intervals(format, device)
    return 2 * low - values, 2 * high - values


def rounding_ends(recipe: Recipe, codes: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The ends of the interval of values that the recipe may round to each code."""
    return neighbours_of(recipe.element, codes) if recipe.stochastic else interval_of(recipe.element, codes)


def neighbours_of(format: Format, codes: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The levels below and above each code's: what lies between them may round to it at random."""
    below, above = _neighbours(format, codes.device)
    index = codes.long()
    return below.take(index), above.take(index)


def is_power_of_two(values: torch.Tensor) -> torch.Tensor:
    return (values > 0) & (values.view(torch.int64) << 12 == 0)
