"""How each module stands to its original. What sound producers do on purpose is described, and never accused."""

from dataclasses import dataclass, replace

import torch

from ...reports.model import Step, Verdict
from ...reports.words import count
from .checkpoint import Reading
from .damage import damaged
from .distance import Distance, measure
from .factors import block_factors, constant_factor, rescaled_difference, smoothed_difference
from .flaws import Flaw
from .folder import Module
from .original import Original
from .pairs import CLEARLY, Pair, best_pair, error_of, plain_difference
from .repairs import repaired
from .smoothing import Smoothing
from .weights import Weight

_LOST = 0.3
"""An error that no sound scales leave, unless rounding to nearest leaves a quarter of it."""


@dataclass(frozen=True)
class Outcome:
    step: Step | None = None
    detail: str = ""
    flaws: tuple[Flaw, ...] = ()
    error: float | None = None


class Comparison:
    def __init__(self, original: Original) -> None:
        self._original = original
        self._smoothing = Smoothing(original)

    def of(self, module: Module, reading: Reading) -> Outcome:
        """For a stack, the furthest step and the largest error among its experts."""
        outcomes = [self._of_weight(weight) for weight in reading.weights]
        plain = self._of_plain(module)
        furthest = max(outcomes or [plain], key=lambda each: -1 if each.step is None else each.step.rank)
        errors = [each.error for each in outcomes or [plain] if each.error is not None]
        flaws = tuple(flaw for each in (*outcomes, plain) for flaw in each.flaws)
        return replace(furthest, flaws=flaws, error=max(errors, default=None))

    def _of_plain(self, module: Module) -> Outcome:
        """Its tensors that are not quantized, such as a bias."""
        theirs = self._original.module(module.name)
        if theirs is None:
            return Outcome()
        roles = [role for role in theirs.tensors if not (role == "weight" and module.is_quantized)]
        if lacking := [role for role in ("weight", "bias") if role in roles and role not in module.tensors]:
            return Outcome(flaws=(Flaw("missing-tensor", f"it has no {lacking[0]}, which the original has"),))
        outcome = Outcome()
        for role in (role for role in roles if role in module.tensors):
            ours, other = module.tensors[role], theirs.tensors[role]
            if ours.count != other.count:
                text = f"{role} is {list(ours.shape)}, and the original's is {list(other.shape)}"
                return Outcome(flaws=(Flaw("wrong-shape", text),))
            error = plain_difference(ours, other)
            if error and self._smoothing.rescales_layer_of(module.name):
                return Outcome(Step.CHANGED, "changed, as smoothing does", error=error)
            if error:
                text = f"{role} is not quantized, and differs from the original's by {error:.3g}"
                return Outcome(Step.CHANGED, "changed", (Flaw("unexplained-distance", text, Verdict.WARNING),), error)
            outcome = Outcome(Step.UNCHANGED, "unchanged", error=0.0)
        return outcome

    def _of_weight(self, weight: Weight) -> Outcome:
        pair = best_pair(weight, self._original)
        if pair is None:
            return Outcome(flaws=(self._original.why_no_source(weight),))
        distance = measure(pair, self._original.checkpoint.reader.producers)
        if not distance.has_finite_original:
            return Outcome(flaws=(Flaw("no-original", "the original's weight holds NaN or Inf", Verdict.WARNING),))
        pair = replace(pair, sample_row=int(distance.sizes.argmax()))
        if distance.claim:
            outcome = _under_bad_scales(pair, distance) or Outcome(distance.claim.step, distance.claim.detail)
        else:
            outcome = self._not_nearest(pair, distance)
        return replace(outcome, error=distance.error)

    def _not_nearest(self, pair: Pair, distance: Distance) -> Outcome:
        """Wrong scales can look like smoothing. So that comes first where something else shows it, and else last."""
        error = distance.error
        name = pair.weight.module
        damage = damaged(pair)
        is_smoothed = self._smoothing.shows_in_layer_of(name)
        if is_smoothed and not damage and (outcome := _fitted(pair, distance)):
            return outcome
        if flaw := repaired(pair, error, self._original, is_smoothed) or damage:
            return _accused(flaw)
        if self._smoothing.rescales_partner_of(name) and (outcome := _fitted(pair, distance)):
            return outcome
        if flaw := _multiple(pair, error) or _other_scales(pair, error):
            return _accused(flaw)
        if outcome := _fitted(pair, distance):
            return outcome
        text = (
            f"{pair.weight.subject} error is {error:.3g}, where rounding to nearest leaves {pair.ideal_error:.3g}. "
            "No repair helps; a rotation, further training and reordered rows all look so"
        )
        return Outcome(Step.FAR, "far", (Flaw("unexplained-distance", text, Verdict.WARNING),))


def _accused(flaw: Flaw) -> Outcome:
    if flaw.verdict is Verdict.WARNING:
        return Outcome(Step.CLOSE, "nearest but for a few codes", (flaw,))
    return Outcome(Step.DAMAGED, flaw.id, (flaw,))


def _under_bad_scales(pair: Pair, distance: Distance) -> Outcome | None:
    """The nearest codes are worth nothing under scales that clip the weight, or round it all to zero."""
    if distance.error < _LOST or distance.error < 4 * pair.ideal_error:
        return None
    text = (
        f"{pair.weight.subject} scales clip or crush the weight: the error is {distance.error:.3g}, where sound "
        f"scales leave {pair.ideal_error:.3g}"
    )
    part = pair.sample
    lost = part.task.split((part.decoded - part.task.x).abs() > part.task.x.abs() / 2)
    return _accused(replace(Flaw("wrong-scales", text).at(part, lost), blocks=0))


def _fitted(pair: Pair, distance: Distance) -> Outcome | None:
    fitted = error_of(pair.parts(), smoothed_difference)
    if fitted <= pair.close and fitted < CLEARLY * distance.error:
        return Outcome(Step.SMOOTHED, f"smoothed: {fitted:.2g} once its rows and columns have factors")
    if distance.error > pair.close:
        return None
    # GPTQ spreads its error along each row, and never loses a whole one.
    far_rows = ((distance.errors > distance.sizes / 2) & (distance.sizes > distance.sizes.median() / 4)).nonzero()
    outcome = Outcome(Step.CLOSE, "close, and not nearest, as after GPTQ")
    if not len(far_rows):
        return outcome
    text = f"the weight is close but for {count(len(far_rows), 'row')}, the first being row {int(far_rows[0])}"
    return replace(outcome, flaws=(Flaw("unexplained-distance", text, Verdict.WARNING),))


def _multiple(pair: Pair, error: float) -> Flaw | None:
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
    every = torch.ones(pair.sample.task.grid.count, 1, dtype=torch.bool)
    return replace(Flaw("constant-factor", text).at(pair.sample, every), blocks=0)


def _other_scales(pair: Pair, error: float) -> Flaw | None:
    left = error_of(pair.parts(), rescaled_difference)
    if left > min(pair.close, CLEARLY * error, error_of([pair.sample], smoothed_difference) / CLEARLY):
        return None
    text = f"{pair.weight.subject} codes fit the original, and its scales do not: with others the error is {left:.3g}"
    flaw = Flaw("wrong-scales", f"{text}, and not {error:.3g}")
    for part in pair.parts():
        if (marks := (block_factors(part) - 1).abs() > 2 * left).any():
            return replace(flaw.at(part, marks), blocks=0)
    return flaw
