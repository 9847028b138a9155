"""Which of a part's codes are not the nearest under its stored scales.

Marks are floats, 0 or 1, which torch makes and counts many times as fast as booleans.
"""

from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from .....backends.spec import Quantized
from .....backends.spec.formats import E2M1
from ....judge.evidence import Evidence
from ....judge.rules import interval_of, neighbours_of
from ...flaws import Flaw
from ...gguf.weight import GgufWeight
from ...weight import Slice
from ..match import Match

FLOAT32_STEPS = 2**-20
NARROW_STEPS = 2**-7
"""Two roundings to bf16, of a scale and of a quotient."""
LEAST_FP16 = 2**-24
_SIGNS = 8
_REFITTED = 2.25
"""By what factor a scale may change. It fits the one important value of a block, which may be half a step."""


class Nearness:
    """A code is off if it is not the nearest, and astray if it is not even one of the value's two neighbours."""

    def __init__(self, part: Slice, uncertainty: Tensor | None = None, allowance: float = NARROW_STEPS) -> None:
        """`uncertainty` is how far each input may lie from the producer's own."""
        self._part = part
        self._uncertainty = uncertainty
        self._allowance = allowance
        kind = part.weight.type if isinstance(part.weight, GgufWeight) else None
        self._lattice = kind and kind.lattice
        self._element = (kind and kind.element) or part.task.recipe.element
        self._is_even = part.task.recipe.scheme == "integer" and not (kind and kind.element)
        self._refits = bool(kind and kind.refits)

    @cached_property
    def off(self) -> Tensor:
        if self._lattice:
            return self._with_other_signs(self._lattice.free_signs)
        off = self._beyond(0.5) if self._is_even else self._outside(*interval_of(self._element, self._every_code))
        return self._without_refitted(off) if self._refits and self._allowance == NARROW_STEPS else off

    @cached_property
    def astray(self) -> Tensor:
        if self._lattice:
            return self.off
        astray = self._beyond(1) if self._is_even else self._outside(*neighbours_of(self._element, self._every_code))
        if self._element is E2M1 and not self._part.weight.is_of_llama_cpp:
            # AutoRound shifts a value by up to half a unit before it rounds, which is a whole step below 2.
            task = self._part.task
            astray *= task.grid.join(task.split(self._part.difference).abs() > self._units.abs())
        return astray.mul_(self.off) if self._refits else astray

    def _without_refitted(self, off: Tensor) -> Tensor:
        """Codes that were the nearest under a scale close to the stored one are in the order of their inputs."""
        blocks = self._part.task.split(off)
        marked = blocks.sum(dim=1).nonzero()[:, 0]
        x, decoded = (self._part.task.split(each)[marked] for each in (self._part.x, self._part.decoded))
        x, order = x.sort(dim=1)
        decoded = decoded.gather(1, order)
        slack = x.abs().amax(dim=1, keepdim=True) * NARROW_STEPS
        if self._uncertainty is not None:
            slack += 2 * self._part.task.split(self._uncertainty)[marked].amax(dim=1, keepdim=True)
        largest, place = decoded.cummax(dim=1)
        is_in_order = ((decoded == largest) | (x - x.gather(1, place) <= slack)).all(dim=1)
        factors = (decoded * x).sum(dim=1) / decoded.square().sum(dim=1)
        blocks[marked[is_in_order & (factors < _REFITTED) & (factors > 1 / _REFITTED)]] = 0
        return off

    def _with_other_signs(self, free: int) -> Tensor:
        """A lattice's magnitudes may be any, and its signs are stored as they are, or as fp16 has left them."""
        part = self._part
        differ = (part.decoded.sign() * part.x).lt_(-LEAST_FP16).view(-1, _SIGNS)
        return differ.mul_(differ.sum(dim=1, keepdim=True).gt_(free)).view_as(part.x)

    def _beyond(self, steps: float) -> Tensor:
        return self._part.task.grid.join(torch.gt(self._steps_away, steps, out=torch.empty_like(self._steps_away)))

    def _outside(self, low: Tensor, high: Tensor) -> Tensor:
        least, most = self._bounds
        below, above = (end.float().index_select(0, self._index).view_as(least) for end in (low, high))
        marks = torch.maximum(below.gt_(most), above.lt_(least))
        return self._part.task.grid.join(marks.mul_(self._units != 0))

    @cached_property
    def _steps_away(self) -> Tensor:
        """For integers. What lies beyond the end of their range is nearest to the code there."""
        least, most = self._bounds
        codes = self._evidence.codes.view(torch.int8).float()
        bottom, top = self._ends(codes)
        above, below = least.clamp_(max=top + 0.25).sub_(codes), codes.sub_(most.clamp_(min=bottom - 0.25))
        return torch.maximum(above, below, out=above).mul_(self._units != 0)

    def _ends(self, codes: Tensor) -> tuple[Tensor | float, Tensor | float]:
        """AWQ clips a block to a range whose two ends are ties. Both may round one way, which leaves a code unused."""
        part = self._part
        bottom, top = self._element.levels[0], self._element.levels[-1]
        if part.output.zero_points is None or part.weight.is_of_llama_cpp or self._allowance != NARROW_STEPS:
            return bottom, top
        least, most = self._bounds
        went_down = least.amin(dim=1, keepdim=True) <= bottom - 0.5
        went_up = most.amax(dim=1, keepdim=True) >= top + 0.5
        if part.offsets is not None:  # MLX then fits the scale to one end, with as many steps on either side of zero.
            went_down = (part.task.per_block(part.output.zero_points)[:, None] + 1).abs() < 0.25
        lowest, highest = codes.aminmax(dim=1, keepdim=True)
        return lowest.clamp_(max=bottom + 1).where(went_up, bottom), highest.clamp_(min=top - 1).where(went_down, top)

    @cached_property
    def _bounds(self) -> tuple[Tensor, Tensor]:
        """Between which each input lies, among the codes' values. One block per row."""
        part, units, zero_points = self._part, self._units, self._evidence.zero_points
        scaled = part.task.split(part.x) / units
        margin = scaled.abs()
        if zero_points is not None:
            zero_points = zero_points[:, None].float()
            scaled += zero_points
            # An offset is stored for the lowest code, and is rounded as that value is.
            margin += zero_points.abs() + (0 if part.offsets is None else 2 ** (self._element.bits - 1))
        is_tiny = part.weight.has_fp16_scales and self._allowance == NARROW_STEPS
        margin *= self._allowance + LEAST_FP16 / units.abs() if is_tiny else self._allowance
        if part.weight.is_of_llama_cpp and self._allowance == NARROW_STEPS:
            margin += LEAST_FP16 / 2 / units.abs()
        if self._uncertainty is not None:
            margin.addcdiv_(part.task.split(self._uncertainty), units.abs())
        return scaled - margin, scaled.add_(margin)

    @cached_property
    def _evidence(self) -> Evidence:
        return Evidence.of(self._part.task, _as_it_was_encoded(self._part))

    @cached_property
    def _units(self) -> Tensor:
        return self._evidence.units.float()

    @cached_property
    def _index(self) -> Tensor:
        return self._evidence.codes.flatten().int()

    @property
    def _every_code(self) -> Tensor:
        return torch.arange(256, device=self._part.x.device)


def codes_off(part: Slice, uncertainty: Tensor | None = None, allowance: float = NARROW_STEPS) -> Tensor:
    """As booleans."""
    return Nearness(part, uncertainty, allowance).off > 0


def is_nearest(part: Slice, allowance: float = NARROW_STEPS) -> bool:
    return not Nearness(part, allowance=allowance).off.sum()


def with_first_block(flaw: Flaw, match: Match) -> Flaw:
    """For a flaw of the whole weight: with an early block that is not nearest, and no count."""
    for part in (match.part(next(match.weight.runs(1))), match.sample):
        if (off := codes_off(part, match.uncertainty(part))).any():
            return replace(part.showing(flaw, part.task.split(off)), blocks=0)
    return flaw


def _as_it_was_encoded(part: Slice) -> Quantized:
    slack = part.weight.scale_slack(part.rows)
    if slack is None:
        return part.output
    stored, true = part.output.scales, part.expected.scales
    return replace(part.output, scales=torch.where((stored - true).abs() <= slack + 2**-20 * true, true, stored))
