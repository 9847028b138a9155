"""The `Quantizer` protocol, what goes into it, and the canonical form that comes out."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol, Self, runtime_checkable

import torch

from .spec.codebooks import CODEBOOKS
from .spec.formats import E4M3
from .spec.grid import Blocks, Grid
from .spec.recipes import Recipe


class _Tensors:
    def map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> Self:
        """A copy with `change` applied to each of its tensors."""

        def visit(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                return change(value)
            if isinstance(value, _Tensors):
                return value.map(change)
            if value and isinstance(value, Mapping):
                return {key: visit(item) for key, item in value.items()}
            return value

        record: Any = type(self)
        return record(*[visit(getattr(self, name)) for name in record.__dataclass_fields__])

    def to(self, device: torch.device | str) -> Self:
        return self.map(lambda tensor: tensor.to(device))


@dataclass(frozen=True, eq=False)
class Task(_Tensors):
    """One tensor to quantize by one recipe."""

    recipe: Recipe
    x: torch.Tensor
    tokens: tuple[int, ...] | None = None
    """For `fp8-experts`: each expert's number of rows."""
    input_scales: torch.Tensor | None = None
    """For E4M3 input: its float32 1x128 scales."""
    layout: str | None = None
    """The scale layout to write, for backends that offer a choice."""
    alignment: int | None = None
    """The multiple to pad columns to, for backends that offer it."""

    @cached_property
    def grid(self) -> Grid:
        return Grid.of(self.recipe, tuple(self.x.shape))

    @property
    def matrix(self) -> torch.Tensor:
        """`x` with its leading axes folded into rows. A matrix is passed on as it is, strides included."""
        return self.x if self.x.ndim == 2 else self.x.reshape(self.grid.rows, self.grid.columns)

    @cached_property
    def values(self) -> torch.Tensor:
        """The numbers to quantize: `x`, or for E4M3 input its decoded values rounded to bf16."""
        if self.input_scales is None:
            return self.x
        scales = self.input_scales.repeat_interleave(128, dim=-1)[:, : self.x.shape[-1]]
        return (E4M3.decode(self.x.view(torch.uint8)) * scales).bfloat16()

    @cached_property
    def blocks(self) -> Blocks:
        grid, device = self.grid, self.x.device
        amax = self.amax if self.recipe.has_amax else torch.zeros((), device=device)
        short = torch.zeros((grid.count, 1), dtype=torch.bool, device=device)
        if grid.ragged and self.recipe.scheme == "codebook":
            short[-1] = True
        return Blocks(grid.split(self.values), amax.expand(grid.count, 1), short)

    @cached_property
    def amax(self) -> torch.Tensor:
        """The exact largest magnitude as a float32 scalar: 0 for an empty tensor, NaN if any value is."""
        if self.x.numel() == 0:
            return torch.zeros((), device=self.x.device)
        low, high = torch.aminmax(self.values)
        return torch.maximum(low.float().abs(), high.float().abs())


@dataclass(frozen=True, eq=False)
class Statistics(_Tensors):
    """A nested codebook's scales as stored: the quantized differences from their mean."""

    codes: torch.Tensor
    scales: torch.Tensor
    offset: torch.Tensor

    def decode(self, recipe: Recipe) -> torch.Tensor:
        scales = self.scales.repeat_interleave(recipe.statistics.block[1])[: len(self.codes)]
        return CODEBOOKS["dynamic"].decode(self.codes) * scales + self.offset


@dataclass(frozen=True, eq=False)
class Quantized(_Tensors):
    """The canonical form."""

    codes: torch.Tensor
    """uint8 in the input's shape, one code per element."""
    scales: torch.Tensor
    """A row-major grid (flat for codebooks): uint8 bits for E4M3 and E8M0, else float32 multipliers that decode."""
    amax: torch.Tensor | None = None
    """A float32 scalar. None where the backend does not expose it."""
    statistics: Statistics | None = None
    inverse_scales: torch.Tensor | None = None
    """Where the backend stores multipliers that encode: those, since `scales` had to round their reciprocals."""
    padding: Mapping[str, torch.Tensor] = field(default_factory=dict)
    """The bytes that pad the native `codes` and `scales`, where a consumer reads them."""
    native: Mapping[str, torch.Tensor] = field(default_factory=dict)
    """What the backend returned, untouched."""


@dataclass(frozen=True)
class Availability:
    """Whether a backend can run on this machine."""

    version: str = ""
    reason: str | None = None
    """Why it cannot run; None if it can."""
    install: str = ""


@runtime_checkable
class Quantizer(Protocol):
    """What every backend implements.

    It may also have `dequantize(task, quantized)`, which returns float32 values in the input's shape, and
    `decodes(recipe)` if that covers only some recipes.
    """

    name: str
    device: str
    """Where it wants its input: `cpu`, `cuda` or `any`."""

    def availability(self) -> Availability: ...

    def offers(self, recipe: Recipe) -> bool:
        """Whether it implements the recipe on any hardware. Must not import the library."""
        ...

    def declines(self, task: Task) -> str | None:
        """Why it cannot take this task here, if it cannot. May look at shape, strides and dtype, not at values."""
        ...

    def quantize(self, task: Task) -> Quantized:
        """Raises NotImplementedError to decline."""
        ...


def decodes(backend: Quantizer, recipe: Recipe) -> bool:
    """Whether the backend has a decoder for the recipe."""
    return hasattr(backend, "dequantize") and getattr(backend, "decodes", lambda _: True)(recipe)


def bare_call(backend: Quantizer) -> Callable[[Task], Any]:
    """The backend's own call, without the conversion to the canonical form if it keeps the two apart."""
    return getattr(backend, "native", backend.quantize) if hasattr(backend, "form") else backend.quantize


def guessed_dialect(backend: Quantizer, recipe: Recipe, device: str) -> Mapping[str, str]:
    """What the backend says of its own arithmetic, if anything. Diagnosis tests it before relying on it."""
    return getattr(backend, "dialect", lambda *_: {})(recipe, device)
