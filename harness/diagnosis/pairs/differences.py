"""Why two valid outputs differ."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import compress

import torch
from torch import Tensor

from ....backends.reference import codebook
from ....backends.reference.dialects import contrast, knobs_for, settle
from ....backends.reference.knobs import Dialect
from ....backends.spec import Quantized, Task
from ....backends.spec.formats import raw_bits
from ....reports.model import Stage, Verdict
from ...judge import allowances
from ...judge.evidence import Evidence
from ...judge.nested import Layer, layers
from ...judge.schemes import rules_for
from ...mismatch.stages import differing_blocks
from ...subjects.subject import Subject
from .. import Attribution, among, unless_it_fails
from ..dialect.observation import Observation
from ..dialect.profile import profile_of
from .fused import Outputs, Pair, Tasks, difference_in_amax, through_the_transform

_UNEXPLAINED = Attribution("unexplained", "their arithmetic differs in a way that samebits does not know")


def explain_differences(
    pair: Pair, tasks: Tasks, outputs: Outputs, blocks: Tensor
) -> list[tuple[Attribution, Verdict]]:
    """The causes for the numbered blocks, each as `equivalent` or `dialect`."""
    if not len(blocks):
        return []
    task = tasks[0]
    ours, theirs = (Evidence.of(*side)[blocks] for side in zip(tasks, outputs, strict=True))
    same = torch.zeros(task.grid.count, dtype=torch.bool, device=blocks.device)
    for rows in ours.chunks():
        same[blocks[rows]] = _decode_alike(ours[rows], theirs[rows])
    attributions = [_UNEXPLAINED.of(blocks)]
    with unless_it_fails():
        attributions = list(_attribute(pair, tasks, outputs, blocks))
    causes = []
    for found in attributions:
        assert found.blocks is not None
        for verdict, mask in ((Verdict.DIALECT, ~same[found.blocks]), (Verdict.EQUIVALENT, same[found.blocks])):
            if mask.any():
                causes.append((found.of(found.blocks[mask]), verdict))
    return causes


def _decode_alike(ours: Evidence, theirs: Evidence) -> Tensor:
    """A tensor scale is taken for the amax that it was rounded from. Two stored ones are compared on their own."""
    left = ours.results
    right = theirs.results
    if ours.recipe.two_level and ours.values is None and theirs.values is None:
        alike = torch.isclose(ours.tensor_amax, theirs.tensor_amax, rtol=allowances.ROUNDING.limit, atol=0)
        right = torch.where(alike, replace(theirs, implied_amax=ours.tensor_amax[:, 0]).decoded, right)
    return ((left == right) | (left.isnan() & right.isnan())).all(dim=1)


def explain_scalar_difference(
    pair: Pair, tasks: Tasks, outputs: Outputs, stages: Sequence[Stage]
) -> tuple[Attribution, Verdict]:
    """Every block agrees and both sides are valid, so it is amax, the tensor's scale or the offset that differs."""
    task = tasks[0]
    if not all(each.amax.isfinite() for each in tasks):
        text = "they report the amax of NaN or Inf differently, for which there is no standard"
        return Attribution("non-finite", text), Verdict.DIALECT
    # The two tasks have other amaxes only behind a transform.
    if not torch.equal(task.amaxes, tasks[1].amaxes) and task.amax > allowances.AMAX_FLOOR.limit:
        return difference_in_amax(pair, tasks, outputs), Verdict.DIALECT
    if outputs[0].nested_scales:
        return Attribution("mean", "the nested statistics differ and decode to the same scales"), Verdict.EQUIVALENT
    if any(stage.differing and stage.field.endswith(" scale") for stage in stages):
        return Attribution("tensor-scale", "the two round or guard the tensor's scale differently"), Verdict.DIALECT
    return Attribution("amax-floor", "one side puts a floor under the tensor's amax"), Verdict.DIALECT


def scales_before_nesting(subject: Subject, task: Task) -> Tensor:
    """These are not stored, so they are taken from the backend's dialect."""
    plain = task.recipe.without_nesting
    dialect = settle(plain, profile_of(subject, plain).dialect)
    return codebook.load_with_scales(task.blocks, dialect)[2][:, 0]


def mean_method(subject: Subject, task: Task, output: Quantized, scales: Tensor) -> str | None:
    """The value of the `mean` knob that gives the output's offset."""
    scales = scales.to(subject.own_device)
    for method in knobs_for(task.recipe)["mean"].values:
        if float(codebook.mean(scales, {"mean": method})) == float(output.fields()["offset"]):
            return method
    return None


def _attribute(pair: Pair, tasks: Tasks, outputs: Outputs, blocks: Tensor) -> Iterator[Attribution]:
    task = tasks[0]
    nested = outputs[0].nested_scales is not None
    finite = (Evidence.of(task, outputs[0]).finite & Evidence.of(tasks[1], outputs[1]).finite)[blocks]
    if nested:
        finite &= task.amax.isfinite()
    yield Attribution(
        "non-finite", "they treat NaN and Inf in the input differently, for which there is no standard", blocks[~finite]
    )
    if task.recipe.has_zero_points:
        overflowed = finite & rules_for(task.recipe).undefined(Evidence.of(task, outputs[0])[blocks])[:, 0]
        text = "a range beyond the dtype's largest value has no standard, and the two treat it differently"
        yield Attribution("non-finite", text, blocks[overflowed])
        finite &= ~overflowed
    if any(output.values is not None for output in outputs):
        ours, theirs = (Evidence.of(task, output)[blocks] for output in outputs)
        same_bits = finite & (ours.decoded == theirs.decoded).all(dim=1)
        yield Attribution("decode-order", "the same codes and scales are multiplied out differently", blocks[same_bits])
        finite &= ~same_bits
    if not finite.any():
        return
    if task.recipe.transform:
        yield from through_the_transform(pair, tasks, outputs, blocks[finite], _by_turning_knobs)
    elif nested:
        yield from _through_nesting(pair, task, outputs, blocks[finite])
    else:
        yield from _by_turning_knobs(pair, tasks, outputs, blocks[finite])


def _through_nesting(pair: Pair, task: Task, outputs: Outputs, blocks: Tensor) -> Iterator[Attribution]:
    """A block differs in its own right, or through the nested scales that it shares with others."""
    scales = [scales_before_nesting(subject, task) for subject in pair]
    our_outer, our_inner = layers(task, outputs[0], scales[0])
    their_outer, their_inner = layers(task, outputs[1], scales[1])
    outers = (our_outer.output, their_outer.output)
    own = among(blocks, differing_blocks(our_outer.task, *outers))
    yield from _by_turning_knobs(pair, (our_outer.task, our_outer.task), outers, blocks[own])

    shared = blocks[~own]
    same_offset = torch.equal(*(raw_bits(output.fields()["offset"]) for output in outputs))
    if same_offset and torch.equal(our_inner.task.x, their_inner.task.x):
        yield from _in_the_inner_layer(pair, our_inner, their_inner, shared)
        return
    methods = [mean_method(pair[side], task, outputs[side], scales[side]) for side in (0, 1)]
    is_down_to_the_device = methods == ["torch", "torch"] and pair[0].own_device != pair[1].own_device
    moved = (scales[0] != scales[1]).nonzero()[:, 0]
    if None in methods or (not len(moved) and methods[0] == methods[1] and not is_down_to_the_device):
        yield Attribution("unexplained", "the nested scales differ, in a way that samebits does not know", shared)
    elif len(moved):
        found = next(_by_turning_knobs(pair, (our_outer.task, our_outer.task), outers, moved))
        yield replace(found, text=f"through the nested scales, {found.text}", blocks=shared)
    elif is_down_to_the_device:
        text = "both take the nested offset from torch's mean, which adds in another order on a GPU than on a CPU"
        yield Attribution("mean", text, shared)
    else:
        values = {subject.name: str(method) for subject, method in zip(pair, methods, strict=True)}
        yield Attribution("mean", contrast(task.recipe, "mean", values), shared)


def _in_the_inner_layer(pair: Pair, ours: Layer, theirs: Layer, blocks: Tensor) -> Iterator[Attribution]:
    groups = blocks // ours.span
    for found in _by_turning_knobs(pair, (ours.task, ours.task), (ours.output, theirs.output), groups.unique()):
        assert found.blocks is not None
        yield replace(found, text=f"in the nested scales, {found.text}", blocks=blocks[among(groups, found.blocks)])


def _by_turning_knobs(pair: Pair, tasks: Tasks, outputs: Outputs, blocks: Tensor) -> Iterator[Attribution]:
    """Turn one side's dialect into the other's, a knob at a time, and see which knob moves which block."""
    if not len(blocks):
        return
    task = tasks[0]
    profiles = [profile_of(subject, task.recipe) for subject in pair]
    seen = [Observation.of(*side, blocks) for side in zip(tasks, outputs, strict=True)]
    reproduced = profiles[0].reproduces(task, outputs[0], blocks) & profiles[1].reproduces(tasks[1], outputs[1], blocks)
    ours, theirs = (settle(task.recipe, profile.dialect) for profile in profiles)
    left = torch.ones_like(reproduced)
    turns = _turns(seen[0], seen[1], ours, theirs)
    while (left & reproduced).any() and (turn := next(turns, None)):
        name, moved = turn
        claimed = left & reproduced & moved
        if claimed.any() and not all(profile.can_name(name) for profile in profiles):
            reproduced &= ~claimed
        elif claimed.any():
            left &= ~claimed
            shows = {pair[0].name: ours[name], pair[1].name: theirs[name]}
            text = contrast(task.recipe, name, shows)
            differs = [profile.dialect.get(name) != profile.declared.get(name) for profile in profiles]
            undeclared = tuple(subject.name for subject in compress(pair, differs))
            yield Attribution(name, text, blocks[claimed], shows=shows, undeclared=undeclared)
    if left.any():
        yield _UNEXPLAINED.of(blocks[left])


def _turns(
    we_gave: Observation, they_gave: Observation, ours: Dialect, theirs: Dialect
) -> Iterator[tuple[str, Tensor]]:
    """Knobs with the blocks that they move: first each knob alone, and then one after the other."""
    names = [name for name in ours if ours[name] != theirs[name] and name != "placement"]
    # Behind a transform, their block may differ in its input alone.
    at_stake = ~they_gave.follows(ours) if they_gave.likely is not None else torch.ones_like(they_gave.inside[:, 0])
    for name in names:
        yield name, at_stake & they_gave.follows({**ours, name: theirs[name]})
    dialect = dict(ours)
    for name in names:
        dialect[name] = theirs[name]
        yield name, at_stake & ~we_gave.follows(dialect)
