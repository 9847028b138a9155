"""Judges blocks: the scale, then the codes under it. What differs between schemes is asked of their `Rules`."""

import torch
from torch import Tensor

from . import allowances
from .codes import code_faults
from .evidence import Evidence
from .rules import Rule
from .schemes import rules_for
from .screen import can_screen, cleared

_LEAST_SCREENED = 2**20  # elements
_MOST_SCREENED = 2**27


def judge_blocks(evidence: Evidence) -> Tensor:
    """The gravest `Rule` that each block breaks, or 0."""
    if evidence.codes.numel() < _LEAST_SCREENED or not can_screen(evidence):
        return judge_unscreened(evidence)
    broken = torch.zeros(len(evidence), dtype=torch.uint8, device=evidence.codes.device)
    step = _MOST_SCREENED // evidence.codes.shape[1]
    for start in range(0, len(evidence), step):
        suspects = (~cleared(evidence[start : start + step])).nonzero()[:, 0] + start
        broken[suspects] = judge_unscreened(evidence[suspects])
    return broken


def judge_unscreened(evidence: Evidence) -> Tensor:
    broken = torch.zeros(len(evidence), dtype=torch.uint8, device=evidence.codes.device)
    for rows in evidence.chunks():
        part = evidence[rows]
        found = element_faults(part).amax(dim=1)
        for other in rules_for(evidence.recipe).other_readings(part, found > 0):
            found *= element_faults(other).amax(dim=1) > 0
        broken[rows] = found
    return broken


def element_faults(evidence: Evidence) -> Tensor:
    """The `Rule` that each element breaks, or 0. A fault of the scale or the selection marks the whole block."""
    rules = rules_for(evidence.recipe)
    faults = code_faults(evidence, rules)
    if (chosen_well := rules.choice_is_valid(evidence)) is not None:
        faults = torch.where(chosen_well | (faults > 0).any(dim=1, keepdim=True), faults, Rule.SELECTION)
    faults = torch.where(rules.scale_is_valid(evidence, evidence.block_amax), faults, Rule.SCALE)
    faults = faults * ~(_is_flushed(evidence) | rules.excused(evidence))

    finite = evidence.code_values.isfinite() & evidence.scale_values.isfinite()
    faults = torch.where(finite, faults, Rule.NOT_FINITE)
    bits = evidence.recipe.element.bits
    if bits < 8:
        faults = torch.where(evidence.codes >> bits == 0, faults, Rule.NO_SUCH_CODE)
    finite_input = evidence.block_amax.isfinite() & evidence.tensor_amax.isfinite()
    return faults * ~evidence.allows(allowances.NON_FINITE_INPUT, ~finite_input)


def _is_flushed(evidence: Evidence) -> Tensor:
    """Under the largest floor such a block would decode to zeros, so zeros pass however they are written."""
    recipe = evidence.recipe
    smallest = min(level for level in recipe.element.levels if level > 0)
    negligible = evidence.block_amax <= allowances.AMAX_FLOOR.limit * smallest / (2 * recipe.target)
    return evidence.allows(allowances.FLUSHED_BLOCK, negligible & (evidence.decoded == 0).all(dim=1, keepdim=True))
