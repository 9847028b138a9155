"""Is a stored scale what the recipe's rule gives for its block?"""

import torch
from torch import Tensor

from ...backends.spec.formats import E4M3, FLOAT32_TINY
from ...backends.spec.recipes import Recipe
from .rules import LARGEST_EPSILON, SLACK, interval_of, is_power_of_two

_LARGEST_FP8_SCALE_FLOOR = 1.01e-8  # Under E5M2 this is higher than any floor on amax.
_SMALLEST_FP8_SCALES = (2.0**-23, 1 / (448 * 512))  # float32's epsilon, and vLLM's per-token minimum


def scale_values(recipe: Recipe, scales: Tensor) -> Tensor:
    """Stored scales as a float64 column."""
    format = recipe.scale_format
    return (format.decode(scales, torch.float64) if format else scales.double())[:, None]


def scale_is_valid(recipe: Recipe, b: Tensor, amax: Tensor, scales: Tensor) -> Tensor:
    """`b` holds the blocks' amaxes. Under a floor, a scale may be that of any amax from `b` up to the floor."""
    floor = max(LARGEST_EPSILON, _LARGEST_FP8_SCALE_FLOOR * recipe.target * (recipe.scheme == "fp8"))
    floored, s = b.clamp(min=floor), scale_values(recipe, scales)
    if recipe.scheme == "nvfp4":
        valid = fits_e4m3(recipe, b, amax, scales, 1.0)
        return valid | fits_e4m3(recipe, b, amax, scales, 1.5) if recipe.four_over_six else valid
    if recipe.scheme == "codebook":
        return ((b <= s) & (s <= floored)) | ((b < FLOAT32_TINY) & (s == 0))
    if recipe.scheme == "mx" or recipe.pow2:
        low, high = _exponent_range(recipe, b)[0], _exponent_range(recipe, floored)[1]
        exponent = torch.frexp(s).exponent - 1
        valid = is_power_of_two(s) & (low <= exponent) & (exponent <= high)
    else:
        valid = (b / recipe.target * (1 - SLACK) - 2.0**-149 <= s) & (s <= floored / recipe.target * (1 + SLACK))
    if recipe.scheme == "fp8":
        valid |= (s == 0) & (b / recipe.target < FLOAT32_TINY)
        for smallest in _SMALLEST_FP8_SCALES:
            valid |= ((s / smallest - 1).abs() <= SLACK) & (b / recipe.target <= s)
    return valid


def fits_e4m3(recipe: Recipe, b: Tensor, amax: Tensor, scales: Tensor, factor: float) -> Tensor:
    """Whether an NVFP4 scale is the one for map-to-6 (`factor` 1) or for map-to-4 (1.5).

    Ties between scales are never held against a kernel: dividing by 6 is inexact in most operation orders.
    """
    per_amax = factor * int(recipe["bound"]) / amax
    ideal, floored = b * per_amax, b.clamp(min=LARGEST_EPSILON) * per_amax
    low, high = interval_of(E4M3, scales[:, None])
    s = scale_values(recipe, scales)
    nearest = (low <= floored * (1 + SLACK)) & (ideal * (1 - SLACK) <= high)
    minimum = ((s == 2.0**-9) | (s == 2.0**-6) | ((s == 1.5 * 2.0**-6) & (factor > 1))) & (ideal <= s)
    underflowed = (ideal <= 2.0**-10 * (1 + SLACK)) | (amax == 0)
    return (s >= 0) & (nearest | minimum | underflowed)


def _exponent_range(recipe: Recipe, b: Tensor) -> tuple[Tensor, Tensor]:
    """The least and the greatest exponent that a power-of-two scale may have.

    Libraries take float32 logarithms. One can round onto a whole number from either side, but never across it.
    """
    rule, element = recipe.get("rule") or "rceil", recipe.minifloat
    b, inexact_reciprocal = b.clamp(min=2.0**-200), b > 2.0**126
    if rule == "rceil":
        b = b / torch.full_like(b, recipe.target)
    blur = SLACK + _floor_log2(b).abs() * 2.0**-23
    if rule == "floor":
        low, high = _floor_log2(b), _floor_log2(b * (1 + blur.double()))
    elif rule == "even":  # compressed-tensors rounds up from 1.75 whatever the element
        mantissa = 2 * torch.frexp(b).mantissa
        low, high = (_floor_log2(b) + (mantissa >= 2 - 2.0 ** -(bits + 1)) for bits in (element.mantissa_bits, 1))
    else:
        low, high = _ceil_log2(b * (1 - blur.double())), _ceil_log2(b * (1 + SLACK * inexact_reciprocal.double()))
    shift = 0 if rule == "rceil" else element.max_exponent
    smallest = -127 if recipe.scheme == "mx" else -200
    return (low - shift).clamp(smallest, 127), (high - shift).clamp(smallest, 127)


def _floor_log2(values: Tensor) -> Tensor:
    return torch.frexp(values).exponent - 1


def _ceil_log2(values: Tensor) -> Tensor:
    return _floor_log2(values) + ~is_power_of_two(values)
