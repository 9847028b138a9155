"""What a backend was seen to do, and how nearly the reference in some dialect does the same."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...backends.reference import nvfp4_tensor, quantize_blocks, stored_dtype
from ...backends.reference.arithmetic import NeedsGpu
from ...backends.reference.dialects import settle
from ...backends.reference.knobs import Dialect
from ...backends.spec.formats import raw_bits
from ...backends.spec.quantized import Quantized
from ...backends.spec.task import Task
from ...backends.spec.tensors import HoldsTensors
from ..judge.allowances import ROUNDING
from ..judge.evidence import Evidence, implied_amax
from ..judge.values import explains


@dataclass(frozen=True, eq=False)
class Observation(HoldsTensors):
    evidence: Evidence
    inside: Tensor
    """Which positions hold elements, not filling or idle rows."""

    @staticmethod
    def of(task: Task, quantized: Quantized, blocks: Tensor | None = None) -> "Observation":
        """The numbered blocks, or all that are live and share no scale with NaN or Inf."""
        evidence = Evidence.of(task, quantized)
        blocks = evidence.finite.nonzero()[:, 0] if blocks is None else blocks
        grid = task.grid
        if task.live_rows is not None and grid.block_rows > 1:
            inside = grid.split(task.live_rows[:, None].expand(grid.rows, grid.columns))[blocks]
        elif grid.ragged:
            inside = grid.inside(blocks)
        else:
            inside = torch.ones((1, 1), dtype=torch.bool, device=blocks.device).expand(len(blocks), grid.size)
        return Observation(evidence[blocks], inside)

    def __getitem__(self, rows: Tensor) -> "Observation":
        return Observation(self.evidence[rows], self.inside[rows])

    def __len__(self) -> int:
        return len(self.evidence)

    @property
    def dtype(self) -> torch.dtype:
        return self.evidence.blocks.dtype

    def redone(self, dialect: Dialect) -> "Observation":
        """The same blocks, quantized by the reference."""
        recipe = self.evidence.recipe
        blocks = self.evidence.blocks
        if recipe.stochastic:  # Each element is sent the way that the backend sent it.
            inwards = self.evidence.code_values.abs() < self.evidence.scaled.abs() * (1 + ROUNDING.limit)
            blocks = replace(blocks, noise=torch.where(inwards, 0, 1 - 2.0**-24))
        codes, scales, zero_points = quantize_blocks(blocks, recipe, dialect)
        if not recipe.has_zero_points:
            codes = torch.where(self.inside, codes, recipe.element.zero_code)
        stored = nvfp4_tensor.stored(blocks.amax[:, 0], self.dtype, recipe, settle(recipe, dialect))
        implied = implied_amax(recipe, **stored)
        narrow = stored_dtype(recipe, dialect)
        scale_dtype = self.evidence.scale_dtype if narrow == torch.float32 else narrow
        evidence = Evidence(recipe, blocks, codes, scales, zero_points, implied, None, scale_dtype)
        return Observation(evidence, self.inside)

    def differences(self, other: "Observation") -> tuple[Tensor, Tensor]:
        """Which scales differ, and which codes. A NaN's sign and payload depend on the platform and don't count."""
        ours = self.evidence
        theirs = other.evidence
        if ours.values is not None or theirs.values is not None:
            return self._differences_in_values(other)
        scale_format = ours.recipe.scale_format
        is_nan = scale_format.is_nan if scale_format else torch.isnan
        scales = (raw_bits(ours.scales) != raw_bits(theirs.scales)) & ~(is_nan(ours.scales) & is_nan(theirs.scales))
        if ours.blocks.doubt is not None and not ours.recipe.scale_format:  # The kernel's own amax is not known.
            close = torch.isclose(ours.scales, theirs.scales, rtol=ROUNDING.limit, atol=0)
            scales &= ~(close & (ours.has_doubt_in_its_amax | ours.recipe.per_tensor))
        if ours.zero_points is not None:
            scales |= ours.zero_points != theirs.zero_points
        # Rounding to another dtype than the input's is a dialect only for scales that come back in it.
        if (ours.scale_dtype == torch.bfloat16) != (theirs.scale_dtype == torch.bfloat16):
            scales |= self.dtype != torch.bfloat16
        codes = ours.codes != theirs.codes
        element = ours.recipe.element
        if ours.blocks.doubt is not None or ours.recipe.stochastic:
            codes &= ~self._is_too_close_to_call(theirs)
        if element.nan_codes:
            codes &= ~(element.is_nan(ours.codes) & element.is_nan(theirs.codes))
        return scales, codes

    def _is_too_close_to_call(self, theirs: Evidence) -> Tensor:
        """Where the last bit of a scaled value decides between two codes, and that bit is not known."""
        ours = self.evidence
        one, other = ours.code_values, theirs.code_values
        if ours.recipe.stochastic:
            return (one != other) & ((one - ours.scaled).abs().minimum((other - ours.scaled).abs()) <= _margin(ours))
        assert ours.blocks.doubt is not None
        unsure = (ours.blocks.doubt > 0) | ours.has_doubt_in_its_amax[:, None]
        return unsure & (one != other) & (((one + other) / 2 - ours.scaled).abs() <= _margin(ours))

    def _differences_in_values(self, other: "Observation") -> tuple[Tensor, Tensor]:
        """A fake quantizer's scales are not its own, so only its values tell."""
        fake, real = (self, other) if self.evidence.values is not None else (other, self)
        values = fake.evidence.values
        assert values is not None
        same = explains(real.evidence, values) | (values.isnan() & real.evidence.decoded.isnan())
        return torch.zeros_like(same[:, 0]), ~same & self.inside

    def agrees(self, other: "Observation") -> Tensor:
        scales, codes = self.differences(other)
        return ~(scales | codes.any(dim=1))

    def follows(self, dialect: Dialect) -> Tensor:
        """Which blocks the reference reproduces in this dialect."""
        try:
            return self.agrees(self.redone(dialect))
        except NeedsGpu:
            return torch.zeros(len(self), dtype=torch.bool, device=self.inside.device)


def _margin(evidence: Evidence) -> Tensor:
    return evidence.scaled.abs() * 2 * ROUNDING.limit


def merged(observations: Iterable[Observation]) -> list[Observation]:
    """One observation for each input dtype and size of block."""
    groups: dict[object, list[Observation]] = defaultdict(list)
    for observation in observations:
        if len(observation):
            kinds = tuple((tensor.dtype, tensor.shape[1:]) for tensor in observation.tensors())
            groups[kinds, observation.dtype, observation.evidence.scale_dtype].append(observation)
    return [_joined(group) for group in groups.values()]


def _joined(group: list[Observation]) -> Observation:
    joined = (torch.cat(parts) for parts in zip(*(member.tensors() for member in group), strict=True))
    return group[0].map(lambda _: next(joined))
