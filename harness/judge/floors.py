"""A floor is the least scale of a whole output. Any block may pass through one, so they are also judged together."""

from collections.abc import Mapping

import torch
from torch import Tensor

from . import allowances
from .allowances import Allowance
from .evidence import Evidence

_NOT_FLOORS = (*allowances.SHOWING_NOTHING, allowances.UNDERFLOWED_SCALE)

_RAISED = 8
"""No rule gives a scale that is so many times amax over the largest code."""


def crushed_blocks(evidence: Evidence, allowed: Mapping[Allowance, Tensor]) -> Tensor | None:
    """The numbers of the blocks that were raised as if to a floor, while others have a far lower scale."""
    floored = [blocks for allowance, blocks in allowed.items() if allowance not in _NOT_FLOORS]
    if not floored or evidence.values is not None or evidence.recipe.has_given_block_scales:
        return None
    numbers = torch.cat(floored).sort().values
    amaxes = evidence.block_amax if evidence.recipe.per_tensor else evidence.blocks.x.abs().amax(dim=1, keepdim=True)
    units = evidence.units
    held = (amaxes >= allowances.least_held(evidence.blocks.dtype)) & (units > 0) & units.isfinite()
    raised = held & (units > _RAISED * amaxes.double() / evidence.recipe.target)
    if not raised[numbers].any():
        return None
    # With two levels, a floor may be under the block's own scale or under the product of both.
    for scales in (units, evidence.scale_values):
        raised &= scales > 2 * scales[held].min()
    crushed = numbers[raised[numbers, 0]]
    return crushed if len(crushed) else None
