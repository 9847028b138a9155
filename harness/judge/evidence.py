"""What the judge looks at."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...backends.protocol import Quantized, Task
from ...backends.spec.grid import Blocks, chunks
from ...backends.spec.recipes import Recipe
from .scales import scale_values


@dataclass(frozen=True, eq=False)
class Evidence:
    """Blocks, with the codes and scales that a backend gave them."""

    recipe: Recipe
    blocks: Blocks
    codes: Tensor
    scales: Tensor

    @staticmethod
    def of(task: Task, quantized: Quantized) -> "Evidence":
        blocks = task.blocks
        if task.recipe.scheme == "nvfp4" and quantized.amax is not None:
            # A floored amax is the one that decodes. A finite one given for non-finite input changes nothing.
            amax = torch.where(task.amax.isfinite(), quantized.amax, task.amax)
            blocks = replace(blocks, amax=amax.expand_as(blocks.amax))
        codes = task.grid.split(quantized.codes, task.recipe.element.zero_code)
        return Evidence(task.recipe, blocks, codes, task.grid.per_block(quantized.scales))

    def __getitem__(self, rows: slice | Tensor) -> "Evidence":
        return Evidence(self.recipe, self.blocks[rows], self.codes[rows], self.scales[rows])

    def __len__(self) -> int:
        return len(self.codes)

    def chunks(self) -> list[slice]:
        return chunks(len(self), self.codes.shape[1] * 2, self.codes.device)

    @property
    def finite(self) -> Tensor:
        """Which blocks share no scale with a NaN or an Inf."""
        return self.blocks.amax[:, 0].isfinite() & self.blocks.finite

    def units(self) -> Tensor:
        """What one unit of the element format decodes to in each block, as a float64 column."""
        scales = scale_values(self.recipe, self.scales)
        return scales * (self.blocks.amax.double() / self.numerator()) if self.recipe.scheme == "nvfp4" else scales

    def numerator(self) -> Tensor:
        # A tensor, since CUDA would turn division by a number into multiplication by its rounded reciprocal.
        return torch.full((1,), self.recipe.numerator, dtype=torch.float64, device=self.codes.device)

    def decoded(self) -> Tensor:
        return self.recipe.element.decode(self.codes, torch.float64) * self.units()
