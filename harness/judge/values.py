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
    fits = ((given - exact).abs() <= margin) | ((given == 0) & (exact.abs() < FLOAT32_TINY))
    if fits.all():
        return fits
    for dtype in (*sixteen_bit(values.dtype, evidence.blocks.x.dtype), torch.float32):
        fits |= is_rounding_of(given, exact - margin, exact + margin, dtype)
    return fits
