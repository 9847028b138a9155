"""Where did a fused kernel round its intermediate? One placement must explain its whole output."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ....backends.spec import Quantized, Task
from ..blocks import element_faults
from ..evidence import Evidence
from ..rules import Rule
from ..tensor_level import hidden_readings, wrong_fields
from .intermediate import with_intermediate
from .intervals import bounds

_LEAST_TIES = 64
"""So many ties do not all go one way by chance."""


def placements_of(task: Task, likeliest: str | None = None) -> list[str]:
    """Those that can differ for this input."""
    distinct = {}
    for placement in sorted(task.transform.placements, key=lambda placement: placement != likeliest):
        distinct.setdefault(effect_of(placement, task), placement)
    return list(distinct.values())


def effect_of(placement: str, task: Task) -> tuple[str, ...]:
    """What it comes to for the input's dtype. Rounding to float32 is none."""
    transform = task.transform
    dtype = torch.bfloat16 if placement.startswith("bf16") else task.x.dtype
    steps = transform.placements[placement].split()
    in_any_dtype = (*transform.methods, *transform.orders)
    return tuple(f"{step} {dtype}" for step in steps if dtype != torch.float32 or step in in_any_dtype)


def readings(
    task: Task, output: Quantized, placement: str, mistake: str | None = None
) -> Iterator[tuple[Task, Quantized]]:
    """The task with an intermediate, under each tensor scale that the output may have used out of sight."""
    within = bounds(task, placement, mistake)
    completed = with_intermediate(task, output, placement, within)
    yield completed, output
    if output.values is None:
        for other in hidden_readings(completed, output):
            yield with_intermediate(task, other, placement, within), other


def count_faults(task: Task, output: Quantized) -> int:
    """How many elements, and fields of the whole tensor, break a rule."""
    evidence = Evidence.of(task, output)
    elements = sum(int(element_faults(evidence[rows]).count_nonzero()) for rows in evidence.chunks())
    return elements + len(wrong_fields(task, output))


def fitting_placements(task: Task, output: Quantized) -> list[str]:
    """Those that leave the fewest faults in this output, which for a valid one is none."""
    faults = {
        placement: min(count_faults(*reading) for reading in readings(task, output, placement))
        for placement in task.transform.placements
    }
    return [placement for placement, count in faults.items() if count == min(faults.values())]


def has_a_tie_rule(task: Task, output: Quantized, broken: Tensor) -> bool:
    """Whether only exact ties are wrong, and all go one way. A placement with wider bounds must not excuse that."""
    if (broken > Rule.TIE).any():
        return False
    evidence = Evidence.of(task, output)[broken.nonzero()[:1024, 0]]
    evidence = replace(evidence, values=None)
    wrong = element_faults(evidence) == Rule.TIE
    moves = (evidence.code_values - evidence.scaled)[wrong].sign()
    outwards = moves * evidence.scaled[wrong].sign()
    return len(moves) >= _LEAST_TIES and len(moves) in (int(moves.sum().abs()), int(outwards.sum().abs()))
