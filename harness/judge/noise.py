"""Is stochastic rounding unbiased, and its noise independent? Each test is an inequality with a proven bound.

Only one thing is assumed: that different runs of 16 or 32 neighbours draw independently. Within a run, elements may
share bits in any way, as they do under `cvt.rs`.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...backends.spec import Quantized, Task
from ...backends.spec.formats import FLOAT32_MAX, FLOAT32_TINY, GAPS, gap_kinds
from ...backends.spec.grid import chunks
from . import allowances
from .evidence import Evidence
from .schemes import rules_for

FALSE_ALARMS = 1e-11
"""The most likely that a sound kernel is accused on one output."""
_PER_KIND = FALSE_ALARMS / 8
"""There are no more kinds of test: fixed points, bias, repeats, two between calls and two between orientations."""

_FEWEST_TESTED = 2**10
ENOUGH_DRAWS = 2**14
"""With fewer, the tests find little, and the output is no evidence for a pass."""
_LARGEST_SIDE = 1024
_NEAR_A_LEVEL = 2.0**-12

QUARTERS = (0.2, 0.4, 0.7)
"""Where one class of fractions ends and the next begins."""
CELLS = 2 * GAPS * 4
LANES = 128


@dataclass(frozen=True, eq=False)
class Draws:
    """What became of each element that could go either way. These are matrices with the runs along their rows."""

    chance: Tensor
    """That with which it should round away from zero. It is 0 for the other elements."""
    away: Tensor
    """Whether it did."""
    cell: Tensor
    """By sign, kind of gap and quarter, in that order. It is `CELLS` for the other elements."""
    run_length: int
    allowed_bias: float
    count: int
    """How many could go either way."""

    @property
    def surprise(self) -> Tensor:
        return self.away.float() - self.chance


@dataclass(frozen=True)
class Bias:
    """In one group of elements, too many or too few round away from zero."""

    cells: tuple[int, ...]
    lane: tuple[int, int] | None
    """A place along the runs, and the period of such places."""
    count: int
    expected: float
    seen: float
    limit: float


@dataclass(frozen=True)
class Repeat:
    """Elements this far apart round the same way too often."""

    rows: int
    columns: int
    correlation: float


def most_fixed_points_moved(elements: int) -> int:
    """In how many blocks a sound kernel may move a representable value, by Chernoff's bound."""
    mean = max(elements, 1) * allowances.NOISE_ROUNDING.limit
    count = math.ceil(mean)
    while count * (1 + math.log(mean / count)) - mean > math.log(_PER_KIND):
        count += 1
    return count - 1


def draws_of(task: Task, output: Quantized) -> Draws | None:
    """None if they are too few to tell anything."""
    if output.codes.numel() < _FEWEST_TESTED:
        return None
    evidence = Evidence.of(task, output)
    *parts, uncertainties = zip(*(_draws_by_block(evidence[rows]) for rows in evidence.chunks()), strict=True)
    grid = task.grid
    matrices = (grid.join(torch.cat(each)).view(grid.rows, grid.columns) for each in parts)
    chance, away, cell = (matrix.movedim(task.recipe.run_axis, 1).contiguous() for matrix in matrices)
    count = int((cell < CELLS).sum())
    if count < _FEWEST_TESTED:
        return None
    allowed_bias = allowances.NOISE_BITS.limit + max(map(float, uncertainties))
    return Draws(chance, away, cell, 16 if task.run_length <= 16 else 32, allowed_bias, count)


def _draws_by_block(evidence: Evidence) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    format = evidence.recipe.minifloat
    device = evidence.codes.device
    levels = torch.tensor([level for level in format.levels if level >= 0], device=device)
    size = evidence.scaled.abs().float().nan_to_num(0)
    gap = (torch.bucketize(size, levels, right=True) - 1).clamp(max=len(levels) - 2)
    step = levels.diff().take(gap)
    chance = (size - levels.take(gap)) / step
    uncertainty = torch.zeros_like(step)
    if evidence.blocks.uncertainty is not None:
        uncertainty = evidence.blocks.uncertainty / (evidence.units * step)

    ordinary = evidence.is_held & (evidence.block_amax < FLOAT32_MAX / 2) & evidence.finite[:, None]
    moved = (evidence.code_values.abs() - size.clamp(max=format.largest)).abs()
    ordinary &= (moved <= step * 1.01).all(dim=1, keepdim=True)
    bound = rules_for(evidence.recipe).inner_bound(evidence) or format.largest
    counts = ordinary & (evidence.units >= FLOAT32_TINY) & (size < bound) & (evidence.inputs.abs() >= FLOAT32_TINY)
    counts &= (chance > _NEAR_A_LEVEL) & (chance < 1 - _NEAR_A_LEVEL) & (uncertainty < 2.0**-9)
    kind = torch.tensor(gap_kinds(format), device=device).take(gap)
    quarter = torch.bucketize(chance, torch.tensor(QUARTERS, device=device))
    cell = ((evidence.inputs < 0) * GAPS + kind) * 4 + quarter
    away = counts & (evidence.code_values.abs() > size)
    return chance.where(counts, 0), away, cell.where(counts, CELLS).to(torch.uint8), uncertainty.where(counts, 0).max()


def worst_bias(draws: Draws) -> Bias | None:
    """By Hoeffding's inequality, with each run as one independent term."""
    groups = _cell_groups()
    members = _members(draws.cell.device)
    by_lane = torch.zeros(3, LANES, CELLS + 1, dtype=torch.float64, device=members.device)
    squares = torch.zeros(len(groups), dtype=torch.float64, device=members.device)
    lane = torch.arange(draws.cell.shape[1], device=members.device) % LANES
    for rows in chunks(len(draws.cell), draws.cell.shape[1], members.device):
        cell = draws.cell[rows].long()
        place = (lane * (CELLS + 1) + cell).flatten()
        for total, terms in zip(by_lane, (torch.ones_like(cell), draws.chance[rows], draws.away[rows]), strict=True):
            total.view(-1).index_add_(0, place, terms.flatten().double())
        runs = pad(cell, (0, -cell.shape[1] % draws.run_length), value=CELLS).view(-1, draws.run_length)
        in_run = members.new_zeros(len(runs), CELLS + 1).scatter_add_(1, runs, members.new_ones(runs.shape))
        squares += (in_run @ members).square().sum(dim=0)

    # Each test has cells, a lane, totals of count, chance and away, and the sum of its squared counts per run.
    in_any_lane = zip(groups, (by_lane.sum(1) @ members.double()).T.tolist(), squares.tolist(), strict=True)
    tests: list[Any] = [(cells, None, totals, square) for cells, totals, square in in_any_lane]
    quarters, everything = groups[:4], groups[4]
    for period, chosen in ((LANES, quarters), (draws.run_length, [*quarters, everything])):
        by_place = (by_lane.view(3, -1, period, CELLS + 1).sum(1) @ members.double()).permute(1, 2, 0).tolist()
        for place, by_group in enumerate(by_place):
            for cells, totals in zip(chosen, by_group, strict=False):
                tests.append((cells, (place, period), totals, totals[0]))  # A run holds each of its lanes once.

    spread = math.log(2 * len(tests) / _PER_KIND) / 2
    found = []
    for cells, place, (count, chance, away), square in tests:
        if count:
            limit = draws.allowed_bias + (spread * square) ** 0.5 / count
            found.append(Bias(cells, place, int(count), chance / count, away / count, limit))
    worst = max(found, key=lambda bias: abs(bias.seen - bias.expected) - bias.limit)
    return worst if abs(worst.seen - worst.expected) > worst.limit else None


@cache
def _cell_groups() -> list[tuple[int, ...]]:
    """Each quarter, everything, each sign, each kind of gap, each sign's quarters, and each cell alone."""
    cells = torch.arange(CELLS).view(2, GAPS, 4)
    groups = [*cells.unbind(2), cells, *cells.unbind(0), *cells.unbind(1), *cells.transpose(1, 2).flatten(0, 1)]
    return [tuple(group.flatten().tolist()) for group in (*groups, *cells.flatten())]


@cache
def _members(device: torch.device) -> Tensor:
    """A row for each cell and a column for each group, with ones where it belongs."""
    rows = [[float(cell in group) for group in _cell_groups()] for cell in range(CELLS + 1)]
    return torch.tensor(rows, device=device)


def even_chances(draws: Draws, window: tuple[int, int] = (_LARGEST_SIDE, _LARGEST_SIDE)) -> tuple[Tensor, Tensor]:
    """The positive elements near the middle of their gap, in the top left corner: their surprises, and which they are.

    One sign is enough, and spares the question whether noise is added to the value or to its magnitude.
    """
    corner = (slice(window[0]), slice(window[1]))
    chance = draws.chance[corner]
    counts = ((chance - 0.5).abs() <= 0.25) & (draws.cell[corner] < CELLS // 2)
    return (draws.away[corner].float() - chance) * counts, counts


def can_show_a_repeat(draws: Draws, counts: Tensor) -> bool:
    return _most_by_chance(draws, [counts, counts], tests=1) < 0.1 * int(counts.sum())


def worst_repeat(draws: Draws) -> Repeat | None:
    """In a square, in some whole rows and in some whole columns, so that no distance is too long to show."""
    rows, columns = draws.cell.shape
    most = _LARGEST_SIDE**2
    whole_rows = max(most // columns, 1), most
    whole_columns = most, max(most // rows, 2 * draws.run_length)
    shapes = (_LARGEST_SIDE, _LARGEST_SIDE), whole_rows, whole_columns
    windows = dict.fromkeys((min(height, rows), min(width, columns)) for height, width in shapes)
    return next(filter(None, (_repeat_in(draws, window, len(windows)) for window in windows)), None)


def _repeat_in(draws: Draws, window: tuple[int, int], windows: int) -> Repeat | None:
    """The noise is held against itself at every distance beyond one run, rows and columns wrapping around."""
    surprise, counts = even_chances(draws, window)
    if not can_show_a_repeat(draws, counts):
        return None
    sums = torch.fft.irfft2(torch.fft.rfft2(surprise).abs().square(), s=surprise.shape)
    whole = float(sums[0, 0])
    sums[0, : draws.run_length] = 0
    sums[0, 1 - draws.run_length :] = 0
    largest = float(sums.abs().max())
    if largest <= _most_by_chance(draws, [2 * counts], tests=windows * sums.numel()):
        return None
    rows, columns = (sums.abs() >= 0.9 * largest).nonzero()[0].tolist()
    return Repeat(rows, columns, float(sums[rows, columns]) / whole)


def correlation(one: Draws, other: Draws, transposed: bool = False) -> float | None:
    """That of two outputs' noise, place by place, if chance does not explain it."""
    ours, our_counts = even_chances(one)
    theirs, their_counts = even_chances(other)
    theirs = theirs.T if transposed else theirs
    if ours.shape != theirs.shape:
        return None
    total = float((ours * theirs).sum(dtype=torch.float64))
    if abs(total) <= _most_by_chance(one, [our_counts, their_counts], tests=1):
        return None
    return total / float(ours.norm() * theirs.norm())


def _most_by_chance(draws: Draws, terms: list[Tensor], tests: int) -> float:
    """McDiarmid's bound on a sum of products of surprises. `terms` say in how many products each element is.

    A surprise ranges over 1 and its partner is at most 3/4, so that is what one element can change in one product.
    """
    squares = total = 0.0
    for each in terms:
        in_run = pad(each.float(), (0, -each.shape[1] % draws.run_length)).view(-1, draws.run_length).sum(dim=1)
        squares += float((0.75 * in_run).square().sum(dtype=torch.float64))
        total += float(in_run.sum(dtype=torch.float64))
    return math.sqrt(squares * math.log(2 * tests / _PER_KIND) / 2) + total / 2 * draws.allowed_bias**2
