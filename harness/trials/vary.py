"""The same values in another kind of call must give the same bits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...backends.spec.quantized import Quantized
from ...backends.spec.task import Task
from ...cases.variations import VARIATIONS
from ...reports.model import Result, Verdict
from ..diagnosis import Attribution
from ..diagnosis.blame import padding_faults
from ..diagnosis.experiments import races
from ..judge import stale_padding
from ..mismatch.stages import compare_stages, differing_blocks
from ..subjects.outcome import Outcome
from ..subjects.subject import Subject
from .jobs import Check
from .trial import Trial, unfinished


@dataclass(frozen=True)
class Vary(Check):
    name: str

    @property
    def variation(self) -> str:
        return self.name

    def run(self, trial: Trial, subjects: Sequence[Subject]) -> Result:
        (subject,) = subjects
        task = trial.task
        result = self.blank(trial, subjects)
        first = trial.outcome(subject)
        if first.failure and not subject.restriction.instead:
            first = Outcome(refusal="fails on the plain call already")
        if stopped := unfinished(result, [first]):
            return stopped
        varied = subject.quantize(task, self.name)
        if stopped := unfinished(result, [varied]):
            return stopped

        plain = trial.output(subject)
        faults = padding_faults(varied.outputs[0], stale_padding(task.recipe, varied.outputs[0]))
        causes = [fault.cause(Verdict.WRONG, subject.name) for fault in faults]
        odd = _odd_one(task, plain, varied.outputs)
        if odd is None:
            return result.with_causes(causes, Verdict.VALID)

        # Repeated calls are made in dirty memory, so if they agree with each other, that is what they show.
        culprit = VARIATIONS[_instability(trial, subject) or ("dirty" if self.name == "repeated" else self.name)]
        blocks = differing_blocks(task, plain, odd)
        causes.insert(0, Attribution(culprit.cause, culprit.text, blocks).cause(Verdict.WRONG, subject.name))
        result = replace(result, stages=compare_stages(task, plain, odd, ("plain", self.name)))
        return trial.illustrated(result.with_causes(causes, Verdict.VALID), {"plain": plain, self.name: odd}, blocks)


def _instability(trial: Trial, subject: Subject) -> str | None:
    """`repeated` or `dirty`, if the plain call disagrees with itself. Then no other variation is to blame."""
    if subject.name not in trial.instabilities:
        found = None
        if races(subject, trial.task):
            found = "repeated"
        elif _odd_one(trial.task, trial.output(subject), subject.experiment(trial.task, "dirty")):
            found = "dirty"
        trial.instabilities[subject.name] = found
    return trial.instabilities[subject.name]


def _odd_one(task: Task, plain: Quantized, varied: Sequence[Quantized]) -> Quantized | None:
    for output in varied:
        if any(stage.differing for stage in compare_stages(task, plain, output, ("", ""))):
            return output
    return None
