"""Whether a weight is its original rounded to nearest: bit for bit a library's, valid, or nearest under its scales."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import dropwhile

import torch
from torch import Tensor

from .....backends import reference, registry
from .....backends.reference.arithmetic import NeedsGpu
from .....backends.reference.knobs import Dialect
from .....backends.reference.libraries import dialect_from
from .....backends.spec import Quantized, Recipe
from .....reports.model import Closeness
from ....judge import judge
from ....judge.evidence import Evidence
from ....judge.rules import interval_of, neighbours_of
from ...flaws import Flaw
from ...weight import Slice
from ..match import Match, difference, relative, squares

FLOAT32_STEPS = 2**-20
NARROW_STEPS = 2**-7
"""Two roundings to bf16, of a scale and of a quotient."""
_WASTE = 16
"""A float format loses nothing under a scale that is so many times too large, as a shared one may be."""


@dataclass(frozen=True)
class Claim:
    """How close to the original every part so far has been."""

    closeness: Closeness
    detail: str
    recipe: Recipe | None = None
    dialect: Dialect | None = None
    has_sound_scales: bool = False
    """Whether the recipe's rule vouches for all its scales, so that its error is that of rounding to nearest."""

    def holds_for(self, part: Slice) -> bool:
        if self.recipe is None:
            off, _ = codes_off(part, allowance=FLOAT32_STEPS if self.closeness is Closeness.NEAREST else NARROW_STEPS)
            return not off.any()
        task = replace(part.task, recipe=self.recipe)
        if self.dialect is None:
            return judge(task, _with_narrow_scales(part)).valid
        try:
            made = reference.quantize(task, self.dialect)
        except NeedsGpu:  # The dialect has an approximate instruction.
            return False
        scales = made.scales if self.recipe.scale_format else made.scales.to(part.weight.scale_dtype).float()
        same_points = made.zero_points is None or bool((made.zero_points == part.output.zero_points).all())
        return same_points and torch.equal(scales, part.output.scales) and torch.equal(made.codes, part.output.codes)


def strongest_claim(
    match: Match, producers: Sequence[str], is_nearest: Callable[[], bool]
) -> tuple[Claim | None, float]:
    """With the weight's error. A claim that fails in a later part gives way only to those that follow from it.

    `is_nearest` tells whether the whole weight meets the weakest claim.
    """
    claims = _holding_in_the_sample(list(_claims_for(match.sample, producers)), match.sample, is_nearest)
    errors = sizes = amax = 0.0
    for part in match.parts() if claims else ():
        if part.rows.start:
            claims = [claims[0], *(claim for claim in claims[1:] if claim.recipe is None)]
        if not (claims := _holding(claims, part, is_nearest)):
            break
        errors += squares(difference(part))
        sizes += squares(part.task.x)
        amax = max(amax, *(abs(float(end)) for end in part.task.x.aminmax()))
    if not claims:
        return None, 0.0
    has_sound_scales = claims[0].recipe is not None and _covers(match.sample, amax)
    return replace(claims[0], has_sound_scales=has_sound_scales), relative(errors, sizes)


def _holding_in_the_sample(claims: list[Claim], sample: Slice, is_nearest: Callable[[], bool]) -> list[Claim]:
    """The judge is slow to say no, so it is asked about other rules only once the whole weight is nearest."""
    for position, claim in enumerate(claims):
        if claim.recipe != sample.task.recipe and not is_nearest():
            break
        if claim.holds_for(sample):
            return claims[position:]
        if position == 0 and not claims[-1].holds_for(sample):
            break
    return []


def _holding(claims: list[Claim], part: Slice, is_nearest: Callable[[], bool]) -> list[Claim]:
    """From the first that holds. The weakest is the cheapest, and where it fails so do all."""
    if claims[0].holds_for(part):
        return claims
    if not is_nearest():
        return []
    return [*dropwhile(lambda claim: not claim.holds_for(part), claims[1:-1]), claims[-1]]


def _covers(part: Slice, amax: float) -> bool:
    """Whether a scale that the whole weight shares, and that a part takes as given, fits the weight's amax."""
    weight = part.weight
    recipe = weight.format.recipe
    if weight.second_level is not None:
        return 0.98 * amax <= weight.tensor_scale * recipe.numerator <= _WASTE * amax
    if recipe.per_tensor:
        most = 1.02 if recipe.scheme == "integer" else _WASTE
        return 0.98 * amax <= float(part.output.scales.max()) * recipe.element.largest <= most * amax
    return True


def _claims_for(part: Slice, producers: Sequence[str]) -> Iterator[Claim]:
    """From the strongest. A config does not say by which rule the scales were made, so each is tried."""
    recipe = part.task.recipe
    if part.weight.scale_slack(part.rows) is not None:
        yield Claim(Closeness.NEAREST, "nearest under its scales before they were nested")
    elif not part.weight.format.follows_a_rule:
        yield Claim(Closeness.NEAREST, "nearest under its stored scales")
    else:
        rules = [recipe, *(each for each in recipe.siblings() if each.get("rule") != recipe.get("rule"))]
        tables = registry.library_dialects()
        named = [
            (f"the dialect of {name}", dialect_from(tables[name], recipe, device))
            for name in producers
            for device in ("cpu", "cuda")
        ]
        named.append(("the reference", {}))
        for position, (name, dialect) in enumerate(named):
            if all(dialect != earlier for _, earlier in named[:position]):
                yield Claim(Closeness.IDENTICAL, f"identical to {name}", recipe, dialect)
        for rule in rules:
            yield Claim(Closeness.VALID, "valid" + (f" under rule={rule['rule']}" if rule.get("rule") else ""), rule)
        yield Claim(Closeness.NEAREST, "nearest under its stored scales")
    yield Claim(Closeness.NARROW, "nearest under its stored scales, in 16-bit arithmetic")


def codes_off(part: Slice, uncertainty: Tensor | None = None, allowance: float = NARROW_STEPS) -> tuple[Tensor, Tensor]:
    """Under the stored scales, which codes are not the nearest, and which are not even one of the two neighbours.

    `uncertainty` is how far each input may lie from the producer's own.
    """
    evidence = Evidence.of(part.task, _as_it_was_encoded(part))
    units = evidence.units.float()
    scaled = part.task.split(part.task.x).float() / units
    margin = scaled.abs()
    if evidence.zero_points is not None:
        scaled += evidence.zero_points[:, None]
        margin += evidence.zero_points[:, None].abs()
    if part.offsets is not None:  # An offset is stored for the lowest code, and is rounded as that value is.
        margin += 2 ** (evidence.recipe.element.bits - 1)
    margin *= allowance
    if uncertainty is not None:
        margin += part.task.split(uncertainty) / units.abs()
    least, most = scaled - margin, scaled + margin
    index = evidence.codes.flatten().int()

    def outside(ends: tuple[Tensor, Tensor]) -> Tensor:
        low, high = (end.float().index_select(0, index).view_as(scaled) for end in ends)
        marks = (most.numpy() < low.numpy()) | (least.numpy() > high.numpy())  # Many times as fast as in torch.
        marks[units[:, 0].numpy() == 0] = False
        return part.task.grid.join(torch.from_numpy(marks))

    every_code = torch.arange(256)
    off = outside(interval_of(evidence.recipe.element, every_code))
    return off, outside(neighbours_of(evidence.recipe.element, every_code)) if off.numpy().any() else off


def with_first_block(flaw: Flaw, match: Match) -> Flaw:
    """For a flaw of the whole weight: with an early block that is not nearest, and no count."""
    for part in (match.part(next(match.weight.runs(1))), match.sample):
        off, _ = codes_off(part, match.uncertainty(part))
        if off.any():
            return replace(part.showing(flaw, part.task.split(off)), blocks=0)
    return flaw


def _as_it_was_encoded(part: Slice) -> Quantized:
    slack = part.weight.scale_slack(part.rows)
    if slack is None:
        return part.output
    stored, true = part.output.scales, part.expected.scales
    return replace(part.output, scales=torch.where((stored - true).abs() <= slack + 2**-20 * true, true, stored))


def _with_narrow_scales(part: Slice) -> Quantized:
    dtype = part.weight.scale_dtype
    return replace(part.output, narrow_scales=part.output.scales.to(dtype)) if dtype.itemsize == 2 else part.output
