"""A backend's own output, through its own decoder, must come back near the input."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...reports.model import Cause, Result, Verdict
from ..subjects.subject import Subject
from .jobs import Check
from .trial import Trial, unfinished


@dataclass(frozen=True)
class RoundTrip(Check):
    """No value is NaN, and `share` of them are within `distance`."""

    share: float
    distance: float

    operation = "round-trip"
    shrinks = False

    def run(self, trial: Trial, subjects: Sequence[Subject]) -> Result:
        (subject,) = subjects
        result = self.blank(trial, subjects)
        outcome = trial.outcome(subject)
        if outcome.outputs:
            outcome = subject.dequantize(trial.task, outcome.outputs[0])
        if outcome.values is None:
            return unfinished(result, [outcome]) or result
        result = trial.tallied(result)
        near = float(((outcome.values - trial.task.values).abs() <= self.distance).double().mean())
        if near >= self.share and not outcome.values.isnan().any():
            return replace(result, verdict=Verdict.VALID)
        text = (
            f"its round trip must hold no NaN and bring {self.share:.1%} of the elements within {self.distance:g}; "
            f"{near:.2%} are"
        )
        harm = None if outcome.values.isfinite().all() else math.inf
        cause = Cause("round-trip", Verdict.WRONG, text, subject.name, reach=result.reach, harm=harm)
        return result.with_causes([cause], Verdict.VALID)
