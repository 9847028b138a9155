"""The options by which users declare a native form, after a function's name or a file's."""

from collections.abc import Collection, Mapping
from typing import Any

from ..errors import UsageError, choose, parse_flag
from ..spec import Recipe
from ..spec.formats import Integers
from .form import NativeForm
from .layouts import HALF_A_BLOCK, PACKINGS, SCALE_LAYOUTS
from .two_ways import COLUMNWISE, ORIENTATIONS, orientation

_FLAGS = ("inverse", "unsigned", "transposed", "oversized")
FORM_OPTIONS = ("packed", "scales", "zero_points", *_FLAGS, "align", "returns", "plain")

_UNUSED = "_"
_OF_EACH_OUTPUT = ("codes", "scales", "zero_points", "amax", "tensor_scale", "global_scale", "values")
_NESTED = ("scale_codes", "scale_scales", "offset")
_RETURNABLE = (*_OF_EACH_OUTPUT, *_NESTED, _UNUSED, *(COLUMNWISE + name for name in _OF_EACH_OUTPUT))
_LARGEST_ALIGNMENT = 4096


def read_form(given: Mapping[str, Any]) -> NativeForm:
    """From values as typed on the command line, or as Python keywords."""
    flags: dict[str, Any] = {name: parse_flag(str(given.get(name, False)), name) for name in _FLAGS}

    def chosen(option: str, values: Collection[str], what: str) -> str | None:
        return choose(str(given[option]), values, what) if option in given else None

    return NativeForm(
        packed=chosen("packed", PACKINGS, "packing"),
        scale_layout=chosen("scales", SCALE_LAYOUTS, "scale layout") or "linear",
        zero_point_layout=chosen("zero_points", SCALE_LAYOUTS, "layout of zero points"),
        alignment=_alignment(str(given["align"])) if "align" in given else None,
        returns=_names(given.get("returns", ())),
        plain=chosen("plain", ORIENTATIONS, "plain output"),
        **flags,
    )


def form_words(form: NativeForm) -> list[str]:
    """The inverse of `read_form`, as on the command line."""
    values = {
        "scales": form.scale_layout != "linear" and form.scale_layout,
        "zero_points": form.zero_point_layout,
        **{name: getattr(form, name) and "true" for name in _FLAGS},
        "packed": form.packed,
        "align": form.alignment,
        "returns": "+".join(form.returns),
        "plain": form.plain,
    }
    return [f"{name}={value}" for name, value in values.items() if value]


def check_form(form: NativeForm, recipe: Recipe) -> None:
    bits = recipe.element.bits
    storage = form.storage
    if storage.packing and bits not in storage.packing.widths:
        widths = " or ".join(f"{width}-bit" for width in storage.packing.widths)
        raise UsageError(f"packed={form.packed} is for {widths} codes, and {recipe} has {bits}-bit ones")
    across, along = recipe.block[::-1] if storage.transposed_codes else recipe.block
    if storage.packing and HALF_A_BLOCK in storage.packing.columns and (across != 1 or along % 2 or not along):
        halves = "the halves of a block of one stored row"
        raise UsageError(f"packed={form.packed} pairs {halves}, and {recipe} has no such halves")
    if storage.zero_points and (storage.zero_points.layout.exponents or not recipe.has_zero_points):
        raise UsageError(f"zero_points={form.zero_point_layout} is no layout for zero points of {recipe}")
    if form.inverse and recipe.scale_format:
        raise UsageError(f"inverse= is for float32 scales, and {recipe} has {recipe.scale_format.name.upper()} ones")
    if form.unsigned and not isinstance(recipe.element, Integers):
        raise UsageError(f"unsigned= is for int8 and int4, not for {recipe}")
    if form.plain and (not recipe.transform or recipe.transform.halves > 1 or form.plain == orientation(recipe)):
        example = "--recipe nvfp4:block=16x1,before=hadamard with plain=rowwise"
        raise UsageError(f"plain= needs the recipe of the other output, which is transformed, as in {example}")
    if storage.scales.layout.exponents and not recipe.scales_are_powers_of_two:
        powers = "scales that are powers of two, as with pow2=true"
        raise UsageError(f"scales={form.scale_layout} is for {powers}, not for {recipe}")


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
