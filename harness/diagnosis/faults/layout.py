"""Faults of place: right codes and scales in the wrong order, or made for a part of the tensor."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

import torch
from torch import Tensor
from torch.nn.functional import pad

from ....backends.native import layouts
from ....backends.native.packing import signed
from ....backends.reference.dialects import without_defects
from ....backends.spec.formats import E8M0, Integers
from ....backends.spec.grid import ceil_div
from ....backends.spec.quantized import Quantized
from ....backends.spec.recipes import Recipe
from ....backends.spec.task import Task
from ...judge import allowances
from ...judge.blocks import judge_blocks
from ...judge.evidence import Evidence
from .. import Attribution, Symptom, unless_among
from ..dialect.observation import Observation
from ..dialect.profile import profile_of

_LARGEST_SEARCHED = 2**22

_Rearranged = tuple[Attribution, Tensor]


def rearrangements(task: Task, output: Quantized) -> Iterator[tuple[Attribution, Quantized]]:
    """Other ways to read the same bytes. No two have the same text."""
    if output.values is not None:
        return
    yield from _reread_integers(task.recipe, output)
    for found, codes in _other_codes(task, output):
        yield found, replace(output, codes=codes.reshape(task.grid.shape))
    if task.recipe.given and not task.recipe.two_level:  # Those scales are the caller's.
        return
    for found, scales in chain(_moved_scales(output.scales), _reread_scales(task.recipe, output.scales)):
        yield found, replace(output, scales=scales)


def by_misplacement(symptom: Symptom) -> Iterator[Attribution]:
    """The right scales, or the right blocks of codes, are all there, in an order that no layout has."""
    task = symptom.task
    output = symptom.output
    if output.values is not None or len(symptom.wrong) < 2 or task.x.numel() > _LARGEST_SEARCHED:
        return
    seen = Observation.of(task, output, torch.arange(task.grid.count, device=symptom.wrong.device))
    expected = seen.redone(without_defects(task.recipe, profile_of(symptom.subject, task.recipe).dialect)).evidence
    given = seen.evidence
    in_place = replace(given, scales=expected.scales)
    text = "the right scales are stored in the wrong places, as when their rows have another order or pitch"
    scales = Attribution("misplaced-scales", text, symptom.wrong, undone=lambda rows: judge_blocks(in_place[rows]))
    text = "the right blocks of codes are stored in the wrong places, as when rows or tiles are in another order"
    codes = Attribution("misplaced-codes", text, symptom.wrong)
    if symptom.expected:
        yield from (scales, codes)
    elif (given.code_values == expected.code_values)[symptom.wrong].double().mean() >= 0.99:
        stored = torch.cat((given.scales, output.padding.get("scales", given.scales.new_empty(0))))
        if _is_a_shuffle(_roughly(stored), _roughly(expected.scales), symptom.wrong, missing=0.1):
            yield scales
    elif _is_a_shuffle(_fingerprints(given), _fingerprints(expected), symptom.wrong, missing=0.3):
        yield codes


def _roughly(scales: Tensor) -> Tensor:
    """Float scales without their last bits, in which dialects differ."""
    return (scales.view(torch.int32) + 2**9) >> 10 if scales.is_floating_point() else scales.int()


def _fingerprints(evidence: Evidence) -> Tensor:
    """A number for each block, which its first codes give."""
    first = evidence.code_values[:, :16].nan_to_num(0)
    return first @ torch.arange(2, 2 + first.shape[1], dtype=first.dtype, device=first.device).sqrt()


def _is_a_shuffle(ours: Tensor, theirs: Tensor, wrong: Tensor, missing: float) -> bool:
    """Whether the wrong blocks' numbers are out of place, while both sides have the same but for so large a share."""
    moved = int((ours[wrong] != theirs[wrong]).sum())
    kinds, places = torch.cat((ours, theirs)).unique(return_inverse=True)
    our_counts, their_counts = (each.bincount(minlength=len(kinds)) for each in places.split([len(ours), len(theirs)]))
    unmatched = int((our_counts - their_counts)[kinds != 0].abs().sum())
    return moved >= 0.8 * len(wrong) and unmatched <= missing * moved


def by_local_amax(symptom: Symptom) -> Iterator[Attribution]:
    """The wrong blocks are valid under the amax of their own part of the tensor."""
    task = symptom.task
    grid = task.grid
    if not task.recipe.has_amax or task.recipe.has_zero_points or (len(symptom.wrong) < 4 and not symptom.expected):
        return
    seen = Evidence.of(task, symptom.output)[symptom.wrong]
    amaxes = task.blocks.x.abs().amax(dim=1).float()
    number = torch.arange(grid.count, device=amaxes.device)
    down = number // grid.across
    parts = {
        "half of the rows": down // ceil_div(grid.down, 2),
        "half of the columns": number % grid.across // ceil_div(grid.across, 2),
        "third of the rows": down // ceil_div(grid.down, 3),
        "run of 128 rows": down * grid.block_rows // 128,
        "row": down,
    }
    for name, part in parts.items():
        own = amaxes.new_zeros(grid.count).scatter_reduce(0, part, amaxes, "amax")[part[symptom.wrong], None]
        local = replace(seen, blocks=replace(seen.blocks, amax=own), implied_amax=None)
        if task.recipe.blocking.one_scale:
            local = replace(local, scales=own[:, 0] / task.recipe.target)
        valid = (judge_blocks(replace(local, withheld=frozenset(allowances.COUNTED))) == 0) & (
            own < task.blocks.amax[symptom.wrong]
        )[:, 0]
        if valid.double().mean() >= (0.5 if symptom.expected else 0.9):
            text = f"each {name} is quantized with its own amax, and only one is stored for the tensor"
            yield Attribution("local-amax", text, symptom.wrong, undone=unless_among(symptom, symptom.wrong[valid]))
            return


def _other_codes(task: Task, output: Quantized) -> Iterator[_Rearranged]:
    grid = task.grid
    codes = output.codes.reshape(grid.rows, grid.columns)
    if task.recipe.element.bits == 4:
        swapped = pad(codes, (0, grid.columns % 2)).unflatten(1, (-1, 2)).flip(2).flatten(1)[:, : grid.columns]
        text = "the two codes of each byte look swapped: the nibble order is reversed"
        yield Attribution("nibble-order", text), swapped
        if grid.block_rows == 1 and grid.size % 2 == 0 and not grid.ragged:
            halves = codes.reshape(-1, grid.size // 2, 2).transpose(1, 2)
            yield Attribution("nibble-order", "each byte looks to pair element j with j + half a block"), halves
    if min(grid.rows, grid.columns) > 1 and task.live_rows is None:  # Idle rows have been blanked.
        yield Attribution("transposed-codes", "the codes look transposed"), codes.reshape(grid.columns, grid.rows).T


def _reread_integers(recipe: Recipe, output: Quantized) -> Iterator[tuple[Attribution, Quantized]]:
    if not isinstance(recipe.element, Integers):
        return
    bits = recipe.element.bits
    zero_points = output.zero_points
    codes = signed(output.codes.view(torch.uint8) & (2**bits - 1), bits, unsigned=True)
    text = f"the codes look unsigned, counted from {-(2 ** (bits - 1))}; if that is meant, declare unsigned=true"
    shifted = None if zero_points is None else zero_points % 2**bits - 2 ** (bits - 1)
    yield Attribution("unsigned-codes", text), replace(output, codes=codes, zero_points=shifted)
    if zero_points is None:
        return
    others = {
        "look unsigned, and the codes signed": shifted,
        "have the wrong sign": -zero_points,
        "are stored less 1": zero_points + 1,
        "are stored plus 1": zero_points - 1,
    }
    for how, mended in others.items():
        yield Attribution("stored-zero-point", f"the zero points {how}"), replace(output, zero_points=mended)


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
        for step, which in ((1, "the one before it"), (-1, "the one after it")):
            text = f"each scale looks stored in the place of {which}"
            yield Attribution("shifted-scales", text), scales.flatten().roll(step).view(scales.shape)


def _reread_scales(recipe: Recipe, scales: Tensor) -> Iterator[_Rearranged]:
    text = "these scales look inverted: they encode where they should decode"
    if recipe.scale_format is None:
        yield Attribution("inverse-scales", f"{text}; if that is meant, declare inverse=true"), scales.reciprocal()
    elif recipe.scale_format is E8M0:
        yield Attribution("inverse-scales", text), 254 - scales
        for bias in (126, 128, 0) if scales.any() else ():  # Byte 0 has faults of its own.
            text = f"the scale bytes look biased by {bias}, not by 127"
            if bias:
                text += f": values decode 2 times too {'small' if bias < 127 else 'large'}"
            yield Attribution("scale-bias", text), scales + (127 - bias) % 256
