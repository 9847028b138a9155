"""The same codes and scales go through one decoder, which is judged, or through two, which are compared."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...backends.spec import Task
from ...backends.spec.formats import raw_bits
from ...reports.model import Cause, Result, Stage, Verdict
from ..diagnosis import Attribution
from ..diagnosis.faults.decoding import blame_decoder
from ..diagnosis.impact import measured_decoding
from ..judge.decoding import misdecoded
from ..judge.evidence import Evidence
from ..mismatch.excerpt import decoded_excerpt, heat
from ..mismatch.stages import position
from ..subjects.subject import Subject
from .jobs import Check
from .trial import Trial, unfinished


@dataclass(frozen=True)
class Decode(Check):
    judges_equal_bits: bool = False

    operation = "dequantize"
    shrinks = False

    def run(self, trial: Trial, subjects: Sequence[Subject]) -> Result:
        task = trial.task
        result = self.blank(trial, subjects)
        if stopped := unfinished(result, [trial.decoded(subject) for subject in subjects]):
            return stopped
        result = trial.tallied(result)
        values = {s.name: decoded for s in subjects if (decoded := trial.decoded(s).values) is not None}
        if task.live_rows is not None:
            values = {name: each.where(task.live_rows.view(*each.shape[:-1], 1), 0) for name, each in values.items()}
        blocks = [task.grid.split(decoded) for decoded in values.values()]
        differs = (raw_bits(blocks[0]) != raw_bits(blocks[-1])) & ~(blocks[0].isnan() & blocks[-1].isnan())
        if len(subjects) == 2:
            result = replace(result, stages=(_stage(task, differs),))
            if not result.stages[0].differing and not self.judges_equal_bits:
                return replace(result, verdict=Verdict.IDENTICAL)

        evidence = Evidence.of(task, trial.encoded)
        inside = task.grid.split(torch.ones_like(task.x, dtype=torch.bool))
        causes: list[Cause] = []
        wrong = torch.zeros_like(differs)
        for subject, decoded in zip(subjects, blocks, strict=True):
            own = misdecoded(evidence, decoded) & inside
            for fault in blame_decoder(subject, task, trial.encoded, decoded, own):
                cause = measured_decoding(fault, Verdict.WRONG, subject.name, task, evidence, decoded, result.reach)
                causes.append(cause)
            wrong |= own
        undecided = differs & ~wrong.any(dim=1, keepdim=True)
        if undecided.any():
            found, verdict = _valid_difference(blocks[0], blocks[-1], undecided)
            cause = measured_decoding(found, verdict, None, task, evidence, blocks[0], result.reach)
            causes.append(replace(cause, harm=0.0))
        result = result.with_causes(causes, Verdict.IDENTICAL if len(subjects) == 2 else Verdict.VALID)
        if not causes:
            return result

        marked = differs | wrong
        block = result.causes[0].first_block or 0
        shown = decoded_excerpt(task, trial.encoded, values, block, marked[block])
        return replace(result, excerpt=shown, heat=heat(task, marked.any(dim=1).nonzero()[:, 0]))


def _stage(task: Task, differs: Tensor) -> Stage:
    count = int(differs.count_nonzero())
    first = f"first in {position(task, int(differs.any(dim=1).nonzero()[0]))}" if count else ""
    return Stage("values", task.x.numel(), count, detail=first)


def _valid_difference(ours: Tensor, theirs: Tensor, differs: Tensor) -> tuple[Attribution, Verdict]:
    blocks = differs.any(dim=1).nonzero()[:, 0]
    if (ours == theirs)[differs].all():
        return Attribution("decode-order", "the decoders give zeros of different signs", blocks), Verdict.EQUIVALENT
    text = "the decoders round their products differently; each is within float32 error of the exact value"
    return Attribution("decode-order", text, blocks), Verdict.DIALECT
