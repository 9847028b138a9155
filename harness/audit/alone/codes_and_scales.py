"""What a weight's codes and scales show without the original.

Maxima over the raw bytes clear nearly every part. Only one that they do not clear is decoded.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ....backends.spec.formats import E4M3
from ....reports.model import Verdict
from ..files.folder import StoredModule
from ..files.tensors import Stored
from ..flaws import Flaw, gathered
from ..weight import Slice, Weight
from .holes import hole_in, may_have_a_hole

_PART = 2**23
_PLAUSIBLE = (1e-12, 1e4)
_ORDINARY_SCALES = 16
"""A block of zeros gets a scale of 0 or 1, or a floor, which is further than this factor from its neighbours'."""
_LARGEST_FLOOR = 2e-7


@dataclass(frozen=True)
class Values:
    flaws: list[Flaw]
    peak: float
    """The largest finite block scale."""
    suspect: list[Stored]
    """The tensors that have long runs of zeros."""


def read_values(weight: Weight) -> Values:
    flaws: list[Flaw] = []
    peak = 0.0
    suspect: list[Stored] = []
    for rows in weight.runs(_PART):
        block_scales = weight.block_scales(rows)
        least, greatest = _range_of(weight, block_scales)
        codes = weight.code_bytes(rows).numpy()
        for stored, data in ((weight.codes.stored, codes), (weight.scales.stored, block_scales.numpy())):
            if stored not in suspect and may_have_a_hole(data):
                suspect.append(stored)
        by_row = codes.max(axis=1)
        has_nan = weight.format.recipe.element is E4M3 and (by_row.max() == 255 or codes.view(np.int8).max() == 127)
        if has_nan or not by_row.all() or not 0 < least <= greatest < math.inf:
            part = weight.part(rows)
            scales = _scale_values(part)
            flaws += _flaws_in(part, scales, torch.from_numpy(by_row == 0))
            greatest = float(scales.nan_to_num(0, 0, 0).abs().max())
        peak = max(peak, greatest)
    return Values(gathered(flaws), peak, suspect)


def flaws_in_values(module: StoredModule, weights: Sequence[Weight], values: Sequence[Values]) -> Iterator[Flaw]:
    for weight, own in zip(weights, values, strict=True):
        yield from own.flaws
        yield from _implausible(module, weight, own.peak)
    # The weights of a stack share their tensors, which are searched once.
    for stored in dict.fromkeys(stored for each in values for stored in each.suspect):
        if hole := hole_in(stored):
            yield Flaw("zeroed-codes", hole)


def _range_of(weight: Weight, scales: Tensor) -> tuple[float, float]:
    """Among bytes, those of NaN and of negative values are the highest."""
    stored = scales.numpy()
    scale_format = weight.format.recipe.scale_format
    if scale_format:
        return scale_format.values[stored.min()], scale_format.values[stored.max()]
    return float(stored.min()), float(stored.max())


def _scale_values(part: Slice) -> Tensor:
    """A column with one for each block."""
    scales = part.task.per_block(part.output.scales)[:, None]
    scale_format = part.task.recipe.scale_format
    return scale_format.decode(scales) if scale_format else scales


def _flaws_in(part: Slice, scales: Tensor, zeroed_rows: Tensor) -> Iterator[Flaw]:
    recipe = part.task.recipe
    role = part.weight.format.scales.role
    values = recipe.element.decode(part.task.split(part.output.codes.view(torch.uint8), recipe.element.zero_code))
    if part.output.zero_points is not None:
        values -= part.task.per_block(part.output.zero_points)[:, None]

    if (marks := ~scales.isfinite()).any():
        yield part.showing(Flaw("non-finite-scale", f"{role} holds NaN or Inf"), marks)
    if (marks := values.isnan()).any():
        yield part.showing(Flaw("non-finite-weight", "its codes hold NaN"), marks)
    # Some integer quantizers give a scale the sign of its block's extreme, which uses the lowest code.
    marks = (scales < 0) & scales.isfinite()
    if marks.any() and not (recipe.scheme == "integer" and 0.2 < marks.float().mean() < 0.8):
        yield part.showing(Flaw("negative-scale", f"{role} holds negative values"), marks)
    # A tiny block's E4M3 scale may round to zero after its codes were made.
    if (marks := (scales == 0) & (values != 0)).any():
        is_rounding = recipe.scale_format and marks.any(dim=1).float().mean() <= 0.5
        text = f"{role} is zero under codes that are not, so their values are lost"
        yield part.showing(Flaw("vanished-scale", text, Verdict.WARNING if is_rounding else Verdict.WRONG), marks)
    if zeroed_rows.any() and (marks := _zeroed_blocks(part, scales, zeroed_rows)).any():
        text = "whole rows of its codes are zero bytes, as in a file that was not written to its end"
        yield part.showing(Flaw("zeroed-codes", text), marks)


def _zeroed_blocks(part: Slice, scales: Tensor, zeroed_rows: Tensor) -> Tensor:
    """Rows of zeros are sound where their scales say so, or where they have none of their own."""
    height, width = part.output.codes.shape
    if zeroed_rows.all():  # A weight of zeros has scales of 0, 1 or a floor.
        sizes = scales * part.weight.tensor_scale
        return (sizes > _LARGEST_FLOOR) & (sizes != 1) & (scales != 1)
    if part.task.recipe.per_tensor:
        return torch.zeros_like(scales, dtype=torch.bool)
    rows = zeroed_rows.repeat_interleave(-(-height // len(zeroed_rows)))[:height]
    zeroed = part.task.split(rows[:, None].expand(height, width).contiguous(), True).all(dim=1, keepdim=True)
    usual = scales[~zeroed].median()
    is_ordinary = (scales > usual / _ORDINARY_SCALES) & (scales < usual * _ORDINARY_SCALES)
    # A floor can lie near ordinary scales, and is the same in every block that has it.
    is_a_floor = len(scales[zeroed].unique()) == 1 < int(zeroed.sum()) and not part.weight.format.unsigned
    return zeroed & is_ordinary & (not is_a_floor)


def _implausible(module: StoredModule, weight: Weight, peak: float) -> Iterator[Flaw]:
    largest = peak * weight.format.recipe.element.largest * weight.tensor_scale
    factors = module.tensors.get("pre_quant_scale")
    smallest = float(factors.read().float().abs().min().clamp(max=1)) if factors and factors.count else 1.0
    if 0 < largest < _PLAUSIBLE[0] or _PLAUSIBLE[1] < largest * smallest < math.inf:
        text = f"its scales allow weights up to {largest:.3g}, as if a scale were inverted or damaged"
        yield Flaw("implausible-scale", text, Verdict.WRONG if largest > 1 else Verdict.WARNING)
