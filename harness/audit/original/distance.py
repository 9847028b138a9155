"""Whether a weight is as far from what it should hold as a real method leaves it, and in that method's way.

Each method leaves a mark that noise of the same size does not. docs/audit.md gives the limits beside what was measured.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ....reports.model import Step
from ....reports.words import count, share
from ..flaws import Flaw
from .census import RUN, Census, Marked, census_of
from .changes import Scale, Turn
from .pairs import FAR, Pair, difference, error_of, median_ratio, relative
from .profile import Profile, profile_of
from .rounding import codes_off, strongest_claim

_SEARCHED = 1.4
"""This and the next two are how many times the error of rounding to nearest a whole weight may have."""
_TUNED = 1.6
_COMPENSATED = 4.0
_SHRINKAGE = 0.05
_PATTERNED = 0.1
"""The share of the squared error that may come from a factor or an offset for each line."""
_RARE = 0.01
_NO_MARK = "its errors are not those that GPTQ or tuned rounding leaves"
_COMPARED_ROWS = 128
_UNCORRELATED = 1.2
"""The ratio that GPTQ may have with no likeness between its rows."""
_CRUSHED = 0.7
"""The error in the original's own units beyond which a smoothing has lost the weight."""


@dataclass(frozen=True)
class Distance:
    error: float
    ratio: float
    """The error over that of rounding to nearest."""
    step: Step | None = None
    """None unless a method explains it."""
    detail: str = ""
    """The method, or why none fits."""
    flaw: Flaw | None = None
    """What is wrong with a weight that a method explains otherwise."""


def measure(pair: Pair, producers: Sequence[str]) -> Distance:
    if pair.sample_ratio > FAR:
        return _far(pair)
    claim, error = strongest_claim(pair, producers) if pair.source.is_exact else (None, 0.0)
    if claim and claim.has_sound_scales:
        return Distance(error, 1.0, claim.step, claim.detail)
    census = census_of(pair)
    failed = Distance(census.error, relative(census.error**2, pair.ideal_error**2))
    if flaw := _damaged(pair, census):
        return replace(failed, flaw=_named_blank(pair, census) or flaw)
    if abs(census.shrinkage) > _SHRINKAGE + pair.ideal_error**2:
        clipped = None if census.off else _scales_flaw(pair, census.error, pair.ideal_error)
        return replace(failed, flaw=_named_blank(pair, census) or clipped)
    is_tuned = census.codes_astray <= math.prod(pair.weight.shape) / 1000
    is_compensated = bool(census.off) and census.has_a_first_column and _has_rows_alike(pair)
    if not is_tuned and not is_compensated:
        return replace(failed, detail=_NO_MARK, flaw=_named_blank(pair, census))

    profile = profile_of(pair)
    if not census.off:
        step, detail = (claim.step, claim.detail) if claim else (Step.NEAREST, "nearest under its stored scales")
        flaw = _bad_scales(pair, profile)
    else:
        step, detail = _method(pair, profile, is_tuned, is_compensated)
        flaw = _lost(pair, profile, is_compensated=True) if step else _named_blank(pair, census)
    flaw = flaw or (_crushed(pair, profile) if step else None)
    return Distance(profile.error, profile.ratio, None if flaw else step, detail, flaw)


def _far(pair: Pair) -> Distance:
    """The nearest codes are worth nothing under scales that clip the weight, or round it all to zero."""
    error = error_of(pair.parts())
    part = pair.sample
    flaw = None
    if not part.decoded.any():
        flaw = Flaw("zeroed-codes", f"{pair.weight.subject} weight is blank in rows that the original fills")
    elif not codes_off(part, pair.doubt(part))[0].any():
        flaw = _scales_flaw(pair, error, pair.ideal_error)
    return Distance(error, relative(error**2, pair.ideal_error**2), flaw=flaw)


def errors_in_words(error: float, ideal: float) -> str:
    return f"its relative error is {error:.3g}, where rounding to nearest leaves {ideal:.3g}"


def _scales_flaw(pair: Pair, error: float, ideal: float) -> Flaw:
    part = pair.sample
    worst = difference(part).abs()
    flaw = Flaw(
        "wrong-scales", f"{pair.weight.subject} scales clip or crush the weight: {errors_in_words(error, ideal)}"
    )
    return replace(flaw.at(part, part.task.split(worst == worst.max())), blocks=0)


def _bad_scales(pair: Pair, profile: Profile) -> Flaw | None:
    """For a weight whose codes are all the nearest."""
    if flaw := _blank(pair, profile.rows.blank, profile.columns.blank, profile.lost):
        return flaw
    if profile.ratio > _SEARCHED:
        return _scales_flaw(pair, profile.error, profile.ideal_error)
    flaw = _lost(pair, profile, is_compensated=False)
    return flaw and replace(flaw, id="wrong-scales")


def _damaged(pair: Pair, census: Census) -> Flaw | None:
    """Damage to some of a weight, which shows against the rest being rounded to nearest."""
    rows, columns = pair.weight.shape
    runs_off = census.runs_off / (rows * -(-columns // RUN))
    clean_columns = (census.off_by_column[census.filled_columns] == 0).float().mean()
    is_mostly_nearest = min(rows, columns) >= 4 * RUN and (census.rows_off <= census.clean_rows or clean_columns >= 0.5)
    if pair.source.is_exact:
        is_damaged = runs_off <= _RARE or (is_mostly_nearest and census.codes_astray > 0)
    else:  # The doubt in what is expected can hide what GPTQ has done to most rows.
        is_damaged = runs_off <= 5 * _RARE and census.has_a_lone_stray
    if not census.off or not is_damaged:
        return None
    text = f"{share(census.off.blocks, pair.weight.grid.count)} of {pair.weight.subject} blocks do not fit the original"
    return census.off.shown_in(
        Flaw("damaged-blocks", f"{text}, and the rest of the weight is rounded to nearest"), pair
    )


def _method(pair: Pair, profile: Profile, is_tuned: bool, is_compensated: bool) -> tuple[Step | None, str]:
    """For a weight many of whose codes are not the nearest."""
    if profile.ratio_of_light_rows > _COMPENSATED or profile.median_ratio > FAR:
        return None, ""
    for lines, word in ((profile.rows, "rows"), (profile.columns, "columns")):
        if lines.share_of_factors > _PATTERNED:
            return None, f"its {word} are larger or smaller than the original's"
    # GPTQ may add a constant to a row, which a LayerNorm's output does not see. It adds none to a column.
    if profile.columns.share_of_offsets(pair.weight.shape[0]) > _PATTERNED:
        return None, "its errors lean to one side"
    if is_tuned and profile.ratio <= _TUNED:
        return Step.CLOSE, "within a step of the original, as after tuned rounding"
    if is_compensated:
        return Step.CLOSE, "each column makes up for those before it, as after GPTQ"
    return None, _NO_MARK


def _has_rows_alike(pair: Pair) -> bool:
    """GPTQ treats all rows alike, so whatever error it adds makes their errors alike. Added noise does not."""
    part = pair.middle(_COMPARED_ROWS * pair.weight.shape[1])
    errors = difference(part)
    ratio = median_ratio(errors.square().sum(dim=1), pair.ideal(part).sum(dim=1))
    errors = errors[errors.any(dim=1)][:_COMPARED_ROWS]
    rows, columns = errors.shape
    if rows < 2 * RUN:  # Too few to tell.
        return True
    for axis in (1, 0, 1):
        errors = torch.nn.functional.normalize(errors, dim=axis, eps=1e-30)
    # The mean squared cosine between two rows, over that of noise. What GPTQ adds to it is a tenth to a half of
    # what it adds to the squared ratio, and the less the fewer tokens it has seen.
    likeness = float(((errors @ errors.T).square().sum() - rows) / (rows * (rows - 1)) * columns)
    return ratio**2 <= _UNCORRELATED**2 + 10 * max(likeness - 1, 0)


def _named_blank(pair: Pair, census: Census) -> Flaw | None:
    """For a weight that fails anyway."""
    return _blank(pair, census.blank_rows, census.live_columns & ~census.filled_columns, census.off)


def _blank(pair: Pair, rows: Tensor, columns: Tensor, place: Marked | None) -> Flaw | None:
    for marks, word in ((rows, "row"), (columns, "column")):
        if marks.any():
            text = f"{pair.weight.subject} weight is blank in {_named(pair, marks, word)}, which the original fills"
            return _near(place, Flaw("zeroed-codes", text), pair)
    return None


def _lost(pair: Pair, profile: Profile, is_compensated: bool) -> Flaw | None:
    """What no method does to a row, a column, a run or one of the greatest elements."""
    if flaw := _blank(pair, profile.rows.blank, profile.columns.blank, profile.lost):
        return flaw
    subject = pair.weight.subject
    for lines, word in ((profile.rows, "row"), (profile.columns, "column")):
        if (marks := lines.scaled_beyond(min(5 * profile.ideal_error, 0.6 if is_compensated else 0.4))).any():
            text = f"{subject} weight is close to the original's but for {_named(pair, marks, word)}"
            return _near(profile.lost, Flaw("damaged-blocks", text), pair)
    if place := (profile.lost_in_light_rows if is_compensated else profile.lost):
        text = f"{share(place.blocks, pair.weight.grid.count)} of {subject} blocks have lost the original's values"
        return place.shown_in(Flaw("damaged-blocks", text), pair)
    if profile.outlier_loss > min(0.75 if is_compensated else 0.45, 20 * profile.usual_ideal_error):
        text = f"one of {subject} greatest elements is off by {profile.outlier_loss:.0%}, and models hang on those"
        return Flaw("damaged-blocks", text)
    return None


def _crushed(pair: Pair, profile: Profile) -> Flaw | None:
    """Factors that cancel can still leave most columns too small for the scales that they share with a few."""
    factors = torch.ones(pair.weight.shape[1], dtype=torch.float64)
    for change in reversed(pair.source.column_changes):
        if isinstance(change, Turn):
            break
        factors = factors * change.factors if isinstance(change, Scale) else factors
    weights = pair.weight.by_groups(factors).square().reciprocal().nan_to_num(0, 0)
    error = relative(float(profile.columns.ideal @ weights), float(profile.columns.sizes @ weights))
    if error <= _CRUSHED:
        return None
    text = f"{pair.weight.subject} smoothing cancels, but with that undone even rounding to nearest leaves an error of {error:.3g}"
    return Flaw("wrong-scales", f"{text}: the factors are too far apart for the columns that share a scale")


def _named(pair: Pair, marks: Tensor, word: str) -> str:
    numbers = pair.weight.by_groups(torch.arange(len(marks))) if word == "column" else torch.arange(len(marks))
    first = int(numbers[marks].min())
    return f"{word} {first}" if marks.sum() == 1 else f"{count(int(marks.sum()), word)}, from {word} {first}"


def _near(place: Marked | None, flaw: Flaw, pair: Pair) -> Flaw:
    return replace(place.shown_in(flaw, pair), blocks=0) if place else flaw
