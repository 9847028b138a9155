"""One task, put to any number of GEMMs. Each is called once and judged once."""

import math
from collections import Counter
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ...backends.gemm.product import Product
from ...backends.gemm.task import GemmTask
from ...cases.gemm.case import GemmCase
from ...cases.source import Source
from ...reports.model import Cause, Errors, Result, Verdict
from ..diagnosis import unless_it_fails
from ..subjects.worker import tell
from .diagnosis import find_fault
from .diagnosis.memory import beyond_experiments
from .diagnosis.symptom import CLEAN, GemmFault, GemmSymptom
from .excerpt import heat_of, shown
from .judge import Expectation, expect
from .probes import arithmetic_of
from .subject import GemmOutcome, GemmSubject
from .ways import PLAIN, Way

_IN_FULL = 3
"""In a default run, a cause gets its block and its harm in only so many results of each reach."""
_SEARCHES = 4
"""And only so many results of each family are searched in vain for a new cause."""


@dataclass
class History:
    """What a session has learnt of one backend in one product."""

    faults: list[GemmFault] = field(default_factory=list)
    sightings: Counter[tuple[str, str]] = field(default_factory=Counter)
    """By cause and reach."""
    vain_searches: Counter[str] = field(default_factory=Counter)


class GemmTrial:
    def __init__(
        self, task: GemmTask, source: Source[Product, GemmTask], histories: dict[GemmSubject, History], is_paced: bool
    ) -> None:
        self.task = task
        self.source = source
        self._histories = histories
        self._is_paced = is_paced
        self._expectations: dict[bool, Expectation] = {}
        self._outcomes: dict[GemmSubject, GemmOutcome] = {}
        self._arithmetic: dict[GemmSubject, dict[str, str]] = {}

    def expectation(self, subject: GemmSubject) -> Expectation:
        derives_scales = subject.kernel(self.task.product).derives_scales
        if derives_scales not in self._expectations:
            self._expectations[derives_scales] = expect(self.task, derives_scales)
        return self._expectations[derives_scales]

    def outcome(self, subject: GemmSubject) -> GemmOutcome:
        if subject not in self._outcomes:
            self._outcomes[subject] = subject.call(self.task)
        return self._outcomes[subject]

    def symptom(self, subject: GemmSubject, output: Tensor | None = None) -> GemmSymptom:
        """Of the plain call's result, or of another. It may show nothing wrong."""
        output = self.outcome(subject).results[0] if output is None else output
        return GemmSymptom(subject, self.task, output, self.expectation(subject))

    def arithmetic(self, subject: GemmSubject) -> dict[str, str]:
        if subject not in self._arithmetic:
            self._arithmetic[subject] = {}
            with unless_it_fails():
                self._arithmetic[subject] = arithmetic_of(subject, self.task, self.outcome(subject).results[0].dtype)
        return self._arithmetic[subject]

    def diagnosed(self, result: Result, symptom: GemmSymptom, way: Way = PLAIN) -> Result:
        """With the cause of a wrong result."""
        subject = symptom.subject
        history = self._histories[subject]
        unexplained = _unexplained(symptom)
        tell(result.with_causes([Cause("undiagnosed", Verdict.WRONG, unexplained.text, subject.name)], Verdict.WRONG))

        clean = symptom if way.viewed else symptom.tried(self.task, CLEAN)
        family = self.source.id.partition("/")[0]
        searches = not self._is_paced or history.vain_searches[family] < _SEARCHES
        fault = self.overriding_fault(symptom)
        if not fault and symptom.expectation.is_tight:
            fault = find_fault(symptom, clean, history.faults, searches)
        if not fault and not (symptom.expectation.is_tight and symptom.expectation.exact.any()):
            fault = self._fault_in_exact_sums(symptom, history, searches)
        history.vain_searches[family] += fault is None
        fault = fault or unexplained
        is_told_better_without_poison = clean is not None and clean.count and not symptom.output.isfinite().all()
        if clean and is_told_better_without_poison:
            return self.with_cause(result, clean, fault.id, fault.text, CLEAN)
        return self.with_cause(result, symptom, fault.id, fault.text, way)

    def overriding_fault(self, symptom: GemmSymptom) -> GemmFault | None:
        found = None
        with unless_it_fails():
            found = beyond_experiments(symptom, self._histories[symptom.subject].faults)
        return found

    def with_cause(self, result: Result, symptom: GemmSymptom, cause_id: str, text: str, way: Way) -> Result:
        history = self._histories[symptom.subject]
        history.sightings[cause_id, self.source.reach] += 1
        in_full = not self._is_paced or history.sightings[cause_id, self.source.reach] <= _IN_FULL
        errors = Errors(_error_of_the_wrong(symptom))
        cause = Cause(
            cause_id, Verdict.WRONG, text, symptom.subject.name, symptom.count, reach=result.reach, errors=errors
        )
        if in_full:
            stages, excerpt = shown(symptom, way)
            result = replace(result, stages=stages, excerpt=excerpt, heat=heat_of(symptom.wrong))
            cause = replace(cause, first_block=excerpt.block)
        if in_full and (normal := self.sibling("normal", symptom.subject, way)):
            exact = normal.expectation.with_bias
            error, of_rounding = (
                relative_error(each, exact) for each in (normal.output, exact.to(normal.output.dtype))
            )
            cause = replace(
                cause, harm=max(error - of_rounding, 0.0), errors=Errors(errors.in_its_case, error, of_rounding)
            )
        if errors.in_its_case == math.inf:
            cause = replace(cause, harm=math.inf)
        return result.with_causes([cause, *result.causes], Verdict.WRONG)

    def sibling(self, family: str, subject: GemmSubject, way: Way = PLAIN) -> GemmSymptom | None:
        """Another family's case of the same shape."""
        if not isinstance(self.source, GemmCase):
            return None
        task = replace(self.source, family=family).task(self.task.product, str(self.task.device))
        return GemmSymptom.of(subject, task, way)

    def _fault_in_exact_sums(self, symptom: GemmSymptom, history: History, searches: bool) -> GemmFault | None:
        """Wide bounds and results of zero prove little of a cause. What breaks them mostly breaks exact sums too."""
        for family in ("sums", "read-back", "read-back-a", "large-sums"):
            exact = self.sibling(family, symptom.subject, PLAIN)
            if exact and exact.count:
                return find_fault(exact, exact.tried(exact.task), history.faults, searches)
        return None


def _unexplained(symptom: GemmSymptom) -> GemmFault:
    if not symptom.expectation.is_tight:
        text = "results are further from the exact ones than any valid accumulator can take them"
    elif symptom.terms <= 1:
        text = "single products are not their codes times their scales"
    else:
        text = "sums that are exact in any order come out wrong"
    return GemmFault("unexplained-result", text, lambda _: False)


def _error_of_the_wrong(symptom: GemmSymptom) -> float:
    """The valid outputs count as exact, so that their rounding is no part of it."""
    exact = symptom.expectation.with_bias
    return relative_error(torch.where(symptom.wrong, symptom.output, exact), exact)


def relative_error(output: Tensor, exact: Tensor) -> float:
    """Where the output's dtype cannot hold the exact result, Inf is right."""
    error = torch.where(output.isinf() & (output == exact.to(output.dtype)), 0, output - exact).norm()
    ratio = float(error / exact.norm()) if error else 0.0
    return math.inf if math.isnan(ratio) else ratio
