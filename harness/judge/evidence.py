"""What the judge looks at."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from ...backends.spec.grid import Blocks, chunks
from ...backends.spec.quantized import Quantized
from ...backends.spec.recipes import Recipe
from ...backends.spec.task import Task
from .allowances import Allowance


@dataclass(frozen=True, eq=False)
class Evidence:
    """Blocks, with the codes and scales that a backend gave them. Its properties are float64, one block per row."""

    recipe: Recipe
    blocks: Blocks
    codes: Tensor
    scales: Tensor
    """As stored, one for each block."""
    withheld: frozenset[Allowance] = frozenset()
    """Allowances that are not made, to find out what rests on them."""

    @staticmethod
    def of(task: Task, quantized: Quantized) -> "Evidence":
        blocks = task.blocks
        if task.recipe.two_level and quantized.amax is not None:
            # A floored amax is the one that decodes. A finite one given for non-finite input changes nothing.
            amax = torch.where(task.amax.isfinite(), quantized.amax, task.amax)
            blocks = replace(blocks, amax=amax.expand_as(blocks.amax))
        codes = task.grid.split(quantized.codes, task.recipe.element.zero_code)
        return Evidence(task.recipe, blocks, codes, task.grid.per_block(quantized.scales))

    def __getitem__(self, rows: slice | Tensor) -> "Evidence":
        return Evidence(self.recipe, self.blocks[rows], self.codes[rows], self.scales[rows], self.withheld)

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
        """Which blocks share no scale with a NaN or an Inf."""
        return self.blocks.amax[:, 0].isfinite() & self.blocks.finite

    @cached_property
    def openings(self) -> list[tuple[Allowance, Tensor]]:
        """Where each allowance that was asked for could apply, whether or not it was made."""
        return []

    @cached_property
    def inputs(self) -> Tensor:
        return self.blocks.x.double()

    @cached_property
    def tensor_amax(self) -> Tensor:
        return self.blocks.amax.double()

    @cached_property
    def block_amax(self) -> Tensor:
        """The amax from which each block's scale comes."""
        if self.recipe.blocking.one_scale:
            return self.tensor_amax
        return self.inputs.abs().amax(dim=1, keepdim=True)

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
    def decoded(self) -> Tensor:
        return self.code_values * self.units
