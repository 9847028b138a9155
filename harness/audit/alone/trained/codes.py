"""How often each code occurs. Trained weights crowd around zero, and few of them reach the ends of their range."""

import math

import torch

from .....backends.spec.formats import Integers
from ...flaws import Flaw
from .sample import RowSample

_FEWEST_CODES = 2**16
_MANY_CODES = 2**19
"""NVFP4 and NF4 spread sound codes almost evenly, and it takes many to tell those from random ones."""
_WIDE = 0.55
"""Of the largest code. Evenly spread codes have a spread of 0.58, and trained ones less."""
_NARROWER = 0.7
_EVEN = 4
"""Standard deviations, within which every count of random codes lies."""
_VARIED_SCALES = 0.1
"""The spread of their logarithms. Blocks of 16 uniform values have 0.06, and blocks of 128 normal ones 0.15."""
_PILED = 1.25
"""Times the share that an even spread has at the ends of the range."""
_LEAST_PILE = 0.03
_TIES = 3
"""So many of a block's values may be its extreme, where the weight had been quantized before."""


def misread_signs(sample: RowSample) -> Flaw | None:
    """Signed codes taken for unsigned ones lie at the ends of their range. So do those of a model of few levels."""
    if sample.weight.bits < 3 or not sample.uses_its_levels or (width := _width(sample)) < _WIDE:
        return None
    others = sample.misread("unsigned-codes")
    best = min(others, key=lambda each: float(each[0].steps.norm()), default=None)
    if not best or (least := _width(best[0])) > _NARROWER * width:
        return None
    sizes = f"their spread is {width:.0%} of their range, and {least:.0%} once that is undone"
    text = f"{best[1].text}: they crowd at both ends, as those of no trained weight do; {sizes}"
    return Flaw(best[1].id, f"{sample.weight.subject} {text}")


def random_codes(sample: RowSample) -> Flaw | None:
    """Integers are as even in a weight that was drawn uniformly and never trained, but then its scales are alike."""
    weight = sample.weight
    if weight.bits < 3 or unevenness(sample) > _EVEN:
        return None
    rows = max(_MANY_CODES // weight.shape[1], len(sample.rows))
    sample = RowSample.of(weight, max(sample.rows.stop - rows, 0), rows)
    if sample.counts.sum() < _FEWEST_CODES or unevenness(sample) > _EVEN:
        return None
    if isinstance(weight.format.recipe.element, Integers) and not _has_varied_scales(sample):
        return None
    text = f"in {_rows(sample)} they are spread as evenly as random bytes, which rounding a weight does not give"
    return Flaw("implausible-codes", f"{weight.subject} codes are noise: {text}")


def clipped_codes(sample: RowSample) -> Flaw | None:
    """Below 4 bits, the best scales clip so much."""
    if sample.weight.bits < 4 or not sample.uses_its_levels or not _has_varied_scales(sample):
        return None
    share, even = share_at_the_ends(sample)
    if share - _TIES / sample.part.task.grid.size < max(_PILED * even, _LEAST_PILE):
        return None
    text = f"in {_rows(sample)}, {share:.1%} of the codes are the largest or the least"
    return Flaw("wrong-scales", f"{sample.weight.subject} scales clip it: {text}, where an even spread has {even:.1%}")


def unevenness(sample: RowSample) -> float:
    """By their four highest bits: how far the least even count lies from that of random codes."""
    counts, codes = sample.counts, 2**sample.weight.bits
    if codes < len(counts):
        counts = counts[counts > 0]
    if len(counts) != codes:
        return math.inf
    counts = counts.view(min(codes, 16), -1).sum(dim=1).double()
    return float((counts - counts.mean()).abs().max() / counts.mean().sqrt())


def share_at_the_ends(sample: RowSample) -> tuple[float, float]:
    """That of the sample's codes, and that of values which are spread evenly over the range."""
    element = sample.weight.format.recipe.element
    sizes = element.decode(torch.arange(256, dtype=torch.uint8)).abs()
    ends = sizes >= element.largest
    below, top = element.levels[-2:]
    even = 2 / len(element.levels) if isinstance(element, Integers) else (top - below) / 2 / top
    return float(sample.counts[ends].sum() / sample.counts.sum()), even


def _width(sample: RowSample) -> float:
    """Within the blocks, since all of a block may lie on one side of zero."""
    return float(sample.steps.var(dim=1).mean().sqrt()) / (sample.weight.format.recipe.element.largest + 1)


def _has_varied_scales(sample: RowSample) -> bool:
    scales = sample.scales[sample.scales > 0]
    return len(scales) > 1 and float(scales.log().std()) > _VARIED_SCALES


def _rows(sample: RowSample) -> str:
    return f"rows {sample.rows[0]:,} to {sample.rows[-1]:,}"
