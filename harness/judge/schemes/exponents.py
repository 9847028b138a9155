"""Scales that are powers of two, as MX formats and `pow2=true` have them."""

import torch
from torch import Tensor

from .. import allowances
from ..evidence import Evidence
from ..rules import is_power_of_two


def has_valid_exponent(evidence: Evidence, block_amax: Tensor, floor: float, rule: str, smallest: int) -> Tensor:
    """Under a floor, the scale may be that of any amax from the block's own up to the floor."""
    least = _exponent_range(evidence, block_amax, rule)[0].clamp(smallest, 127)
    greatest = _exponent_range(evidence, block_amax.clamp(min=floor), rule)[1].clamp(smallest, 127)
    exponent = _floor_log2(evidence.scale_values)
    return is_power_of_two(evidence.scale_values) & (least <= exponent) & (exponent <= greatest)


def _exponent_range(evidence: Evidence, amax: Tensor, rule: str) -> tuple[Tensor, Tensor]:
    element = evidence.recipe.minifloat
    slack = evidence.leeway(allowances.ROUNDING)
    reciprocal_is_subnormal = amax > 2.0**126
    amax = amax.clamp(min=2.0**-200)
    if rule == "rceil":
        amax = amax / torch.full_like(amax, evidence.recipe.target)
    exponent = _floor_log2(amax)
    # A float32 logarithm can round onto a whole number from either side, but never across it.
    blur = (slack + exponent.abs() * evidence.leeway(allowances.LOGARITHM)).double()

    if rule == "floor":
        least = exponent
        greatest = _floor_log2(amax * (1 + blur))
    elif rule == "even":
        mantissa = 2 * torch.frexp(amax).mantissa
        rounds_up = mantissa >= 2 - 2.0 ** -(element.mantissa_bits + 1)
        may_round_up = evidence.allows(allowances.EVEN_THRESHOLD, mantissa >= allowances.EVEN_THRESHOLD.limit)
        least = exponent + rounds_up
        greatest = exponent + (rounds_up | may_round_up)
    else:
        least = _ceil_log2(amax * (1 - blur))
        greatest = _ceil_log2(amax * (1 + slack * reciprocal_is_subnormal.double()))
    shift = 0 if rule == "rceil" else element.max_exponent
    return least - shift, greatest - shift


def _floor_log2(values: Tensor) -> Tensor:
    return torch.frexp(values).exponent - 1


def _ceil_log2(values: Tensor) -> Tensor:
    return _floor_log2(values) + ~is_power_of_two(values)
