"""One input, put to any number of backends. Each runs once and is judged once, however many pairs it is in."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from torch import Tensor

from ...backends import reference
from ...backends.spec.quantized import Quantized
from ...backends.spec.task import Task
from ...cases.encoded import every_code
from ...cases.source import Source
from ...reports.causes import under_variation
from ...reports.model import Cause, Result, Verdict
from ..diagnosis import Attribution
from ..diagnosis.blame import blame
from ..judge import Judgement, judge
from ..mismatch.excerpt import excerpt, heat
from ..subjects.outcome import Outcome
from ..subjects.subject import Subject

MODIFIES_INPUT = Attribution("modifies-input", "the call changes its input")


class Trial:
    def __init__(self, task: Task, source: Source) -> None:
        self.task = task
        self.source = source
        self.instabilities: dict[str, str | None] = {}
        """By backend: the variation under which its plain call disagrees with itself."""
        self._outcomes: dict[str, Outcome] = {}
        self._decoded: dict[str, Outcome] = {}
        self._judgements: dict[str, Judgement] = {}
        self._faults: dict[str, list[Attribution]] = {}

    def outcome(self, subject: Subject) -> Outcome:
        if subject.restriction.instead:
            return subject.restriction.instead
        if subject.name not in self._outcomes:
            self._outcomes[subject.name] = subject.quantize(self.task)
        return self._outcomes[subject.name]

    def output(self, subject: Subject) -> Quantized:
        """For a backend that has given one."""
        return self.outcome(subject).outputs[0]

    def judgement(self, subject: Subject) -> Judgement:
        if subject.name not in self._judgements:
            self._judgements[subject.name] = judge(self.task, self.output(subject))
        return self._judgements[subject.name]

    def is_valid(self, subject: Subject) -> bool:
        return self.judgement(subject).valid and not self.outcome(subject).modified_input

    def faults(self, subject: Subject) -> list[Attribution]:
        """Why it is not valid. Diagnosis is not asked about an output that is."""
        if self.is_valid(subject):
            return []
        if subject.name not in self._faults:
            faults = blame(subject, self.task, self.output(subject), self.judgement(subject))
            if self.outcome(subject).modified_input:
                faults.append(MODIFIES_INPUT)
            self._faults[subject.name] = faults
        return self._faults[subject.name]

    @cached_property
    def encoded(self) -> Quantized:
        """What every decoder is given."""
        return every_code(self.task) if self.source.for_decoders else reference.quantize(self.task, {})

    def decoded(self, subject: Subject) -> Outcome:
        if subject.restriction.instead:
            return subject.restriction.instead
        if subject.name not in self._decoded:
            self._decoded[subject.name] = subject.dequantize(self.task, self.encoded)
        return self._decoded[subject.name]

    def illustrated(self, result: Result, outputs: Mapping[str, Quantized], differing: Tensor) -> Result:
        """With the first block, and a map of the numbered ones."""
        if not len(differing):
            return result
        shown = excerpt(self.task, outputs, first_block(result, differing))
        return replace(result, excerpt=shown, heat=heat(self.task, differing))


def first_block(result: Result, blocks: Tensor) -> int:
    """The first block of the worst cause that has any."""
    return next((cause.first_block for cause in result.causes if cause.first_block is not None), int(blocks[0]))


def unfinished(blank: Result, outcomes: Sequence[Outcome]) -> Result | None:
    """The result when one of its backends, whose outcomes these are, failed or declined. None if all gave an output."""
    named = list(zip(blank.backends, outcomes, strict=True))
    failures = [(name, outcome.failure) for name, outcome in named if outcome.failure]
    if failures:
        causes = [
            Cause(under_variation(failure.cause, blank.variation), Verdict.ERROR, failure.text, name)
            for name, failure in failures
        ]
        detail = "\n".join(failure.detail for _, failure in failures if failure.detail)
        return replace(blank, reason=detail).with_causes(causes, Verdict.ERROR)
    for name, outcome in named:
        if outcome.refusal:
            return replace(blank, reason=f"{name} {outcome.refusal}")
    return None
