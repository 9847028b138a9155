"""One input, put to any number of backends. Each runs once and is judged once, however many pairs it is in."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch

from ...backends import reference
from ...backends.protocol import Quantized, Task
from ...backends.reference.dialects import without_defects
from ...cases.variations import VARIATIONS
from ...reports.model import Cause, Result, Verdict
from ..diagnosis import Attribution
from ..diagnosis.blame import blame, padding_faults
from ..diagnosis.differences import explain_differences
from ..diagnosis.experiments import races
from ..diagnosis.policy import describe_policy
from ..judge import Evidence, element_faults
from ..judge.nested import levels
from ..mismatch.excerpt import excerpt, heat
from ..mismatch.stages import compare_stages, differing_blocks
from ..subjects.calls import Outcome
from ..subjects.subject import Subject

_MODIFIED = Attribution("modifies-input", "the call changes its input")


def failure_id(cause: str, variation: str | None) -> str:
    return f"{cause}-on-{variation}" if variation else cause


def unfinished(blank: Result, outcomes: Iterable[tuple[Subject, Outcome]]) -> Result | None:
    """The result when a backend failed or declined. None if all gave an output."""
    outcomes = list(outcomes)
    failures = [(subject.name, outcome.failure) for subject, outcome in outcomes if outcome.failure]
    if failures:
        causes = [
            Cause(failure_id(failure.cause, blank.variation), Verdict.ERROR, failure.text, name)
            for name, failure in failures
        ]
        detail = "\n".join(failure.detail for _, failure in failures if failure.detail)
        return replace(blank, reason=detail).with_causes(causes, Verdict.ERROR)
    refusals = dict.fromkeys(f"{subject.name} {outcome.refusal}" for subject, outcome in outcomes if outcome.refusal)
    return replace(blank, reason=next(iter(refusals))) if refusals else None


class Trial:
    def __init__(self, task: Task, case: str) -> None:
        self.task, self.case = task, case
        self._outcomes: dict[str, Outcome] = {}
        self._faults: dict[str, list[Attribution]] = {}
        self._instabilities: dict[str, str | None] = {}

    def blank(self, subjects: Sequence[Subject]) -> Result:
        return Result(Verdict.SKIPPED, str(self.task.recipe), self.case, tuple(subject.name for subject in subjects))

    def outcome(self, subject: Subject) -> Outcome:
        if not subject.excluded and subject.name not in self._outcomes:
            self._outcomes[subject.name] = subject.quantize(self.task)
        return subject.excluded or self._outcomes[subject.name]

    def faults(self, subject: Subject) -> list[Attribution]:
        if subject.name not in self._faults:
            outcome = self.outcome(subject)
            self._faults[subject.name] = (
                blame(subject, self.task, outcome.outputs[0]) + [_MODIFIED] * outcome.modified_input
            )
        return self._faults[subject.name]

    def compare(self, ours: Subject, theirs: Subject) -> Result:
        task, pair = self.task, (ours, theirs)
        result = self.blank(pair)
        if stopped := unfinished(result, ((subject, self.outcome(subject)) for subject in pair)):
            return stopped
        outputs = self.outcome(ours).outputs[0], self.outcome(theirs).outputs[0]
        result = replace(result, stages=compare_stages(task, *outputs, (ours.name, theirs.name)))
        if not any(stage.differing for stage in result.stages):
            causes = [fault.cause(Verdict.WRONG, s.name) for s in pair for fault in self._faults_beside_the_bits(s)]
            return result.with_causes(causes, Verdict.IDENTICAL)

        differing = undecided = differing_blocks(task, *outputs)
        causes = []
        for subject in pair:
            for fault in self.faults(subject):
                if fault.blocks is None:
                    causes.append(fault.cause(Verdict.WRONG, subject.name))
                    undecided = undecided if fault.id in ("stale-padding", _MODIFIED.id) else undecided[:0]
                    continue
                blocks = fault.blocks[torch.isin(fault.blocks // fault.span, differing // fault.span)]
                if len(blocks):
                    causes.append(replace(fault, blocks=blocks).cause(Verdict.WRONG, subject.name))
                    undecided = undecided[~torch.isin(undecided // fault.span, blocks // fault.span)]
        causes += explain_differences(pair, task, outputs, undecided)
        causes = causes or [self._scalar_difference()]
        result = result.with_causes(sorted(causes, key=lambda cause: cause.first_block or 0), Verdict.IDENTICAL)
        return self._illustrated(result, dict(zip(result.backends, outputs, strict=True)), differing)

    def check(self, subject: Subject) -> Result:
        result = self.blank([subject])
        if stopped := unfinished(result, [(subject, self.outcome(subject))]):
            return stopped
        task, output, faults = self.task, self.outcome(subject).outputs[0], self.faults(subject)
        result = replace(result, note=describe_policy(subject.name, task, output))
        result = result.with_causes((fault.cause(Verdict.WRONG, subject.name) for fault in faults), Verdict.VALID)
        blocks = [fault.blocks for fault in faults if fault.blocks is not None]
        if not blocks:
            return result
        expected, wrong = self.expected(subject), torch.cat(blocks).unique()
        block = _first_block(result, wrong)
        marked = element_faults(Evidence.of(*levels(task, output)[0])[block : block + 1])[0] > 0
        shown = excerpt(task, {subject.name: output, "expected": expected}, block, None if marked.all() else marked)
        stages = compare_stages(task, output, expected, (subject.name, "expected"))
        return replace(result, stages=stages, excerpt=shown, heat=heat(task, wrong))

    def expected(self, subject: Subject) -> Quantized:
        """What the backend would give without its defects: the reference, as near to its dialect as is valid."""
        recipe = self.task.recipe
        dialect = subject.profile(recipe.but(nested="false") if recipe.nested else recipe).dialect
        output = reference.quantize(self.task, without_defects(recipe, dialect))
        valid = not element_faults(Evidence.of(*levels(self.task, output)[0])[:4096]).any()
        return output if valid else reference.quantize(self.task, {})

    def vary(self, subject: Subject, variation: str) -> Result:
        """The same values in another kind of call must give the same bits."""
        result, plain = replace(self.blank([subject]), variation=variation), self.outcome(subject)
        if not plain.outputs:
            reason = plain.refusal or "fails on the plain call already"
            return unfinished(result, [(subject, plain if subject.excluded else Outcome(refusal=reason))]) or result
        varied = subject.quantize(self.task, variation)
        if stopped := unfinished(result, [(subject, varied)]):
            return stopped
        causes = [fault.cause(Verdict.WRONG, subject.name) for fault in padding_faults(self.task, varied.outputs[0])]
        odd = self._odd_one(plain, varied.outputs)
        if odd is None:
            return result.with_causes(causes, Verdict.VALID)

        culprit = VARIATIONS[self._instability(subject) or ("dirty" if variation == "repeated" else variation)]
        blocks = differing_blocks(self.task, plain.outputs[0], odd)
        causes.insert(0, Attribution(culprit.cause, culprit.text, blocks).cause(Verdict.WRONG, subject.name))
        result = replace(result, stages=compare_stages(self.task, plain.outputs[0], odd, ("plain", variation)))
        return self._illustrated(
            result.with_causes(causes, Verdict.VALID), {"plain": plain.outputs[0], variation: odd}, blocks
        )

    def _instability(self, subject: Subject) -> str | None:
        """`repeated` or `dirty`, if the plain call disagrees with itself. Then no other variation is to blame."""
        if subject.name not in self._instabilities:
            found = "repeated" if races(subject, self.task) else None
            if not found and self._odd_one(self.outcome(subject), subject.experiment(self.task, "dirty")):
                found = "dirty"
            self._instabilities[subject.name] = found
        return self._instabilities[subject.name]

    def _odd_one(self, plain: Outcome, varied: Sequence[Quantized]) -> Quantized | None:
        for output in varied:
            if any(stage.differing for stage in compare_stages(self.task, plain.outputs[0], output, ("", ""))):
                return output
        return None

    def _faults_beside_the_bits(self, subject: Subject) -> list[Attribution]:
        outcome = self.outcome(subject)
        return [*padding_faults(self.task, outcome.outputs[0]), *[_MODIFIED] * outcome.modified_input]

    def _scalar_difference(self) -> Cause:
        """Every block agrees and both sides are valid, so it is amax or the offset that differs."""
        if not self.task.amax.isfinite():
            return Cause(
                "non-finite", Verdict.DIALECT, "NaN and Inf have no standard, and the two report them differently"
            )
        if self.task.recipe.nested:
            return Cause("mean", Verdict.EQUIVALENT, "the nested statistics differ and decode to the same scales")
        return Cause("amax-floor", Verdict.DIALECT, "one side puts a floor under the tensor's amax")

    def _illustrated(self, result: Result, outputs: dict[str, Quantized], differing: torch.Tensor) -> Result:
        if not len(differing):
            return result
        shown = excerpt(self.task, outputs, _first_block(result, differing))
        return replace(result, excerpt=shown, heat=heat(self.task, differing))


def _first_block(result: Result, blocks: torch.Tensor) -> int:
    """The first block of the worst cause that has any."""
    return next((cause.first_block for cause in result.causes if cause.first_block is not None), int(blocks[0]))
