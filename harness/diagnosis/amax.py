"""Why the tensor's amax, or a nested codebook's offset, is wrong."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ...backends.spec.quantized import Quantized
from ...backends.spec.task import Task
from ...cases.variations import VARIATIONS
from ..subjects.subject import Subject
from . import Attribution, experiments, unless_it_fails


def offset_fault(output: Quantized) -> Attribution:
    stored = float(output.fields()["offset"])
    text = f"the nested offset, {stored:.9g}, is not the mean of the block amaxes"
    return Attribution("offset", text) if math.isfinite(stored) else Attribution("offset-overflow", text)


def amax_fault(subject: Subject, task: Task, output: Quantized) -> Attribution:
    stored = float(output.fields()["amax"])
    fault = None
    with unless_it_fails():
        fault = _cause(subject, task, output, stored)
    fault = fault or Attribution("unexplained-amax", "amax must be exact")
    return replace(fault, text=f"{fault.text}: {stored:.9g} for {float(task.amax):.9g}")


def _cause(subject: Subject, task: Task, output: Quantized, stored: float) -> Attribution | None:
    true = float(task.amax)
    x = task.values

    def amax_of(other: Tensor) -> float | None:
        again = subject.output(task.with_input(other))
        return None if again is None or again.amax is None else float(again.amax)

    def is_signed() -> bool:
        """Signed zeros aside, the largest value of the negated tensor is then the true amax."""
        return stored in (float(x.max()), max(float(x.max()), 0.0)) and amax_of(-x) in (true, None)

    if experiments.is_racing(subject, task, output):
        return Attribution(VARIATIONS["repeated"].cause, VARIATIONS["repeated"].text)
    numerator = task.recipe.numerator
    if true and any(abs(stored / scale - 1) < 1e-3 for scale in (numerator / true, true / numerator)):
        return Attribution("amax-is-scale", "amax holds the tensor's scale, not its largest magnitude")
    if stored > true and amax_of(torch.zeros_like(x)) == stored:
        return Attribution("stale-amax", "the tensor's amax is not reset between calls, as it stays the same for zeros")
    if stored in (float(task.amax.bfloat16()), float(task.amax.half())):
        return Attribution("narrowed-amax", "the tensor's amax is rounded to 16 bits")
    if stored < true and is_signed():
        return Attribution("signed-amax", "the tensor's amax is its largest value, not its largest magnitude")
    if (x.abs().float() == stored).any():
        return Attribution("partial-amax", "the tensor's amax misses part of the tensor")
    return None
