"""Damage to some of a weight, which shows against the rest being rounded to nearest."""

from dataclasses import replace

from torch import Tensor
from torch.nn.functional import pad

from ...reports.model import Verdict
from ...reports.words import share
from .distance import Distance
from .flaws import Flaw, gathered
from .pairs import Pair, difference
from .rounding import NARROW_STEPS, is_off
from .weights import Part

_RUN = 16
_GROSS = 4
"""How many times the error of rounding to nearest a run must have. GPTQ leaves few runs so far off."""
_FEWEST_CLEAN = 0.05
"""GPTQ and smoothing leave a smaller share of the runs untouched."""
_RARE = 0.01


def with_first_block(flaw: Flaw, pair: Pair) -> Flaw:
    """For a flaw of the whole weight: with the first block that is not nearest, and no count."""
    for part in pair.parts():
        if (marks := is_off(part, NARROW_STEPS)).any():
            return replace(flaw.at(part, marks), blocks=0)
    return flaw


def damaged(pair: Pair) -> Flaw | None:
    runs = off = gross = stray = 0
    found = []
    for part in pair.parts():
        marks = is_off(part, NARROW_STEPS)
        is_run_off = _runs(part.task.grid.join(marks)).any(dim=1)
        runs += len(is_run_off)
        off += int(is_run_off.sum())
        if marks.any():
            gross += int((is_run_off & _is_gross(part)).sum())
            stray += int(is_off(part, NARROW_STEPS, beyond_neighbours=True).sum())
            found.append(Flaw("damaged-blocks", "").at(part, marks))
    is_rare = off <= _RARE * runs
    is_certain = (is_rare and stray + gross > 0) or (off <= (1 - _FEWEST_CLEAN) * runs and 4 * gross >= off)
    if not found or not (is_certain or is_rare):
        return None
    (flaw,) = gathered(found)
    how = "do not fit the original" if is_certain else "have a code that is one step off"
    text = f"{share(flaw.blocks, pair.weight.grid.count)} of {pair.weight.subject} blocks {how}"
    text += ", and the rest of the weight is rounded to nearest"
    return replace(flaw, text=text, verdict=Verdict.WRONG if is_certain else Verdict.WARNING)


def blank_rows(pair: Pair, distance: Distance) -> Flaw | None:
    """No method leaves one code throughout a row that held something."""
    found = []
    far_rows = distance.far_rows
    for part in pair.parts() if far_rows.any() else ():
        codes = part.output.codes
        is_blank = (codes == codes[:, :1]).all(dim=1) & far_rows[part.rows.start : part.rows.stop]
        if is_blank.any() and codes.shape[1] >= _RUN:
            flaw = Flaw("zeroed-codes", f"{pair.weight.subject} codes are blank in rows that the original fills")
            found.append(flaw.at(part, part.task.split(is_blank[:, None].expand_as(codes).contiguous())))
    return next(iter(gathered(found)), None)


def _is_gross(part: Part) -> Tensor:
    errors = _runs(difference(part)).norm(dim=1)
    ideal = _runs(part.fresh - part.task.x).norm(dim=1)
    return ~(errors <= _GROSS * ideal.maximum(ideal.median() / 2))


def _runs(matrix: Tensor) -> Tensor:
    return pad(matrix, (0, -matrix.shape[1] % _RUN)).reshape(-1, _RUN)
