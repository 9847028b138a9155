"""The canonical form that comes out of a quantizer."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from .recipes import Recipe
from .task import Task
from .tensors import HoldsTensors

TENSOR_LEVEL = ("amax", "tensor_scale", "global_scale")
"""The fields that hold one value for the tensor, or for each row or expert."""

# From the name under which a field is returned and stored, to its attribute.
_ATTRIBUTES = {
    **{name: name for name in ("codes", "scales", *TENSOR_LEVEL, "zero_points", "narrow_scales", "values")},
    "inverse": "inverse_scales",
}
_NESTED_ATTRIBUTES = {"scale_codes": "codes", "scale_scales": "scales", "offset": "offset"}
_PADDING = "padding_"
_OTHER = {False: "other_", True: "plain_"}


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
    """In the input's shape, one code per element: int8 for integers, and otherwise uint8."""
    scales: Tensor
    """A row-major grid (flat for codebooks): uint8 bits for E4M3 and E8M0, else float32 multipliers that decode."""
    amax: Tensor | None = None
    """Float32: a scalar, or one for each row or expert. None where the backend does not expose it."""
    nested_scales: NestedScales | None = None
    inverse_scales: Tensor | None = None
    """Where the backend stores multipliers that encode: those, since `scales` had to round their reciprocals."""
    padding: Mapping[str, Tensor] = field(default_factory=dict)
    """The bytes that pad the native `codes` and `scales`, where a consumer reads them."""
    native: Mapping[str, Tensor] = field(default_factory=dict)
    """What the backend returned, untouched."""
    tensor_scale: Tensor | None = None
    """NVFP4's second level as the multiplier that decodes, shaped as `amax`. None where it is not exposed."""
    global_scale: Tensor | None = None
    """The same as the multiplier that encodes."""
    zero_points: Tensor | None = None
    """For `rule=minmax`, shaped as `scales`. They are held as int32, since some libraries' do not fit a code."""
    narrow_scales: Tensor | None = None
    """Where the backend stores its float scales in 16 bits: those."""
    values: Tensor | None = None
    """What a fake quantizer returned. Its codes and scales are then inferred, and not its own."""
    other: "Quantized | None" = None
    """Where one call gives row-wise and column-wise output: that which the recipe does not describe."""
    other_is_plain: bool = False
    """Whether that one goes without the recipe's transform."""

    def fields(self) -> dict[str, Tensor]:
        """The tensors that it holds, apart from the native ones, by the names that files give them."""
        tensors = {name: getattr(self, attribute) for name, attribute in _ATTRIBUTES.items()}
        present = {name: tensor for name, tensor in tensors.items() if tensor is not None}
        if self.nested_scales:
            present |= self.nested_scales.fields()
        for name, padding in self.padding.items():
            present[_PADDING + name] = padding
        if self.other:
            present |= {_OTHER[self.other_is_plain] + name: tensor for name, tensor in self.other.fields().items()}
        return present

    @staticmethod
    def from_fields(tensors: Mapping[str, Tensor]) -> "Quantized":
        """The inverse of `fields`. Tensors of other names are passed over."""
        given: dict[str, Any] = {_ATTRIBUTES[name]: tensors[name] for name in _ATTRIBUTES if name in tensors}
        if _NESTED_ATTRIBUTES.keys() <= tensors.keys():
            given["nested_scales"] = NestedScales.from_fields(tensors)
        for is_plain, prefix in _OTHER.items():
            if prefix + "codes" in tensors:
                other = {name.removeprefix(prefix): tensors[name] for name in tensors if name.startswith(prefix)}
                given |= {"other": Quantized.from_fields(other), "other_is_plain": is_plain}
        padding = {name.removeprefix(_PADDING): tensors[name] for name in tensors if name.startswith(_PADDING)}
        return Quantized(**given, padding=padding)

    def without_idle_rows(self, task: Task) -> "Quantized":
        """With zeros for whatever belongs to idle rows alone, since a kernel may leave anything there."""
        rows = task.live_rows
        if rows is None:
            return self
        blanked = {}
        for attribute in _ATTRIBUTES.values():
            if (tensor := getattr(self, attribute)) is None:
                continue
            if attribute in ("codes", "values"):
                live = rows.view(*tensor.shape[:-1], 1)
            elif attribute not in TENSOR_LEVEL and not task.recipe.blocking.one_scale:
                live = rows[:: task.grid.block_rows, None]
            else:
                live = task.live_among(tensor.numel()).view(tensor.shape)
            blanked[attribute] = torch.where(live, tensor, 0)
        return replace(self, **blanked, padding={})


_OWN_FIELDS = (*_ATTRIBUTES, *_NESTED_ATTRIBUTES, f"{_PADDING}codes", f"{_PADDING}scales")
STORED_FIELDS = tuple(prefix + name for prefix in ("", *_OTHER.values()) for name in _OWN_FIELDS)
"""Every name that `Quantized.fields` can give."""
