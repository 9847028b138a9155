"""What is asked of one GEMM, or of two."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...cases.gemm.case import GemmCase
from ...cases.variations import VARIATIONS
from ...reports.model import Cause, Errors, Result, Skip, Stage, Verdict
from ..trials.jobs import Question
from ..trials.trial import unfinished
from .diagnosis.memory import is_steady, is_the_same, unwritten
from .diagnosis.symptom import GemmSymptom
from .excerpt import heat_of, place_of
from .subject import GemmOutcome, GemmSubject
from .trial import GemmTrial, relative_error
from .ways import Way, ways_of

_DIALECTS = {
    "output": ("output-dtype", "the result's dtype"),
    "weight": ("weight-rounding", "how the weight is rounded"),
    "accumulator": ("accumulator", "the accumulator"),
    "scales": ("order-of-scales", "the order of the scales"),
}
"""By step, from the one that changes most: its cause, and its name in a sentence."""
_ORDER_OF_SUMS = Cause(
    "order-of-sums", Verdict.DIALECT, "their single products agree, and they add them in different orders"
)


class GemmCheck(Question, ABC):
    operation = "gemm"

    @abstractmethod
    def run(self, trial: GemmTrial, subjects: Sequence[GemmSubject]) -> Result: ...

    def blank(self, trial: GemmTrial, subjects: Sequence[GemmSubject]) -> Result:
        return self.skipped(trial.task.product, trial.source, [subject.name for subject in subjects])


@dataclass(frozen=True)
class JudgeGemm(GemmCheck):
    """One GEMM's result must be valid, in the plain call or in a variation."""

    way: str | None = None

    @property
    def variation(self) -> str | None:
        return self.way

    def run(self, trial: GemmTrial, subjects: Sequence[GemmSubject]) -> Result:
        (subject,) = subjects
        result = self.blank(trial, subjects)
        if self.way and VARIATIONS[self.way].needs_gpu and subject.device != "cuda":
            reason = f"{subject.name} was not tried on CUDA streams and graphs, since it runs on the CPU"
            return replace(result, reason=reason, skip=Skip.INAPPLICABLE)
        plain = trial.outcome(subject)
        if self.way and plain.failure and not subject.restriction.instead:
            return replace(result, reason=f"{subject.name} fails on the plain call already", skip=Skip.MOOT)
        if stopped := unfinished(result, [plain]):
            return stopped
        if self.way:
            return self._varied(self.way, trial, subject, result)

        symptom = trial.symptom(subject)
        result = _with_damage(_tallied(result, trial, subject), plain)
        if symptom.count:
            return trial.diagnosed(result, symptom)
        is_normal = isinstance(trial.source, GemmCase) and trial.source.family == "normal"
        return replace(result, arithmetic=trial.arithmetic(subject)) if is_normal else result

    def _varied(self, name: str, trial: GemmTrial, subject: GemmSubject, blank: Result) -> Result:
        """Where the plain call is wrong in its last bits, a variation may give those same bits."""
        plain = trial.symptom(subject)
        if plain.count and plain.is_gross:
            return replace(blank, reason=f"{subject.name} is wrong in the plain call already", skip=Skip.MOOT)
        result = _tallied(blank, trial, subject)
        outcomes = []
        for way in ways_of(name, subject.kernel(trial.task.product), trial.task):
            outcome = subject.call(trial.task, way)
            outcomes.append(outcome)
            if outcome.failure:
                return unfinished(blank, [outcome]) or blank
            if outcome.damage and not trial.outcome(subject).damage:
                result = _with_damage(result, outcome)
            varied = (trial.symptom(subject, each) for each in outcome.results if not is_the_same(each, plain.output))
            if wrong := next((each for each in varied if each.count), None):
                return self._with_its_cause(result, trial, wrong, way)
        return result if any(outcome.results for outcome in outcomes) else unfinished(blank, outcomes[:1]) or blank

    def _with_its_cause(self, result: Result, trial: GemmTrial, wrong: GemmSymptom, way: Way) -> Result:
        """No variation is to blame where the plain call disagrees with itself, or depends on stale memory."""
        if fault := trial.overriding_fault(wrong):
            return trial.with_cause(replace(result, causes=()), wrong, fault.id, fault.text, way)
        subject = wrong.subject
        plain = trial.symptom(subject)
        repeats = subject.call(trial.task, Way("repeated")).results
        if not all(is_the_same(plain.output, each) for each in repeats):
            way = Way("dirty" if unwritten(plain) and is_steady(plain) else "repeated")
        elif way.viewed and wrong.may_be_of_rounded_sums:  # The view has led to another kernel, which is not exact.
            return trial.diagnosed(replace(result, causes=()), replace(wrong, way=way), way)
        variation = VARIATIONS[str(way.variation)]
        text = variation.text
        if way.viewed:
            how = (
                "does not respect the strides of {}"
                if variation.cause == "strides"
                else "misreads {} where that starts inside its storage"
            )
            text = f"it {how.format(way.viewed)}"
        return trial.with_cause(replace(result, causes=()), wrong, variation.cause, text, way)


def _tallied(blank: Result, trial: GemmTrial, subject: GemmSubject) -> Result:
    """Bounds that are not tight are no evidence for a pass."""
    expectation = trial.expectation(subject)
    outputs = expectation.exact.numel()
    return replace(blank, verdict=Verdict.VALID, blocks=outputs, judged=outputs if expectation.is_tight else 0)


def _with_damage(result: Result, outcome: GemmOutcome) -> Result:
    if outcome.damage is None:
        return result
    cause = Cause(outcome.damage.cause, Verdict.WRONG, outcome.damage.text, result.backends[0], reach=result.reach)
    return result.with_causes([cause], Verdict.WRONG)


@dataclass(frozen=True)
class CompareGemms(GemmCheck):
    """Whether two GEMMs give the same bits and, if both are valid, which of their steps differ."""

    shrinks = False

    def run(self, trial: GemmTrial, subjects: Sequence[GemmSubject]) -> Result:
        result = self.blank(trial, subjects)
        outcomes = [trial.outcome(subject) for subject in subjects]
        for subject, outcome in zip(subjects, outcomes, strict=True):
            if outcome.failure:
                return replace(result, reason=f"{subject.name} fails on its own, and was not compared", skip=Skip.MOOT)
        if stopped := unfinished(result, outcomes):
            return stopped
        lone = [trial.sibling("read-back", subject) for subject in subjects]
        for subject, products in zip(subjects, lone, strict=True):
            if trial.symptom(subject).count or (products and products.count):
                return replace(
                    result, reason=f"{subject.name} is wrong on its own, and was not compared", skip=Skip.MOOT
                )
        one, other = (outcome.results[0] for outcome in outcomes)
        differs = one != other
        count = int(differs.sum())
        stage = Stage("outputs", one.numel(), count, detail=_first_difference(one, other, differs) if count else "")
        result = replace(result, verdict=Verdict.IDENTICAL, blocks=one.numel(), judged=one.numel(), stages=(stage,))
        cause = _what_probes_tell_apart(trial, subjects, lone) or (_ORDER_OF_SUMS if count else None)
        if cause is None:
            return result

        exact = trial.expectation(subjects[0]).with_bias
        errors = sorted(relative_error(each, exact) for each in (one, other))
        measured = Errors(relative_error(one.double(), other.double()), errors[1], errors[0])
        cause = replace(cause, blocks=count, reach=result.reach, harm=errors[1] - errors[0], errors=measured)
        return replace(result, heat=heat_of(differs)).with_causes([cause], Verdict.DIALECT)


def _what_probes_tell_apart(
    trial: GemmTrial, subjects: Sequence[GemmSubject], lone: Sequence[GemmSymptom | None]
) -> Cause | None:
    """That counts even where normal data does not show it, as another order of scales seldom does in bf16."""
    first, second = (trial.arithmetic(subject) for subject in subjects)
    for step, (cause, words) in _DIALECTS.items():
        if step in first and step in second and first[step] != second[step]:
            shows = {subject.name: found[step] for subject, found in zip(subjects, (first, second), strict=True)}
            sides = ". ".join(f"In {name}: {found}" for name, found in shows.items())
            return Cause(cause, Verdict.DIALECT, f"they differ in {words}. {sides}", shows=shows)
    one, other = lone
    if one and other and not is_the_same(one.output, other.output):
        cause, words = _DIALECTS["weight" if trial.task.product.activation_dtype else "scales"]
        return Cause(cause, Verdict.DIALECT, f"even their single products differ, so they differ in {words}")
    return None


def _first_difference(one: Tensor, other: Tensor, differs: Tensor) -> str:
    row, column = torch.nonzero(differs)[0].tolist()
    return f"first at {place_of(row, column)}: {float(one[row, column]):.9g} and {float(other[row, column]):.9g}"
