"""What a weight's codes and scales show without the original.

Maxima over the raw bytes clear nearly every part. Only one that they do not clear is decoded.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ...backends.spec.formats import E4M3
from ...reports.model import Verdict
from .flaws import Flaw, gathered
from .weights import Part, Weight

_PART = 2**23
_PLAUSIBLE = (1e-12, 1e4)
_LARGEST_USABLE = 2.0**60
_ORDINARY_SCALES = 16
"""A block of zeros gets a scale of 0 or 1, or a floor, which is further than this factor from its neighbours'."""


@dataclass(frozen=True)
class Values:
    flaws: list[Flaw]
    peak: float
    """The largest finite block scale."""


def read_values(weight: Weight) -> Values:
    flaws: list[Flaw] = []
    peak = 0.0
    for rows in weight.runs(_PART):
        least, greatest = _range_of(weight, weight.block_scales(rows))
        codes = weight.code_bytes(rows).numpy()
        by_row = codes.max(axis=1)
        has_nan = weight.scheme.recipe.element is E4M3 and (by_row.max() == 255 or codes.view(np.int8).max() == 127)
        if has_nan or not by_row.all() or not 0 < least <= greatest < math.inf:
            part = weight.part(rows)
            scales = _scale_values(part)
            flaws += _flaws_in(part, scales, torch.from_numpy(by_row == 0))
            greatest = float(scales.nan_to_num(0, 0, 0).abs().max())
        peak = max(peak, greatest)
    return Values([*gathered(flaws), *_implausible(weight, peak)], peak)


def _range_of(weight: Weight, scales: Tensor) -> tuple[float, float]:
    """Among bytes, those of NaN and of negative values are the highest."""
    stored = scales.numpy()
    format = weight.scheme.recipe.scale_format
    if format:
        return format.values[stored.min()], format.values[stored.max()]
    return float(stored.min()), float(stored.max())


def _scale_values(part: Part) -> Tensor:
    """A column with one for each block."""
    scales = part.task.per_block(part.output.scales)[:, None]
    format = part.task.recipe.scale_format
    return format.decode(scales) if format else scales


def _flaws_in(part: Part, scales: Tensor, zeroed_rows: Tensor) -> Iterator[Flaw]:
    recipe = part.task.recipe
    role = part.weight.scheme.scales.role
    values = recipe.element.decode(part.task.split(part.output.codes.view(torch.uint8), recipe.element.zero_code))
    if part.output.zero_points is not None:
        values -= part.task.per_block(part.output.zero_points)[:, None]

    if (marks := ~scales.isfinite()).any():
        yield Flaw("non-finite-scale", f"{role} holds NaN or Inf").at(part, marks)
    if (marks := values.isnan()).any():
        yield Flaw("non-finite-weight", "its codes hold NaN").at(part, marks)
    # Some integer quantizers give a scale the sign of its block's extreme, which uses the lowest code.
    marks = (scales < 0) & scales.isfinite()
    if marks.any() and not (recipe.scheme == "integer" and 0.2 < marks.float().mean() < 0.8):
        yield Flaw("negative-scale", f"{role} holds negative values").at(part, marks)
    # A tiny block's E4M3 scale may round to zero after its codes were made.
    if (marks := (scales == 0) & (values != 0)).any():
        is_rounding = recipe.scale_format and marks.any(dim=1).float().mean() <= 0.5
        text = f"{role} is zero under codes that are not, so their values are lost"
        yield Flaw("vanished-scale", text, Verdict.WARNING if is_rounding else Verdict.WRONG).at(part, marks)
    if zeroed_rows.any() and (marks := _zeroed_blocks(part, scales, zeroed_rows)).any():
        text = "whole rows of its codes are zero bytes, as in a file that was not written to its end"
        yield Flaw("zeroed-codes", text, Verdict.WARNING).at(part, marks)


def _zeroed_blocks(part: Part, scales: Tensor, zeroed_rows: Tensor) -> Tensor:
    """Rows of zeros are sound where their scales say so, or where they have none of their own."""
    height, width = part.output.codes.shape
    if zeroed_rows.all():
        return torch.ones_like(scales, dtype=torch.bool)
    if part.task.recipe.per_tensor:
        return torch.zeros_like(scales, dtype=torch.bool)
    rows = zeroed_rows.repeat_interleave(-(-height // len(zeroed_rows)))[:height]
    zeroed = part.task.split(rows[:, None].expand(height, width).contiguous(), True).all(dim=1, keepdim=True)
    usual = scales[~zeroed].median()
    return zeroed & (scales > usual / _ORDINARY_SCALES) & (scales < usual * _ORDINARY_SCALES)


def _implausible(weight: Weight, peak: float) -> Iterator[Flaw]:
    largest = peak * weight.scheme.recipe.element.largest * weight.tensor_scale
    if 0 < largest < _PLAUSIBLE[0] or _PLAUSIBLE[1] < largest < math.inf:
        text = f"its scales allow weights up to {largest:.3g}, as if a scale were inverted or damaged"
        yield Flaw("implausible-scale", text, Verdict.WRONG if largest > _LARGEST_USABLE else Verdict.WARNING)
