"""The orders in which NVFP4 kernels do their float32 operations. `formulas.py` has the key to the letters."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .arithmetic import approximate_reciprocal, divide, flush


@dataclass(frozen=True)
class TensorScale:
    A: Tensor
    G: Tensor
    D: Tensor
    N: float
    flushes: bool
    dtype: torch.dtype
    """The input's."""

    def step(self, result: Tensor) -> Tensor:
        """An intermediate result. Under fast math, a subnormal one becomes zero."""
        return flush(result) if self.flushes else result


class Multiply(NamedTuple):
    """Elements are multiplied by one number per block, which a kernel may round or cap."""

    multiplier: Callable[[Tensor, TensorScale], Tensor]


class Divide(NamedTuple):
    quotient: Callable[[Tensor, Tensor, TensorScale], Tensor]


SCALE_ORDERS: dict[str, Callable[[Tensor, float, TensorScale], Tensor]] = {
    "(b/Q)*G": lambda b, q, t: t.step(divide(b, q)) * t.G,
    "b*(G*(1/Q))": lambda b, q, t: b * (t.G * (1 / q)),
    "G*(b*(1/Q))": lambda b, q, t: t.G * t.step(b * (1 / q)),
    "(b/Q)/D": lambda b, q, t: t.step(divide(b, q)) / t.D,
    "(b*(1/Q))/D": lambda b, q, t: t.step(b * (1 / q)) / t.D,
    "b/(Q*D)": lambda b, q, t: b / (q * t.D),
    "(b*G)/Q": lambda b, q, t: divide(b * t.G, q),
    "b*(G/Q)": lambda b, q, t: b * divide(t.G, q),
    "(b/A)*(N/Q)": lambda b, q, t: b / t.A * (t.N / q),
}

ELEMENT_ORDERS: dict[str, Multiply | Divide] = {
    "x*(1/(s*(1/G)))": Multiply(lambda s, t: t.step(s * t.step(t.G.reciprocal())).reciprocal()),
    "x*((1/D)/s)": Multiply(lambda s, t: t.D.reciprocal() / s),
    "x/(s*D)": Divide(lambda x, s, t: x / (s * t.D)),
    "x/(s/G)": Divide(lambda x, s, t: x / (s / t.G)),
    "x*(G/s)": Multiply(lambda s, t: t.G / s),
    "(x*G)/s": Divide(lambda x, s, t: x * t.G / s),
    "x*(1/(s*D))": Multiply(lambda s, t: (s * t.D).reciprocal()),
    "x/(s*(1/G))": Divide(lambda x, s, t: x / t.step(s * t.step(t.G.reciprocal()))),
    "x*(1/(s/G))": Multiply(lambda s, t: (s / t.G).reciprocal()),
    "(x/s)*G": Divide(lambda x, s, t: x / s * t.G),
    "(x/D)/s": Divide(lambda x, s, t: x / t.D / s),
    "x*rcp~(s*rcp~(G))": Multiply(lambda s, t: approximate_reciprocal(s * approximate_reciprocal(t.G))),
}

# For four-over-six: the difference between an element and its code's value q.
RECONSTRUCTIONS: dict[str, Callable[[Tensor, Tensor, Tensor, TensorScale], Tensor]] = {
    "(q*s)*(1/G)": lambda x, q, s, t: q * s * t.step(t.G.reciprocal()) - x,
    "((q*s)*A)/N": lambda x, q, s, t: q * s * t.A / torch.full_like(t.A, t.N) - x,
    "(q*s)*D": lambda x, q, s, t: q * s * t.D - x,
    "(q*s)/G": lambda x, q, s, t: q * s / t.G - x,
    "q*(s*D)": lambda x, q, s, t: q * (s * t.D) - x,
    "x*G": lambda x, q, s, t: q * s - x * t.G,
    "(q*s)*rcp~(G)": lambda x, q, s, t: q * s * approximate_reciprocal(t.G) - x,
}
