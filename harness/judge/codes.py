"""Is each code the nearest one, or for stochastic rounding a neighbour, under the backend's own stored scale?"""

import torch
from torch import Tensor

from ...backends.spec.formats import FLOAT32_MAX, FLOAT32_TINY
from . import allowances
from .evidence import Evidence
from .rules import Rule, rounding_ends
from .schemes.base import Rules


def code_faults(evidence: Evidence, rules: Rules) -> Tensor:
    """The `Rule` that each code breaks, or 0."""
    element = evidence.recipe.element
    exact = rules.ties_are_exact(evidence)
    scaled = evidence.scaled
    margin = (scaled.abs() + rules.offset(evidence)) * torch.where(exact, 0, rules.slack(evidence)).double()
    stochastic = evidence.recipe.stochastic
    low, high = rounding_ends(evidence.recipe, evidence.codes)
    if stochastic:  # Adding the noise rounds too, whatever the scale.
        margin = (high - low).nan_to_num(0, posinf=element.largest) * 4 * rules.slack(evidence) + margin
    allowed = _allowed(evidence, scaled, low, high)
    passes = ((low <= scaled + margin) & (scaled - margin <= high)) | allowed

    if (bound := rules.inner_bound(evidence)) is not None and allowances.INNER_BOUND not in evidence.withheld:
        clamped = scaled.clamp(-bound, bound)
        at_the_bound = (clamped != scaled) & (low <= clamped) & (clamped <= high)
        passes |= at_the_bound
        exact = exact & ~at_the_bound
    if allowances.FINITE_VALUE not in evidence.withheld and (evidence.block_amax > FLOAT32_MAX / 2).any():
        stops_short = _stops_short_of_overflow(evidence, scaled, low, high)
        passes |= stops_short
        exact = exact & ~stops_short
    on_an_end = exact & ((scaled == low) | (scaled == high))
    if stochastic:
        lesser = (on_an_end & ~allowed).view(torch.uint8) * Rule.FIXED_POINT
    else:
        lesser = (on_an_end & (evidence.codes & 1 == 1)).view(torch.uint8) * Rule.TIE
    fault = torch.where(scaled.abs() > element.largest, Rule.SATURATION, Rule.NEIGHBOUR if stochastic else Rule.NEAREST)
    return torch.where(passes, lesser, fault.to(torch.uint8))


def _stops_short_of_overflow(evidence: Evidence, scaled: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """The input lies beyond the code's interval, and the next code out has a value that float32 does not hold."""
    end = torch.where(scaled > 0, high, low)
    following = evidence.steps + 2 * (end - evidence.code_values)
    beyond = torch.where(scaled > 0, scaled >= end, scaled <= end)
    return beyond & ((following * evidence.units).abs() > allowances.FINITE_VALUE.limit)


def _allowed(evidence: Evidence, scaled: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """The codes that pass although they may not be the nearest."""
    values = evidence.steps
    subnormal = evidence.inputs.abs() < allowances.SUBNORMAL_INPUT.limit
    allowed = evidence.allows(allowances.SUBNORMAL_INPUT, subnormal & (values == 0))
    unusable = evidence.units == 0
    if evidence.recipe.scale_format is None:
        small = evidence.block_amax <= allowances.AMAX_FLOOR.limit
        if not evidence.recipe.given and evidence.zero_points is None and small.any():
            floored = small & _fits_a_floored_divisor(evidence, scaled, low, high)
            allowed |= evidence.allows(allowances.FLOORED_DIVISOR, floored)
        unusable |= evidence.scale_values < allowances.UNUSABLE_SCALE.limit
    return allowed | evidence.allows(allowances.UNUSABLE_SCALE, unusable)


def _fits_a_floored_divisor(evidence: Evidence, scaled: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Whether one divisor, larger than the block's scale and no larger than a floor gives, makes every code nearest."""
    largest = max(allowances.AMAX_FLOOR.limit / evidence.recipe.target, allowances.MINIMUM_SCALE.limit)
    # Each element bounds the factor by which the divisor has shrunk it. One that is zero or flushed sets no bound.
    unbound = (evidence.inputs.abs() < FLOAT32_TINY) & (low <= 0) & (high >= 0)
    ends = torch.stack((low / scaled, high / scaled))
    least = torch.where(unbound, 0, ends.amin(dim=0)).amax(dim=1, keepdim=True).maximum(evidence.units / largest)
    least = least.maximum(evidence.is_held / allowances.FLOORED_DIVISOR.limit)
    most = torch.where(unbound, 1, ends.amax(dim=0)).amin(dim=1, keepdim=True).clamp(max=1)
    return least * (1 - 2 * allowances.FP4_THRESHOLD.limit) <= most
