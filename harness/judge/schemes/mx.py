"""MX formats: an E8M0 scale whose exponent comes from the block's amax."""

from torch import Tensor

from .. import allowances
from ..evidence import Evidence
from .base import Rules
from .exponents import has_valid_exponent


class MxRules(Rules):
    tidy_padding = (1, 127)

    def scale_is_valid(self, evidence: Evidence, block_amax: Tensor) -> Tensor:
        floor = evidence.leeway(allowances.AMAX_FLOOR)
        return has_valid_exponent(evidence, block_amax, floor, evidence.recipe["rule"], smallest=-127)
