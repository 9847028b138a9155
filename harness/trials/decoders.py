"""Dequantization: the same codes and scales go through each backend's decoder."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ...backends import reference
from ...backends.protocol import Quantized, Task
from ...backends.spec.formats import E8M0, FLOAT32_MAX, raw_bits
from ...cases.encoded import every_code
from ...reports.model import Cause, Result, Stage, Verdict
from ..diagnosis import Attribution
from ..judge import Evidence
from ..judge.decoding import misdecoded
from ..mismatch.excerpt import decoded_excerpt, heat
from ..mismatch.stages import position
from ..subjects.calls import Outcome
from ..subjects.subject import Subject
from .trial import Trial, unfinished


class DecoderTrial:
    def __init__(self, trial: Trial) -> None:
        self._trial, self.task = trial, trial.task
        synthetic = trial.case.startswith("every-code/")
        self.operand: Quantized = every_code(self.task) if synthetic else reference.quantize(self.task, {})
        self._evidence = Evidence.of(self.task, self.operand)
        self._outcomes: dict[str, Outcome] = {}

    def run(self, subjects: Sequence[Subject]) -> Result:
        """Judges one decoder, or compares two."""
        grid, result = self.task.grid, replace(self._trial.blank(subjects), operation="dequantize")
        for subject in subjects:
            if not subject.excluded and subject.name not in self._outcomes:
                self._outcomes[subject.name] = subject.dequantize(self.task, self.operand)
        if stopped := unfinished(result, ((s, s.excluded or self._outcomes[s.name]) for s in subjects)):
            return stopped
        values = {s.name: decoded for s in subjects if (decoded := self._outcomes[s.name].values) is not None}
        blocks = [grid.split(decoded) for decoded in values.values()]
        marked = torch.zeros_like(blocks[0], dtype=torch.bool)
        if len(blocks) == 2:
            marked = (raw_bits(blocks[0]) != raw_bits(blocks[1])) & ~(blocks[0].isnan() & blocks[1].isnan())
            result = replace(result, stages=(self._stage(marked),))
            if not result.stages[0].differing:
                return replace(result, verdict=Verdict.IDENTICAL)

        causes: list[Cause] = []
        undecided = marked.any(dim=1)
        for name, decoded in zip(values, blocks, strict=True):
            wrong = misdecoded(self._evidence, decoded) & grid.split(torch.ones_like(self.task.x, dtype=torch.bool))
            causes += [fault.cause(Verdict.WRONG, name) for fault in self._blame(wrong, decoded)]
            undecided &= ~wrong.any(dim=1)
            marked = marked | wrong
        if undecided.any():
            equal = (blocks[0] == blocks[1])[marked & undecided[:, None]].all()
            text = "the decoders round their products differently; each is within float32 error of the exact value"
            found = Attribution(
                "decode-order",
                "the decoders give zeros of different signs" if equal else text,
                undecided.nonzero()[:, 0],
            )
            causes.append(found.cause(Verdict.EQUIVALENT if equal else Verdict.DIALECT))
        result = result.with_causes(causes, Verdict.VALID)
        if not causes:
            return result
        block = result.causes[0].first_block or 0
        shown = decoded_excerpt(self.task, self.operand, values, block, marked[block])
        return replace(result, excerpt=shown, heat=heat(self.task, marked.any(dim=1).nonzero()[:, 0]))

    def _stage(self, differs: Tensor) -> Stage:
        count = int(differs.count_nonzero())
        first = f"first in {position(self.task, int(differs.any(dim=1).nonzero()[0]))}" if count else ""
        return Stage("values", self.task.x.numel(), count, detail=first)

    def _blame(self, wrong: Tensor, decoded: Tensor) -> list[Attribution]:
        """Each suspect is a decoder with one defect. It is named for the blocks where it gives the very same values."""
        left = wrong.any(dim=1)
        if not left.any():
            return []
        evidence, suspects = self._evidence[left], []
        numbers, given, wrong = left.nonzero()[:, 0], decoded[left], wrong[left]
        codes, exact = self.task.recipe.element.decode(evidence.codes), evidence.decoded()
        if self.task.recipe.scale_format is E8M0:
            shifted = codes * (evidence.scales.int() << 23).view(torch.float32)[:, None]
            suspects.append(
                ("decode-e8m0", "scale byte 0 is read as 0.0 and byte 255 as Inf, not 2^-127 and NaN", shifted)
            )
        if self.task.recipe.scheme == "nvfp4":
            early = torch.where(exact.abs() * self.task.recipe.numerator > FLOAT32_MAX, exact * torch.inf, exact)
            suspects.append(
                ("decode-overflow", "amax is multiplied in before the division, and overflows", early.float())
            )
        for dtype, name in ((torch.bfloat16, "bf16"), (torch.float16, "fp16")):
            suspects.append(("decode-narrowed", f"values pass through {name}", exact.float().to(dtype).float()))
        found, unclaimed = [], torch.ones_like(numbers, dtype=torch.bool)
        for cause, text, values in suspects:
            claimed = unclaimed & ((values == given) | (values.isnan() & given.isnan()) | ~wrong).all(dim=1)
            unclaimed &= ~claimed
            found.append(Attribution(cause, text, numbers[claimed]))
        text = "a decoded value must be its code times its scale; the cause is unexplained"
        found.append(Attribution("unexplained-decode", text, numbers[unclaimed]))
        return [fault for fault in found if fault.blocks is not None and len(fault.blocks)]


def round_trip(trial: Trial, subject: Subject, share: float, distance: float) -> Result:
    """A backend's own output through its own decoder: no NaN, and `share` of the elements within `distance`."""
    task: Task = trial.task
    result, outcome = replace(trial.blank([subject]), operation="round-trip"), trial.outcome(subject)
    if outcome.outputs:
        outcome = subject.dequantize(task, outcome.outputs[0])
    if outcome.values is None:
        return unfinished(result, [(subject, outcome)]) or result
    near = float(((outcome.values - task.values).abs() <= distance).double().mean())
    if near >= share and not outcome.values.isnan().any():
        return replace(result, verdict=Verdict.VALID)
    text = f"its round trip must hold no NaN and bring {share:.1%} of the elements within {distance:g}; {near:.2%} are"
    return result.with_causes([Cause("round-trip", Verdict.WRONG, text, subject.name)], Verdict.VALID)
