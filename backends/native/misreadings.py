"""The ways in which stored bytes get misread. Diagnosis, the check of decoders and the audit each score this list."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from ..spec import Quantized
from ..spec.formats import E8M0, Integers
from .layouts import LINEAR, PACKINGS, SCALE_LAYOUTS, Packing
from .scale_storage import Frame, ScaleStorage
from .storage import Storage, half_range

_GGUF_BLOCK = 32
_MISTAKEN_PACKINGS = {"awq-undone": Packing("r0 c0 c2 c1", columns=(2, 4))}
_KNOWN_ORDERS = {
    "gguf": "nibbles are paired as in GGUF",
    "awq": "codes are in AutoAWQ's order",
    "awq-undone": "codes are in the order that undoes AutoAWQ's",
}
_FEWEST_SHIFTED = 9


@dataclass(frozen=True)
class Misreading:
    """Another storage for the same bytes."""

    cause: str
    text: str
    """It continues a sentence after "the" or "its"."""
    field: Literal["codes", "scales", "zero_points"]
    """What it reads in another way. The zero points may go with the codes, or with the scales."""
    declared: Storage
    storage: Storage

    def apply(self, output: Quantized, frame: Frame) -> Quantized:
        """What the bytes that were read as `output` hold in this storage. Shapes are no part of the bytes."""
        declared = self.declared
        if self.field == "codes":
            codes, _ = self.storage.read_codes(declared.write_codes(output.codes, frame).flatten(), frame)
            output = replace(output, codes=codes)
        if self.field == "scales":
            scales, _ = self.storage.read_scales(declared.write_scales(output, frame).flatten(), frame)
            output = replace(output, **scales)
        points = output.zero_points
        stored = None if points is None else declared.write_zero_points(points, frame).flatten()
        return replace(output, zero_points=self.storage.read_zero_points(stored, output.scales.shape, frame))


def misreadings(storage: Storage, frame: Frame) -> Iterator[Misreading]:
    """For a storage whose scales are row-major. The likelier of two that may read alike comes first."""
    recipe = frame.recipe
    if isinstance(recipe.element, Integers):
        yield from _of_integers(storage, frame)
    for each in _of_codes(storage, frame):
        if math.prod(each.storage.code_shape(frame)) == math.prod(each.declared.code_shape(frame)):
            yield each
    if recipe.has_given_block_scales:  # Those scales are the caller's.
        return
    for misreading in _of_the_places_of_scales(storage, frame):
        yield misreading
        if recipe.has_zero_points:
            together = replace(misreading.storage, zero_points=None)
            yield replace(misreading, text=f"{misreading.text}, as are the zero points", storage=together)
    if recipe.has_zero_points and frame.has_a_scale_matrix and min(frame.grid.down, frame.grid.across) > 1:
        other = replace(storage, zero_points=ScaleStorage(transposed=True))
        yield Misreading("stored-zero-point", "zero points are transposed", "zero_points", storage, other)
    if recipe.scale_format in (None, E8M0):
        inverted = replace(storage, inverse=not storage.inverse)
        yield Misreading("inverse-scales", "scales are inverted", "scales", storage, inverted)
    if recipe.scale_format is E8M0:
        for bias in (126, 128, 0):
            text = f"exponents are off by {bias - 127}" if bias else "exponents are stored without their bias"
            yield Misreading("scale-bias", text, "scales", storage, replace(storage, exponent_bias=bias))


def _of_integers(storage: Storage, frame: Frame) -> Iterator[Misreading]:
    text = "codes are in two's complement" if storage.unsigned else "codes are counted up from the lowest"
    declared = _in_its_own_width(storage, frame)
    other_sign = replace(declared, unsigned=not storage.unsigned, zero_points_wrap=True)
    yield Misreading("unsigned-codes", text, "codes", declared, other_sign)
    own = storage.zero_point_offset
    others = {f"are off by {offset}": replace(storage, zero_point_offset=own + offset) for offset in (-1, 1)}
    if frame.recipe.has_zero_points:
        half = half_range(frame.recipe)
        others[f"are off by {half}"] = replace(storage, zero_point_offset=own + half, zero_points_wrap=True)
        codes_alone = replace(other_sign, zero_point_offset=own + half)
        yield Misreading("unsigned-codes", f"{text}, and the zero points are not", "codes", declared, codes_alone)
        others["have the wrong sign"] = replace(storage, zero_point_sign=-1)
    for how, other in others.items():
        yield Misreading("stored-zero-point", f"zero points {how}", "zero_points", storage, other)


def _in_its_own_width(storage: Storage, frame: Frame) -> Storage:
    """Nibbles that come one a byte were packed at some time, and their sign is that of the nibble."""
    is_loose_nibbles = frame.recipe.element.bits == 4 and not storage.packing
    return replace(storage, packing=PACKINGS["low"]) if is_loose_nibbles else storage


def _of_codes(storage: Storage, frame: Frame) -> Iterator[Misreading]:
    width = frame.recipe.element.bits
    declared = _in_its_own_width(storage, frame)
    own = declared.packing
    for packing, text in _other_packings(own, frame).items() if own else ():
        other = replace(declared, packing=packing)
        yield Misreading("nibble-order", text, "codes", declared, replace(other, zero_point_packing=own))
        stays_in_its_word = packing.order.startswith("r0") and packing.tile in ((1, 1), (1, 32 // width))
        if frame.recipe.has_zero_points and packing.word == 4 and stays_in_its_word:
            yield Misreading("nibble-order", f"{text}, in the zero points too", "codes", declared, other)
            alone = replace(declared, zero_point_packing=packing)
            yield Misreading("stored-zero-point", f"zero points' {text}", "zero_points", declared, alone)
    if min(frame.grid.rows, frame.grid.columns) < 2 or frame.recipe.experts:  # Idle rows have been blanked.
        return
    other = replace(storage, transposed_codes=not storage.transposed_codes)
    yield Misreading("transposed-codes", "codes are transposed", "codes", storage, other)
    if own and own.is_row_major and width == 4:
        by_columns = replace(own, order="c0 r0 c1", columns=(2 * own.word,))
        other = replace(declared, packing=by_columns, zero_point_packing=own)
        yield Misreading("transposed-codes", "codes were transposed after they were packed", "codes", declared, other)


def _other_packings(own: Packing, frame: Frame) -> dict[Packing, str]:
    """Each order of fields that a packing has, in the words of this one."""
    width = frame.recipe.element.bits
    found = {replace(own, high_first=not own.high_first): "nibbles are swapped"} if width == 4 else {}
    for name, packing in (PACKINGS | _MISTAKEN_PACKINGS).items():
        if width in packing.widths and width < 8:
            other = replace(packing, widths=own.widths, word=own.word, transposed=own.transposed)
            text = _KNOWN_ORDERS.get(name, f"codes are in the order of packed={name}")
            for block in (frame.grid.block_columns, _GGUF_BLOCK):
                found.setdefault(other.in_blocks_of(block), text)
    found.pop(own.in_blocks_of(frame.grid.block_columns), None)
    return found


def _of_the_places_of_scales(storage: Storage, frame: Frame) -> Iterator[Misreading]:
    def moved(scales: ScaleStorage) -> tuple[Literal["scales"], Storage, Storage]:
        return "scales", storage, replace(storage, scales=scales, zero_points=storage.scales)

    sides = frame.grid.down, frame.grid.across
    for name, layout in SCALE_LAYOUTS.items() if frame.has_a_scale_matrix and min(sides) > 1 else ():
        applied, undone = moved(ScaleStorage(layout)), moved(ScaleStorage(layout, undone=True))
        if layout.is_swizzled and layout.padded(*sides) == sides and not layout.exponents:
            yield Misreading("swizzled-scales", f"scales are swizzled in {name} tiles", *applied)
            yield Misreading("unswizzled-scales", f"scales are row-major, and were read as {name} tiles", *undone)
        elif layout.tile == (1, 1) and layout != LINEAR:
            yield Misreading("transposed-scales", "scales are transposed", *applied)
            yield Misreading("transposed-scales", "scales are row-major, and were read as transposed", *undone)
    if frame.grid.count >= _FEWEST_SHIFTED and not frame.recipe.per_tensor:
        for shift, neighbour in ((1, "before"), (-1, "after")):
            text = f"scales are each in the place of the one {neighbour}"
            yield Misreading("shifted-scales", text, *moved(ScaleStorage(shift=shift)))
