"""Faults in which a run of K is left out, or counted twice."""

from functools import partial

import torch
from torch import Tensor

from ....backends.gemm.task import Operand
from ....backends.spec.grid import ceil_div, next_power_of_two, round_up
from ....cases.gemm.operands import unit_task
from .symptom import GemmFault, GemmSymptom, reading_of

_MOST_CALLS = 8
_WIDEST_CELL = 64
_MOST_COUNTED = 8


def miscounted_terms(symptom: GemmSymptom) -> GemmFault | None:
    """How often each term counts is read back, and that must give the wrong outputs."""
    counts = _proven_counts(symptom, is_known=False)
    if counts is None:
        return None
    cause = _cause_of(counts)
    places = (counts != 1).nonzero()[:, 0].tolist()
    where = f"{places[0]} to {places[-1]}" if len(places) > 1 else str(places[0])
    if places[-1] - places[0] >= len(places):
        where = f"{len(places):,} places from {where}"
    times = int(counts.max())
    what = "leaves out" if cause == "dropped-terms" else f"counts {'twice' if times == 2 else f'up to {times} times'}"
    text = f"where K is {len(counts):,}, it {what} the {'terms' if len(places) > 1 else 'term'} at {where}"

    def is_behind(other: GemmSymptom) -> bool:
        found = _proven_counts(other, is_known=True)
        return found is not None and _cause_of(found) == cause

    return GemmFault(cause, text, is_behind)


def _cause_of(counts: Tensor) -> str:
    return "dropped-terms" if (counts == 0).any() else "repeated-terms"


def _proven_counts(symptom: GemmSymptom, is_known: bool) -> Tensor | None:
    """A larger call reads more terms back at once, but only one of the same shape is sure to take the same path."""
    m, n, k = symptom.task.shape
    of_m, of_n, _ = symptom.subject.kernel(symptom.product).multiple
    wide = round_up(max(n, 256), of_n)
    shapes = dict.fromkeys([(round_up(max(m, ceil_div(k, wide)), of_m), wide), (m, wide), (m, n)])
    for rows, columns in shapes:
        counts = _counts(symptom, rows, columns)
        if counts is None or (counts == 1).all() or (not is_known and (counts == counts[0]).all()):
            continue
        reading = reading_of(("b",), partial(_counted, counts))
        if symptom.follows(reading) if is_known else symptom.proves(reading):
            return counts
    return None


def _counted(counts: Tensor, operand: Operand) -> Tensor:
    return operand.values * counts


def _counts(symptom: GemmSymptom, rows: int, columns: int) -> Tensor | None:
    """Each row of `a` holds a run of ones, and each row of `b` one cell of every run. So each output counts one cell.

    A cell is a single term, unless that would take too many calls.
    """
    task = symptom.task
    k = task.shape[2]
    width = next_power_of_two(ceil_div(k, _MOST_CALLS * rows * columns))
    if width > _WIDEST_CELL:
        return None
    along = partial(torch.arange, device=task.device)
    cell = along(k) // width
    b = (cell % columns == along(columns)[:, None]).float()
    found = []
    for first in range(0, ceil_div(k, width * columns), rows):
        a = (cell // columns == first + along(rows)[:, None]).float()
        tried = symptom.tried(unit_task(task, a, b))
        if tried is None:
            return None
        found.append(tried.output.double().flatten())
    read = torch.cat(found)[cell] / cell.bincount()[cell]
    counts = read.round()
    are_whole = ((read - counts).abs() < 0.02).all()
    return counts if are_whole and counts.min() >= 0 and counts.max() <= _MOST_COUNTED else None
