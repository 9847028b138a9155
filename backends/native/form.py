"""Conversion between a backend's own arrangement of bytes and the canonical form."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..spec.operands import second_level
from ..spec.quantized import NestedScales, Quantized
from ..spec.task import Task
from .codes import CodeForm
from .returned import FormError, by_name, fake_values, join_experts, returned_tensors, without_layout
from .scales import ScaleForm
from .two_ways import COLUMNWISE, by_orientation, orientation, the_other_way


@dataclass(frozen=True)
class NativeForm:
    """How a backend arranges its output. The default is the canonical form."""

    packed: str | None = None
    """One of `packing.PACKINGS`."""
    scale_layout: str = "linear"
    inverse: bool = False
    """The float scales encode rather than decode."""
    transposed_codes: bool = False
    repeated_rows: bool = False
    """The scale of a 2-D block is stored once for each of its rows."""
    oversized: bool = False
    """The codes, and linear or transposed scales, are matrices that may be larger than needed."""
    alignment: int | None = None
    """Columns are padded to this multiple with zero bytes."""
    unsigned: bool = False
    """Integer codes and zero points are counted up from the lowest."""
    amaxes_for_scales: bool = False
    """Each block's amax is stored, and its reader divides by the largest code."""
    transposed: bool = False
    """All of it is laid out as for the transposed input, as column-wise output often is."""
    returns: tuple[str, ...] = ()
    """The names of the items of a returned tuple."""
    plain: str | None = None
    """Of two outputs, the one that is not transformed."""

    def read(self, returned: Any, task: Task) -> Quantized:
        """The canonical form of what a backend returned. For `fp8-experts` that may be lists, by expert."""
        returned = by_name(returned, self.returns, task.recipe)
        if COLUMNWISE + "codes" in returned or COLUMNWISE + "values" in returned:
            return self._read_two_ways(by_orientation(returned), task)
        if task.tokens is not None and isinstance(returned.get("codes"), list | tuple):
            return replace(self, transposed_codes=True).read(join_experts(returned, task, task.tokens), task)
        native = returned_tensors(returned, task)
        others: dict[str, Any] = {
            each.name: without_layout(each, native[each.name], task)
            for each in task.recipe.fields
            if each.name in native and each.name not in ("codes", "scales", "zero_points")
        }
        if "values" in native:
            return replace(_to_be_inferred(native["values"], task), **others, native=native).without_idle_rows(task)
        codes, code_padding = self.codes(task).read(native["codes"])
        if task.recipe.nested:
            nested = NestedScales.from_fields(others)
            return Quantized(codes, nested.decode(task.recipe), nested_scales=nested, native=native)
        scales, scale_padding = self._read_scales(native, task)
        padding = code_padding | scale_padding
        return Quantized(codes, **scales, **others, padding=padding, native=native).without_idle_rows(task)

    def _read_two_ways(self, parts: Mapping[str, Mapping[str, Any]], task: Task) -> Quantized:
        """`transposed` is then about the column-wise output alone."""
        own = orientation(task.recipe)
        if own not in parts:
            raise FormError(f"it gave no {own} output, which is the one that {task.recipe} describes")
        forms = {"rowwise": replace(self, transposed=False), "columnwise": self}
        output = forms[own].read(parts[own], task)
        for name in parts.keys() - {own}:
            transposed = the_other_way(task, plain=self.plain is not None)
            if not transposed.unsupported():
                other = forms[name].read(parts[name], transposed)
                native = {**output.native, **{f"other_{key}": tensor for key, tensor in other.native.items()}}
                output = replace(output, other=other, other_is_plain=self.plain is not None, native=native)
        return output

    def write(self, quantized: Quantized, task: Task) -> dict[str, Tensor]:
        """The inverse of `read`, to feed a backend's decoder. NVFP4's second level comes in every form."""
        recipe = task.recipe
        held = quantized.fields()
        native = {each.name: held[each.name] for each in recipe.fields if each.name in held and not each.derived}
        native["codes"] = self.codes(task).write(quantized.codes)
        if "scales" in native:
            scales = quantized.scales * recipe.target if self.amaxes_for_scales else quantized.scales
            native["scales"] = self.scales(task).write(scales.reciprocal() if self.inverse else scales)
        if quantized.zero_points is not None:
            native["zero_points"] = self.codes(task).write_zero_points(quantized.zero_points)
        if recipe.two_level:
            native = second_level(task) | native
        return native

    def codes(self, task: Task) -> CodeForm:
        transposed = self.transposed_codes or self.transposed or self.packed == "awq"
        return CodeForm(task, self.packed, transposed, self.oversized, self.alignment, self.unsigned)

    def scales(self, task: Task) -> ScaleForm:
        transposed = self.transposed or self.packed == "awq"
        return ScaleForm(task, self.scale_layout, transposed, self.repeated_rows, self.oversized, self.alignment)

    def _read_scales(self, native: Mapping[str, Tensor], task: Task) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The attributes of `Quantized` that hold one value per block, and the scales' padding."""
        found = {}
        padding = {}
        if "scales" in native:
            scales, padding = self.scales(task).read(native["scales"])
            if scales.element_size() == 2:
                found["narrow_scales"] = scales
                scales = scales.float()
            if self.inverse:
                found["inverse_scales"] = scales
                scales = scales.reciprocal()
            if self.amaxes_for_scales:
                scales = scales / torch.full_like(scales, task.recipe.target)
        else:
            assert task.scales is not None
            scales = task.scales.reshape(task.scale_shape)
        if "zero_points" in native:
            found["zero_points"] = self.codes(task).read_zero_points(native["zero_points"], scales.shape)
        elif task.recipe.has_zero_points:
            assert task.zero_points is not None
            found["zero_points"] = task.zero_points.reshape(task.scale_shape).int()
        return found | {"scales": scales}, padding


def _to_be_inferred(values: Tensor, task: Task) -> Quantized:
    """A fake quantizer's output, with blanks where the harness puts the codes and scales that explain it."""
    recipe = task.recipe
    if recipe.nested:
        raise FormError("a nested codebook cannot be judged from its values alone; return its codes and scales")
    codes = values.new_zeros(task.grid.shape, dtype=recipe.element.code_dtype)
    scales = values.new_zeros(task.scale_shape, dtype=torch.uint8 if recipe.scale_format else torch.float32)
    return Quantized(codes, scales, values=fake_values(values, task))
