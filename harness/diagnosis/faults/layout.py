"""Faults of place: right codes and scales in the wrong order, or made for a part of the tensor."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ....backends.reference.dialects import without_defects
from ....backends.spec.grid import ceil_div
from ...judge import allowances
from ...judge.blocks import judge_blocks
from ...judge.evidence import Evidence
from .. import Attribution, Symptom, unless_among
from ..dialect.observation import Observation
from ..dialect.profile import profile_of

_LARGEST_SEARCHED = 2**22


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
        is_smaller = (own < task.blocks.amax[symptom.wrong])[:, 0]
        valid = is_smaller & (judge_blocks(replace(local, withheld=frozenset(allowances.COUNTED))) == 0)
        if valid.double().mean() >= (0.5 if symptom.expected else 0.9):
            text = f"each {name} is quantized with its own amax, and only one is stored for the tensor"
            yield Attribution("local-amax", text, symptom.wrong, undone=unless_among(symptom, symptom.wrong[valid]))
            return
