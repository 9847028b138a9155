"""Output that is right but for how it is laid out, or right for a neighbouring recipe."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

import torch
from torch import Tensor

from ...backends.native import layouts
from ...backends.spec.formats import E8M0
from ...backends.spec.quantized import Quantized
from ...backends.spec.recipes import Recipe
from ...backends.spec.task import Task
from ..judge.blocks import judge_blocks
from ..judge.evidence import Evidence
from . import Attribution, Symptom
from .observation import Observation
from .profile import is_valid_for, profile_of

_Rearranged = tuple[Attribution, Tensor]


def by_layout(symptom: Symptom) -> Iterator[Attribution]:
    """The first rearrangement that leaves at most a tenth as many blocks wrong."""
    task = symptom.task
    output = symptom.output
    candidates = chain(
        ((found, replace(output, codes=codes.reshape(task.grid.shape))) for found, codes in _other_codes(task, output)),
        ((found, replace(output, scales=scales)) for found, scales in _moved_scales(output.scales)),
        ((found, replace(output, scales=scales)) for found, scales in _reread_scales(task.recipe, output.scales)),
    )
    for found, mended in candidates:
        if int(judge_blocks(Evidence.of(task, mended)).count_nonzero()) <= len(symptom.wrong) // 10:
            yield found.of(symptom.wrong)
            return


def by_other_recipe(symptom: Symptom) -> Iterator[Attribution]:
    """A recipe, one option away, under which this output is valid, and so is the backend's on the probes."""
    task = symptom.task
    for recipe in task.recipe.siblings():
        if not is_valid_for(recipe, task, symptom.output):
            continue
        # Being let through by one of the judge's allowances is not enough: most scales must be the rule's own.
        seen = Observation.of(replace(task, recipe=recipe), symptom.output, symptom.wrong)
        own_scale = torch.isclose(seen.evidence.scale_values, seen.redone({}).evidence.scale_values, atol=0)
        if own_scale.double().mean() >= 0.5 and profile_of(symptom.subject, task.recipe).is_valid_for(recipe):
            text = f"the output fits {recipe} exactly; if that is meant, say so in --recipe"
            yield Attribution("other-recipe", text, symptom.wrong)
            return


def _other_codes(task: Task, output: Quantized) -> Iterator[_Rearranged]:
    grid = task.grid
    codes = output.codes.reshape(grid.rows, grid.columns)
    if task.recipe.element.bits == 4:
        swapped = layouts.unpack(layouts.pack(codes, "low"), "high")[:, : grid.columns]
        text = "the two codes of each byte look swapped: the nibble order is reversed"
        yield Attribution("nibble-order", text), swapped
        if grid.block_rows == 1 and not grid.ragged:
            halves = codes.reshape(-1, grid.size // 2, 2).transpose(1, 2)
            yield Attribution("nibble-order", "each byte looks to pair element j with j + half a block"), halves
    if min(grid.rows, grid.columns) > 1:
        yield Attribution("transposed-codes", "the codes look transposed"), codes.reshape(grid.columns, grid.rows).T


def _moved_scales(scales: Tensor) -> Iterator[_Rearranged]:
    if scales.ndim == 2 and scales.numel() > 1:
        rows, across = scales.shape
        for layout in layouts.SWIZZLED:
            if layouts.padded_shape(rows, across, layout) == (rows, across):
                text = f"these scales look {layout}-swizzled; if that is meant, declare scales={layout}"
                yield Attribution("swizzled-scales", text), layouts.restore(scales, rows, across, layout)
                text = f"these scales look row-major, not {layout}-swizzled as declared"
                yield Attribution("unswizzled-scales", text), layouts.arrange(scales, layout).view(rows, across)
        text = "these scales look transposed; if that is meant, declare scales=transposed"
        yield Attribution("transposed-scales", text), layouts.restore(scales, rows, across, "transposed")
        text = "these scales look row-major, not transposed as declared"
        yield Attribution("transposed-scales", text), scales.T.reshape(rows, across)
    if scales.numel() > 8:
        shifted = Attribution("shifted-scales", "each scale looks stored in the place of its neighbour's")
        for step in (1, -1):
            yield shifted, scales.flatten().roll(step).view(scales.shape)


def _reread_scales(recipe: Recipe, scales: Tensor) -> Iterator[_Rearranged]:
    text = "these scales look inverted: they encode where they should decode"
    if recipe.scale_format is None:
        yield Attribution("inverse-scales", f"{text}; if that is meant, declare inverse=true"), scales.reciprocal()
    elif recipe.scale_format is E8M0:
        yield Attribution("inverse-scales", text), 254 - scales
        for bias in (126, 128, 0):
            text = f"the scale bytes look biased by {bias}, not by 127"
            yield Attribution("scale-bias", text), scales + (127 - bias) % 256
