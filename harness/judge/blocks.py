"""Judges blocks: the scale, then the codes under it. What differs between schemes is asked of their `Rules`."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ...backends.spec.grid import chunks
from . import allowances, screen, screen_cpu
from .allowances import Allowance
from .codes import code_faults
from .evidence import Evidence
from .rules import Rule, is_power_of_two
from .schemes import rules_for
from .values import explains

# Each first pass, with the fewest elements for which it pays and the most that it takes at once.
_SCREENS = ((screen_cpu, 2**14, 2**21), (screen, 2**20, 2**27))


def judge_blocks(evidence: Evidence) -> Tensor:
    """The gravest `Rule` that each block breaks, or 0."""
    broken = torch.zeros(len(evidence), dtype=torch.uint8, device=evidence.codes.device)
    for rows in _doubtful(evidence):
        broken[rows] = _judge_chunk(evidence[rows])
    return broken


def judge_unscreened(evidence: Evidence) -> Tensor:
    return torch.cat([_judge_chunk(evidence[rows]) for rows in evidence.chunks()])


def judge_and_count(evidence: Evidence) -> tuple[Tensor, dict[Allowance, Tensor]]:
    """As `judge_blocks`, and the numbers of the blocks that pass only through each allowance.

    Blocks are judged without the allowances first. Those that fail, and on which one bears, are judged again.
    """
    strict = replace(evidence, withheld=frozenset(allowances.COUNTED))
    broken = torch.zeros(len(evidence), dtype=torch.uint8, device=evidence.codes.device)
    allowed: dict[Allowance, list[Tensor]] = defaultdict(list)
    for rows in _doubtful(strict):
        part = strict[rows]
        found = _judge_chunk(part)
        if found.any():
            open_to = _open_to(part)
            again = ((found > 0) & torch.stack(list(open_to.values())).any(dim=0)).nonzero()[:, 0]
            found[again] = _judge_chunk(replace(part[again], withheld=frozenset()))
            again = again[found[again] == 0]
            # Zeros for a block of zeros are right, whatever scale they come under.
            left = again[(part.block_amax[again, 0] != 0) | open_to[allowances.NON_FINITE_INPUT][again]]
            for allowance, blocks in open_to.items():
                if len(left) and len(here := left[blocks[left]]):
                    allowed[allowance].append(here + rows.start if isinstance(rows, slice) else rows[here])
                    left = left[~blocks[left]]
        broken[rows] = found
    return broken, {allowance: torch.cat(parts) for allowance, parts in allowed.items()}


def _open_to(evidence: Evidence) -> dict[Allowance, Tensor]:
    """For evidence that has been judged: the blocks on which each counted allowance bears."""
    nowhere = torch.zeros(len(evidence), dtype=torch.bool, device=evidence.codes.device)
    found = dict.fromkeys(allowances.COUNTED, nowhere)
    highest_floor = max(allowances.AMAX_FLOOR.limit, allowances.MINIMUM_SCALE.limit * evidence.recipe.target)
    for allowance, where in [*evidence.openings, (allowances.AMAX_FLOOR, evidence.block_amax <= highest_floor)]:
        found[allowance] = found[allowance] | where.any(dim=1)
    return found


def _doubtful(evidence: Evidence) -> Iterator[slice | Tensor]:
    """The blocks that the readable code must look at, a chunk at a time."""
    for first_pass, fewest, most in _SCREENS:
        if evidence.codes.numel() >= fewest and first_pass.can_screen(evidence):
            return _left_by(first_pass.cleared, evidence, most)
    return iter(evidence.chunks())


def _left_by(cleared: Callable[[Evidence], Tensor], evidence: Evidence, most: int) -> Iterator[Tensor]:
    size = evidence.codes.shape[1]
    step = max(most // size, 1)
    for start in range(0, len(evidence), step):
        suspects = (~cleared(evidence[start : start + step])).nonzero()[:, 0] + start
        yield from (suspects[rows] for rows in chunks(len(suspects), 2 * size, suspects.device))


def _judge_chunk(evidence: Evidence) -> Tensor:
    broken = element_faults(evidence).amax(dim=1)
    for other in rules_for(evidence.recipe).other_readings(evidence, broken > 0):
        broken *= element_faults(other).amax(dim=1) > 0
    return broken


def element_faults(evidence: Evidence) -> Tensor:
    """The `Rule` that each element breaks, or 0. A fault of the scale or the selection marks the whole block."""
    rules = rules_for(evidence.recipe)
    faults = code_faults(evidence, rules)
    if (chosen_well := rules.choice_is_valid(evidence)) is not None:
        faults = torch.where(chosen_well | (faults > 0).any(dim=1, keepdim=True), faults, Rule.SELECTION)
    faults = faults.maximum(rules.scale_faults(evidence, evidence.block_amax))
    if evidence.values is not None:
        faults = torch.where(explains(evidence, evidence.values), faults, Rule.VALUE)
    faults = faults * ~(_is_flushed(evidence) | rules.excused(evidence))
    if evidence.recipe.pow2 and not evidence.recipe.given:  # Packers keep the exponent, and OR a mantissa into others.
        scales = evidence.scale_values
        faults = torch.where(is_power_of_two(scales) | (scales == 0), faults, faults.clamp(min=Rule.SCALE))
    faults = torch.where(_is_finite(evidence), faults, Rule.NOT_FINITE)
    if evidence.recipe.element.bits < 8:  # None of such a format's codes is NaN.
        faults = torch.where(evidence.code_values.isnan(), Rule.NO_SUCH_CODE, faults)
    finite_input = evidence.block_amax.isfinite() & evidence.blocks.amax.isfinite()
    unjudged = evidence.allows(allowances.NON_FINITE_INPUT, ~finite_input) | rules.undefined(evidence)
    return faults * ~(unjudged if evidence.blocks.live is None else unjudged | ~evidence.blocks.live)


def _is_finite(evidence: Evidence) -> Tensor:
    """A fake quantizer's value may be Inf where a valid code stands for more than its dtype holds."""
    if evidence.values is not None:
        return evidence.values.isfinite() | (evidence.values.isinf() & explains(evidence, evidence.values))
    return evidence.code_values.isfinite() & evidence.scale_values.isfinite()


def _is_flushed(evidence: Evidence) -> Tensor:
    """Under the largest floor such a block would decode to zeros, so zeros pass however they are written."""
    recipe = evidence.recipe
    smallest = min(level for level in recipe.element.levels if level > 0)
    negligible = evidence.block_amax <= allowances.AMAX_FLOOR.limit * smallest / (2 * recipe.target)
    all_zeros = (evidence.results == 0).all(dim=1, keepdim=True)
    return evidence.allows(allowances.FLUSHED_BLOCK, negligible & ~evidence.is_held & all_zeros)
