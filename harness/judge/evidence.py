"""What the judge looks at."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from ...backends.spec import Quantized, Recipe, Task
from ...backends.spec.grid import Blocks, chunks
from ...backends.spec.tensors import HoldsTensors
from .allowances import Allowance, least_held


@dataclass(frozen=True, eq=False)
class Evidence(HoldsTensors):
    """Blocks, with the codes and scales that a backend gave them. Its properties are float64, one block per row."""

    recipe: Recipe
    blocks: Blocks
    codes: Tensor
    """As bytes."""
    scales: Tensor
    """As stored, one for each block."""
    zero_points: Tensor | None = None
    implied_amax: Tensor | None = None
    """Where the output stores its tensor scale: the amax that this stands for, in float64, for each block."""
    values: Tensor | None = None
    """What a fake quantizer returned. The codes and scales are then only a proposal that must explain it."""
    scale_dtype: torch.dtype = torch.float32
    """That in which float scales came back."""
    inverse: bool = False
    """Whether they came back as multipliers that encode."""
    withheld: frozenset[Allowance] = frozenset()
    """Allowances that are not made, to find out what rests on them."""

    @staticmethod
    def of(task: Task, quantized: Quantized) -> "Evidence":
        recipe = task.recipe
        implied = implied_amax(recipe, quantized.tensor_scale, quantized.global_scale)
        return Evidence(
            recipe,
            _blocks_under(task, quantized),
            task.split(quantized.codes.view(torch.uint8), recipe.element.zero_code),
            task.per_block(quantized.scales),
            None if quantized.zero_points is None else task.per_block(quantized.zero_points),
            None if implied is None else task.spread(implied),
            None if quantized.values is None else task.split(quantized.values),
            torch.float32 if quantized.narrow_scales is None else quantized.narrow_scales.dtype,
            quantized.inverse_scales is not None,
        )

    def __getitem__(self, rows: slice | Tensor) -> "Evidence":
        return self.map(lambda tensor: tensor[rows])

    def __len__(self) -> int:
        return len(self.codes)

    def chunks(self) -> list[slice]:
        return chunks(len(self), self.codes.shape[1] * 2, self.codes.device)

    def allows(self, allowance: Allowance, where: Tensor) -> Tensor:
        self.openings.append((allowance, where))
        return torch.zeros_like(where) if allowance in self.withheld else where

    def leeway(self, allowance: Allowance) -> float:
        return 0.0 if allowance in self.withheld else allowance.limit

    @property
    def finite(self) -> Tensor:
        """Which blocks are live, and share no scale with a NaN or an Inf."""
        finite = self.blocks.amax[:, 0].isfinite() & self.blocks.finite
        return finite if self.blocks.live is None else finite & self.blocks.live[:, 0]

    @cached_property
    def openings(self) -> list[tuple[Allowance, Tensor]]:
        """Where each allowance that was asked for could apply, whether or not it was made."""
        return []

    @cached_property
    def inputs(self) -> Tensor:
        return self.blocks.x.double()

    @cached_property
    def tensor_amax(self) -> Tensor:
        """Where there are two levels, it is the amax that the tensor's scale stands for, whatever that came from."""
        if self.implied_amax is not None:
            return self.implied_amax[:, None]
        if self.blocks.tensor_scale is not None:
            return self.blocks.tensor_scale.double() * self.recipe.numerator
        return self.blocks.amax.double()

    @cached_property
    def block_amax(self) -> Tensor:
        """The amax from which each block's scale comes."""
        if self.recipe.blocking.one_scale and self.recipe.has_amax:
            return self.tensor_amax
        return self.inputs.abs().amax(dim=1, keepdim=True)

    @cached_property
    def is_held(self) -> Tensor:
        """Which blocks are large enough for a model to hold."""
        return self.block_amax >= least_held(self.blocks.dtype)

    @cached_property
    def has_an_uncertain_amax(self) -> Tensor:
        """Which blocks have a largest magnitude that a transform leaves open."""
        if self.blocks.uncertainty is None:
            return torch.zeros_like(self.blocks.short[:, 0])
        size = self.blocks.x.abs()
        may_be_the_largest = size + self.blocks.uncertainty >= size.amax(dim=1, keepdim=True)
        return ((self.blocks.uncertainty > 0) & may_be_the_largest).any(dim=1)

    @cached_property
    def extremes(self) -> tuple[Tensor, Tensor]:
        """The least and the greatest value under each block's scale."""
        if self.blocks.least is not None and self.blocks.greatest is not None:
            return self.blocks.least.double(), self.blocks.greatest.double()
        least, greatest = torch.aminmax(self.blocks.x, dim=1, keepdim=True)
        return least.double(), greatest.double()

    @cached_property
    def scale_values(self) -> Tensor:
        format = self.recipe.scale_format
        return (format.decode(self.scales, torch.float64) if format else self.scales.double())[:, None]

    @cached_property
    def units(self) -> Tensor:
        """What one unit of the element format decodes to in each block."""
        if not self.recipe.two_level:
            return self.scale_values
        # A tensor, since CUDA would turn division by a number into multiplication by its rounded reciprocal.
        numerator = torch.full((1,), self.recipe.numerator, dtype=torch.float64, device=self.codes.device)
        return self.scale_values * (self.tensor_amax / numerator)

    @cached_property
    def code_values(self) -> Tensor:
        return self.recipe.element.decode(self.codes, torch.float64)

    @cached_property
    def steps(self) -> Tensor:
        """How many units each code stands for."""
        return self.code_values if self.zero_points is None else self.code_values - self.zero_points[:, None]

    @cached_property
    def scaled(self) -> Tensor:
        """Where each input lies among the codes' values."""
        scaled = self.inputs / self.units
        return scaled if self.zero_points is None else scaled + self.zero_points[:, None]

    @cached_property
    def decoded(self) -> Tensor:
        return self.steps * self.units

    @property
    def size_of_terms(self) -> Tensor:
        """What the error in decoding is relative to. A zero point may be multiplied out on its own."""
        size = self.decoded.abs()
        return size if self.zero_points is None else size + (self.zero_points[:, None] * self.units).abs()

    @property
    def results(self) -> Tensor:
        """What its consumer gets: a fake quantizer's own values, or else the decoded ones."""
        return self.decoded if self.values is None else self.values.double()


def implied_amax(
    recipe: Recipe, tensor_scale: Tensor | None = None, global_scale: Tensor | None = None
) -> Tensor | None:
    """The amax that a stored second level stands for, in float64. The multiplier that decodes comes first."""
    if tensor_scale is not None:
        return tensor_scale.double() * recipe.numerator
    if global_scale is not None:
        return torch.full_like(global_scale, recipe.numerator, dtype=torch.float64) / global_scale
    return None


def _blocks_under(task: Task, quantized: Quantized) -> Blocks:
    """The task's blocks, with the amax that the output goes by."""
    recipe = task.recipe
    blocks = task.blocks
    if not recipe.has_amax:
        return blocks
    top = [quantized.amax, quantized.tensor_scale, quantized.global_scale] if recipe.two_level else [quantized.scales]
    if recipe.experts and recipe["scale"] != "row" and any(each is not None and each.numel() == 1 for each in top):
        blocks = _as_one_tensor(blocks, task)
    if recipe.two_level and quantized.amax is not None:
        # A floored amax is the one that decodes. A finite one given for non-finite input changes nothing.
        true = task.amax if quantized.amax.numel() == 1 else task.amaxes
        amax = torch.where(true.isfinite(), quantized.amax, true)
        blocks = replace(blocks, amax=task.spread(amax)[:, None])
    return blocks


def _as_one_tensor(blocks: Blocks, task: Task) -> Blocks:
    """For experts that share one scale."""
    blocks = replace(blocks, amax=task.amax.expand_as(blocks.amax))
    if blocks.least is None or blocks.greatest is None or blocks.live is None or not blocks.live.any():
        return blocks
    least = blocks.least[blocks.live].min().expand_as(blocks.amax)
    return replace(blocks, least=least, greatest=blocks.greatest[blocks.live].max().expand_as(blocks.amax))
