"""Are a fake quantizer's values those of the codes and scales that were proposed for them?"""

import torch
from torch import Tensor

from ...backends.spec.formats import FLOAT32_TINY
from . import allowances
from .evidence import Evidence
from .narrow import is_rounding_of, rounded, sixteen_bit


def explains(evidence: Evidence, values: Tensor) -> Tensor:
    """Which values are code times scale, rounded to their own dtype or to the input's."""
    fits = _are_roundings(evidence, values, evidence.decoded)
    if fits.all():
        return fits
    for dtype in sixteen_bit(values.dtype, evidence.blocks.dtype):
        steps = rounded(evidence.steps, dtype)
        for units in _narrowed_units(evidence, dtype):
            exact = steps * units  # Float32 holds this product, so there is no doubt about it.
            twice = ((values == rounded(exact, dtype)) | (values == exact)).all(dim=1, keepdim=True)
            twice &= (units > 0) | (evidence.block_amax <= allowances.AMAX_FLOOR.limit)
            fits |= evidence.allows(allowances.NARROW_DECODING, twice)
    return fits


def _are_roundings(evidence: Evidence, values: Tensor, exact: Tensor) -> Tensor:
    given = values.double()
    margin = evidence.size_of_terms * allowances.ROUNDING.limit + 2.0**-149
    if evidence.blocks.uncertainty is not None and not evidence.recipe.scales_are_powers_of_two:
        # The scale was proposed from a transform's result, and is no better known than that.
        share = (evidence.blocks.uncertainty.amax(dim=1, keepdim=True) / evidence.block_amax).nan_to_num(0)
        margin = margin + exact.abs() * share.clamp(max=2.0**-7)
    fits = ((given - exact).abs() <= margin) | ((given == 0) & (exact.abs() < FLOAT32_TINY))
    for dtype in (*sixteen_bit(values.dtype, evidence.blocks.dtype), torch.float32):
        if not fits.all():
            fits |= is_rounding_of(given, exact - margin, exact + margin, dtype)
    return fits


def _narrowed_units(evidence: Evidence, dtype: torch.dtype) -> list[Tensor]:
    """What a unit is worth to code that casts its scales to `dtype` before it multiplies by them."""
    if evidence.recipe.scales_are_powers_of_two:
        return []
    units = [rounded(evidence.units, dtype)]
    if evidence.recipe.two_level:
        in_turn = evidence.scale_values * rounded(evidence.tensor_amax / evidence.recipe.numerator, dtype)
        units += [in_turn, rounded(in_turn, dtype)]
    return units
