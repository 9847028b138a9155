"""Float scales, as FP8 and integers have them: a quotient, or what the caller gave."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ....backends.spec.formats import FLOAT32_TINY
from .. import allowances
from ..evidence import Evidence
from ..narrow import is_rounding_of, rounded, sixteen_bit


def is_given_scale(evidence: Evidence) -> Tensor:
    assert evidence.blocks.scales is not None
    given = evidence.blocks.scales.double()
    return _lies_between(evidence, given, given)


def is_quotient(evidence: Evidence, width: Tensor, minimums: Sequence[float]) -> Tensor:
    """Whether the scale is `width` over the recipe's target. `minimums` are floors that libraries put under it."""
    target = evidence.recipe.target
    ideal = width / target
    valid = _lies_between(evidence, ideal, width.clamp(min=highest_floor(evidence)) / target)
    if valid.all():
        return valid
    for minimum in minimums:
        at_minimum = _lies_between(evidence, *[torch.full_like(ideal, minimum)] * 2)
        valid |= evidence.allows(allowances.MINIMUM_SCALE, at_minimum & (ideal <= minimum))
    return valid


def highest_floor(evidence: Evidence) -> float:
    """Under an amax. For E5M2, the floors that libraries put under the scale are higher than any under amax."""
    under_the_scale = evidence.leeway(allowances.MINIMUM_SCALE) * evidence.recipe.target
    return max(evidence.leeway(allowances.AMAX_FLOOR), under_the_scale)


def has_underflowed(evidence: Evidence, block_amax: Tensor) -> Tensor:
    """Whether the scale is too small for its dtype, and what stands in its place is usual."""
    scales = evidence.scale_values
    ideal = block_amax / evidence.recipe.target
    underflowed = (scales == 0) & (ideal < FLOAT32_TINY)
    for dtype in _narrow_dtypes(evidence):
        stand_in = (scales == 0) | (scales == 1) | (scales == torch.finfo(dtype).eps)
        rounds_to_zero = rounded(ideal * (1 - allowances.ROUNDING.limit), dtype) == 0
        underflowed |= stand_in & rounds_to_zero & (block_amax <= allowances.AMAX_FLOOR.limit)
    return evidence.allows(allowances.UNDERFLOWED_SCALE, underflowed)


def _lies_between(evidence: Evidence, least: Tensor, greatest: Tensor) -> Tensor:
    scales = evidence.scale_values
    slack = evidence.leeway(allowances.ROUNDING)
    least = least * (1 - slack) - 2.0**-149
    greatest = greatest * (1 + slack)
    valid = (least <= scales) & (scales <= greatest)
    if valid.all():
        return valid
    for dtype in _narrow_dtypes(evidence):
        valid |= is_rounding_of(scales, least, greatest, dtype) & (scales > 0)
        if evidence.inverse:
            stored = rounded(scales.reciprocal(), dtype)
            held = (stored * scales - 1).abs() <= slack
            valid |= held & is_rounding_of(stored, greatest.reciprocal(), least.clamp(min=0).reciprocal(), dtype)
    return valid


def _narrow_dtypes(evidence: Evidence) -> list[torch.dtype]:
    if allowances.NARROW_SCALE in evidence.withheld:
        return []
    return sixteen_bit(evidence.blocks.dtype, evidence.scale_dtype)
