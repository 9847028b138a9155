"""What no method does to a row, a column, a run or one of a weight's greatest elements, however small its error."""

from dataclasses import replace

import torch
from torch import Tensor

from .....reports.words import count, share
from ...flaws import Flaw
from ..match import Match
from .marks import Marked
from .profile import ErrorProfile

_SCALED = 0.45
"""By what share a line may be too small or too large. GPTQ has reached 0.33, in rows and in columns."""
_SCALED_BY_GPTQ = 0.6
"""For columns, since the last ones take up the errors of all the others."""
_UNIMPORTANT = 0.01
"""The share of the columns that an importance matrix may give up, with their greatest elements. GPT-2 has 0.002."""
_CLIPPED = 0.55
"""AWQ's search may clip one of the greatest elements to a half."""
_MOVED_BY_GPTQ = 0.75
_MOVED_BY_GPTQ_AT_8_BITS = 0.45
"""GPTQ has moved one by 0.51 at 4 bits, and by 0.32 at 8."""
_MOVED_IN_COARSE_STEPS = 0.9
_GREATEST = 0.25
_GREATEST_IN_COARSE_STEPS = 0.9
"""The share of the amax from which an element counts. At 3 bits GPTQ has doubled one of 0.8, and a heavy row."""


def blank(match: Match, rows: Tensor, columns: Tensor, place: Marked | None) -> Flaw | None:
    for marks, word in ((rows, "row"), (columns, "column")):
        if marks.any():
            text = f"{match.weight.subject} weight is blank in {_named(match, marks, word)}, which the original fills"
            return _near(place, Flaw("zeroed-codes", text), match)
    return None


def loss(match: Match, profile: ErrorProfile, is_compensated: bool) -> Flaw | None:
    if flaw := blank(match, profile.rows.blank, profile.columns.blank, profile.lost):
        return flaw
    subject = match.weight.subject
    is_weighed = match.weight.is_weighed
    fine = 5 * profile.ideal_error  # A finer format has lower limits.
    is_coarse = match.weight.bits < 4 and not match.weight.is_of_llama_cpp
    by_row = torch.where(profile.heavy_rows & is_compensated, torch.inf if is_coarse else _SCALED, min(fine, _SCALED))
    by_column = min(fine, _SCALED_BY_GPTQ if is_compensated else _SCALED)
    for lines, word, most in ((profile.rows, "row", by_row), (profile.columns, "column", by_column)):
        marks = lines.scaled_beyond(most)
        if marks.float().mean() > (_UNIMPORTANT if is_weighed and word == "column" else 0):
            text = f"{subject} weight is close to the original's but for {_named(match, marks, word)}"
            return _near(profile.lost, Flaw("damaged-blocks", text), match)
    if place := (profile.lost_in_light_rows if is_compensated else profile.lost):
        text = f"{share(place.blocks, match.weight.grid.count)} of {subject} blocks have lost the original's values"
        return place.shown_in(Flaw("damaged-blocks", text), match)
    moved = _MOVED_BY_GPTQ if match.weight.bits < 8 else _MOVED_BY_GPTQ_AT_8_BITS
    moved, least = (_MOVED_IN_COARSE_STEPS, _GREATEST_IN_COARSE_STEPS) if is_coarse else (moved, _GREATEST)
    most = moved if is_compensated else min(_CLIPPED, 20 * profile.usual_ideal_error)
    if not is_weighed and (outlier_loss := profile.outlier_loss(is_compensated, least)) > most:
        text = f"one of {subject} greatest elements is off by {outlier_loss:.0%}, and models hang on those"
        return Flaw("damaged-blocks", text)
    return None


def _named(match: Match, marks: Tensor, word: str) -> str:
    numbers = match.weight.by_groups(torch.arange(len(marks))) if word == "column" else torch.arange(len(marks))
    first = int(numbers[marks].min())
    return f"{word} {first}" if marks.sum() == 1 else f"{count(int(marks.sum()), word)}, from {word} {first}"


def _near(place: Marked | None, flaw: Flaw, match: Match) -> Flaw:
    return replace(place.shown_in(flaw, match), blocks=0) if place else flaw
