"""Is each code the nearest one under the backend's own stored scale?"""

import torch
from torch import Tensor

from . import allowances
from .evidence import Evidence
from .rules import Rule, interval_of
from .schemes.base import Rules


def code_faults(evidence: Evidence, rules: Rules) -> Tensor:
    """The `Rule` that each code breaks, or 0."""
    element = evidence.recipe.element
    exact = rules.ties_are_exact(evidence)
    scaled = evidence.inputs / evidence.units
    margin = scaled.abs() * torch.where(exact, 0, rules.slack(evidence)).double()
    low, high = interval_of(element, evidence.codes)
    passes = ((low <= scaled + margin) & (scaled - margin <= high)) | _allowed(evidence, scaled)

    odd_at_tie = exact & ((scaled == low) | (scaled == high)) & (evidence.codes & 1 == 1)
    fault = torch.where(scaled.abs() > element.largest, Rule.SATURATION, Rule.NEAREST).to(torch.uint8)
    return torch.where(passes, odd_at_tie.view(torch.uint8) * Rule.TIE, fault)


def _allowed(evidence: Evidence, scaled: Tensor) -> Tensor:
    """The codes that pass although they may not be the nearest."""
    values = evidence.code_values
    subnormal = evidence.inputs.abs() < allowances.SUBNORMAL_INPUT.limit
    allowed = evidence.allows(allowances.SUBNORMAL_INPUT, subnormal & (values == 0))
    unusable = evidence.units == 0
    if evidence.recipe.scale_format is None:
        small = evidence.block_amax <= allowances.AMAX_FLOOR.limit
        shrunk = (values * scaled >= 0) & (values.abs() <= scaled.abs())
        allowed |= evidence.allows(allowances.FLOORED_DIVISOR, small & shrunk)
        unusable |= evidence.scale_values < allowances.UNUSABLE_SCALE.limit
    return allowed | evidence.allows(allowances.UNUSABLE_SCALE, unusable)
