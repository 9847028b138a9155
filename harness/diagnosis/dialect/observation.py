"""What a backend was seen to do, and how nearly the reference in some dialect does the same."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ....backends.reference import nvfp4_tensor, quantize_blocks, stored_dtype
from ....backends.reference.arithmetic import NeedsGpu
from ....backends.reference.dialects import settle
from ....backends.reference.knobs import Dialect
from ....backends.spec import Quantized, Task
from ....backends.spec.formats import raw_bits
from ....backends.spec.intermediate import transformed
from ....backends.spec.tensors import HoldsTensors
from ...judge.allowances import COUNTED, ROUNDING
from ...judge.evidence import Evidence, implied_amax
from ...judge.schemes import rules_for
from ...judge.values import explains

_MOST_UNCERTAINTY = 2.0**-6
"""Of a block's amax. More than this comes only from underflow."""

_likely_values: "WeakKeyDictionary[Task, Tensor]" = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class Observation(HoldsTensors):
    evidence: Evidence
    inside: Tensor
    """Which positions hold elements, not filling or idle rows."""
    likely: Tensor | None = None
    """After a transform: its correctly rounded result, which the kernel's own is nearer to than any fitted one."""

    @staticmethod
    def of(task: Task, quantized: Quantized, blocks: Tensor | None = None) -> "Observation":
        """The numbered blocks, or all that show how the backend quantizes."""
        evidence = Evidence.of(task, quantized)
        blocks = telling_blocks(evidence) if blocks is None else blocks
        grid = task.grid
        if task.live_rows is not None and grid.block_rows > 1:
            inside = grid.split(task.live_rows[:, None].expand(grid.rows, grid.columns))[blocks]
        elif grid.ragged:
            inside = grid.inside(blocks)
        else:
            inside = torch.ones((1, 1), dtype=torch.bool, device=blocks.device).expand(len(blocks), grid.size)
        return Observation(evidence[blocks], inside, _likely(task)[blocks] if task.intermediate else None)

    def __getitem__(self, rows: Tensor) -> "Observation":
        return self.map(lambda tensor: tensor[rows])

    def __len__(self) -> int:
        return len(self.evidence)

    @property
    def dtype(self) -> torch.dtype:
        return self.evidence.blocks.dtype

    @property
    def is_uncertain(self) -> Tensor:
        uncertainty = self.evidence.blocks.uncertainty
        return torch.zeros_like(self.inside[:, 0]) if uncertainty is None else (uncertainty > 0).any(dim=1)

    def redone(self, dialect: Dialect) -> "Observation":
        """The same blocks, quantized by the reference."""
        recipe = self.evidence.recipe
        blocks = self.evidence.blocks if self.likely is None else replace(self.evidence.blocks, x=self.likely)
        if recipe.stochastic:  # Each element is sent the way that the backend sent it.
            inwards = self.evidence.code_values.abs() < (blocks.x / self.evidence.units).abs() * (1 + ROUNDING.limit)
            blocks = replace(blocks, noise=torch.where(inwards, 0, 1 - 2.0**-24))
        codes, scales, zero_points = quantize_blocks(blocks, recipe, dialect)
        if not recipe.has_zero_points:
            codes = torch.where(self.inside, codes, recipe.element.zero_code)
        stored = nvfp4_tensor.stored(blocks.amax[:, 0], self.dtype, recipe, settle(recipe, dialect))
        implied = implied_amax(recipe, **stored)
        narrow = stored_dtype(recipe, dialect)
        scale_dtype = self.evidence.scale_dtype if narrow == torch.float32 else narrow
        evidence = Evidence(recipe, blocks, codes, scales, zero_points, implied, None, scale_dtype)
        return Observation(evidence, self.inside, self.likely)

    def differences(self, other: "Observation") -> tuple[Tensor, Tensor]:
        """Which scales differ, and which codes. A NaN's sign and payload depend on the platform and don't count."""
        ours = self.evidence
        theirs = other.evidence
        if ours.values is not None or theirs.values is not None:
            return self._differences_in_values(other)
        scales = _differing_scales(ours, theirs)
        codes = ours.codes != theirs.codes
        element = ours.recipe.element
        is_uncertain = ours.blocks.uncertainty is not None
        if is_uncertain or ours.recipe.stochastic:
            codes &= ~_is_too_close_to_call(ours, theirs)
        if is_uncertain and (ours.recipe.scale_format or ours.recipe.pow2) and scales.any():
            either = scales & _may_have_either_scale(ours, theirs)
            scales, codes = scales & ~either, codes & ~either[:, None]
        if element.nan_codes:
            codes &= ~(element.is_nan(ours.codes) & element.is_nan(theirs.codes))
        return scales, codes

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


def telling_blocks(evidence: Evidence) -> Tensor:
    """Those that are live, share no scale with NaN or Inf, and whose values a transform does not leave wide open."""
    telling = evidence.finite
    if evidence.blocks.uncertainty is not None:
        most = evidence.blocks.x.abs().amax(dim=1) * _MOST_UNCERTAINTY / 2
        telling = telling & (evidence.blocks.uncertainty.amax(dim=1) <= most)
    return telling.nonzero()[:, 0]


def _likely(task: Task) -> Tensor:
    assert task.intermediate
    if task not in _likely_values:
        _likely_values[task] = task.split(transformed(task, task.intermediate.placement))
    return _likely_values[task]


def _differing_scales(ours: Evidence, theirs: Evidence) -> Tensor:
    scale_format = ours.recipe.scale_format
    is_nan = scale_format.is_nan if scale_format else torch.isnan
    differs = (raw_bits(ours.scales) != raw_bits(theirs.scales)) & ~(is_nan(ours.scales) & is_nan(theirs.scales))
    if ours.blocks.uncertainty is not None and not scale_format:  # The kernel's own amax is not known.
        leeway = ours.scales * _uncertainty_of_the_scale(ours)[:, 0]
        differs &= ~((ours.scales - theirs.scales).abs() <= leeway)
    if ours.zero_points is not None:
        differs |= ours.zero_points != theirs.zero_points
    # Rounding to another dtype than the input's is a dialect only for scales that come back in it.
    only_one_is_bf16 = (ours.scale_dtype == torch.bfloat16) != (theirs.scale_dtype == torch.bfloat16)
    return differs | (only_one_is_bf16 and ours.blocks.dtype != torch.bfloat16)


def _uncertainty_of_the_scale(evidence: Evidence) -> Tensor:
    """The share by which a transform leaves each block's amax open."""
    assert evidence.blocks.uncertainty is not None
    share = (evidence.blocks.uncertainty.amax(dim=1, keepdim=True) / evidence.block_amax).nan_to_num(0)
    is_open = evidence.has_an_uncertain_amax[:, None] | evidence.recipe.per_tensor | evidence.recipe.has_zero_points
    return (share.clamp(max=_MOST_UNCERTAINTY) + ROUNDING.limit) * is_open


def _may_have_either_scale(ours: Evidence, theirs: Evidence) -> Tensor:
    """Where a block's amax is so near to where the scale changes that each side has the right one for its own."""
    rules = rules_for(ours.recipe)
    strict = [replace(side, withheld=frozenset(COUNTED)) for side in (ours, theirs)]
    ours_is_right, theirs_is_right = (rules.scale_is_valid(side, side.block_amax)[:, 0] for side in strict)
    return ours_is_right & theirs_is_right & ours.has_an_uncertain_amax & (not ours.recipe.four_over_six)


def _is_too_close_to_call(ours: Evidence, theirs: Evidence) -> Tensor:
    """Where what is not known of a scaled value decides between two codes."""
    one, other = ours.code_values, theirs.code_values
    size = ours.scaled.abs()
    margin = size * (ROUNDING.limit if ours.recipe.stochastic else 0)
    if ours.blocks.uncertainty is not None:
        margin = margin + ours.blocks.uncertainty.minimum(ours.block_amax * _MOST_UNCERTAINTY) / ours.units
        if not ours.recipe.scales_are_powers_of_two:
            margin = margin + size * _uncertainty_of_the_scale(ours)
    if ours.recipe.stochastic:  # Noise may decide a zero's sign. Beside a level, a last bit decides the neighbours.
        beside_a_level = (one - ours.scaled).abs().minimum((other - ours.scaled).abs()) < margin
        return torch.where(one == other, one == 0, beside_a_level)
    return ((one + other) / 2 - ours.scaled).abs() < margin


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
