"""Wrong blocks that the reference reproduces, and that come right when one of its knobs is reset."""

from collections.abc import Iterator

from torch import Tensor

from ....backends.reference.dialects import knobs_for, without
from ....backends.reference.formulas import filled_in
from ....backends.reference.knobs import Defect, Dialect
from ....backends.spec import Recipe
from ...judge.blocks import judge_blocks
from .. import Attribution, Symptom
from ..impact import sample_of
from .observation import Observation
from .profile import profile_of

# Choices that are valid on ordinary input and fail at the ends of float32's range.
_LIMITS = {
    ("element-order", "x*rcp~(b)"): Defect("reciprocal-flush", "1 / amax is flushed to zero for an amax above 2^126"),
    ("scale-type", "input"): Defect("scale-underflow", "a tiny block's scale underflows in the input's dtype"),
    ("tensor-guard", "nonzero"): Defect("tensor-scale-overflow", "the tensor's scale overflows for a tiny amax"),
}


def by_declared_dialect(symptom: Symptom) -> Iterator[Attribution]:
    profile = profile_of(symptom.subject, symptom.task.recipe)
    if profile.declared:
        yield from _by_resetting(profile.declared, _observed(symptom).to(profile.device), symptom.wrong)


def by_known_dialect(symptom: Symptom) -> Iterator[Attribution]:
    profile = profile_of(symptom.subject, symptom.task.recipe)
    if profile.dialect != profile.declared:
        yield from _by_resetting(profile.dialect, _observed(symptom).to(profile.device), symptom.wrong)


def by_fitted_dialect(symptom: Symptom) -> Iterator[Attribution]:
    sample = sample_of(symptom.wrong, symptom.task.grid.size)
    profile_of(symptom.subject, symptom.task.recipe).reproduces(symptom.task, symptom.output, sample)
    return by_known_dialect(symptom)


def by_partial_dialect(symptom: Symptom) -> Iterator[Attribution]:
    profile = profile_of(symptom.subject, symptom.task.recipe)
    seen = _observed(symptom).to(profile.device)
    if (dialect := profile.partial_dialect(seen)) is not None:
        yield from _by_resetting(dialect, seen, symptom.wrong)


def _observed(symptom: Symptom) -> Observation:
    return Observation.of(symptom.task, symptom.output, symptom.wrong)


def _by_resetting(dialect: Dialect, seen: Observation, wrong: Tensor) -> Iterator[Attribution]:
    unclaimed = seen.follows(dialect)
    claims: dict[str, tuple[Defect, Tensor]] = {}
    # Within a transform's uncertainty a block may agree with the reference both before and after a reset.
    uncertain = unclaimed & seen.is_uncertain
    if uncertain.any():
        uncertain &= judge_blocks(seen.redone(dialect).evidence) != 0
    for name, defect, bearing, reset in _suspects(seen.evidence.recipe, dialect):
        if not unclaimed.any():
            break
        changed = seen.redone(without(dialect, bearing))
        mended = changed if reset == bearing else seen.redone(without(dialect, reset))
        bears = ~seen.agrees(changed) | (uncertain & (reset == bearing))
        claimed = unclaimed & bears & (judge_blocks(mended.evidence) == 0)
        if claimed.any():
            unclaimed &= ~claimed
            claims[name] = defect, (claimed | claims[name][1]) if name in claims else claimed
    for name, (defect, claimed) in claims.items():
        text = filled_in(defect.text, seen.evidence.recipe)
        yield Attribution(defect.cause, text, wrong[claimed.to(wrong.device)], shows={"": dialect[name]})


def _suspects(recipe: Recipe, dialect: Dialect) -> Iterator[tuple[str, Defect, list[str], list[str]]]:
    """A knob, what to call it, the knobs whose reset must change a block, and those whose reset must mend it."""
    knobs = knobs_for(recipe)
    defects = {name: knobs[name].defects[value] for name, value in dialect.items() if value in knobs[name].defects}
    for name, defect in defects.items():
        yield name, defect, [name], [name]
    if len(defects) > 1:
        # A block with two defects comes right only once both are reset. It is put down to the first that bears on
        # it or, where each alone would have the same effect, to the first.
        for name, defect in defects.items():
            yield name, defect, [name], list(defects)
        yield *next(iter(defects.items())), list(defects), list(defects)
    for name, value in without(dialect, defects).items():
        plain = Defect(name, f"{knobs[name].statement('it', value, recipe)}, which fails on this input")
        yield name, _LIMITS.get((name, value), plain), [name], [name]
