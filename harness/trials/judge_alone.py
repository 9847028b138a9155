"""One backend's output must be valid."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...reports.model import Result, Verdict
from ..diagnosis.policy import describe_policy
from ..diagnosis.profile import expected_of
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
        if stopped := unfinished(result, [trial.outcome(subject)]):
            return stopped
        verdict = Verdict.VALID if trial.is_valid(subject) else Verdict.WRONG
        faults = trial.faults(subject)
        result = replace(
            result,
            verdict=verdict,
            causes=tuple(fault.cause(verdict, subject.name) for fault in faults),
            note=describe_policy(subject.name, trial.task, trial.output(subject)),
        )
        blocks = [fault.blocks for fault in faults if fault.blocks is not None]
        return _beside_the_expected(result, trial, subject, torch.cat(blocks).unique()) if blocks else result


def _beside_the_expected(result: Result, trial: Trial, subject: Subject, wrong: Tensor) -> Result:
    task = trial.task
    output = trial.output(subject)
    expected = expected_of(subject, task)
    block = first_block(result, wrong)
    marked = element_faults(layers(task, output)[0].evidence()[block : block + 1])[0] > 0
    return replace(
        result,
        stages=compare_stages(task, output, expected, (subject.name, "expected")),
        excerpt=excerpt(task, {subject.name: output, "expected": expected}, block, None if marked.all() else marked),
        heat=heat(task, wrong),
    )
