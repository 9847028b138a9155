"""Everything that is wrong with one output, by cause."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ...backends.protocol import Quantized, Task
from ...backends.reference.dialects import Defect, Dialect, knobs_for
from ..judge import Evidence, amax_is_valid, judge_blocks, stale_padding
from ..judge.nested import levels, offset_is_valid
from ..judge.rules import Rule
from ..subjects.subject import Subject
from . import Attribution, experiments
from .observation import Observation
from .signatures import signatures
from .slips import layout_slip, other_recipe

# Choices that are valid on ordinary input and fail at the ends of float32's range.
_LIMITS = {
    ("element-order", "x*rcp~(b)"): Defect("reciprocal-flush", "1/amax is flushed to zero for an amax above 2^126"),
    ("tensor-guard", "nonzero"): Defect("tensor-scale-overflow", "the tensor's scale overflows for a tiny amax"),
}


def blame(subject: Subject, task: Task, output: Quantized) -> list[Attribution]:
    """Empty if the output is valid."""
    found = list(padding_faults(task, output))
    if not amax_is_valid(task, output):
        return [_amax_fault(subject, task, output), *found]
    if output.statistics and not offset_is_valid(task, output):
        stored = float(output.statistics.offset)
        cause = "offset" if abs(stored) < torch.inf else "offset-overflow"
        return [Attribution(cause, f"the nested offset, {stored:.9g}, is not the mean of the block amaxes"), *found]
    outer, *inner = levels(task, output)
    found = [*_blame_blocks(subject, *outer), *found]
    for level in inner:  # Numbered by the first of the blocks whose scales they hold.
        for fault in _blame_blocks(subject, *level):
            span = level[0].grid.size
            blocks = None if fault.blocks is None else fault.blocks * span
            found.append(Attribution(fault.id, f"in the nested scales, {fault.text}", blocks, span))
    return found


def padding_faults(task: Task, output: Quantized) -> Iterator[Attribution]:
    for field, stale in stale_padding(task.recipe, output).items():
        text = f"{len(stale):,} of the {len(output.padding[field]):,} bytes that pad the {field} are stale"
        yield Attribution("stale-padding", f"{text} (the first is {int(stale[0]):#04x}); padding must be written")


def _amax_fault(subject: Subject, task: Task, output: Quantized) -> Attribution:
    assert output.amax is not None
    stored, true, x = float(output.amax), float(task.amax), task.values
    numerator = task.recipe.numerator if task.recipe.scheme == "nvfp4" else task.recipe.target

    def amax_of(other: Tensor) -> float | None:
        again = subject.output(replace(task, x=other, input_scales=None))
        return None if again is None or again.amax is None else float(again.amax)

    if true and any(abs(stored / scale - 1) < 1e-3 for scale in (numerator / true, true / numerator)):
        cause, text = "amax-is-scale", "amax holds the tensor's scale, not its largest magnitude"
    elif stored > true and amax_of(torch.zeros_like(x)) == stored:
        cause, text = "stale-amax", "the tensor's amax is not reset between calls, as it stays the same for zeros"
    elif stored in (float(task.amax.bfloat16()), float(task.amax.half())):
        cause, text = "narrowed-amax", "the tensor's amax is rounded to 16 bits"
    elif stored < true and (amax_of(-x) or true * (stored == float(x.max()))) == true:
        cause, text = "signed-amax", "the tensor's amax is its largest value, not its largest magnitude"
    elif (x.abs().float() == stored).any():
        cause, text = "partial-amax", "the tensor's amax misses part of the tensor"
    else:
        cause, text = "unexplained-amax", "amax must be exact"
    return Attribution(cause, f"{text}: {stored:.9g} for {true:.9g}")


def _blame_blocks(subject: Subject, task: Task, output: Quantized) -> list[Attribution]:
    """Cheap explanations come first. Each takes the blocks that it accounts for, and leaves the rest to the next.

    The two that rest on the wrong blocks alone are not tried on leftovers, which they might fit by chance.
    """
    broken = judge_blocks(Evidence.of(task, output))
    wrong = broken.nonzero()[:, 0]
    profile = subject.profile(task.recipe)
    found: list[Attribution] = []

    def take(*attributions: Attribution | None) -> None:
        nonlocal wrong
        for attribution in filter(None, attributions):
            assert attribution.blocks is not None
            found.append(attribution)
            wrong = wrong[~torch.isin(wrong, attribution.blocks)]

    def by_signature() -> Iterator[Attribution]:
        seen = Observation.of(task, output, wrong)
        expected = seen.redone({}).evidence
        yield from (
            Attribution(cause, text, wrong[marked]) for cause, text, marked in signatures(seen.evidence, expected)
        )

    def by_dialect(learn: bool) -> Iterator[Attribution]:
        seen = Observation.of(task, output, wrong)
        if learn:
            profile.reproduces(seen)
        return _by_knob(profile.dialect, seen.to(profile.device), wrong)

    def by_partial_dialect() -> Iterator[Attribution]:
        seen = Observation.of(task, output, wrong)
        for dialect in profile.partial_dialects(seen):
            yield from _by_knob(dialect, seen.to(profile.device), wrong)

    steps: list[Callable[[], Iterable[Attribution | None]]] = [
        lambda: by_dialect(learn=False),
        lambda: [layout_slip(task, output, wrong)],
        lambda: [other_recipe(profile, task, output, wrong)],
        *(lambda run=run: [run(subject, task, output, wrong)] for run in experiments.SURROUNDINGS),
        lambda: by_dialect(learn=True),
        lambda: [] if found else by_partial_dialect(),
        lambda: [experiments.input_dtype(subject, task, output, wrong)],
        lambda: [] if found else by_signature(),
    ]
    for step in steps:
        if len(wrong):
            take(*step())
    for rule in map(Rule, broken[wrong].unique().flip(0).tolist()):
        take(
            Attribution(
                f"unexplained-{rule.id}", f"{rule.text}; the cause is unexplained", wrong[broken[wrong] == rule]
            )
        )
    return found


def _by_knob(dialect: Dialect, observation: Observation, wrong: Tensor) -> Iterator[Attribution]:
    """Among the blocks that a dialect reproduces, those that come right when one knob is reset."""
    unclaimed, knobs = observation.follows(dialect), knobs_for(observation.evidence.recipe)
    defects = {name: knobs[name].defects[value] for name, value in dialect.items() if value in knobs[name].defects}
    choices = {
        name: _LIMITS.get((name, value), Defect(name, f"the {knobs[name].about}, {value}, fails on this input"))
        for name, value in dialect.items()
        if name not in defects
    }
    # A block with two defects comes right only once both are reset. It is put down to the first that bears on it.
    for suspects, together in ((defects, False), (choices, False), (defects, True)):
        for name, defect in suspects.items():
            if not unclaimed.any():
                return
            reset = observation.redone({key: value for key, value in dialect.items() if key != name})
            mended = observation.redone({k: v for k, v in dialect.items() if k not in defects}) if together else reset
            claimed = unclaimed & ~reset.agrees(observation) & (judge_blocks(mended.evidence) == 0)
            if claimed.any():
                unclaimed &= ~claimed
                yield Attribution(defect.cause, defect.text, wrong[claimed.to(wrong.device)])
