"""The changes to a weight's rows or columns that leave a model as it was, once its other tensors cancel them."""

import math
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

_LARGEST_DENSE = 128


@dataclass(frozen=True, eq=False)
class Scale:
    """A factor for each row, or for each column."""

    factors: Tensor
    origin: str
    """What holds the opposite factors."""
    uncertainty: Tensor | float = 0.0
    """By what share each may differ from the producer's own."""
    block = 1

    def apply(self, values: Tensor, span: range) -> Tensor:
        """Along the last axis, which covers `span` of the whole."""
        return values * self.factors[span.start : span.stop]


@dataclass(frozen=True, eq=False)
class Turn:
    """A matrix that multiplies each block of rows, or of columns, from the right."""

    block: int
    origin: str
    matrix: Tensor | None = None
    """None for Sylvester's Hadamard matrix, which is symmetric and its own inverse."""
    is_orthogonal: bool = True

    @property
    def transposed(self) -> "Turn":
        return Turn(self.block, self.origin, None if self.matrix is None else self.matrix.T, self.is_orthogonal)

    @property
    def inverse(self) -> "Turn":
        if self.is_orthogonal or self.matrix is None:
            return self.transposed
        return Turn(self.block, self.origin, torch.linalg.pinv(self.matrix), is_orthogonal=False)

    @property
    def magnification(self) -> float:
        """How much larger noise becomes beside the signal, when this is taken back."""
        if self.is_orthogonal or self.matrix is None:
            return 1.0
        return float(self.matrix.norm() * torch.linalg.pinv(self.matrix).norm()) / self.block

    @property
    def for_readers(self) -> "Turn":
        """What the weights that read a signal need, once this has been done to the signal."""
        return self if self.is_orthogonal else self.inverse.transposed

    def apply(self, values: Tensor, span: range) -> Tensor:
        blocks = values.reshape(-1, self.block)
        return (_by_hadamard(blocks) if self.matrix is None else blocks @ self.matrix).view(values.shape)


@dataclass(frozen=True, eq=False)
class Reorder:
    """Another order within each block. Nothing cancels this one: it stands for a converter's mistake."""

    order: Tensor
    origin: str

    @property
    def block(self) -> int:
        return len(self.order)

    def apply(self, values: Tensor, span: range) -> Tensor:
        return values.reshape(-1, self.block)[:, self.order].view(values.shape)


Change = Scale | Turn | Reorder


def _by_hadamard(blocks: Tensor) -> Tensor:
    """A large matrix is the Kronecker product of two smaller ones, and is never built."""
    size = blocks.shape[1]
    if size <= _LARGEST_DENSE:
        return blocks @ _sylvester(size, blocks.device)
    inner = blocks.reshape(-1, size // _LARGEST_DENSE, _LARGEST_DENSE) @ _sylvester(_LARGEST_DENSE, blocks.device)
    return (_sylvester(size // _LARGEST_DENSE, blocks.device) @ inner).view(-1, size)


@cache
def _sylvester(size: int, device: torch.device) -> Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return (matrix / math.sqrt(size)).to(device)
