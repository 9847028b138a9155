"""A GEMM as a plain function whose parameters are filled in by name. Users' functions and adapters are both that."""

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch

from ..machine.library import Availability
from ..native.form import NativeForm
from ..spec.formats import DTYPE_NAMES
from .product import Product
from .task import Which


class Needs(NamedTuple):
    """What a case must be like to suit a kernel. The plan fits each case to that."""

    multiple: tuple[int, int, int] = (1, 1, 1)
    """That of M, N and K."""
    bias: str | None = None
    """The dtype of its bias, if it takes one."""
    takes_x: bool = False

    @staticmethod
    def of_all(needs: "Sequence[Needs]") -> "Needs":
        m, n, k = (math.lcm(*multiples) for multiples in zip(*(each.multiple for each in needs), strict=True))
        biases = {each.bias for each in needs}
        return Needs((m, n, k), biases.pop() if len(biases) == 1 else None, any(each.takes_x for each in needs))


@dataclass(frozen=True)
class GemmKernel:
    function: Callable[..., Any]
    products: tuple[str, ...] = ()
    """For a library: what it computes. Recipes that store the same bytes count as one, unless it finds scales."""
    a: NativeForm = field(default_factory=NativeForm)
    b: NativeForm = field(default_factory=NativeForm)
    multiple: tuple[int, int, int] = (1, 1, 1)
    """That of M, N and K. With experts, the first is that of each one's rows."""
    device: str = "any"
    out_dtype: torch.dtype | None = None
    """That of `out` and `bias`. By default it is the activations', or else bf16."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """More arguments, which are Python literals."""
    derives_scales: bool = False
    """Whether the library takes amaxes and works out the scales, so that even a power of two may be rounded."""

    @cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        """A module's are those of its `forward`."""
        return inspect.signature(getattr(self.function, "forward", self.function)).parameters

    @property
    def takes_x(self) -> bool:
        return "x" in self.parameters and "a" not in self.parameters

    def form(self, which: Which) -> NativeForm:
        return self.a if which == "a" else self.b

    def needs(self, product: Product) -> Needs:
        bias = DTYPE_NAMES[self.dtype_of_out(product)] if "bias" in self.parameters else None
        return Needs(self.multiple, bias, self.takes_x and product.a.is_quantized)

    def dtype_of_out(self, product: Product) -> torch.dtype:
        return self.out_dtype or product.activation_dtype or torch.bfloat16


class Gemm(ABC):
    """A backend of `samebits gemm`."""

    name: str
    device: str
    """Where it wants its input: `cpu`, `cuda` or `any`."""

    @abstractmethod
    def availability(self) -> Availability: ...

    @abstractmethod
    def kernel(self, product: Product, device: str) -> GemmKernel | None:
        """None if it does not offer the product on that device. It must not import a library."""

    @abstractmethod
    def source(self, kernel: GemmKernel) -> str | None:
        """Python text that defines the kernel as `gemm`, and needs nothing of ours."""

    def products(self, device: str) -> list[Product]:
        """Those that it lists."""
        return []

    def ruled_out(self) -> str | None:
        """Why it cannot run here, where that shows without importing anything."""
        return None
