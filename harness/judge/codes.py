"""Is each code the nearest one under the backend's own stored scale?"""

import torch
from torch import Tensor

from ...backends.spec.formats import FLOAT32_TINY
from ...backends.spec.recipes import Recipe
from .rules import LARGEST_EPSILON, SLACK, Rule, interval_of, is_power_of_two


def slack_of(recipe: Recipe) -> float:
    """bitsandbytes writes FP4's lowest threshold with six digits, which puts it 2^-19.6 from the midpoint."""
    return 2 * SLACK if recipe.element.name == "fp4" else SLACK


def code_faults(recipe: Recipe, x: Tensor, b: Tensor, codes: Tensor, scales: Tensor, units: Tensor) -> Tensor:
    """The `Rule` that each code breaks, or 0. `b`, `scales` and `units` are float64 columns."""
    element = recipe.element
    exact = is_power_of_two(scales) & is_power_of_two(units) & (recipe.scheme != "codebook")
    if recipe.scheme == "fp8" and not recipe.pow2:
        exact &= scales * recipe.target == b  # Otherwise the scale is a power of two only after rounding.
    u = x / units
    margin = u.abs() * torch.where(exact, 0, slack_of(recipe)).double()
    low, high = interval_of(element, codes)
    near = (low <= u + margin) & (u - margin <= high)

    values = element.decode(codes, torch.float64)
    near |= (x.abs() < FLOAT32_TINY) & (values == 0)  # Fast-math kernels read subnormal input as zero.
    if recipe.scale_format is None:
        # A floor on the divisor alone makes codes smaller, and a subnormal scale has no usable reciprocal.
        near |= (b <= LARGEST_EPSILON) & (values * u >= 0) & (values.abs() <= u.abs())
        near |= scales < FLOAT32_TINY
    near |= units == 0

    odd_at_tie = exact & ((u == low) | (u == high)) & (codes & 1 == 1)
    fault = torch.where(u.abs() > element.largest, Rule.SATURATION, Rule.NEAREST).to(torch.uint8)
    return torch.where(near, odd_at_tie.view(torch.uint8) * Rule.TIE, fault)
