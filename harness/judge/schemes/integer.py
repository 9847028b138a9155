"""Integers: a float scale from the block's amax or, with a zero point, from its range."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ....backends.spec.formats import FLOAT32_TINY
from .. import allowances
from ..evidence import Evidence
from ..narrow import rounded, sixteen_bit
from ..rules import Rule
from .base import Rules
from .floats import has_underflowed, is_given_scale, is_quotient


class IntegerRules(Rules):
    has_tie_rule = False

    def scale_is_valid(self, evidence: Evidence, block_amax: Tensor) -> Tensor:
        if evidence.recipe.given:
            return is_given_scale(evidence)
        valid = is_quotient(evidence, block_amax, _minimums(evidence))
        return valid if valid.all() else valid | has_underflowed(evidence, block_amax)

    def scale_faults(self, evidence: Evidence, block_amax: Tensor) -> Tensor:
        if evidence.zero_points is None:
            return super().scale_faults(evidence, block_amax)
        if evidence.blocks.zero_points is not None:
            return _faults(is_given_scale(evidence), evidence.zero_points[:, None] == evidence.blocks.zero_points)
        faults = torch.full_like(block_amax, Rule.SCALE, dtype=torch.uint8)
        for scale_fits, zero_point_fits in _readings(evidence, block_amax):
            faults = faults.minimum(_faults(scale_fits, zero_point_fits))
            if not faults.any():
                break
        return faults

    def inner_bound(self, evidence: Evidence) -> float | None:
        return None if evidence.recipe.has_zero_points else evidence.recipe.element.largest

    def offset(self, evidence: Evidence) -> Tensor | float:
        """Kernels add the zero point before they round, or half the range to make the codes unsigned."""
        half = evidence.recipe.element.largest / 4
        return half if evidence.zero_points is None else half + 2 * evidence.zero_points[:, None].double().abs()

    def undefined(self, evidence: Evidence) -> Tensor:
        if not evidence.recipe.has_zero_points or evidence.recipe.given:
            return super().undefined(evidence)
        least, greatest = evidence.extremes
        return evidence.allows(allowances.OVERFLOWED_RANGE, greatest - least > torch.finfo(evidence.blocks.dtype).max)


def _faults(scale_fits: Tensor, zero_point_fits: Tensor) -> Tensor:
    return torch.where(scale_fits, (~zero_point_fits).view(torch.uint8) * Rule.ZERO_POINT, Rule.SCALE)


def _minimums(evidence: Evidence) -> tuple[float, ...]:
    return 2.0**-23, 1e-6, 1e-5, torch.finfo(evidence.blocks.dtype).tiny


def _readings(evidence: Evidence, block_amax: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """For each range that a kernel may have taken: whether the scale fits it, and whether the zero point does."""
    least, greatest = evidence.extremes
    usable = evidence.scale_values >= FLOAT32_TINY
    negligible = ~usable & (block_amax < 2.0**-100)  # An ordinary block of one value must not get a scale of zero.
    with_zero = least.clamp(max=0), greatest.clamp(min=0)
    for low, high in (with_zero, (least, greatest)):
        includes_zero = low is with_zero[0]
        in_place = _places_the_range(evidence, low, high, includes_zero) | negligible
        for width in _widths(evidence, high - low):
            fits = is_quotient(evidence, width, _minimums(evidence))
            yield fits & (usable | negligible | includes_zero), in_place
    stands_in = has_underflowed(evidence, with_zero[1] - with_zero[0])
    yield stands_in, _places_the_range(evidence, *with_zero, includes_zero=True) | ~usable


def _widths(evidence: Evidence, width: Tensor) -> Iterator[Tensor]:
    """Plain torch code takes the difference in the input's dtype."""
    yield width
    for dtype in sixteen_bit(evidence.blocks.dtype):
        yield rounded(width, dtype)


def _places_the_range(evidence: Evidence, low: Tensor, high: Tensor, includes_zero: bool) -> Tensor:
    """The range starts at the lowest code, or ends at the largest. Under an exact scale that is the same."""
    assert evidence.zero_points is not None
    element = evidence.recipe.element
    scales = evidence.scale_values
    anchors = torch.cat((element.levels[0] - low / scales, element.largest - high / scales), dim=1)
    if includes_zero:  # A scale that was rounded down may push an anchor past the codes, where kernels clamp it.
        anchors = torch.cat((anchors, anchors.clamp(element.levels[0], element.largest)), dim=1)
    first, last = torch.aminmax(anchors, dim=1, keepdim=True)
    zero_points = evidence.zero_points[:, None]
    reach = 0.5 + (first.abs() + evidence.recipe.target) * evidence.leeway(allowances.ROUNDING)
    valid = (first - reach <= zero_points) & (zero_points <= last + reach)
    if valid.all() or allowances.NARROW_SCALE in evidence.withheld:
        return valid
    for dtype in sixteen_bit(evidence.blocks.dtype):  # Code that has a 16-bit scale divides by it in 16 bits.
        quotient = rounded(low / scales, dtype)
        for anchor in (element.levels[0] - quotient, rounded(element.levels[0] - quotient, dtype)):
            anchor = anchor.clamp(element.levels[0], element.largest) if includes_zero else anchor
            valid |= (rounded(scales, dtype) == scales) & ((zero_points - anchor).abs() <= 0.5)
    return valid
