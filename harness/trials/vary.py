"""The same values in another kind of call must give the same bits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...backends.spec import Quantized, Task
from ...cases.variations import VARIATIONS, VIEWS
from ...reports.model import Result, Verdict
from ..diagnosis import Attribution
from ..diagnosis.faults.blame import padding_faults
from ..diagnosis.faults.experiments import races, unwritten_blocks
from ..diagnosis.faults.noise import rounds_at_random
from ..diagnosis.impact import is_about_as_near
from ..judge import judge, stale_padding
from ..mismatch.stages import compare_stages, differing_blocks, same_but_for_nans, with_plain_nans
from ..subjects.fake import with_inferred_bits
from ..subjects.outcome import Outcome
from ..subjects.subject import Subject
from .jobs import Check
from .trial import MODIFIES_INPUT, Trial, unfinished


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
        result = trial.tallied(result)
        faults = []
        if not stale_padding(task.recipe, plain):  # Otherwise the plain call has shown it.
            faults += padding_faults(task.recipe, varied.outputs[0], stale_padding(task.recipe, varied.outputs[0]))
        if varied.modified_input and not first.modified_input:
            faults.append(MODIFIES_INPUT)
        odd = _odd_one(task, plain, varied.outputs)
        causes = [trial.cause(result, fault, Verdict.WRONG, subject.name, varied.outputs[:1]) for fault in faults]
        if odd is None:
            return result.with_causes(causes, Verdict.VALID)

        odd = with_inferred_bits(task, odd)
        if self._may_differ(trial, subject, odd):
            return result.with_causes(causes, Verdict.VALID)
        # Repeated calls are made in dirty memory, so if they agree with each other, that is what they show.
        culprit = VARIATIONS[_instability(trial, subject) or ("dirty" if self.name == "repeated" else self.name)]
        blocks = differing_blocks(task, with_plain_nans(task.recipe, plain), odd)
        found = Attribution(culprit.cause, culprit.text, blocks if len(blocks) else None)
        causes.insert(0, trial.cause(result, found, Verdict.WRONG, subject.name, [plain, odd]))
        result = replace(result, stages=compare_stages(task, plain, odd, ("plain", self.name)))
        return trial.illustrated(result.with_causes(causes, Verdict.VALID), {"plain": plain, self.name: odd}, blocks)

    def _may_differ(self, trial: Trial, subject: Subject, odd: Quantized) -> bool:
        """Whether other bits are no fault of this variation's."""
        task = trial.task
        if not task.recipe.rounds_its_input_to_nearest:
            # A view may be summed in another order, or get its noise in another. Unseeded noise shows without it.
            if self.name not in VIEWS and not trial.faults_between_calls(subject):
                return False
            if trial.judgement(subject).valid:
                return judge(task, odd, trial.judgement(subject).placement).valid
            return is_about_as_near(task, odd, trial.output(subject))  # The plain call's fault may be excused.
        if trial.judgement(subject).valid:
            return False
        # A stochastic kernel under a recipe that is not: the plain call has said so.
        return all(rounds_at_random(task, each) for each in (trial.output(subject), odd))


def _instability(trial: Trial, subject: Subject) -> str | None:
    """`repeated` or `dirty`, if the plain call disagrees with itself. Then no other variation is to blame."""
    if subject not in trial.instabilities:
        found = None
        if races(subject, trial.task):
            found = "repeated"
        elif unwritten_blocks(subject, trial.task) is not None:
            found = "dirty"
        trial.instabilities[subject] = found
    return trial.instabilities[subject]


def _odd_one(task: Task, plain: Quantized, varied: Sequence[Quantized]) -> Quantized | None:
    odd = (each for each in varied if not same_but_for_nans(task, plain, each))
    return next((with_plain_nans(task.recipe, each) for each in odd), None)
