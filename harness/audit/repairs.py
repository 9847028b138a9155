"""Other ways to read a weight that is far from its original. One that restores it names the fault."""

import re
from collections.abc import Iterator
from dataclasses import replace

from ...backends.native.layouts import padded_shape
from .damage import with_first_block
from .factors import smoothed_difference
from .flaws import Flaw
from .names import parent_of
from .original import Original, Source
from .pairs import CLEARLY, Difference, Pair, difference, error_of
from .weights import Weight

_NEARBY = (1, -1, 2, -2, 3, -3)
_MOST_SIBLINGS = 16


def repaired(pair: Pair, error: float, original: Original, smoothed: bool) -> Flaw | None:
    """Where the layer is `smoothed`, a repair need only restore it as far as factors for rows and columns."""
    differ: Difference = smoothed_difference if smoothed else difference
    limit = min(CLEARLY * error_of([pair.sample], differ), pair.close)
    tried = ((error_of([other.sample], differ), other, flaw) for other, flaw in _repairs(pair, original))
    least, other, flaw = min(tried, key=lambda each: each[0], default=(limit, pair, None))
    if flaw is None or least >= limit or (restored := error_of(other.parts(), differ)) >= CLEARLY * error:
        return None
    text = f"{pair.weight.subject} {flaw.text}: the error is {error:.3g}, and {restored:.3g} once that is undone"
    return with_first_block(replace(flaw, text=text), pair)


def _repairs(pair: Pair, original: Original) -> Iterator[tuple[Pair, Flaw]]:
    weight = pair.weight
    for source in original.sources(weight):
        for other, flaw in (*_other_codes(weight), *_other_scales(weight)):
            yield replace(pair, weight=other, source=source), flaw
    if weight.shape[0] == weight.shape[1] == pair.source.bands[0][0].rows:
        ((sheet, rows),) = pair.source.bands
        turned = Source(((replace(sheet, turned=not sheet.turned), rows),), pair.source.dtype)
        yield replace(pair, source=turned), Flaw("transposed-codes", "weight is transposed")
    for name, sources in _neighbours(weight, original):
        flaw = Flaw("swapped-modules", f"weight is that of {name}")
        yield from ((replace(pair, source=source), flaw) for source in sources)


def _other_codes(weight: Weight) -> Iterator[tuple[Weight, Flaw]]:
    scheme = weight.scheme
    recipe = scheme.recipe
    if recipe.element.bits == 4:
        yield replace(weight, swapped_nibbles=True), Flaw("nibble-order", "nibbles are swapped")
        if scheme.packing == "int32":
            other = replace(weight, scheme=replace(scheme, packing="awq"))
            yield other, Flaw("nibble-order", "codes are in AutoAWQ's order")
        if scheme.packing == "low" and not weight.shape[1] % 32:
            other = replace(weight, scheme=replace(scheme, packing="gguf"))
            yield other, Flaw("nibble-order", "nibbles are paired as in GGUF")
    if recipe.scheme != "integer":
        return
    text = "codes are in two's complement" if scheme.unsigned else "codes are counted up from the lowest"
    yield replace(weight, scheme=replace(scheme, unsigned=not scheme.unsigned)), Flaw("unsigned-codes", text)
    half = 2 ** (recipe.element.bits - 1)
    for shift in (1, -1, half, -half):
        yield replace(weight, zero_point_shift=shift), Flaw("stored-zero-point", f"zero points are off by {-shift}")
    if weight.zero_points:
        yield replace(weight, zero_point_sign=-1), Flaw("stored-zero-point", "zero points have the wrong sign")


def _other_scales(weight: Weight) -> Iterator[tuple[Weight, Flaw]]:
    scheme = weight.scheme
    recipe = scheme.recipe
    if scheme.second_level:
        other = replace(weight, scheme=replace(scheme, encodes=not scheme.encodes))
        yield other, Flaw("inverse-scales", "global scale is inverted")
    if recipe.scheme == "mx":
        for shift in (1, -1, 2, -2):
            yield replace(weight, exponent_shift=shift), Flaw("scale-bias", f"exponents are off by {-shift}")
    elif not recipe.scale_format:
        yield replace(weight, inverse_scales=True), Flaw("inverse-scales", "scales are inverted")
    sides = weight.scales.rows, weight.scales.columns
    if min(sides) > 1:
        other = replace(weight, scales=replace(weight.scales, turned=not weight.scales.turned))
        yield other, Flaw("transposed-scales", "scales are transposed")
        for layout in ("128x4", "8x4"):
            if padded_shape(*sides, layout) == sides and recipe.block[0] == 1:
                yield replace(weight, layout=layout), Flaw("swizzled-scales", f"scales are swizzled in {layout} tiles")


def _neighbours(weight: Weight, original: Original) -> Iterator[tuple[str, list[Source]]]:
    """The weights with which it may have been mixed up: its siblings, and those of nearby layers and experts."""
    name = weight.module
    siblings = original.checkpoint.children[parent_of(name)]
    names = [each for each in siblings if each != name][:_MOST_SIBLINGS]
    for number in re.finditer(r"(?<=\.)\d+(?=\.)", name):
        names += [f"{name[: number.start()]}{int(number[0]) + step}{name[number.end() :]}" for step in _NEARBY]
    yield from ((other, original.sources(weight, other)) for other in names)
    if weight.expert is not None:
        for expert in (weight.expert + step for step in _NEARBY if weight.expert + step >= 0):
            yield f"expert {expert}", original.sources(replace(weight, expert=expert))
