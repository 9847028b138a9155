"""Causes, shown by experiment. A cause is named only if undoing it makes the mismatch go away.

Diagnosis runs in the worker. It starts from what the judge has found, and changes no verdict.
"""

from dataclasses import dataclass, replace

from torch import Tensor

from ...backends.spec.quantized import Quantized
from ...backends.spec.task import Task
from ...reports.model import Cause, Verdict
from ..subjects.subject import Subject


@dataclass(frozen=True, eq=False)
class Attribution:
    """A cause, with the numbers of the blocks that it accounts for. None if it is not a matter of blocks."""

    id: str
    text: str
    blocks: Tensor | None = None
    span: int = 1
    """How many blocks each of `blocks` stands for: more than one in the scales of a nested codebook."""

    def of(self, blocks: Tensor) -> "Attribution":
        return replace(self, blocks=blocks)

    def cause(self, verdict: Verdict, backend: str | None = None) -> Cause:
        if self.blocks is None or not len(self.blocks):
            return Cause(self.id, verdict, self.text, backend)
        return Cause(self.id, verdict, self.text, backend, len(self.blocks), int(self.blocks[0]))


@dataclass(frozen=True, eq=False)
class Symptom:
    """A backend's output that is not nested, and the numbers of its wrong blocks that have no cause yet."""

    subject: Subject
    task: Task
    output: Quantized
    wrong: Tensor
