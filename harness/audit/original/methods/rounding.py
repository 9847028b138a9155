"""Whether a weight is its original rounded by its recipe's rule: bit for bit a library's, or valid."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from .....backends import reference, registry
from .....backends.reference.arithmetic import NeedsGpu
from .....backends.reference.knobs import Dialect
from .....backends.reference.libraries import dialect_from
from .....backends.spec import Quantized, Recipe
from .....reports.model import Closeness
from ....judge import judge
from ...weight import Slice
from ..match import Match, relative, squares
from .nearness import is_nearest

_WASTE = 16
"""A float format loses nothing under a scale that is so many times too large, as a shared one may be."""


@dataclass(frozen=True)
class Claim:
    """How close to the original a weight is."""

    closeness: Closeness
    detail: str
    recipe: Recipe
    dialect: Dialect | None = None
    has_sound_scales: bool = False
    """Whether the recipe's rule vouches for all its scales, so that its error is that of rounding to nearest."""

    def holds_for(self, part: Slice) -> bool:
        if part.output.zero_points is not None and not self.recipe.has_zero_points:
            return False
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
    match: Match, producers: Sequence[str], is_all_nearest: Callable[[], bool]
) -> tuple[Claim | None, float]:
    """With the weight's error. Each claim is tried first where the one before it has failed.

    The judge is slow to say no, so it is asked about other rules only once the whole weight is known to be nearest.
    """
    hardest = match.measured.sample
    for position, claim in enumerate(_claims_for(hardest, producers)):
        if claim.recipe != hardest.task.recipe and not is_all_nearest():
            break
        is_new = position == 0
        if claim.holds_for(hardest):
            errors = sizes = amax = 0.0
            for part in match.parts():
                if not claim.holds_for(part):
                    hardest, is_new = part, True
                    break
                errors += squares(part.difference)
                sizes += squares(part.x)
                amax = max(amax, *(abs(float(end)) for end in part.x.aminmax()))
            else:
                return replace(claim, has_sound_scales=_covers(match.measured.sample, amax)), relative(errors, sizes)
        if is_new and not is_nearest(hardest):
            break
    return None, 0.0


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
    if not part.weight.format.follows_a_rule or part.weight.scale_slack(part.rows) is not None:
        return
    recipe = part.task.recipe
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
    for rule in (recipe, *(each for each in recipe.siblings() if each.get("rule") != recipe.get("rule"))):
        yield Claim(Closeness.VALID, "valid" + (f" under rule={rule['rule']}" if rule.get("rule") else ""), rule)


def _with_narrow_scales(part: Slice) -> Quantized:
    dtype = part.weight.scale_dtype
    return replace(part.output, narrow_scales=part.output.scales.to(dtype)) if dtype.itemsize == 2 else part.output
