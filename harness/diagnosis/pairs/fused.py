"""Why two valid fused kernels differ: they round their intermediate in other places, or differ in its last bits."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ....backends.reference.dialects import contrast
from ....backends.spec import Quantized, Task
from ...judge.fused.intermediate import with_intermediate
from ...judge.fused.placements import count_faults, effect_of, fitting_placements, readings
from ...subjects.subject import Subject
from .. import Attribution, among
from ..dialect.observation import Observation
from ..dialect.profile import profile_of

Pair = tuple[Subject, Subject]
Tasks = tuple[Task, Task]
"""One task twice or, after a transform, with each side's intermediate."""
Outputs = tuple[Quantized, Quantized]
_Explain = Callable[[Pair, Tasks, Outputs, Tensor], Iterator[Attribution]]

_LAST_BITS = Attribution("last-bits", "the exp, square root or sums before quantizing differ in their last bits")


def through_the_transform(
    pair: Pair, tasks: Tasks, outputs: Outputs, blocks: Tensor, in_the_quantizer: _Explain
) -> Iterator[Attribution]:
    placements = _placements(pair, tasks, outputs)
    ours, theirs = (_under(*side) for side in zip(tasks, outputs, placements, strict=True))
    one, other = Observation.of(ours, outputs[0], blocks), Observation.of(theirs, outputs[1], blocks)
    assert one.likely is not None and other.likely is not None
    amaxes = one.evidence.tensor_amax[:, 0], other.evidence.tensor_amax[:, 0]
    other_amax = (amaxes[0] != amaxes[1]) & torch.isclose(*amaxes, 2.0**-6, 0) & (one.evidence.results != 0).any(dim=1)

    placed = torch.zeros_like(other_amax)
    if placements[0] != placements[1]:  # Under one and the same quantizer, do the two intermediates give other bits?
        own, crossed = (each.redone({}).evidence for each in (one, replace(one, likely=other.likely)))
        placed = other_amax | (own.scales != crossed.scales) | (own.codes != crossed.codes).any(dim=1)
    last_bits = ~placed & (one.agrees(other) | other.agrees(one) | other_amax)

    for found in in_the_quantizer(pair, (ours, theirs), outputs, blocks[~placed & ~last_bits]):
        assert found.blocks is not None
        if found.id == "unexplained":  # The two quantizers did not get the same values, or may not have.
            left = among(blocks, found.blocks)
            placed |= left & (one.likely != other.likely).any(dim=1)
            last_bits |= left & ~placed & (one.is_uncertain | other.is_uncertain)
            found = found.of(blocks[left & ~placed & ~last_bits])
        yield found
    yield _placement_cause(pair, ours, placements).of(blocks[placed])
    yield _LAST_BITS.of(blocks[last_bits])


def difference_in_amax(pair: Pair, tasks: Tasks, outputs: Outputs) -> Attribution:
    ours, theirs = _placements(pair, tasks, outputs)
    return _LAST_BITS if ours == theirs else _placement_cause(pair, tasks[0], (ours, theirs))


def _under(task: Task, output: Quantized, placement: str) -> Task:
    if task.intermediate and task.intermediate.placement == placement:
        return task
    return with_intermediate(task, output, placement)


def _placements(pair: Pair, tasks: Tasks, outputs: Outputs) -> tuple[str, str]:
    """Each backend's usual one. A file has none, so it gets one that fits: if it can, one that the other side has."""
    choices = []
    for subject, task, output in zip(pair, tasks, outputs, strict=True):
        usual = profile_of(subject, task.recipe).placements[:1]
        judged_so = task.intermediate and usual == [task.intermediate.placement]
        fits = usual and (judged_so or not all(count_faults(*each) for each in readings(task, output, usual[0])))
        choices.append(usual if fits else fitting_placements(task, output))
    theirs = {effect_of(placement, tasks[1]) for placement in choices[1]}
    shared = [placement for placement in choices[0] if effect_of(placement, tasks[0]) in theirs]
    return (shared[0], shared[0]) if shared else (choices[0][0], choices[1][0])


def _placement_cause(pair: Pair, task: Task, placements: tuple[str, str]) -> Attribution:
    shows = {subject.name: placement for subject, placement in zip(pair, placements, strict=True)}
    return Attribution("placement", contrast(task.recipe, "placement", shows), shows=shows)
