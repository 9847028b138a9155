"""How each module stands to its original. What nothing explains is wrong."""

import math
from dataclasses import replace
from functools import cache

from ....reports.model import Step, Verdict
from ..checkpoint import Reading
from ..flaws import Flaw
from ..folder import Module
from ..names import last_word
from ..weights import Weight
from ..wiring import WRITERS
from .crushing import Crushing
from .diagnosis import Diagnosis
from .distance import Distance, measure
from .expectations import Expectations
from .model import Original
from .outcome import Outcome, changes_in_words, step_of
from .pairs import Pair, squares
from .plain import plain_outcomes

_ASKED = 3


class Comparison:
    def __init__(self, original: Original) -> None:
        self._original = original
        self._checkpoint = original.checkpoint
        self._expectations = Expectations(original)
        self._uses_gptq = cache(self._finds_gptq)
        self._crushing = Crushing(self._expectations)
        self._diagnosis = Diagnosis(self._expectations)

    def of(self, module: Module, reading: Reading) -> Outcome:
        """For a stack, the furthest step and the largest error among its experts."""
        if self._checkpoint.reader.rotations.holds_one(module.name):
            return Outcome()
        weights = [self._of_weight(weight) for weight in reading.weights]
        plain = list(plain_outcomes(module, reading, self._expectations))
        flaws = tuple(flaw for each in (*weights, *plain) for flaw in each.flaws)
        if self._checkpoint.folder.architecture.is_draft(module.name):  # Publishers add these from elsewhere.
            flaws = tuple(
                replace(each, verdict=Verdict.WARNING) if each.id == "no-original" else each for each in flaws
            )
        telling = weights or plain or [Outcome()]
        furthest = max(telling, key=lambda each: (bool(each.flaws), -1 if each.step is None else each.step.rank))
        error = max((each.error for each in telling if each.error is not None), default=None)
        ratio = max((each.ratio for each in telling if each.ratio is not None), default=None)
        return replace(furthest, flaws=flaws, error=error, ratio=ratio)

    def _of_weight(self, weight: Weight) -> Outcome:
        source = self._expectations.source(weight)
        if source is None:
            return Outcome(flaws=(self._original.why_no_source(weight),))
        pair = Pair(weight, source)
        distance = self._measured(pair)
        if distance.step and not source.is_exact and (flaw := self._crushing.flaw_of(pair)):
            distance = replace(distance, step=None, flaw=flaw)
        if distance.step:
            detail = distance.detail if source.is_exact else f"{changes_in_words(source)}; {distance.detail}"
            step = distance.step if source.is_exact else step_of(source)
            return Outcome(step, detail, error=distance.error, ratio=distance.ratio)
        is_finite = math.isfinite(distance.error)
        if not is_finite and not all(math.isfinite(squares(source.unchanged.read(rows))) for rows in weight.runs()):
            return Outcome(flaws=(Flaw("no-original", "the original's weight holds NaN or Inf"),))
        flaw = self._diagnosis.cause_of(pair, distance)
        step, detail = (Step.FAR, "does not match") if flaw.id == "unexplained-distance" else (Step.DAMAGED, flaw.id)
        return Outcome(step, detail, (flaw,), distance.error, distance.ratio)

    def _finds_gptq(self) -> bool:
        """Whether most of a few weights, from all over the model, bear the mark of GPTQ or of tuned rounding."""
        names = [name for name, module in self._checkpoint.modules.items() if module.is_quantized]
        chosen = {names[len(names) * (2 * turn + 1) // (2 * _ASKED)] for turn in range(_ASKED)}
        explained = 0
        for weight in (each for name in chosen for each in self._checkpoint.matrices(name)[:1]):
            if isinstance(weight, Weight) and (source := self._expectations.source(weight)):
                explained += measure(Pair(weight, source), (), uses_gptq=lambda: False).step is Step.CLOSE
        return 2 * explained > len(chosen)

    def _measured(self, pair: Pair) -> Distance:
        """After a ReLU some inputs are never seen, and GPTQ sets their columns to zero."""
        producers = self._checkpoint.reader.producers
        distance = measure(pair, producers, self._uses_gptq)
        setting = self._checkpoint.folder.architecture.setting
        follows_a_relu = "relu" in f"{setting('hidden_act')} {setting('dense_act_fn')}"
        if distance.step or not follows_a_relu or not WRITERS.fullmatch(last_word(pair.weight.module)):
            return distance
        idle = ~pair.weight.values(pair.sample.rows).any(dim=0)
        if not 0 < idle.float().mean() < 0.5 or any(
            pair.weight.values(rows)[:, idle].any() for rows in pair.weight.runs()
        ):
            return distance
        without = measure(Pair(pair.weight, replace(pair.source, idle=idle)), producers, self._uses_gptq)
        return without if without.step is Step.CLOSE else distance
