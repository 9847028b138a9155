"""One backend's output must be valid."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from ...reports.model import Result, Verdict
from ..diagnosis import unless_it_fails
from ..diagnosis.dialect.profile import expected_of
from ..diagnosis.policy import describe_policy
from ..judge.blocks import element_faults
from ..judge.nested import layers
from ..mismatch.excerpt import excerpt, heat
from ..mismatch.stages import compare_stages
from ..subjects.subject import Subject
from .jobs import Check
from .trial import Trial, first_block, unfinished


@dataclass(frozen=True)
class JudgeAlone(Check):
    def run(self, trial: Trial, subjects: Sequence[Subject]) -> Result:
        (subject,) = subjects
        result = self.blank(trial, subjects)
        if stopped := unfinished(result, [trial.outcome(subject, guard_input=True)]):
            return stopped
        output = trial.output(subject)
        result = replace(trial.tallied(result, subjects), note=describe_policy(subject.name, trial.task, output))
        if trial.is_valid(subject):
            return replace(result, verdict=Verdict.VALID)
        causes = [trial.cause(result, fault, Verdict.WRONG, subject.name, [output]) for fault in trial.faults(subject)]
        return beside_the_expected(result.with_causes(causes, Verdict.WRONG), trial, subject)


def beside_the_expected(result: Result, trial: Trial, subject: Subject) -> Result:
    """With the backend's first wrong block, if it has one, next to what it should have given."""
    task = trial.task_of(subject)
    blocks = [fault.blocks for fault in trial.faults(subject) if fault.blocks is not None]
    if not blocks:
        return result
    output = trial.output(subject)
    wrong = torch.cat(blocks)
    block = first_block(result, wrong)
    with unless_it_fails():
        expected = expected_of(subject, task, output, block)
        marked = element_faults(layers(task, output)[0].evidence()[block : block + 1])[0] > 0
        if marked.all() or not marked.any():
            marked = None
        return replace(
            result,
            stages=() if task.recipe.stochastic else compare_stages(task, output, expected, (subject.name, "expected")),
            excerpt=excerpt(task, {subject.name: output, "expected": expected}, block, marked),
            heat=heat(task, wrong),
        )
    return result
