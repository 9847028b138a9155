"""The canonical form that comes out of a quantizer."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from .recipes import Recipe
from .tensors import HoldsTensors

# From the name under which a field is returned and stored, to its attribute.
_ATTRIBUTES = {"codes": "codes", "scales": "scales", "amax": "amax", "inverse": "inverse_scales"}
_NESTED_ATTRIBUTES = {"scale_codes": "codes", "scale_scales": "scales", "offset": "offset"}
_PADDING = "padding_"


@dataclass(frozen=True, eq=False)
class NestedScales(HoldsTensors):
    """A nested codebook's scales as stored: the quantized differences from their mean, which is `offset`."""

    codes: Tensor
    scales: Tensor
    offset: Tensor

    @staticmethod
    def from_fields(tensors: Mapping[str, Tensor]) -> "NestedScales":
        return NestedScales(**{attribute: tensors[name] for name, attribute in _NESTED_ATTRIBUTES.items()})

    def fields(self) -> dict[str, Tensor]:
        return {name: getattr(self, attribute) for name, attribute in _NESTED_ATTRIBUTES.items()}

    def decode(self, recipe: Recipe) -> Tensor:
        inner = recipe.statistics
        scales = self.scales.repeat_interleave(inner.blocking.size)[: len(self.codes)]
        return inner.element.decode(self.codes) * scales + self.offset


@dataclass(frozen=True, eq=False)
class Quantized(HoldsTensors):
    """The canonical form."""

    codes: Tensor
    """uint8 in the input's shape, one code per element."""
    scales: Tensor
    """A row-major grid (flat for codebooks): uint8 bits for E4M3 and E8M0, else float32 multipliers that decode."""
    amax: Tensor | None = None
    """A float32 scalar. None where the backend does not expose it."""
    statistics: NestedScales | None = None
    inverse_scales: Tensor | None = None
    """Where the backend stores multipliers that encode: those, since `scales` had to round their reciprocals."""
    padding: Mapping[str, Tensor] = field(default_factory=dict)
    """The bytes that pad the native `codes` and `scales`, where a consumer reads them."""
    native: Mapping[str, Tensor] = field(default_factory=dict)
    """What the backend returned, untouched."""

    def fields(self) -> dict[str, Tensor]:
        """The tensors that it holds, apart from the native ones, by the names that files give them."""
        tensors = {name: getattr(self, attribute) for name, attribute in _ATTRIBUTES.items()}
        present = {name: tensor for name, tensor in tensors.items() if tensor is not None}
        if self.statistics:
            present |= self.statistics.fields()
        for name, padding in self.padding.items():
            present[_PADDING + name] = padding
        return present

    @staticmethod
    def from_fields(tensors: Mapping[str, Tensor]) -> "Quantized":
        """The inverse of `fields`. Tensors of other names are passed over."""
        given: dict[str, Any] = {_ATTRIBUTES[name]: tensors[name] for name in _ATTRIBUTES if name in tensors}
        if _NESTED_ATTRIBUTES.keys() <= tensors.keys():
            given["statistics"] = NestedScales.from_fields(tensors)
        padding = {name.removeprefix(_PADDING): tensors[name] for name in tensors if name.startswith(_PADDING)}
        return Quantized(**given, padding=padding)


STORED_FIELDS = (*_ATTRIBUTES, *_NESTED_ATTRIBUTES, f"{_PADDING}codes", f"{_PADDING}scales")
"""Every name that `Quantized.fields` can give."""
