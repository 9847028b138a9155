"""A backend's own arrangement of bytes, by the names that users declare it with."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from torch import Tensor

from ..spec import Quantized, Task
from ..spec.grid import round_up
from ..spec.operands import second_level
from ..spec.quantized import NestedScales
from .layouts import PACKINGS, SCALE_LAYOUTS
from .returned import (
    by_name,
    check_no_zero_points,
    in_stored_dtypes,
    join_experts,
    returned_tensors,
    scale_bytes,
    to_be_inferred,
    without_layout,
)
from .scale_storage import Frame, ScaleStorage
from .shapes import FormError
from .storage import Storage
from .two_ways import COLUMNWISE, by_orientation, orientation, the_other_way


@dataclass(frozen=True)
class NativeForm:
    """A `Storage`, and what a backend returns it in. The default is the canonical form."""

    packed: str | None = None
    scale_layout: str = "linear"
    inverse: bool = False
    transposed_codes: bool = False
    repeated_rows: bool = False
    oversized: bool = False
    alignment: int | None = None
    unsigned: bool = False
    amaxes_for_scales: bool = False
    transposed: bool = False
    """All of it is laid out as for the transposed input, as column-wise output often is."""
    zero_point_layout: str | None = None
    """Where they do not lie as the scales do. It is then neither transposed nor aligned."""
    returns: tuple[str, ...] = ()
    """The names of the items of a returned tuple."""
    plain: str | None = None
    """Of two outputs, the one that is not transformed."""

    @property
    def storage(self) -> Storage:
        return _storage_of(self)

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
            return replace(to_be_inferred(native["values"], task), **others, native=native).without_idle_rows(task)
        storage = self.storage
        check_no_zero_points(returned.get("zero_points"), task, storage)
        stored = in_stored_dtypes(native, task, storage)
        if task.recipe.nested:
            nested = NestedScales.from_fields(others)
            others = {"scales": nested.decode(task.recipe), "nested_scales": nested}
        if task.scales is not None:  # What the backend returns takes their place.
            others["scales"] = task.scales.reshape(task.scale_shape)
        if task.zero_points is not None:
            others["zero_points"] = task.zero_points.reshape(task.scale_shape).int()
        output = storage.read(stored, Frame.of(task), **others, native=native)
        return scale_bytes(output, task).without_idle_rows(task)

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
        native |= self.storage.write(quantized, Frame.of(task))
        return second_level(task) | native if recipe.two_level else native

    def without_alignment(self, decoded: Any, task: Task) -> Any:
        """A decoder that is given padded codes may return a value for each."""
        rows, columns = task.grid.rows, task.grid.columns
        step = self.alignment or 1
        padded = (round_up(rows, step), columns) if self.storage.transposed_codes else (rows, round_up(columns, step))
        if isinstance(decoded, Tensor) and decoded.numel() == padded[0] * padded[1] != rows * columns:
            return decoded.reshape(padded)[:rows, :columns]
        return decoded


@cache
def _storage_of(form: NativeForm) -> Storage:
    packing = PACKINGS[form.packed] if form.packed else None
    transposed = form.transposed or bool(packing and packing.transposed)
    alignment = form.alignment or 1
    return Storage(
        packing,
        transposed or form.transposed_codes,
        form.oversized,
        alignment,
        form.unsigned,
        ScaleStorage(SCALE_LAYOUTS[form.scale_layout], transposed, form.repeated_rows, form.oversized, alignment),
        form.inverse,
        form.amaxes_for_scales,
        zero_points=ScaleStorage(SCALE_LAYOUTS[form.zero_point_layout]) if form.zero_point_layout else None,
    )
