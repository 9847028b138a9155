"""Two backends must give the same bits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...reports.model import Cause, Result, Verdict
from ..diagnosis.blame import padding_faults
from ..diagnosis.differences import explain_differences, explain_scalar_difference
from ..judge import stale_padding
from ..mismatch.stages import compare_stages, differing_blocks
from ..subjects.subject import Subject
from .jobs import Check
from .trial import MODIFIES_INPUT, Trial, unfinished


@dataclass(frozen=True)
class Compare(Check):
    def run(self, trial: Trial, subjects: Sequence[Subject]) -> Result:
        ours, theirs = subjects
        result = self.blank(trial, subjects)
        if stopped := unfinished(result, [trial.outcome(ours), trial.outcome(theirs)]):
            return stopped
        outputs = trial.output(ours), trial.output(theirs)
        result = replace(result, stages=compare_stages(trial.task, *outputs, (ours.name, theirs.name)))
        if not any(stage.differing for stage in result.stages):
            causes = [*_beside_the_bits(trial, ours), *_beside_the_bits(trial, theirs)]
            return (
                result.with_causes(causes, Verdict.IDENTICAL) if causes else replace(result, verdict=Verdict.IDENTICAL)
            )

        differing = differing_blocks(trial.task, *outputs)
        causes, undecided = _who_is_wrong(trial, subjects, differing)
        causes += explain_differences((ours, theirs), trial.task, outputs, undecided)
        causes = causes or [explain_scalar_difference(trial.task, outputs[0])]
        result = result.with_causes(sorted(causes, key=lambda cause: cause.first_block or 0), Verdict.IDENTICAL)
        return trial.illustrated(result, {ours.name: outputs[0], theirs.name: outputs[1]}, differing)


def _who_is_wrong(trial: Trial, subjects: Sequence[Subject], differing: Tensor) -> tuple[list[Cause], Tensor]:
    """The faults that bear on the differing blocks, and the differing blocks in which both sides are valid."""
    causes = []
    undecided = differing
    for subject in subjects:
        if not trial.judgement(subject).layers:  # Every block rests on what is wrong.
            undecided = undecided[:0]
        for fault in trial.faults(subject):
            if fault.blocks is None:
                causes.append(fault.cause(Verdict.WRONG, subject.name))
                continue
            blocks = fault.blocks[torch.isin(fault.blocks // fault.span, differing // fault.span)]
            if len(blocks):
                causes.append(fault.of(blocks).cause(Verdict.WRONG, subject.name))
                undecided = undecided[~torch.isin(undecided // fault.span, blocks // fault.span)]
    return causes, undecided


def _beside_the_bits(trial: Trial, subject: Subject) -> list[Cause]:
    """What can be wrong with an output whose fields equal another's."""
    output = trial.output(subject)
    faults = padding_faults(output, stale_padding(trial.task.recipe, output))
    if trial.outcome(subject).modified_input:
        faults.append(MODIFIES_INPUT)
    return [fault.cause(Verdict.WRONG, subject.name) for fault in faults]
