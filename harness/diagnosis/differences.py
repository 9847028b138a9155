"""Why two valid outputs differ."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ...backends.protocol import Quantized, Task
from ...backends.reference import codebook
from ...backends.reference.dialects import knobs_for, settle
from ...backends.spec.formats import raw_bits
from ...reports.model import Cause, Verdict
from ..judge import Evidence
from ..judge.nested import levels
from ..mismatch.stages import differing_blocks
from ..subjects.subject import Subject
from . import Attribution
from .observation import Observation

Pair = tuple[Subject, Subject]
Outputs = tuple[Quantized, Quantized]


def explain_differences(pair: Pair, task: Task, outputs: Outputs, blocks: Tensor) -> list[Cause]:
    """The causes for the numbered blocks, each as `equivalent` or `dialect`."""
    ours, theirs = (Evidence.of(task, output)[blocks] for output in outputs)
    same = torch.zeros(task.grid.count, dtype=torch.bool, device=blocks.device)
    for rows in ours.chunks():
        left, right = ours[rows].decoded(), theirs[rows].decoded()
        same[blocks[rows]] = ((left == right) | (left.isnan() & right.isnan())).all(dim=1)
    causes = []
    for found in _attribute(pair, task, outputs, blocks):
        assert found.blocks is not None
        for verdict, mask in ((Verdict.DIALECT, ~same[found.blocks]), (Verdict.EQUIVALENT, same[found.blocks])):
            if mask.any():
                causes.append(Attribution(found.id, found.text, found.blocks[mask]).cause(verdict))
    return causes


def _attribute(pair: Pair, task: Task, outputs: Outputs, blocks: Tensor) -> Iterator[Attribution]:
    finite = Evidence.of(task, outputs[0]).finite[blocks] & (task.amax.isfinite() | (not task.recipe.nested))
    yield Attribution("non-finite", "NaN and Inf have no standard, and the two treat them differently", blocks[~finite])
    if finite.any():
        yield from (_nested if task.recipe.nested else _by_knob)(pair, task, outputs, blocks[finite])


def _nested(pair: Pair, task: Task, outputs: Outputs, blocks: Tensor) -> Iterator[Attribution]:
    """A block differs in its own right, or through the statistics that it shares with others."""
    scales = [dialect_scales(subject, task) for subject in pair]
    (outer, inner), (their_outer, their_inner) = map(levels, (task, task), outputs, scales)
    plain, sides = outer[0], (outer[1], their_outer[1])
    own = torch.isin(blocks, differing_blocks(plain, *sides))
    yield from _by_knob(pair, plain, sides, blocks[own])

    blocks, size = blocks[~own], inner[0].grid.size
    offsets = [output.statistics.offset for output in outputs if output.statistics]
    same_offset = torch.equal(*map(raw_bits, offsets))
    if same_offset and torch.equal(inner[0].x, their_inner[0].x):
        for found in _by_knob(pair, inner[0], (inner[1], their_inner[1]), (blocks // size).unique()):
            assert found.blocks is not None
            shared = blocks[torch.isin(blocks // size, found.blocks)]
            yield Attribution(found.id, f"in the nested scales, {found.text}", shared)
        return
    methods = [mean_method(subject, task, *stored) for subject, *stored in zip(pair, scales, offsets, strict=True)]
    if methods == ["torch", "torch"]:  # Its order of summation depends on the device.
        methods = [f"torch on {subject.own_device}" for subject in pair]
    moved = (scales[0] != scales[1]).nonzero()[:, 0]
    if None in methods or not (len(moved) or methods[0] != methods[1]):
        yield Attribution("unexplained", "the nested statistics differ, and no known dialect gives both", blocks)
    elif len(moved):
        found = next(
            found for found in _by_knob(pair, plain, sides, moved) if found.blocks is not None and len(found.blocks)
        )
        yield replace(found, text=f"through the nested scales, {found.text}", blocks=blocks)
    else:
        yield Attribution("mean", _contrast(pair, knobs_for(task.recipe)["mean"].about, *map(str, methods)), blocks)


def dialect_scales(subject: Subject, task: Task) -> Tensor:
    """The scales before nesting, which are not stored, as the backend's dialect gives them."""
    plain = task.recipe.but(nested="false")
    return codebook.load_with_scales(task.blocks, settle(plain, subject.profile(plain).dialect))[2][:, 0]


def mean_method(subject: Subject, task: Task, scales: Tensor, offset: Tensor) -> str | None:
    """The value of the `mean` knob that gives this offset."""
    scales = scales.to(subject.own_device)
    methods = knobs_for(task.recipe)["mean"].values
    return next((m for m in methods if float(codebook.mean(scales, {"mean": m})) == float(offset)), None)


def _contrast(pair: Pair, about: str, ours: str, theirs: str) -> str:
    return f"{about}: {pair[0].name} has {ours}, {pair[1].name} has {theirs}"


def _by_knob(pair: Pair, task: Task, outputs: Outputs, blocks: Tensor) -> Iterator[Attribution]:
    """Turn one side's dialect into the other's, a knob at a time, and see which knob moves which block."""
    if not len(blocks):
        return
    recipe, profiles = task.recipe, [subject.profile(task.recipe) for subject in pair]
    seen = [Observation.of(task, output, blocks) for output in outputs]
    unclaimed = profiles[0].reproduces(seen[0]) & profiles[1].reproduces(seen[1])
    ours, theirs = (settle(recipe, profile.dialect) for profile in profiles)
    names = [name for name in ours if ours[name] != theirs[name]] if unclaimed.any() else []
    left = torch.ones_like(unclaimed)
    for alone in (True, False):
        dialect = dict(ours)
        for name in names:
            if not unclaimed.any():
                break
            dialect = {**(ours if alone else dialect), name: theirs[name]}
            claimed = unclaimed & (seen[1].follows(dialect) if alone else ~seen[0].follows(dialect))
            unclaimed &= ~claimed
            left &= ~claimed
            yield Attribution(
                name, _contrast(pair, knobs_for(recipe)[name].about, ours[name], theirs[name]), blocks[claimed]
            )
    yield Attribution("unexplained", "no dialect reproduces both, so the cause is unexplained", blocks[left])
