"""FP8: a float32 scale, which is amax over the largest element or the next power of two above that."""

import math

from torch import Tensor

from ....backends.spec.formats import FLOAT32_TINY
from .. import allowances
from ..evidence import Evidence
from .base import Rules
from .exponents import has_valid_exponent

_MINIMUM_SCALES = (2.0**-23, 1 / (448 * 512))  # float32's epsilon, and vLLM's per-token minimum


class Fp8Rules(Rules):
    def scale_is_valid(self, evidence: Evidence, block_amax: Tensor) -> Tensor:
        target = evidence.recipe.target
        scales = evidence.scale_values
        slack = evidence.leeway(allowances.ROUNDING)
        ideal = block_amax / target
        # Under E5M2, the floors that libraries put under the scale are higher than any under amax.
        floor = max(evidence.leeway(allowances.AMAX_FLOOR), evidence.leeway(allowances.MINIMUM_SCALE) * target)
        if evidence.recipe.pow2:
            valid = has_valid_exponent(evidence, block_amax, floor, "rceil", smallest=-200)
        else:
            greatest = block_amax.clamp(min=floor) / target
            valid = (ideal * (1 - slack) - 2.0**-149 <= scales) & (scales <= greatest * (1 + slack))
        valid |= evidence.allows(allowances.UNDERFLOWED_SCALE, (scales == 0) & (ideal < FLOAT32_TINY))
        for minimum in _MINIMUM_SCALES:
            if evidence.recipe.pow2:  # The floor comes before the rounding.
                minimum = 2.0 ** math.ceil(math.log2(minimum))
            at_minimum = (scales / minimum - 1).abs() <= slack
            valid |= evidence.allows(allowances.MINIMUM_SCALE, at_minimum & (ideal <= scales))
        return valid

    def ties_are_exact(self, evidence: Evidence) -> Tensor:
        exact = super().ties_are_exact(evidence)
        if evidence.recipe.pow2:
            return exact
        # A scale may also be a power of two only after rounding.
        return exact & (evidence.scale_values * evidence.recipe.target == evidence.block_amax)
