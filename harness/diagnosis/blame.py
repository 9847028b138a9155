"""Everything that the judge found wrong with one output, by cause."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from ...backends.spec.quantized import Quantized
from ...backends.spec.task import Task
from ..judge import JudgedLayer, Judgement
from ..judge.rules import Rule
from ..subjects.subject import Subject
from . import Attribution, Symptom, experiments
from .defects import by_fitted_dialect, by_known_dialect, by_partial_dialect
from .layout import by_layout, by_other_recipe
from .signatures import by_signature

_Step = Callable[[Symptom], Iterable[Attribution]]

# Cheap explanations come first. Each takes the blocks that it accounts for, and leaves the rest to the next.
_STEPS: tuple[_Step, ...] = (
    by_known_dialect,
    by_layout,
    by_other_recipe,
    *experiments.SURROUNDINGS,
    by_fitted_dialect,
    by_partial_dialect,
    experiments.input_dtype,
    by_signature,
)

# These rest on the wrong blocks alone, so they are not tried on leftovers, which they might fit by chance.
_NOT_ON_LEFTOVERS = (by_partial_dialect, by_signature)


def blame(subject: Subject, task: Task, output: Quantized, judgement: Judgement) -> list[Attribution]:
    """Every wrong block gets a cause, if only `unexplained`."""
    padding = padding_faults(output, judgement.stale_padding)
    if judgement.wrong_amax:
        return [_amax_fault(subject, task, output), *padding]
    if judgement.wrong_offset:
        return [_offset_fault(output), *padding]
    outer, *inner = judgement.layers
    found = [*_blame_blocks(subject, outer), *padding]
    for judged in inner:
        span = judged.layer.span
        for fault in _blame_blocks(subject, judged):
            assert fault.blocks is not None
            # They are numbered by the first of the blocks whose scales they hold.
            found.append(Attribution(fault.id, f"in the nested scales, {fault.text}", fault.blocks * span, span))
    return found


def padding_faults(output: Quantized, stale_by_field: Mapping[str, Tensor]) -> list[Attribution]:
    faults = []
    for name, stale in stale_by_field.items():
        text = f"{len(stale):,} of the {len(output.padding[name]):,} bytes that pad the {name} are stale"
        text += f" (the first is {int(stale[0]):#04x}); padding must be written"
        faults.append(Attribution("stale-padding", text))
    return faults


def _blame_blocks(subject: Subject, judged: JudgedLayer) -> list[Attribution]:
    wrong = judged.wrong
    found: list[Attribution] = []
    for step in _STEPS:
        if not len(wrong):
            return found
        if found and step in _NOT_ON_LEFTOVERS:
            continue
        for attribution in step(Symptom(subject, judged.layer.task, judged.layer.output, wrong)):
            assert attribution.blocks is not None
            found.append(attribution)
            wrong = wrong[~torch.isin(wrong, attribution.blocks)]
    return [*found, *_unexplained(judged.broken, wrong)]


def _unexplained(broken: Tensor, wrong: Tensor) -> Iterator[Attribution]:
    for rule in map(Rule, broken[wrong].unique().flip(0).tolist()):
        yield Attribution(rule.cause, f"{rule.text}; the cause is unexplained", wrong[broken[wrong] == rule])


def _offset_fault(output: Quantized) -> Attribution:
    stored = float(output.fields()["offset"])
    text = f"the nested offset, {stored:.9g}, is not the mean of the block amaxes"
    return Attribution("offset", text) if math.isfinite(stored) else Attribution("offset-overflow", text)


def _amax_fault(subject: Subject, task: Task, output: Quantized) -> Attribution:
    stored = float(output.fields()["amax"])
    fault = _amax_cause(subject, task, stored)
    return replace(fault, text=f"{fault.text}: {stored:.9g} for {float(task.amax):.9g}")


def _amax_cause(subject: Subject, task: Task, stored: float) -> Attribution:
    true = float(task.amax)
    x = task.values

    def amax_of(other: Tensor) -> float | None:
        again = subject.output(task.with_input(other))
        return None if again is None or again.amax is None else float(again.amax)

    def is_signed() -> bool:
        negated = amax_of(-x)
        return negated == true if negated else stored == float(x.max())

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
    return Attribution("unexplained-amax", "amax must be exact")
