"""The experiment in which an operand has one scale in every block."""

from dataclasses import replace

import torch

from ....backends.gemm.arguments import Arguments
from ....backends.gemm.task import Operand
from ....backends.spec.formats import raw_bits
from .codes import without_zero_points
from .symptom import CLEAN, GemmSymptom, Sides

HARMLESS = 0.25
"""Every format of scales holds it, and it shows whether it was applied."""


def tried_under(
    scale: float, symptom: GemmSymptom, sides: Sides, keeps_the_largest: bool = False
) -> GemmSymptom | None:
    """The memory around the scales holds it too, since a wrong index may stray there."""

    def with_that_scale(operand: Operand) -> Operand:
        is_kept = operand.scales == (operand.scales.max() if keeps_the_largest and operand.rows else torch.nan)
        return replace(operand, scales=torch.where(is_kept, operand.scales, scale))

    def fill(arguments: Arguments) -> None:
        for name in arguments.tensors.keys() & {f"{which}_scales" for which in sides}:
            bits = raw_bits(arguments.tensors[name])
            arguments.buffers[name].view(bits.dtype).fill_(bits[(0,) * bits.ndim].clone())

    task = symptom.task
    for which in sides:
        task = task.with_operand(which, with_that_scale)
        if which == "b" or not task.from_x:
            task = task.with_operand(which, without_zero_points)
    return symptom.tried(task, CLEAN if keeps_the_largest else replace(CLEAN, adjust=fill))


def is_right_under(scale: float, symptom: GemmSymptom, sides: Sides) -> bool:
    tried = tried_under(scale, symptom, sides)
    return tried is not None and tried.is_valid
