"""Codebooks: the scale is the block's amax itself."""

from torch import Tensor

from ....backends.spec.formats import FLOAT32_TINY
from .. import allowances
from ..evidence import Evidence
from .base import Rules


class CodebookRules(Rules):
    has_tie_rule = False

    def scale_is_valid(self, evidence: Evidence, block_amax: Tensor) -> Tensor:
        scales = evidence.scale_values
        floored = block_amax.clamp(min=evidence.leeway(allowances.AMAX_FLOOR))
        flushed = evidence.allows(allowances.UNDERFLOWED_SCALE, (block_amax < FLOAT32_TINY) & (scales == 0))
        return ((block_amax <= scales) & (scales <= floored)) | flushed

    def slack(self, evidence: Evidence) -> float:
        if evidence.recipe["map"] == "fp4":
            return max(super().slack(evidence), evidence.leeway(allowances.FP4_THRESHOLD))
        return super().slack(evidence)
