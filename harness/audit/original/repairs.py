"""Other ways to read a weight that is far from its original. One that restores it names the fault."""

import re
from collections.abc import Iterator
from dataclasses import replace

import torch

from ....backends.native.layouts import padded_shape
from ..files.names import last_word, layer_and_kind, parent_of
from ..flaws import Flaw
from ..weight import Weight
from .changes import Reorder
from .expected.expectations import Expectations
from .factors import smoothed_difference
from .match import CLEARLY, Difference, Match, difference, error_of, usual_error
from .methods.rounding import with_first_block
from .rows import OriginalRows

_NEARBY = (1, -1, 2, -2, 3, -3)
_MOST_SIBLINGS = 16
_UNRELATED = 0.5
"""Other rows, or another weight, leave a larger error. So does every misreading but these."""
_MILD = ("stored-zero-point", "scale-bias", "swizzled-scales", "transposed-scales", "inverse-scales")


class Repairs:
    def __init__(self, expectations: Expectations) -> None:
        self._expectations = expectations
        self._original = expectations.original
        self._checkpoint = expectations.original.checkpoint

    def restoring(self, match: Match, error: float) -> Flaw | None:
        """A fault in both ends of a link hides its factors. So there a repair need only restore it as far as those."""
        if CLEARLY * match.sample_ratio < 1:
            return None
        differs: list[Difference] = [difference]
        if self._checkpoint.wiring.link_of(match.weight.module) and self._is_in_a_smoothed_layer(match.weight):
            differs.append(smoothed_difference)
        for differ in differs:
            limit = min(CLEARLY * usual_error(match.sample, differ), match.close)
            best = None
            for other, flaw in self._repairs(match):
                if (left := usual_error(other.sample, differ)) < limit:
                    limit, best = left, (other, flaw)
                if left < 1.1 * match.ideal_error:
                    break
            if best and (restored := error_of(best[0].parts(), differ)) < CLEARLY * error:
                undone = f"its relative error is {error:.3g}, and {restored:.3g} once that is undone"
                text = f"{match.weight.subject} {best[1].text}: {undone}"
                return with_first_block(replace(best[1], text=text), match)
        return None

    def _is_in_a_smoothed_layer(self, weight: Weight) -> bool:
        norms = self._expectations.norms
        names = (module.name for module in self._checkpoint.layers[layer_and_kind(weight.module)[0]])
        return any(self._checkpoint.wiring.readers_of(name) and norms.is_smoothed(name) for name in names)

    def _repairs(self, match: Match) -> Iterator[tuple[Match, Flaw]]:
        weight = match.weight
        for other, flaw in (*_other_codes(weight), *_other_scales(weight)):
            if flaw.id in _MILD or match.sample_error >= _UNRELATED:
                yield replace(match, weight=other), flaw
        if match.sample_error < _UNRELATED:
            return
        if weight.shape[0] == weight.shape[1]:
            transposed = replace(match.source, transposed=not match.source.transposed)
            yield replace(match, source=transposed), Flaw("transposed-codes", "weight is transposed")
        for order, text in self._other_orders(weight):
            changes = (*match.source.row_changes, Reorder(order, ""))
            yield replace(match, source=replace(match.source, row_changes=changes)), Flaw("permuted-rows", text)
        for name, source in self._neighbours(weight):
            if source:
                yield replace(match, source=source), Flaw("swapped-modules", f"weight is that of {name}")

    def _other_orders(self, weight: Weight) -> Iterator[tuple[torch.Tensor, str]]:
        rows = weight.shape[0]
        head = self._checkpoint.folder.architecture.head_dim
        word = last_word(weight.module)
        if word in ("q_proj", "k_proj") and head and not head % 2 and not rows % head:
            order = torch.arange(head).view(2, -1).T.flatten()
            yield order, "rows are in llama.cpp's order, with the halves of each head interleaved"
            yield order.argsort(), "rows are in the order that undoes llama.cpp's, which the original never had"
        if word == "gate_up_proj" and not rows % 2:
            yield torch.arange(rows).roll(rows // 2), "rows have up before gate"

    def _neighbours(self, weight: Weight) -> Iterator[tuple[str, OriginalRows | None]]:
        """The weights with which it may have been mixed up: its siblings, and those of nearby layers and experts."""
        name = weight.module
        names = [each for each in self._checkpoint.children[parent_of(name)] if each != name][:_MOST_SIBLINGS]
        for number in re.finditer(r"(?<=\.)\d+(?=\.)", name):
            names += [f"{name[: number.start()]}{int(number[0]) + step}{name[number.end() :]}" for step in _NEARBY]
        for other in names:
            if found := self._original.source(weight, other):
                # What was changed with it came along.
                is_ours = other in self._checkpoint.modules and self._checkpoint.shape_of(other) == weight.shape
                yield other, self._expectations.source(replace(weight, module=other), found) if is_ours else found
        if weight.expert is not None:
            for expert in (weight.expert + step for step in _NEARBY if weight.expert + step >= 0):
                yield f"expert {expert}", self._original.source(weight, expert=expert)


def _other_codes(weight: Weight) -> Iterator[tuple[Weight, Flaw]]:
    format = weight.format
    recipe = format.recipe
    if recipe.element.bits == 4:
        yield replace(weight, swapped_nibbles=True), Flaw("nibble-order", "nibbles are swapped")
        if format.packing == "int32":
            other = replace(weight, format=replace(format, packing="awq"))
            yield other, Flaw("nibble-order", "codes are in AutoAWQ's order")
        if format.packing == "low" and not weight.shape[1] % 32:
            other = replace(weight, format=replace(format, packing="gguf"))
            yield other, Flaw("nibble-order", "nibbles are paired as in GGUF")
    if recipe.scheme != "integer":
        return
    text = "codes are in two's complement" if format.unsigned else "codes are counted up from the lowest"
    yield replace(weight, format=replace(format, unsigned=not format.unsigned)), Flaw("unsigned-codes", text)
    half = 2 ** (recipe.element.bits - 1)
    for shift in (1, -1, half, -half):
        yield replace(weight, zero_point_shift=shift), Flaw("stored-zero-point", f"zero points are off by {-shift}")
    if weight.zero_points:
        yield replace(weight, zero_point_sign=-1), Flaw("stored-zero-point", "zero points have the wrong sign")


def _other_scales(weight: Weight) -> Iterator[tuple[Weight, Flaw]]:
    format = weight.format
    recipe = format.recipe
    if format.second_level:
        other = replace(weight, format=replace(format, encodes=not format.encodes))
        yield other, Flaw("inverse-scales", "global scale is inverted")
    if recipe.scheme == "mx":
        for shift in (1, -1, 2, -2):
            yield replace(weight, exponent_shift=shift), Flaw("scale-bias", f"exponents are off by {-shift}")
    elif not recipe.scale_format:
        yield replace(weight, inverse_scales=True), Flaw("inverse-scales", "scales are inverted")
    sides = weight.scales.rows, weight.scales.columns
    if min(sides) > 1:
        other = replace(weight, scales=replace(weight.scales, transposed=not weight.scales.transposed))
        yield other, Flaw("transposed-scales", "scales are transposed")
        for layout in ("128x4", "8x4"):
            if padded_shape(*sides, layout) == sides and recipe.block[0] == 1:
                yield replace(weight, layout=layout), Flaw("swizzled-scales", f"scales are swizzled in {layout} tiles")
