"""Other ways to read a weight that is far from its original. One that restores it names the fault."""

import re
from collections.abc import Iterator
from dataclasses import replace

import torch

from ..files.names import last_word, layer_and_kind, parent_of
from ..flaws import Flaw
from ..weight import Weight
from .changes import Reorder
from .expected.expectations import Expectations
from .factors import smoothed_difference
from .match import CLEARLY, Difference, Match, difference, error_of, usual_error
from .methods.nearness import codes_off, with_first_block
from .rows import OriginalRows

_NEARBY = (1, -1, 2, -2, 3, -3)
_MOST_SIBLINGS = 16
_UNRELATED = 0.5
"""Other rows, or another weight, leave a larger error. So do these misreadings."""
_GRAVE = ("nibble-order", "unsigned-codes", "transposed-codes")
_LEAST_SHARE_OFF = 0.05
"""Under a misreading, more of the codes than this are not the nearest."""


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
                return _undone(best[1], match, error, restored)
        return None

    def _is_in_a_smoothed_layer(self, weight: Weight) -> bool:
        norms = self._expectations.norms
        names = (module.name for module in self._checkpoint.layers[layer_and_kind(weight.module)[0]])
        return any(self._checkpoint.wiring.readers_of(name) and norms.is_smoothed(name) for name in names)

    def _repairs(self, match: Match) -> Iterator[tuple[Match, Flaw]]:
        weight = match.weight
        is_unrelated = match.sample_error >= _UNRELATED
        if is_unrelated and weight.shape[0] == weight.shape[1]:
            transposed = replace(match.source, transposed=not match.source.transposed)
            yield replace(match, source=transposed), Flaw("transposed-codes", "weight is transposed")
        for other, flaw in weight.misread():
            if is_unrelated or flaw.id not in _GRAVE:
                yield replace(match, weight=other), flaw
        if not is_unrelated:
            return
        if match.source.row_order is not None or match.source.column_order is not None:
            unconverted = replace(match.source, row_order=None, column_order=None)
            text = "heads are in the original's order, and llama.cpp needs them in its own"
            yield replace(match, source=unconverted), Flaw("permuted-rows", text)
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
            text = "rows are in llama.cpp's order, with the halves of each head interleaved"
            yield order, f"{text}, once more than this architecture needs" if self._original.converter else text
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


def exact_repair(match: Match, error: float) -> Flaw | None:
    """A misreading under which each code of the sample is the nearest. It needs no large gain to prove it.

    Factors that were fitted to misread weights mean nothing, so the original is also tried as it is.
    """
    for tried in (match,) if match.source.is_exact else (replace(match, source=match.source.unchanged), match):
        if _share_off(tried) < _LEAST_SHARE_OFF:
            return None
        for weight, flaw in match.weight.misread():
            other = replace(tried, weight=weight)
            if flaw.id not in _GRAVE and other.sample_error < match.close and not _share_off(other):
                return _undone(flaw, match, error, error_of(other.parts()))
    return None


def _share_off(match: Match) -> float:
    return float(codes_off(match.sample, match.uncertainty(match.sample)).float().mean())


def _undone(flaw: Flaw, match: Match, error: float, restored: float) -> Flaw:
    errors = f"its relative error is {error:.3g}, and {restored:.3g} once that is undone"
    return with_first_block(replace(flaw, text=f"{match.weight.subject} {flaw.text}: {errors}"), match)
