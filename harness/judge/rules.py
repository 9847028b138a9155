"""The rules that a block can break, and the exact interval of values that each code stands for."""

from enum import IntEnum
from functools import cache
from itertools import pairwise

import torch

from ...backends.spec.formats import Format


class Rule(IntEnum):
    """Higher is graver."""

    TIE = 1
    SELECTION = 2
    NEAREST = 3
    SATURATION = 4
    ZERO_POINT = 5
    SCALE = 6
    VALUE = 7
    NOT_FINITE = 8
    NO_SUCH_CODE = 9

    @property
    def cause(self) -> str:
        """What a block that breaks it is put down to, when diagnosis finds nothing."""
        return "unexplained-" + self.name.lower().replace("_", "-")

    @property
    def text(self) -> str:
        return {
            Rule.TIE: "an exact tie must go to the even code",
            Rule.SELECTION: "the candidate with the smaller error must be chosen",
            Rule.NEAREST: "a code must be the nearest one under the stored scale",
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


def is_power_of_two(values: torch.Tensor) -> torch.Tensor:
    return (values > 0) & (values.view(torch.int64) << 12 == 0)


def is_a_code(format: Format, codes: torch.Tensor) -> torch.Tensor:
    """For a format of fewer than 8 bits, none of whose codes is NaN."""
    return ~format.decode(codes).isnan()
