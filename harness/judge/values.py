"""Are a fake quantizer's values those of the codes and scales that were proposed for them?"""

import torch
from torch import Tensor

from ...backends.spec.formats import FLOAT32_TINY
from . import allowances
from .evidence import Evidence
from .narrow import is_rounding_of, sixteen_bit


def explains(evidence: Evidence, values: Tensor) -> Tensor:
    """Which values are code times scale, rounded to their own dtype or to the input's."""
    exact = evidence.decoded
    given = values.double()
    margin = evidence.size_of_terms * allowances.ROUNDING.limit + 2.0**-149
    if evidence.blocks.doubt is not None and not evidence.recipe.scales_are_powers_of_two:
        # The scale was proposed from a transform's result, and is no better known than that.
        share = (evidence.blocks.doubt.amax(dim=1, keepdim=True) / evidence.block_amax).nan_to_num(0)
        margin = margin + exact.abs() * share.clamp(max=2.0**-7)
    fits = ((given - exact).abs() <= margin) | ((given == 0) & (exact.abs() < FLOAT32_TINY))
    if fits.all():
        return fits
    for dtype in (*sixteen_bit(values.dtype, evidence.blocks.dtype), torch.float32):
        fits |= is_rounding_of(given, exact - margin, exact + margin, dtype)
    return fits
