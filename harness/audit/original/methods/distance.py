"""Whether a weight is as far from what it should hold as a real method leaves it, and in that method's way.

Each method leaves a mark that noise of the same size does not.
docs/audit-rules.md gives the limits beside what was measured.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

from .....backends.spec.grid import ceil_div
from .....reports.model import Closeness
from .....reports.words import share
from ...flaws import Flaw
from ...weight import RUN
from ..match import Match, difference, error_of, median_ratio, relative
from .census import Census
from .likeness import has_rows_alike
from .losses import blank, loss
from .nearness import codes_off
from .profile import ErrorProfile, Profiler
from .rounding import strongest_claim

_SEARCHED = 1.4
"""This and the next two are how many times the error of rounding to nearest a whole weight may have."""
_TUNED = 1.6
_COMPENSATED = 6.0
_COMPENSATED_ROW = 4.0
"""For the median row. Under its usual damping, GPTQ reaches about 3 on the least favourable inputs."""
_CLIPPED_BY_TUNING = 0.02
"""The error that tuned scales add, which does not shrink with the step. AutoRound's reaches 0.014 at 8 bits."""
_CLIPPED_BY_IMPORTANCE = 0.07
"""The same for GGUF's searches, which may give up the columns that matter little. auto-round's has reached 0.054."""
_WASTEFUL = 1.5
"""How many times its block's range the median integer scale may cover. GPTQ's reaches 1.2, at 2 bits."""
_SHRINKAGE = 0.05
"""By what share a whole weight may be too small or too large."""
_PATTERNED = 0.1
"""The share of the squared error that may come from a factor or an offset for each line."""
_RARE = 0.01
"""No method leaves so small a share of the runs with a code that is not the nearest."""
_NO_MARK = "its errors are not those that GPTQ or tuned rounding leaves"
_LOST = 0.5
_LOST_AT_2_BITS = 0.7
"""An error at which nothing of a weight is left, even if its format can do no better."""


@dataclass(frozen=True)
class Distance:
    error: float
    ratio: float
    """The error over that of rounding to nearest."""
    closeness: Closeness | None = None
    """None unless a method explains it."""
    detail: str = ""
    """The method, or why none fits."""
    flaw: Flaw | None = None
    """What is wrong with a weight that a method explains otherwise."""
    has_codes_off: bool = False


def measure(match: Match, producers: Sequence[str], uses_gptq: Callable[[], bool]) -> Distance:
    """`uses_gptq` tells whether the checkpoint's other weights bear that method's mark."""
    distance = _measure(match, producers, uses_gptq)
    lost = _LOST if match.weight.bits > 2 else _LOST_AT_2_BITS
    if distance.closeness and min(distance.error, match.ideal_error) > lost:
        errors = errors_in_words(distance.error, match.ideal_error)
        text = f"{match.weight.subject} format is too coarse for it: {errors}"
        return replace(distance, closeness=None, flaw=Flaw("wrong-scales", text))
    return distance


def _measure(match: Match, producers: Sequence[str], uses_gptq: Callable[[], bool]) -> Distance:
    # The sample alone may be rows of next to nothing, which a scale for the whole weight rounds away.
    if match.sample_ratio > _COMPENSATED_ROW and (error := error_of(match.parts())) > match.close:
        return _far(match, error)
    surveyed = cache(partial(_survey, match))
    claim, error = None, 0.0
    if match.source.is_exact:
        claim, error = strongest_claim(match, producers, lambda: surveyed()[0].is_nearest)
    if claim and claim.has_sound_scales:
        return Distance(error, 1.0, claim.closeness, claim.detail)
    census, profile = surveyed()
    failed = Distance(profile.error, relative(profile.error**2, match.ideal_error**2))
    blanked = blank(match, *census.blank_lines, census.off)
    # Beside a massive activation GPTQ changes few codes, and those by much, just as damage does.
    if (flaw := _damaged(match, census)) and not uses_gptq():
        return replace(failed, flaw=blanked or flaw)
    # Coarse rounding shrinks a weight. At 2 bits that has reached 0.15, and growth 0.005.
    growth = match.ideal_error**2 if match.weight.is_of_llama_cpp else match.ideal_error**2 / 8
    if max(profile.shrinkage - match.ideal_error**2, -profile.shrinkage - growth) > _SHRINKAGE:
        clipped = None if census.off else _scales_flaw(match, profile.error, match.ideal_error)
        return replace(failed, flaw=blanked or clipped)
    if census.blank_lines[0].any() and profile.error > match.close:
        return replace(failed, flaw=blanked)
    is_tuned = census.codes_astray <= math.prod(match.weight.shape) / 1000
    has_a_first_column = census.has_a_first_column and (not census.was_changed_after_rounding or uses_gptq())
    if census.off and not ((is_tuned or has_a_first_column) and has_rows_alike(match, uses_gptq, is_tuned)):
        return replace(failed, detail=_NO_MARK, flaw=blanked)
    if not census.off:
        closeness, detail = (claim.closeness, claim.detail) if claim else _as_nearest(match, census)
        flaw = _bad_scales(match, profile)
    else:
        closeness, detail = _method(match, profile, is_tuned, has_a_first_column)
        flaw = loss(match, profile, is_compensated=True) if closeness else blanked
    return Distance(profile.error, profile.ratio, None if flaw else closeness, detail, flaw, bool(census.off))


def _survey(match: Match) -> tuple[Census, ErrorProfile]:
    census, profiler = Census(match), Profiler(match)
    for part in match.parts():
        census.add(part)
        profiler.add(part)
    return census, profiler.profile()


def _as_nearest(match: Match, census: Census) -> tuple[Closeness, str]:
    weight = match.weight
    if weight.on_a_lattice:
        return Closeness.CLOSE, "as near to the original as its type's grid allows"
    if match.source.is_exact and not census.is_nearest_in_float32:
        return Closeness.NARROW, "nearest under its stored scales, in 16-bit arithmetic"
    if weight.format.recipe.nested:
        return Closeness.NEAREST, "nearest under its scales before they were nested"
    return Closeness.NEAREST, "nearest under its stored scales"


def _far(match: Match, error: float) -> Distance:
    """The nearest codes are worth nothing under scales that clip the weight, or round it all to zero."""
    part = match.sample
    flaw = None
    if not part.decoded.any():
        flaw = Flaw("zeroed-codes", f"{match.weight.subject} weight is blank in rows that the original fills")
    elif not codes_off(part, match.uncertainty(part)).any():
        flaw = _scales_flaw(match, error, match.ideal_error)
    return Distance(error, relative(error**2, match.ideal_error**2), flaw=flaw)


def errors_in_words(error: float, ideal: float) -> str:
    return f"its relative error is {error:.3g}, where rounding to nearest leaves {ideal:.3g}"


def _scales_flaw(match: Match, error: float, ideal: float) -> Flaw:
    part = match.sample
    worst = difference(part).abs()
    text = f"{match.weight.subject} scales clip or crush the weight: {errors_in_words(error, ideal)}"
    return replace(part.showing(Flaw("wrong-scales", text), part.task.split(worst == worst.max())), blocks=0)


def _bad_scales(match: Match, profile: ErrorProfile) -> Flaw | None:
    """For a weight whose codes are all the nearest."""
    if flaw := blank(match, profile.rows.blank, profile.columns.blank, profile.lost):
        return flaw
    clipped = _CLIPPED_BY_IMPORTANCE if match.weight.is_of_llama_cpp and match.weight.bits < 8 else 0
    if profile.error > math.hypot(_SEARCHED * profile.ideal_error, clipped):
        return _scales_flaw(match, profile.error, profile.ideal_error)
    flaw = loss(match, profile, is_compensated=False)
    return flaw and replace(flaw, id="wrong-scales")


def _damaged(match: Match, census: Census) -> Flaw | None:
    """Damage to some of a weight, which shows against the rest being rounded to nearest."""
    rows, columns = match.weight.shape
    runs_off = census.runs_off / (rows * ceil_div(columns, RUN))
    columns_off = census.off_by_column[census.filled_columns] > 0
    are_most_lines_clean = census.rows_off <= census.clean_rows or 2 * columns_off.sum() <= len(columns_off)
    is_mostly_nearest = are_most_lines_clean and min(rows, columns) >= 4 * RUN
    if match.source.is_exact:
        is_damaged = runs_off <= _RARE or (is_mostly_nearest and census.codes_astray > 0)
    else:  # The uncertainty in what is expected can hide what GPTQ has done to most rows.
        is_damaged = runs_off <= 5 * _RARE and census.has_a_lone_stray
    if not census.off or not is_damaged:
        return None
    blocks = f"{share(census.off.blocks, match.weight.grid.count)} of {match.weight.subject} blocks"
    text = f"{blocks} do not fit the original, and the rest of the weight is rounded to nearest"
    return census.off.shown_in(Flaw("damaged-blocks", text), match)


def _method(
    match: Match, profile: ErrorProfile, is_tuned: bool, has_a_first_column: bool
) -> tuple[Closeness | None, str]:
    """For a weight many of whose codes are not the nearest."""
    if profile.ratio_of_light_rows > _COMPENSATED or profile.median_ratio > _COMPENSATED_ROW:
        return None, ""
    if (waste := _waste_of_range(match)) > _WASTEFUL:
        return None, f"its scales are {waste:.2g} times as large as its values need"
    for lines, word in ((profile.rows, "rows"), (profile.columns, "columns")):
        if lines.share_of_factors > _PATTERNED:
            return None, f"its {word} are larger or smaller than the original's"
    # GPTQ may add a constant to a row, which a LayerNorm's output does not see. It adds none to a column.
    if profile.columns.share_of_offsets(match.weight.shape[0]) > _PATTERNED:
        return None, "its errors lean to one side"
    if is_tuned and profile.error <= math.hypot(_TUNED * profile.ideal_error, _CLIPPED_BY_TUNING):
        return Closeness.CLOSE, "within a step of the original, as after tuned rounding"
    if has_a_first_column:
        return Closeness.CLOSE, "each column makes up for those before it, as after GPTQ"
    return None, _NO_MARK


def _waste_of_range(match: Match) -> float:
    part = match.measured.sample
    if part.task.recipe.scheme != "integer" or part.task.recipe.per_tensor or match.weight.is_of_llama_cpp:
        return 1.0
    return median_ratio(part.output.scales.flatten().square(), part.expected.scales.flatten().square())
