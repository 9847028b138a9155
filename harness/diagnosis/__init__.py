"""Causes, shown by experiment. A cause is named only if undoing it makes the mismatch go away.

Diagnosis runs in the worker. It starts from what the judge has found, and changes no verdict.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ...backends.spec import Quantized, Task
from ...reports.model import Cause, Verdict
from ..subjects.raised import wait_for_the_gpu
from ..subjects.subject import Subject


@dataclass(frozen=True, eq=False)
class Attribution:
    """A cause, with the numbers of the blocks that it accounts for. None if it is not a matter of blocks."""

    id: str
    text: str
    blocks: Tensor | None = None
    span: int = 1
    """How many blocks each of `blocks` stands for: more than one in the scales of a nested codebook."""
    shows: dict[str, str] = field(default_factory=dict)
    """As in `Cause`. Under the key "" it is for the backend at fault."""
    undeclared: tuple[str, ...] = ()
    harm: float | None = None
    """For a cause whose harm the decoded values do not show."""
    fitted: str | None = None
    """The size that was found for it, if that may differ from one output to the next."""
    undone: Callable[[Tensor], Tensor] | None = None
    """For a cause that claims blocks without proof for each: the `Rule` that these still break without it, or 0."""

    def of(self, blocks: Tensor, undone: Callable[[Tensor], Tensor] | None = None) -> "Attribution":
        return replace(self, blocks=blocks, undone=undone or self.undone)

    def cause(self, verdict: Verdict, backend: str | None = None) -> Cause:
        shows = {name or str(backend): value for name, value in self.shows.items()}
        cause = Cause(self.id, verdict, self.text, backend, shows=shows, undeclared=self.undeclared)
        if self.blocks is None or not len(self.blocks):
            return cause
        return replace(cause, blocks=len(self.blocks), first_block=int(self.blocks[0]))


@dataclass(frozen=True, eq=False)
class Symptom:
    """A backend's output that is not nested, and the numbers of its wrong blocks that have no cause yet."""

    subject: Subject
    task: Task
    output: Quantized
    wrong: Tensor
    broken: Tensor
    """The `Rule` that each of the output's blocks breaks, or 0."""
    expected: str | None = None
    """A cause that the backend has shown on ordinary data, and which therefore needs less proof here."""


@contextmanager
def unless_it_fails() -> Iterator[None]:
    """An exception in diagnosis costs what it was about to find. The verdict stands, with the cause unexplained."""
    try:
        yield
    except Exception:
        wait_for_the_gpu()
        if os.environ.get("SAMEBITS_DEBUG"):
            raise


def without_blocks(blocks: Tensor, taken: Tensor) -> Tensor:
    return blocks[~among(blocks, taken)]


def among(blocks: Tensor, others: Tensor) -> Tensor:
    """`torch.isin` for block numbers, in linear time."""
    if not len(blocks) or not len(others):
        return torch.zeros_like(blocks, dtype=torch.bool)
    marked = torch.zeros(int(max(blocks.max(), others.max())) + 1, dtype=torch.bool, device=blocks.device)
    marked[others] = True
    return marked[blocks]


def unless_among(symptom: Symptom, mended: Tensor) -> Callable[[Tensor], Tensor]:
    """An attribution's `undone`, where it is known which blocks come right."""
    return lambda blocks: symptom.broken[blocks] * ~among(blocks, mended)
