"""FP8: a float scale, which is amax over the bound, the next power of two above that, or the caller's."""

import math

from torch import Tensor

from .. import allowances
from ..evidence import Evidence
from .base import Rules
from .exponents import has_valid_exponent
from .floats import has_underflowed, highest_floor, is_given_scale, is_quotient


class Fp8Rules(Rules):
    def scale_is_valid(self, evidence: Evidence, block_amax: Tensor) -> Tensor:
        recipe = evidence.recipe
        if recipe.given:
            return is_given_scale(evidence)
        # float32's epsilon, and vLLM's per-token minimum
        minimums = {2.0**-23, 1 / (448 * 512), 1 / (max(recipe.target, 224) * 512)}
        if recipe.pow2:
            valid = _is_power_of_two_above(evidence, block_amax, minimums)
        else:
            valid = is_quotient(evidence, block_amax, sorted(minimums))
        return valid if valid.all() else valid | has_underflowed(evidence, block_amax)

    def ties_are_exact(self, evidence: Evidence) -> Tensor:
        exact = super().ties_are_exact(evidence)
        if evidence.recipe.pow2 or evidence.recipe.given:
            return exact
        # A scale may also be a power of two only after rounding.
        return exact & (evidence.scale_values * evidence.recipe.target == evidence.block_amax)

    def inner_bound(self, evidence: Evidence) -> float | None:
        recipe = evidence.recipe
        return recipe.target if recipe.target < recipe.element.largest else None


def _is_power_of_two_above(evidence: Evidence, block_amax: Tensor, minimums: set[float]) -> Tensor:
    scales = evidence.scale_values
    valid = has_valid_exponent(evidence, block_amax, highest_floor(evidence), "rceil", smallest=-200)
    for minimum in minimums:  # The floor comes before the rounding.
        at_minimum = scales == 2.0 ** math.ceil(math.log2(minimum))
        valid |= evidence.allows(allowances.MINIMUM_SCALE, at_minimum & (block_amax / evidence.recipe.target <= scales))
    return valid
