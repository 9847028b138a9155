"""What goes into a GEMM, in one canonical form."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

from ..spec.tensors import HoldsTensors
from .product import Factor, Product

Which = Literal["a", "b"]
BOTH: tuple[Which, Which] = ("a", "b")


@dataclass(frozen=True, eq=False)
class Operand(HoldsTensors):
    """A matrix whose last axis is K."""

    factor: Factor
    codes: Tensor
    """One for each element, as in `Quantized`. Or the plain values."""
    scales: Tensor
    """A float32 matrix of multipliers, even where they are stored as bytes. For plain values it is a single 1."""
    zero_points: Tensor | None = None
    """Int32, shaped as `scales`."""
    tensor_scale: Tensor | None = None
    """NVFP4's second level, which multiplies: 1x1, or a column."""

    @property
    def rows(self) -> int:
        return self.codes.shape[0]

    @property
    def depth(self) -> int:
        return self.codes.shape[1]

    def spread(self, by_block: Tensor) -> Tensor:
        """From one value for each block to a matrix that broadcasts over the elements."""
        for axis, (step, length) in enumerate(zip(self.factor.block, self.codes.shape, strict=True)):
            if step > 1 and by_block.shape[axis] > 1:
                by_block = by_block.repeat_interleave(step, dim=axis).narrow(axis, 0, length)
        return by_block

    @cached_property
    def levels(self) -> Tensor:
        """What each code stands for before any scale, less its zero point, in float32."""
        is_a_number = self.factor.dtype or self.factor.is_integer
        levels = self.codes.float() if is_a_number else self.factor.element.decode(self.codes)
        return levels if self.zero_points is None else levels - self.spread(self.zero_points)

    @cached_property
    def multipliers(self) -> Tensor:
        """Both levels of scales together, for each block, in float64."""
        return self.scales.double() if self.tensor_scale is None else self.scales.double() * self.tensor_scale

    @cached_property
    def values(self) -> Tensor:
        """In float64."""
        return self.levels * self.spread(self.multipliers)

    def zeroed(self, where: Tensor) -> "Operand":
        """With elements that stand for zero in those places."""
        if self.zero_points is not None:
            zero = self.spread(self.zero_points).to(self.codes.dtype)
            return replace(self, codes=torch.where(where, zero, self.codes))
        return replace(
            self, codes=self.codes.masked_fill(where, 0 if self.factor.dtype else self.factor.element.zero_code)
        )

    def cropped(self, rows: int, depth: int) -> "Operand":
        down, across = self.factor.scale_shape(min(rows, self.rows), depth)
        return Operand(
            self.factor,
            self.codes[:rows, :depth].contiguous(),
            self.scales[:down, :across].contiguous(),
            None if self.zero_points is None else self.zero_points[:down, :across].contiguous(),
            None if self.tensor_scale is None else self.tensor_scale[: max(rows, 1)],
        )


@dataclass(frozen=True, eq=False)
class GemmPart(HoldsTensors):
    """One matrix product: all of a task, or one expert's live rows with its weight."""

    a: Operand
    b: Operand
    bias: Tensor | None = None
    """In float32."""

    def operand(self, which: Which) -> Operand:
        return self.a if which == "a" else self.b

    def with_operand(self, which: Which, operand: Operand) -> "GemmPart":
        return replace(self, a=operand) if which == "a" else replace(self, b=operand)


@dataclass(frozen=True, eq=False)
class GemmTask:
    product: Product
    parts: tuple[GemmPart, ...]
    """One for each expert, or a single one."""
    idle_rows: int = 0
    """How many rows follow the last expert's or, under `experts=masked`, those of the fullest one."""
    from_x: bool = False
    """Whether the values of `a` are bf16 activations, from which its recipe makes those very codes and scales."""

    @property
    def shape(self) -> tuple[int, int, int]:
        """M, N and K. Only live rows count."""
        return sum(part.a.rows for part in self.parts), self.parts[0].b.rows, self.parts[0].b.depth

    @property
    def capacity(self) -> int:
        """The rows that each masked expert has room for."""
        return max(part.a.rows for part in self.parts) + self.idle_rows

    @property
    def output_shape(self) -> tuple[int, ...]:
        rows, columns, _ = self.shape
        return (
            (len(self.parts), self.capacity, columns)
            if self.product.experts == "masked"
            else (rows + self.idle_rows, columns)
        )

    @property
    def device(self) -> torch.device:
        return self.parts[0].b.codes.device

    def live(self, output: Tensor) -> Tensor:
        """The M by N results that count, expert after expert."""
        if self.product.experts == "masked":
            return torch.cat([rows[: part.a.rows] for rows, part in zip(output, self.parts, strict=True)])
        return output[: self.shape[0]]

    def with_parts(self, change: Callable[[GemmPart], GemmPart]) -> "GemmTask":
        return replace(self, parts=tuple(map(change, self.parts)))

    def with_operand(self, which: Which, change: Callable[[Operand], Operand]) -> "GemmTask":
        return self.with_parts(lambda part: part.with_operand(which, change(part.operand(which))))
