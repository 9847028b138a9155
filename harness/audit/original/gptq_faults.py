"""What GPTQ's files lose on their way: each column's group, and a zero point of 0. The original shows both."""

import torch

from ....reports.words import count
from ..flaws import Flaw
from .factors import constant_factor
from .match import Match, relative, squares
from .methods.nearness import with_first_block

_ROWS = 256
_UNEVEN = 0.25
"""The share of the columns by which the groups that fit best may be too large or too small."""
_MOVED = 0.25
_SCALED = 0.15
_TUNED = 1.6
"""How many times the error of rounding to nearest the other rows have at most."""
_A_STEP = 0.6
"""How many steps a block must be too low on average. Rounding leaves next to none."""


def lost_groups(match: Match, error: float) -> Flaw | None:
    """Each column is tried in every group. Only the true groups come out equal in size."""
    weight = match.weight
    grid = weight.grid
    has_integer_groups = weight.format.recipe.scheme == "integer" and grid.block_rows == 1 < grid.across
    if weight.format.groups is None or not has_integer_groups:
        return None
    part = match.middle(_ROWS * weight.shape[1])
    codes, scales = part.output.codes.float(), part.output.scales
    offsets = torch.zeros_like(scales) if part.output.zero_points is None else -part.output.zero_points * scales
    # Each row counts alike, however large its values are.
    weights = part.x.square().mean(dim=1, keepdim=True).reciprocal().nan_to_num(0, 0)
    terms = (
        (scales.square(), codes.square()),
        (2 * scales * offsets, codes),
        (-2 * scales, codes * part.x),
        (-2 * offsets, part.x),
        (offsets.square(), torch.ones_like(codes)),
    )
    groups = torch.stack([(by_group * weights).T @ by_column for by_group, by_column in terms]).sum(dim=0).argmin(dim=0)
    stored = torch.arange(grid.columns) // grid.block_columns
    surplus = (groups.bincount(minlength=grid.across) - stored.bincount()).clamp(min=0).sum()
    # Scales in the wrong places move a whole group together.
    is_scattered = (groups[1:] != groups[:-1]).float().mean() > _MOVED
    values = codes * scales[:, groups] + offsets[:, groups]
    left = relative(squares(values - part.x), squares(part.x))
    is_scaled = abs(constant_factor(part) - 1) > _SCALED
    if surplus > _UNEVEN * grid.columns or not is_scattered or is_scaled or left > match.close:
        return None
    text = f"{weight.subject} columns belong to other groups than {weight.format.groups.role} says, as if that was lost"
    errors = f"its relative error is {error:.3g}, and {left:.3g} in the groups that fit"
    return with_first_block(Flaw("damaged-state", f"{text}: {errors}"), match)


def clamped_zero_points(match: Match) -> Flaw | None:
    """Where 1 is taken from each zero point, auto-round stores one of 0 as if it were 1."""
    weight = match.weight
    may_be_clamped = weight.storage.zero_point_offset == -1 and not weight.storage.zero_points_borrow
    if not may_be_clamped or not weight.format.recipe.has_zero_points or match.sample_ratio > _TUNED:
        return None
    clamped = others = 0
    for part in match.parts():
        assert part.output.zero_points is not None
        steps = part.task.split(part.difference).median(dim=1).values / part.output.scales.flatten()
        is_least = part.output.zero_points.flatten() == weight.format.recipe.element.levels[1]
        clamped += int((is_least & (steps < -_A_STEP)).sum())
        others += int((~is_least & (steps.abs() > _A_STEP)).sum())
    if clamped <= 10 * others:
        return None
    text = f"{weight.subject} zero point of 0 has underflowed, which leaves {count(clamped, 'block')} a step too low"
    return Flaw("stored-zero-point", f"{text}; quantize with sym=True, or save as gptq_v2")
