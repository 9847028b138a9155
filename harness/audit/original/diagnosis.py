"""Why a weight does not match. It fails whether or not a cause is found here."""

from dataclasses import replace

from ..flaws import Flaw
from .factors import block_factors, constant_factor, rescaled_difference, smoothed_difference
from .gptq_faults import clamped_zero_points, lost_groups
from .match import CLEARLY, Match, usual_error
from .methods.distance import Distance, errors_in_words
from .methods.nearness import with_first_block
from .plain import unchanged_flaw
from .repairs import Repairs, exact_repair

_FITTED_ROWS = 128


def cause_of(match: Match, distance: Distance, repairs: Repairs) -> Flaw:
    """Each experiment is made on the sample."""
    error = distance.error
    if found := exact_repair(match, error) or clamped_zero_points(match) or distance.flaw or _unchanged(match):
        return found
    if found := repairs.restoring(match, error) or lost_groups(match, error) or _scaled(match, error):
        return found
    text = f"{match.weight.subject} weight does not match the original's"
    if not match.source.is_exact:
        text += f", once that is {match.source.changes_in_words}"
    text += f": {errors_in_words(error, error / distance.ratio if distance.ratio else 0)}"
    text += f", and {distance.detail}" if distance.detail else ""
    return with_first_block(Flaw("unexplained-distance", text), match)


def _unchanged(match: Match) -> Flaw | None:
    if match.source.is_exact:
        return None
    other = Match(match.weight, match.source.unchanged)
    if other.sample_error >= min(0.95 * match.sample_error, other.close):
        return None
    return unchanged_flaw(f"{match.weight.subject} weight", match.source)


def _scaled(match: Match, error: float) -> Flaw | None:
    """The fewer factors that restore it, the better they say what happened."""
    part = match.sample
    subject = match.weight.subject
    factor = constant_factor(part)
    by_weight = usual_error(part, lambda part: part.decoded / (factor or 1) - part.task.x)
    by_block = usual_error(part, rescaled_difference)
    # A factor for each column takes much of any error out of a few rows.
    by_line = usual_error(match.middle(_FITTED_ROWS * match.weight.shape[1]), smoothed_difference)
    best = min(by_weight, by_block, by_line)
    if best > match.close:
        return None
    # Rounding itself shrinks a weight a little, so the factor must stand out against what is left.
    if best >= CLEARLY * by_weight and abs(factor - 1) > max(by_weight / 2, 0.02):
        text = f"{subject} values are {factor:.3g} times the original's, and nothing cancels that"
        return with_first_block(Flaw("constant-factor", f"{text}; apart from it the error is {by_weight:.3g}"), match)
    if best > CLEARLY * match.sample_error:
        return None
    if by_line >= CLEARLY * by_block and (match.source.is_exact or by_line > match.close):
        text = f"{subject} codes fit the original, and its scales do not: its relative error is {error:.3g}"
        flaw = Flaw("wrong-scales", f"{text}, and {by_block:.3g} with other scales")
        return replace(part.showing(flaw, (block_factors(part) - 1).abs() > 2 * by_block), blocks=0)
    text = f"{subject} rows or columns have factors, as after smoothing, which no norm and no other weight cancels"
    flaw = Flaw("uncancelled-smoothing", f"{text}: its relative error is {error:.3g}, and {by_line:.3g} without them")
    return with_first_block(flaw, match)
