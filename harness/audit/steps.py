"""How each module stands to its original. What sound producers do on purpose is described, and never accused."""

from dataclasses import dataclass, replace

from ...reports.model import Step, Verdict
from ...reports.words import count
from .checkpoint import Reading
from .damage import blank_rows, damaged
from .distance import Distance, measure
from .factors import smoothed_difference
from .flaws import Flaw
from .folder import Module
from .original import Original
from .pairs import CLEARLY, Pair, best_pair, error_of, plain_difference
from .repairs import repaired
from .scales import lossy_scales, multiple, unfitting_scales
from .smoothing import Smoothing
from .weights import Weight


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
            flaw = lossy_scales(pair, distance.error)
            outcome = _accused(flaw) if flaw else Outcome(distance.claim.step, distance.claim.detail)
        else:
            outcome = self._not_nearest(pair, distance)
        return replace(outcome, error=distance.error)

    def _not_nearest(self, pair: Pair, distance: Distance) -> Outcome:
        """Wrong scales can look like smoothing. So that comes first where something else shows it, and else last."""
        error = distance.error
        name = pair.weight.module
        is_smoothed = self._smoothing.shows_in_layer_of(name)
        if flaw := repaired(pair, error, self._original, is_smoothed) or damaged(pair) or blank_rows(pair, distance):
            return _accused(flaw)
        if (is_smoothed or self._smoothing.rescales_partner_of(name)) and (outcome := _fitted(pair, distance)):
            return outcome
        if flaw := multiple(pair, error) or unfitting_scales(pair, error):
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


def _fitted(pair: Pair, distance: Distance) -> Outcome | None:
    fitted = error_of(pair.parts(), smoothed_difference)
    if fitted <= pair.close and fitted < CLEARLY * distance.error:
        return Outcome(Step.SMOOTHED, f"smoothed: {fitted:.2g} once its rows and columns have factors")
    if distance.error > pair.close:
        return None
    # GPTQ spreads its error along each row, and never loses a whole one.
    far_rows = distance.far_rows.nonzero()
    outcome = Outcome(Step.CLOSE, "close, and not nearest, as after GPTQ")
    if not len(far_rows):
        return outcome
    text = f"the weight is close but for {count(len(far_rows), 'row')}, the first being row {int(far_rows[0])}"
    return replace(outcome, flaws=(Flaw("unexplained-distance", text, Verdict.WARNING),))
