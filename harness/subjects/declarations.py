"""Searches for the options, and the recipe, under which a user's output would be valid."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...backends.errors import UsageError
from ...backends.native.form import NativeForm
from ...backends.native.layouts import PACKINGS, SCALE_LAYOUTS
from ...backends.native.options import check_form, form_words
from ...backends.native.shapes import FormError
from ...backends.spec import Quantized, Recipe, Task
from ...backends.spec.grid import round_up
from ..judge import judge
from ..judge.evidence import Evidence

_ALIGNMENTS = (4, 8, 16, 32, 64, 128, 256, 512)
_LEAST_LIKENESS = 0.6
"""Right codes come nearer than this to normal data, even where given scales clip it. In a wrong order they do not."""
_MOST_ELEMENTS = 2**16
_MOST_ITEMS = 5


class Sample(NamedTuple):
    task: Task
    returned: Any

    def read(self, form: NativeForm, recipe: Recipe) -> tuple[Task, Quantized] | None:
        task = self.task if recipe == self.task.recipe else replace(self.task, recipe=recipe)
        with suppress(FormError, UsageError):
            check_form(form, recipe)
            return task, form.read(self.returned, task)
        return None

    def is_valid(self, form: NativeForm, recipe: Recipe) -> bool:
        """Another recipe must fit most blocks without the judge's allowances."""
        if (read := self.read(form, recipe)) is None or not (judgement := judge(*read)).valid:
            return False
        allowed = max(map(len, judgement.layers[0].allowed.values()), default=0)
        return recipe == self.task.recipe or 2 * allowed <= self.task.grid.count


@dataclass(frozen=True)
class Declaration:
    form: NativeForm
    recipe: Recipe
    is_valid: bool
    """For the first sample. Otherwise that only comes nearest to its input so."""
    has_other_faults: bool
    """Some sample is still not valid under it."""
    advice: str
    """What to change in the command."""


def kept_for_a_search(returned: Any) -> Any:
    """A copy of its tensors and numbers, in the same dict or tuple. A backend may write to them again."""

    def kept(item: Any) -> Any:
        if isinstance(item, Tensor):
            return deepcopy(item.detach())  # A clone would lose the gaps between a view's columns.
        return item if isinstance(item, int | float) else None

    if isinstance(returned, Mapping):
        return {str(name): kept(item) for name, item in returned.items()}
    return tuple(map(kept, returned)) if isinstance(returned, list | tuple) else kept(returned)


def find_declaration(declared: NativeForm, samples: Sequence[Sample]) -> Declaration | None:
    """The first sample decides, and the others tell apart forms that read it alike. None if nothing is to change."""
    first = samples[0]
    forms, recipe = _best_reading(declared, first)
    alignments = (declared.alignment, None, *_ALIGNMENTS)
    exact = [replace(form, alignment=each, oversized=declared.oversized) for each in alignments for form in forms]
    exact.sort(key=lambda form: len(set(form_words(form)) ^ set(form_words(declared))))
    # `oversized` leaves padding unjudged, so it is taken only where it reads more of the samples.
    reads = {form: [bool(sample.read(form, recipe)) for sample in samples] for form in {*exact, *forms}}
    most = max(reads.values(), default=None)
    candidates = [form for form in exact if reads[form] == most] or [form for form in forms if reads[form] == most]
    best, valid = declared, []
    for form in dict.fromkeys(candidates):
        fits = [sample.is_valid(form, recipe) for sample in samples]
        if fits > valid:
            best, valid = form, fits
        if all(valid):
            break
    if any(sample.read(declared, sample.task.recipe) and not sample.read(best, recipe) for sample in samples):
        return None  # It fits only by an accident of the first sample's shape.
    advice = _advice(form_words(declared), form_words(best), None if recipe == first.task.recipe else recipe)
    return Declaration(best, recipe, valid[0], not all(valid), advice) if valid and advice else None


def _advice(old: Sequence[str], new: Sequence[str], recipe: Recipe | None) -> str:
    added = ",".join(word for word in new if word not in old)
    dropped = ",".join(word for word in old if word not in new)
    steps = []
    if added:
        steps.append(f"declare {added} in place of {dropped}" if dropped else f"declare {added}")
    elif dropped:
        steps.append(f"leave out {dropped}")
    if recipe:
        steps.append(f"use --recipe {recipe}")
    return " and ".join(steps)


def advice_for(unread: Sample, declaration: Declaration | None) -> str:
    """What follows the error for an output that could not be read, if the declaration reads it."""
    if declaration is None or unread.read(declaration.form, declaration.recipe) is None:
        return ""
    if declaration.has_other_faults:
        return f"; {declaration.advice} to have it read, which will show another fault"
    return f"; it is valid if you {declaration.advice}"


def _best_reading(declared: NativeForm, sample: Sample) -> tuple[list[NativeForm], Recipe]:
    """Forms that read the sample alike, and a recipe. If it is valid under none, it is the sample's own."""
    own = sample.task.recipe
    # Under these the same bytes are read in another way.
    bases = [own, *(other for other in own.siblings() if _how_it_reads(other) != _how_it_reads(own))]
    if own.scheme == "integer" and not own.given:
        bases.append(own.but(rule="absmax" if own.has_zero_points else "minmax"))
    nearest = _nearest_forms(declared, sample, own)
    for base in bases:
        forms = nearest if base == own else _nearest_forms(declared, sample, base)
        best_by_naming = {form.returns: form for form in reversed(forms)}
        for recipe in (base, *base.siblings()):
            if any(sample.is_valid(form, recipe) for form in best_by_naming.values()):
                return forms, recipe
    return nearest, own


def _how_it_reads(recipe: Recipe) -> tuple[str, bool]:
    return recipe.element.name, recipe.pow2


def _nearest_forms(declared: NativeForm, sample: Sample, recipe: Recipe) -> list[NativeForm]:
    """Those under which it decodes most like its input, the one with least error first. Each takes any padding."""
    flag = (False, True)
    grid = sample.task.grid
    by_size = {(round_up(grid.rows, each), round_up(grid.columns, each)): each for each in (*_ALIGNMENTS, 1)}
    choices = {
        "returns": _namings(declared, sample.returned, recipe),
        "packed": (None, *(name for name in PACKINGS if recipe.element.bits in PACKINGS[name].widths)),
        "scale_layout": tuple(SCALE_LAYOUTS),
        "zero_point_layout": (None, "linear", "transposed") if recipe.has_zero_points else (None,),
        "transposed": flag,
        "unsigned": flag if recipe.scheme == "integer" else (False,),
        "inverse": (False,) if recipe.scale_format else flag,
        "alignment": [each if each > 1 else None for each in by_size.values()],
    }
    likeness, errors = {}, {}
    for values in product(*choices.values()):
        form = replace(declared, **dict(zip(choices, values, strict=True)), oversized=True)
        if read := sample.read(form, recipe):
            likeness[form], errors[form] = _likeness_and_error(*read)
    best = max([_LEAST_LIKENESS, *likeness.values()])
    return sorted((form for form in likeness if likeness[form] > best - 1e-12), key=errors.__getitem__)


def _likeness_and_error(task: Task, output: Quantized) -> tuple[float, float]:
    """Likeness is the cosine of decoded values and input, which a factor for the whole tensor leaves as it is."""
    step = max(output.codes.numel() // _MOST_ELEMENTS, 1) | 1
    seen = Evidence.of(task, output)[::step]
    decoded, inputs = (each[seen.finite].nan_to_num(0, 0, 0).flatten() for each in (seen.decoded, seen.inputs))
    cosine = torch.dot(decoded, inputs) / (decoded.norm() * inputs.norm())
    return float(cosine.nan_to_num(0)), float((decoded - inputs).norm())


def _namings(declared: NativeForm, returned: Any, recipe: Recipe) -> list[tuple[str, ...]]:
    """What the items of a tuple may be. No tensor is passed over, since it might be wrong."""
    if declared.returns or not isinstance(returned, tuple) or len(returned) > _MOST_ITEMS:
        return [declared.returns]
    fields = [each for each in reversed(recipe.fields) if not each.derived]

    def names_for(item: Any) -> list[str]:
        if item is None:
            return ["_"]
        is_one_number = not isinstance(item, Tensor) or item.numel() == 1
        return [each.name for each in fields if is_one_number or each.per != "tensor" or not recipe.is_one_tensor]

    namings = product(*map(names_for, returned))
    return [(), *(names for names in namings if all(name == "_" or names.count(name) == 1 for name in names))]
