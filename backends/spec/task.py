"""What goes into a quantizer.

Each input is one field of `Task`, whose metadata says how it travels. Files, workers and users' functions follow that.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .formats import E4M3, INPUT_DTYPES
from .grid import Blocks, Grid
from .recipes import Recipe
from .tensors import HoldsTensors

EXPERT_ROWS = 128
"""Each expert has a multiple of this many rows."""

# An operand is stored as a tensor, and a setting as JSON. An argument reaches a function that has such a parameter.
_OPERAND = {"operand": True}
_SETTING = {"setting": True}
_ARGUMENT = {"argument": True}


@dataclass(frozen=True, eq=False)
class Task(HoldsTensors):
    """One tensor to quantize by one recipe."""

    recipe: Recipe = field(metadata=_ARGUMENT)
    x: Tensor = field(metadata=_OPERAND)
    tokens: tuple[int, ...] | None = field(default=None, metadata=_SETTING | _ARGUMENT)
    """For `fp8-experts`: each expert's number of rows."""
    input_scales: Tensor | None = field(default=None, metadata=_OPERAND | _ARGUMENT)
    """For E4M3 input: its float32 1x128 scales."""
    layout: str | None = field(default=None, metadata=_SETTING)
    """The scale layout to write, for backends that offer a choice."""
    alignment: int | None = field(default=None, metadata=_SETTING)
    """The multiple to pad columns to, for backends that offer it."""

    @staticmethod
    def of(recipe: Recipe, x: Tensor) -> "Task":
        """With the usual settings."""
        return Task(recipe, x, expert_tokens(recipe, tuple(x.shape)))

    @staticmethod
    def restore(recipe: Recipe, operands: Mapping[str, Tensor], settings: Mapping[str, Any]) -> "Task":
        """The inverse of `operands` and `settings`. Tensors of other names are passed over."""
        given = {name: operands[name] for name in OPERANDS if name in operands}
        return replace(Task.of(recipe, operands["x"]), **given, **settings)

    def operands(self) -> dict[str, Tensor]:
        return {name: tensor for name in OPERANDS if (tensor := getattr(self, name)) is not None}

    def settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in SETTINGS}

    def arguments(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ARGUMENTS}

    def with_input(self, x: Tensor) -> "Task":
        """The same call on other numbers, which may have another shape."""
        tokens = self.tokens if x.shape == self.x.shape else expert_tokens(self.recipe, tuple(x.shape))
        return replace(self, x=x, tokens=tokens, input_scales=None)

    def unsupported(self) -> str | None:
        """Why the recipe is not defined on this input, if it is not."""
        if self.x.dtype not in INPUT_DTYPES.values() and self.input_scales is None:
            return f"takes bf16, fp16 or fp32, not {str(self.x.dtype).removeprefix('torch.')}"
        if self.recipe.by_expert and not _splits_among_experts(self.x.shape):
            return f"{self.recipe.family} takes a matrix whose rows are a multiple of {EXPERT_ROWS}"
        return None

    @cached_property
    def grid(self) -> Grid:
        return Grid.of(self.recipe, tuple(self.x.shape))

    @property
    def matrix(self) -> Tensor:
        """`x` with its leading axes folded into rows. A matrix is passed on as it is, strides included."""
        return self.x if self.x.ndim == 2 else self.x.reshape(self.grid.rows, self.grid.columns)

    @cached_property
    def values(self) -> Tensor:
        """The numbers to quantize: `x`, or for E4M3 input its decoded values rounded to bf16."""
        if self.input_scales is None:
            return self.x
        scales = self.input_scales.repeat_interleave(128, dim=-1)[:, : self.x.shape[-1]]
        return (E4M3.decode(self.x.view(torch.uint8)) * scales).bfloat16()

    @cached_property
    def blocks(self) -> Blocks:
        grid = self.grid
        amax = self.amax if self.recipe.has_amax else torch.zeros((), device=self.x.device)
        short = torch.zeros((grid.count, 1), dtype=torch.bool, device=self.x.device)
        if grid.ragged and self.recipe.blocking.flat:
            short[-1] = True
        return Blocks(grid.split(self.values), amax.expand(grid.count, 1), short)

    @cached_property
    def amax(self) -> Tensor:
        """The exact largest magnitude as a float32 scalar: 0 for an empty tensor, NaN if any value is."""
        if self.x.numel() == 0:
            return torch.zeros((), device=self.x.device)
        low, high = torch.aminmax(self.values)
        return torch.maximum(low.float().abs(), high.float().abs())


OPERANDS = tuple(each.name for each in fields(Task) if "operand" in each.metadata)
SETTINGS = tuple(each.name for each in fields(Task) if "setting" in each.metadata)
ARGUMENTS = tuple(each.name for each in fields(Task) if "argument" in each.metadata)


def expert_tokens(
    recipe: Recipe, shape: tuple[int, ...], units: tuple[int, ...] | None = None
) -> tuple[int, ...] | None:
    """Rows per expert. Unless `units` gives them, there are three experts and the middle one is empty."""
    if not recipe.by_expert or not _splits_among_experts(shape):
        return None
    total = shape[0] // EXPERT_ROWS
    units = units or (total - total // 2, 0, total // 2)
    return tuple(EXPERT_ROWS * count for count in units)


def _splits_among_experts(shape: Sequence[int]) -> bool:
    return len(shape) == 2 and shape[0] % EXPERT_ROWS == 0
