"""Causes, shown by experiment. A cause is named only if undoing it makes the mismatch go away."""

from dataclasses import dataclass

from torch import Tensor

from ...reports.model import Cause, Verdict


@dataclass(frozen=True, eq=False)
class Attribution:
    """A cause, with the numbers of the blocks that it accounts for. None if it is not a matter of blocks."""

    id: str
    text: str
    blocks: Tensor | None = None
    span: int = 1
    """How many blocks each of `blocks` stands for: more than one in the statistics of a nested codebook."""

    def cause(self, verdict: Verdict, backend: str | None = None) -> Cause:
        if self.blocks is None or not len(self.blocks):
            return Cause(self.id, verdict, self.text, backend)
        return Cause(self.id, verdict, self.text, backend, len(self.blocks), int(self.blocks[0]))
