"""Two backends must give the same bits. If they round at random, the same scales, and both must be sound."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from ...backends.spec import Quantized, Task
from ...reports.model import Cause, Result, Verdict
from ..diagnosis import among
from ..diagnosis.faults.amax import tensor_level_fault
from ..diagnosis.faults.blame import padding_faults
from ..diagnosis.pairs.differences import explain_differences, explain_scalar_difference
from ..judge import stale_padding
from ..judge.tensor_level import wrong_fields
from ..mismatch.stages import compare_stages, differing_blocks
from ..subjects.subject import Subject
from .jobs import Check
from .judge_alone import beside_the_expected
from .trial import MODIFIES_INPUT, Trial, unfinished


@dataclass(frozen=True)
class Compare(Check):
    judges_equal_bits: bool = False
    """Whether both must be valid too, since two backends can be wrong in the same way."""

    def run(self, trial: Trial, subjects: Sequence[Subject]) -> Result:
        ours, theirs = subjects
        result = self.blank(trial, subjects)
        if stopped := unfinished(result, [trial.outcome(ours), trial.outcome(theirs)]):
            return stopped
        outputs = trial.output(ours), trial.output(theirs)
        by_chance = {name: getattr(outputs[0], name) for name in _left_to_chance(trial.task, *outputs)}
        compared = (outputs[0], replace(outputs[1], **by_chance)) if by_chance else outputs
        stages = compare_stages(trial.task, *compared, (ours.name, theirs.name))
        stages = tuple(stage for stage in stages if stage.field not in by_chance)
        equal = not any(stage.differing for stage in stages)
        at_best = Verdict.VALID if by_chance else Verdict.IDENTICAL
        result = replace(result, verdict=at_best, stages=stages)
        if equal and not self._judges_every_block(trial):
            causes = [cause for subject in subjects for cause in _beside_the_bits(result, trial, subject)]
            return trial.tallied(result.with_causes(causes, Verdict.IDENTICAL) if causes else result)

        result = trial.tallied(result, subjects)
        differing = differing_blocks(trial.task, *compared)
        tasks = trial.task_of(ours), trial.task_of(theirs)
        causes, undecided = self._who_is_wrong(result, trial, subjects, differing)
        for found, verdict in explain_differences((ours, theirs), tasks, outputs, undecided):
            causes.append(trial.cause(result, found, verdict, None, outputs))
        scale_differs = any(stage.differing and stage.field.endswith(" scale") for stage in stages)
        if not equal and (not causes or (scale_differs and all(c.verdict is Verdict.EQUIVALENT for c in causes))):
            found, verdict = explain_scalar_difference((ours, theirs), tasks, outputs, stages)
            causes.append(trial.cause(result, found, verdict, None, outputs))
        result = result.with_causes(sorted(causes, key=lambda cause: cause.first_block or 0), at_best)

        first = result.causes[0] if causes else None
        if first and first.first_block is not None and first.backend and not (differing == first.first_block).any():
            culprit = ours if first.backend == ours.name else theirs
            return replace(beside_the_expected(result, trial, culprit), stages=stages)
        return trial.illustrated(result, {ours.name: outputs[0], theirs.name: outputs[1]}, differing)

    def _judges_every_block(self, trial: Trial) -> bool:
        return self.judges_equal_bits or trial.task.recipe.stochastic

    def _who_is_wrong(
        self, result: Result, trial: Trial, subjects: Sequence[Subject], differing: Tensor
    ) -> tuple[list[Cause], Tensor]:
        """The faults that count, and the differing blocks in which both sides are valid."""
        causes = []
        undecided = differing
        for subject in subjects:
            judgement = trial.judgement(subject)
            if judgement.wrong_fields or judgement.wrong_offset:  # Every block rests on these.
                undecided = undecided[:0]
            for fault in trial.faults(subject):
                if fault.blocks is not None:
                    groups = fault.blocks // fault.span
                    undecided = undecided[~among(undecided // fault.span, groups)]
                    if not self._judges_every_block(trial):
                        fault = fault.of(fault.blocks[among(groups, differing // fault.span)])
                if fault.blocks is None or len(fault.blocks):
                    causes.append(trial.cause(result, fault, Verdict.WRONG, subject.name, [trial.output(subject)]))
        return causes, undecided


def _left_to_chance(task: Task, ours: Quantized, theirs: Quantized) -> tuple[str, ...]:
    """The fields in which two sound quantizers need not agree."""
    if not task.recipe.stochastic:
        return ()
    has_own_scales = not task.recipe.four_over_six and ours.values is None and theirs.values is None
    return ("codes", "values") if has_own_scales else ("codes", "values", "scales")


def _beside_the_bits(result: Result, trial: Trial, subject: Subject) -> list[Cause]:
    """What can be wrong with an output whose fields equal another's."""
    output = trial.output(subject)
    faults = padding_faults(trial.task.recipe, output, stale_padding(trial.task.recipe, output))
    has_a_scale = output.tensor_scale is not None or output.global_scale is not None  # The other side may have none.
    if has_a_scale and (wrong := wrong_fields(trial.task_of(subject), output)):
        faults.append(tensor_level_fault(subject, trial.task_of(subject), output, wrong))
    if trial.outcome(subject).modified_input:
        faults.append(MODIFIES_INPUT)
    return [trial.cause(result, fault, Verdict.WRONG, subject.name, [output]) for fault in faults]
