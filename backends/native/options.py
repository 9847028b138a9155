"""The options by which users declare a native form, after a function's name or a file's."""

from collections.abc import Mapping
from typing import Any

from ..errors import UsageError, choose, parse_flag
from ..spec.formats import Integers
from ..spec.recipes import Recipe
from .form import NativeForm
from .layouts import SCALE_LAYOUTS
from .packing import PACKINGS
from .two_ways import COLUMNWISE, ORIENTATIONS, orientation

_FLAGS = ("inverse", "unsigned", "transposed", "oversized")
FORM_OPTIONS = ("packed", "scales", *_FLAGS, "align", "returns", "plain")

_UNUSED = "_"
_RETURNABLE = (
    *("codes", "scales", "zero_points", "amax", "tensor_scale", "global_scale", "values"),
    *("scale_codes", "scale_scales", "offset", _UNUSED),
    *(
        COLUMNWISE + name
        for name in ("codes", "scales", "zero_points", "amax", "tensor_scale", "global_scale", "values")
    ),
)
_LARGEST_ALIGNMENT = 4096


def read_form(given: Mapping[str, Any]) -> NativeForm:
    """From values as typed on the command line, or as Python keywords."""
    flags: dict[str, Any] = {name: parse_flag(str(given.get(name, False)), name) for name in _FLAGS}
    return NativeForm(
        packed=choose(str(given["packed"]), PACKINGS, "packing") if "packed" in given else None,
        scale_layout=choose(str(given.get("scales", "linear")), SCALE_LAYOUTS, "scale layout"),
        alignment=_alignment(str(given["align"])) if "align" in given else None,
        returns=_names(given.get("returns", ())),
        plain=choose(str(given["plain"]), ORIENTATIONS, "plain output") if "plain" in given else None,
        **flags,
    )


def form_words(form: NativeForm) -> list[str]:
    """The inverse of `read_form`, as on the command line."""
    values = {
        "scales": form.scale_layout != "linear" and form.scale_layout,
        **{name: getattr(form, name) and "true" for name in _FLAGS},
        "packed": form.packed,
        "align": form.alignment,
        "returns": "+".join(form.returns),
        "plain": form.plain,
    }
    return [f"{name}={value}" for name, value in values.items() if value]


def check_form(form: NativeForm, recipe: Recipe) -> None:
    bits = recipe.element.bits
    if form.packed and bits != 4 and (form.packed, bits) != ("int32", 8):
        raise UsageError(f"packed={form.packed} is for 4-bit codes, and {recipe} has {bits}-bit ones")
    if form.packed == "gguf" and (recipe.block[1] % 2 or recipe.block[0] != 1 or not recipe.block[1]):
        raise UsageError(f"packed=gguf pairs the halves of a block of one row, and {recipe} has no such halves")
    if form.inverse and recipe.scale_format:
        raise UsageError(f"inverse= is for float32 scales, and {recipe} has {recipe.scale_format.name.upper()} ones")
    if form.unsigned and not isinstance(recipe.element, Integers):
        raise UsageError(f"unsigned= is for int8 and int4, not for {recipe}")
    if form.plain and (not recipe.transform or recipe.transform.halves > 1 or form.plain == orientation(recipe)):
        example = "--recipe nvfp4:block=16x1,before=hadamard with plain=rowwise"
        raise UsageError(f"plain= needs the recipe of the other output, which is transformed, as in {example}")
    if form.scale_layout == "ue8m0" and not recipe.scales_are_powers_of_two:
        raise UsageError(f"scales=ue8m0 is for scales that are powers of two, as with pow2=true, not for {recipe}")


def _alignment(typed: str) -> int:
    if typed.isascii() and typed.isdigit() and len(typed) < 9 and 1 <= int(typed) <= _LARGEST_ALIGNMENT:
        return int(typed)
    raise UsageError(f"align takes a whole number from 1 to {_LARGEST_ALIGNMENT}, not {typed!r}")


def _names(given: Any) -> tuple[str, ...]:
    items = given if isinstance(given, list | tuple) else str(given).split("+")
    names = tuple(choose(str(item), _RETURNABLE, "field") for item in items)
    if repeated := {name for name in names if name != _UNUSED and names.count(name) > 1}:
        raise UsageError(f"returns= names {min(repeated)} twice")
    return names
