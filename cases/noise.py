"""Families for stochastic rounding. Every block has the same scale, and each element a chosen place in a chosen gap.

As with the other families, the bits that a case id stands for must never change.
"""

import torch
from torch import Tensor

from ..backends.spec.formats import GAPS, gap_kinds
from .canvas import Canvas

_FRACTIONS = (3 / 32, 19 / 64, 1 / 2, 61 / 64)
"""No noise of fewer than five bits is unbiased on all of these."""
_RUN = 32


def _magnitudes(canvas: Canvas) -> Tensor:
    """The format's levels, from zero to the largest that the recipe's rule leaves within reach."""
    recipe = canvas.recipe
    top = 2.0**recipe.element.max_exponent if recipe.get("rule") == "ceil" else canvas.target
    return torch.tensor([level for level in recipe.element.levels if 0 <= level <= top], dtype=torch.float64)


def _under_one_scale(canvas: Canvas, matrix: Tensor, amax: float) -> Tensor:
    """Diagonals of `amax` put one into every run of 16, along rows and along columns."""
    grid = canvas.grid
    diagonals = (torch.arange(grid.rows)[:, None] - torch.arange(grid.columns)) % 16 == 0
    return grid.split(torch.where(diagonals, amax, matrix))


def _amax(canvas: Canvas) -> float:
    """Under a power of two, well clear of the next scale."""
    return float(_magnitudes(canvas)[-1]) * 7 / 8 if canvas.recipe.scales_are_powers_of_two else canvas.target


def fractions(canvas: Canvas) -> Tensor:
    """Either sign, seven kinds of gap and four fractions of a gap. No run of 32 holds one of those 56 cells twice."""
    grid = canvas.grid
    levels = _magnitudes(canvas)
    rows, columns = torch.arange(grid.rows)[:, None], torch.arange(grid.columns)
    starts = canvas.draw.integers(grid.rows // _RUN + 1, grid.columns // _RUN + 1, high=56)
    cell = (starts[rows // _RUN, columns // _RUN] + 3 * rows + 5 * columns) % 56

    kinds = torch.tensor(gap_kinds(canvas.recipe.element)[: len(levels) - 1])
    present = [gaps for kind in range(GAPS) if len(gaps := (kinds == kind).nonzero()[:, 0])]
    choices = torch.stack([present[kind % len(present)].repeat(64)[:64] for kind in range(GAPS)])
    gap = choices[cell // 4 % GAPS, canvas.draw.integers(grid.rows, 1, high=64)]
    values = levels[gap] + levels.diff()[gap] * torch.tensor(_FRACTIONS, dtype=torch.float64)[cell % 4]
    return _under_one_scale(canvas, torch.where(cell < 28, values, -values), _amax(canvas))


def halves(canvas: Canvas) -> Tensor:
    """Positive values in the middle of the largest gaps, which show whether two draws agree too often."""
    levels = _magnitudes(canvas)[-6:]
    matrix = canvas.draw.choice(canvas.grid.rows, canvas.grid.columns, of=(levels[:-1] + levels[1:]) / 2)
    return _under_one_scale(canvas, matrix, _amax(canvas))


def levels(canvas: Canvas) -> Tensor:
    """Values that the format holds exactly, under power-of-two scales."""
    units = canvas.units(exact=True)
    magnitudes = _magnitudes(canvas)
    values = canvas.draw.choice(*canvas.shape, of=magnitudes) * canvas.draw.signs(*canvas.shape)
    return canvas.under(magnitudes[-1] * units, values * units)


NOISE_FAMILIES = {family.__name__: family for family in (fractions, halves, levels)}
