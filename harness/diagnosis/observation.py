"""What a backend was seen to do, and how nearly the reference in some dialect does the same."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...backends.reference import quantize_blocks
from ...backends.reference.arithmetic import NeedsGpu
from ...backends.reference.knobs import Dialect
from ...backends.spec.formats import raw_bits
from ...backends.spec.grid import Blocks
from ...backends.spec.quantized import Quantized
from ...backends.spec.task import Task
from ..judge.evidence import Evidence


@dataclass(frozen=True, eq=False)
class Observation:
    evidence: Evidence
    inside: Tensor
    """Which positions hold elements, not filling."""

    @staticmethod
    def of(task: Task, quantized: Quantized, blocks: Tensor | None = None) -> "Observation":
        """The numbered blocks, or all that share no scale with NaN or Inf."""
        evidence = Evidence.of(task, quantized)
        blocks = evidence.finite.nonzero()[:, 0] if blocks is None else blocks
        whole = torch.ones((1, 1), dtype=torch.bool, device=blocks.device).expand(len(blocks), task.grid.size)
        return Observation(evidence[blocks], task.grid.inside(blocks) if task.grid.ragged else whole)

    def __getitem__(self, rows: Tensor) -> "Observation":
        return Observation(self.evidence[rows], self.inside[rows])

    def __len__(self) -> int:
        return len(self.evidence)

    @property
    def dtype(self) -> torch.dtype:
        return self.evidence.blocks.x.dtype

    @property
    def parts(self) -> tuple[Tensor, ...]:
        blocks = self.evidence.blocks
        return blocks.x, blocks.amax, blocks.short, self.evidence.codes, self.evidence.scales, self.inside

    def with_parts(self, parts: Iterable[Tensor]) -> "Observation":
        x, amax, short, codes, scales, inside = parts
        return Observation(Evidence(self.evidence.recipe, Blocks(x, amax, short), codes, scales), inside)

    def to(self, device: torch.device | str) -> "Observation":
        return self.with_parts(part.to(device) for part in self.parts)

    def redone(self, dialect: Dialect) -> "Observation":
        """The same blocks, quantized by the reference."""
        codes, scales = quantize_blocks(self.evidence.blocks, self.evidence.recipe, dialect)
        codes = torch.where(self.inside, codes, self.evidence.recipe.element.zero_code)
        return replace(self, evidence=replace(self.evidence, codes=codes, scales=scales))

    def differences(self, other: "Observation") -> tuple[Tensor, Tensor]:
        """Which scales differ, and which codes. A NaN's sign and payload depend on the platform and don't count."""
        ours = self.evidence
        theirs = other.evidence
        scale_format = ours.recipe.scale_format
        is_nan = scale_format.is_nan if scale_format else torch.isnan
        scales = (raw_bits(ours.scales) != raw_bits(theirs.scales)) & ~(is_nan(ours.scales) & is_nan(theirs.scales))
        codes = ours.codes != theirs.codes
        element = ours.recipe.element
        if element.nan_codes:
            codes &= ~(element.is_nan(ours.codes) & element.is_nan(theirs.codes))
        return scales, codes

    def agrees(self, other: "Observation") -> Tensor:
        scales, codes = self.differences(other)
        return ~(scales | codes.any(dim=1))

    def follows(self, dialect: Dialect) -> Tensor:
        """Which blocks the reference reproduces in this dialect."""
        try:
            return self.agrees(self.redone(dialect))
        except NeedsGpu:
            return torch.zeros(len(self), dtype=torch.bool, device=self.inside.device)


def merged(observations: Iterable[Observation]) -> list[Observation]:
    """One observation per input dtype."""
    groups: dict[torch.dtype, list[Observation]] = defaultdict(list)
    for observation in observations:
        if len(observation):
            groups[observation.dtype].append(observation)
    return [
        group[0].with_parts(map(torch.cat, zip(*(member.parts for member in group), strict=True)))
        for group in groups.values()
    ]
