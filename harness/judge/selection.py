"""Did four-over-six choose the candidate with the smaller error?"""

import torch
from torch import Tensor

from ...backends.spec.formats import E2M1, E4M3, FLOAT32_TINY, Format
from ...backends.spec.recipes import Recipe
from .rules import LARGEST_EPSILON, SLACK
from .scales import fits_e4m3


def selection_is_valid(recipe: Recipe, x: Tensor, b: Tensor, amax: Tensor, scales: Tensor, decoded: Tensor) -> Tensor:
    """Either candidate passes when their errors agree to within what float32 loses in computing them."""
    tensor_scale = amax / recipe.numerator
    ideal = b / 6 / tensor_scale
    blur = x.abs() * SLACK  # Bounds the float32 error of each element's difference.
    own = _error(recipe, ((decoded - x).abs() - blur).clamp(min=0))

    def rival(factor: float) -> Tensor:
        units = [nearest(E4M3, ideal * factor * side) * tensor_scale for side in (1 - SLACK, 1 + SLACK)]
        errors = [_error(recipe, (nearest(E2M1, x / unit) * unit - x).abs() + blur) for unit in units]
        return torch.maximum(*errors) * (1 + x.shape[1] * 2.0**-23) + x.shape[1] * FLOAT32_TINY

    valid = fits_e4m3(recipe, b, amax, scales, 1.0) & (own <= rival(1.5))
    valid |= fits_e4m3(recipe, b, amax, scales, 1.5) & (own <= rival(1.0))
    floors_apply = (ideal < 2.0**-6) | (b < LARGEST_EPSILON)
    float32_overflows = (own > 2.0**127) | (amax > 2.0**116)
    return valid | floors_apply | float32_overflows


def _error(recipe: Recipe, distance: Tensor) -> Tensor:
    if recipe["rule"] == "absmax":
        return distance.amax(dim=1, keepdim=True)
    return (distance.square() if recipe["rule"] == "mse" else distance).sum(dim=1, keepdim=True)


def nearest(format: Format, values: Tensor) -> Tensor:
    levels = torch.tensor(format.levels, dtype=torch.float64, device=values.device)
    return levels.take(torch.bucketize(values.contiguous(), (levels[:-1] + levels[1:]) / 2))
