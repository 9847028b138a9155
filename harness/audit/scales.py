"""Weights whose codes fit the original, and whose scales are at fault."""

from dataclasses import replace

from .damage import with_first_block
from .factors import block_factors, constant_factor, rescaled_difference, smoothed_difference
from .flaws import Flaw
from .pairs import CLEARLY, Pair, error_of

_LOST = 0.3
"""An error that no sound scales leave, unless rounding to nearest leaves a quarter of it."""


def lossy_scales(pair: Pair, error: float) -> Flaw | None:
    """The nearest codes are worth nothing under scales that clip the weight, or round it all to zero."""
    if error < _LOST or error < 4 * pair.ideal_error:
        return None
    text = (
        f"{pair.weight.subject} scales clip or crush the weight: the error is {error:.3g}, where sound "
        f"scales leave {pair.ideal_error:.3g}"
    )
    part = pair.sample
    lost = part.task.split((part.decoded - part.task.x).abs() > part.task.x.abs() / 2)
    return replace(Flaw("wrong-scales", text).at(part, lost), blocks=0)


def multiple(pair: Pair, error: float) -> Flaw | None:
    """Rounding itself shrinks a weight a little, and so the factor must stand out against what is left."""
    factor = constant_factor(pair.sample)
    if not factor:
        return None
    left = error_of(pair.parts(), lambda part: part.decoded / factor - part.task.x)
    if left > pair.close or left >= error or abs(factor - 1) <= max(left / 2, 0.03):
        return None
    if error_of([pair.sample], rescaled_difference) < CLEARLY * left:
        return None
    text = (
        f"{pair.weight.subject} values are {factor:.3g} times the original's; apart from that the error is {left:.3g}"
    )
    return with_first_block(Flaw("constant-factor", text), pair)


def unfitting_scales(pair: Pair, error: float) -> Flaw | None:
    left = error_of(pair.parts(), rescaled_difference)
    if left > min(pair.close, CLEARLY * error, error_of([pair.sample], smoothed_difference) / CLEARLY):
        return None
    text = f"{pair.weight.subject} codes fit the original, and its scales do not: with others the error is {left:.3g}"
    flaw = Flaw("wrong-scales", f"{text}, and not {error:.3g}")
    for part in pair.parts():
        if (marks := (block_factors(part) - 1).abs() > 2 * left).any():
            return replace(flaw.at(part, marks), blocks=0)
    return flaw
