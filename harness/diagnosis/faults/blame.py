"""Everything that the judge found wrong with one output, by cause.

A fault that spoils ordinary data spoils the hard cases too, where many other causes then fit a few blocks by chance.
So the backend's output on plain normal data is diagnosed first, and what that shows decides what is tried elsewhere.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ....backends.spec import Quantized, Recipe, Task
from ....backends.spec.formats import DTYPE_NAMES
from ....cases.case import Case
from ....cases.shapes import usual_shape
from ...judge import JudgedLayer, Judgement, judge, judge_as_it_is
from ...judge.fused.intermediate import with_intermediate
from ...judge.fused.placements import effect_of, placements_of
from ...judge.rules import Rule
from ...subjects.subject import Subject
from .. import Attribution, Symptom, unless_it_fails, without_blocks
from ..dialect.defects import by_declared_dialect, by_fitted_dialect, by_known_dialect, by_partial_dialect
from ..dialect.profile import profile_of
from ..impact import sample_of
from . import experiments, noise, transform
from .amax import offset_fault, tensor_level_fault
from .given import by_other_given_scales
from .layout import by_local_amax, by_misplacement
from .rereading import Rereading, find_rereading
from .signatures import by_constant_blocks, by_exact_marks, by_part_of_the_block, by_signature

_Step = Callable[[Symptom], Iterable[Attribution]]

_DIALECT_STEPS: tuple[_Step, ...] = (by_known_dialect, by_fitted_dialect, by_partial_dialect)

# Cheap and certain explanations come first. Each takes the blocks that it accounts for, and leaves the rest.
_STEPS: tuple[_Step, ...] = (
    by_declared_dialect,
    noise.moved_fixed_points,
    experiments.race,
    experiments.unwritten,
    experiments.idle_rows,
    by_exact_marks,
    by_local_amax,
    by_known_dialect,
    by_constant_blocks,
    by_other_given_scales,
    by_part_of_the_block,
    experiments.leading_axes,
    by_misplacement,
    *experiments.SURROUNDINGS,
    by_fitted_dialect,
    by_partial_dialect,
    experiments.input_dtype,
    by_signature,
)

# These rest on the wrong blocks alone, so they are not tried on leftovers, which they might fit by chance.
_NOT_ON_LEFTOVERS = (by_partial_dialect, by_signature)

_PERVASIVE = 0.02
"""From this share of the blocks of ordinary data on, a fault is taken to be in every case."""
_LEAST_BLOCKS = 8


class Baseline(NamedTuple):
    """A fault that shows on ordinary data."""

    step: _Step | None = None
    cause: Attribution | None = None
    """None if it is unexplained."""
    rereading: Rereading | None = None

    @property
    def is_beyond_knobs(self) -> bool:
        return self.step not in (by_declared_dialect, *_DIALECT_STEPS)


def blame(subject: Subject, task: Task, output: Quantized, judgement: Judgement) -> list[Attribution]:
    """Every wrong block gets a cause, if only `unexplained`."""
    found = []
    if whole := _fault_of_the_whole(subject, task, output, judgement):
        wrong = judgement.layers[0].wrong
        padding = padding_faults(task.recipe, output, judgement.stale_padding)
        whole = whole.of(wrong) if len(wrong) else whole
        return [whole, *_behind(subject, [whole]), *padding]
    if judgement.wrong_fields:
        found.append(tensor_level_fault(subject, judgement.task, output, judgement.wrong_fields))
    if judgement.wrong_offset:
        found.append(offset_fault(output))
    outer, *inner = judgement.layers
    found += _blame_blocks(subject, _under_its_own_placement(subject, outer))
    if outer.crushed is not None:
        text = "some small blocks get a far larger scale than others that are as small; a floor is the same for all"
        found.append(Attribution("crushed-blocks", text, outer.crushed))
    if not any(fault.id in ("misplaced-scales", "unswizzled-scales", "undeclared-form") for fault in found):
        found += padding_faults(task.recipe, output, judgement.stale_padding)
    for judged in inner:
        span = judged.layer.span
        for fault in _blame_blocks(subject, judged):
            assert fault.blocks is not None
            # They are numbered by the first of the blocks whose scales they hold.
            text = f"in the nested scales, {fault.text}"
            found.append(replace(fault, text=text, blocks=fault.blocks * span, span=span))
    return found


def _under_its_own_placement(subject: Subject, judged: JudgedLayer) -> JudgedLayer:
    """Beside a fault in the quantizer, another placement than the kernel's may leave fewer wrong blocks by chance."""
    task, output, _ = judged.layer
    if not task.intermediate or not len(judged.wrong):
        return judged
    with unless_it_fails():
        profile = profile_of(subject, task.recipe)
        placement = profile.declared.get("placement") or profile.placement_for(task)
        if placement and effect_of(placement, task) != effect_of(task.intermediate.placement, task):
            own = judge_as_it_is(with_intermediate(task, output, placement), output).layers[0]
            if 0 < len(own.wrong) <= 2 * len(judged.wrong):
                return own
    return judged


def _fault_of_the_whole(subject: Subject, task: Task, output: Quantized, judgement: Judgement) -> Attribution | None:
    """One that leaves no room for others: in the noise, or in the transform."""
    if judgement.noise:
        return noise.noise_fault(subject, task, judgement)
    if not judgement.wrong_fields and not len(judgement.layers[0].wrong):
        return None
    with unless_it_fails():
        found = noise.rounds_at_random(judgement.task, judgement.layers[0].layer.output)
        if task.recipe.transform and not found:
            return transform.transform_fault(subject, task, output, judgement)
        return found
    return None


def padding_faults(recipe: Recipe, output: Quantized, stale_by_field: Mapping[str, Tensor]) -> list[Attribution]:
    """A GEMM multiplies padding by zeros, which does no harm unless it is NaN."""
    faults = []
    for name, stale in stale_by_field.items():
        text = f"{len(stale):,} of the {len(output.padding[name]):,} bytes that pad the {name} are stale"
        text += f" (the first is {int(stale[0]):#04x}); padding must be written"
        format = recipe.scale_format if name == "scales" else recipe.element
        holds_nan = format is not None and bool(format.is_nan(stale).any())
        faults.append(Attribution("stale-padding", text, harm=math.inf if holds_nan else 0.0))
    return faults


def baseline_of(subject: Subject, recipe: Recipe, dtype: torch.dtype) -> Baseline | None:
    """None if the backend gets ordinary data right, or cannot be asked."""
    known = profile_of(subject, recipe).baselines
    if dtype not in known:
        known[dtype] = None
        case = Case("normal", usual_shape(recipe), DTYPE_NAMES[dtype], 0)
        task = subject.pace.lightened(case, recipe, _LEAST_BLOCKS).task(recipe, subject.own_device)
        if (output := subject.output(task)) is not None:
            known[dtype] = _diagnose_baseline(_symptom_of(subject, task, output))
    return known[dtype]


def _symptom_of(subject: Subject, task: Task, output: Quantized) -> Symptom:
    (judged,) = judge(task, output, profile_of(subject, task.recipe).placement_for(task)).layers
    return Symptom(subject, judged.layer.task, judged.layer.output, judged.wrong, judged.broken)


def _diagnose_baseline(symptom: Symptom) -> Baseline | None:
    if len(symptom.wrong) < max(_PERVASIVE * symptom.task.grid.count, 1):
        return None
    if rereading := find_rereading(symptom, despite_other_faults=True):
        return Baseline(cause=rereading.cause, rereading=rereading)
    for step in _STEPS:
        claims = _attempt(step, symptom)
        if 2 * sum(len(claim.blocks) for claim in claims if claim.blocks is not None) > len(symptom.wrong):
            return Baseline(step, claims[0])
    return Baseline()


def _blame_blocks(subject: Subject, judged: JudgedLayer) -> list[Attribution]:
    if not len(judged.wrong):
        return []
    symptom = Symptom(subject, judged.layer.task, judged.layer.output, judged.wrong, judged.broken)
    found = []
    with unless_it_fails():
        found = _diagnose(symptom)
        if symptom.task.recipe.transform:
            found += _under_other_placements(_left(symptom, found))
    return _merged([*found, *_behind(subject, found), *_unexplained(_left(symptom, found))])


def _behind(subject: Subject, found: Sequence[Attribution]) -> list[Attribution]:
    """A cause that may be excused must hide no other. So it is undone, and its blocks are judged again."""
    hidden = []
    for each in found:
        if each.id in subject.excused and each.undone and each.blocks is not None:
            hidden += _by_rule(each.blocks, each.undone(each.blocks))
    return hidden


def _merged(found: Sequence[Attribution]) -> list[Attribution]:
    """One for each cause, though several steps may have found it."""
    by_text: dict[tuple[str, str], Attribution] = {}
    for each in found:
        earlier = by_text.setdefault((each.id, each.text), each)
        if earlier is not each and earlier.blocks is not None and each.blocks is not None:
            by_text[each.id, each.text] = earlier.of(torch.cat((earlier.blocks, each.blocks)).unique())
    return list(by_text.values())


def _diagnose(symptom: Symptom) -> list[Attribution]:
    found = _attempt(by_declared_dialect, symptom)
    symptom = _left(symptom, found)
    if not len(symptom.wrong):
        return found
    task = symptom.task
    if not symptom.subject.backend.replays:
        baseline = baseline_of(symptom.subject, task.recipe, task.inputs.dtype)
    else:  # A file has only this output to go by.
        baseline = _diagnose_baseline(symptom) if len(symptom.wrong) >= _LEAST_BLOCKS else None

    if baseline is None or not baseline.is_beyond_knobs:
        rereading = None if baseline else find_rereading(symptom, despite_other_faults=False)
        if rereading:
            return found + _through(rereading, symptom)
        return found + _in_turn(_STEPS[1:], symptom)
    if baseline.rereading:
        return found + _through(baseline.rereading, symptom)
    if baseline.step and baseline.cause:
        like_it = replace(symptom, expected=baseline.cause.id)
        found += [claim for claim in _attempt(baseline.step, like_it) if claim.id == baseline.cause.id]
    return found + _in_turn((by_exact_marks, by_partial_dialect), _left(symptom, found))


def _under_other_placements(symptom: Symptom) -> list[Attribution]:
    """Beside a fault in the quantizer, the placement with the fewest wrong blocks need not be the kernel's."""
    found: list[Attribution] = []
    for placement in placements_of(symptom.task):
        if len(symptom.wrong):
            task = with_intermediate(symptom.task, symptom.output, placement)
            found += _in_turn((by_declared_dialect, by_known_dialect), replace(symptom, task=task))
            symptom = _left(symptom, found)
    return found


def _through(rereading: Rereading, symptom: Symptom) -> list[Attribution]:
    """The output is read in the way that it was meant, and what is still wrong with it then is diagnosed too."""
    reread = rereading.apply(symptom.task, symptom.output)
    if reread is None:
        return []
    subject = profile_of(symptom.subject, symptom.task.recipe).reread(rereading.way, rereading.apply)
    if rereading.cause.id in symptom.subject.excused:
        subject.excused = symptom.subject.excused - {rereading.cause.id}
        judgement = judge(*reread, symptom.task.intermediate and symptom.task.intermediate.placement)
        return [rereading.cause.of(symptom.wrong), *blame(subject, *reread, replace(judgement, stale_padding={}))]
    rest = _symptom_of(subject, *reread)
    others = _in_turn((by_exact_marks, *_DIALECT_STEPS[:2]), rest)
    if len(without_blocks(symptom.wrong, rest.wrong)) or rereading.changes(symptom):
        # A few blocks may be past mending, as when an odd row has lost its last nibble.
        left = _left(rest, others)
        unexplained = _unexplained(left) if len(left.wrong) > len(symptom.wrong) // 2 else []
        return [rereading.cause.of(symptom.wrong), *others, *unexplained]
    return others


def _in_turn(steps: Sequence[_Step], symptom: Symptom) -> list[Attribution]:
    found: list[Attribution] = []
    for step in steps:
        if len(symptom.wrong) and not (found and step in _NOT_ON_LEFTOVERS):
            claims = _attempt(step, symptom)
            found += claims
            symptom = _left(symptom, claims)
    return found


def _attempt(step: _Step, symptom: Symptom) -> list[Attribution]:
    """On a large output a step is first tried on a sample, so that one that explains nothing costs little."""
    with unless_it_fails():
        sample = sample_of(symptom.wrong, symptom.task.grid.size)
        by_blocks_alone = step in (by_declared_dialect, *_DIALECT_STEPS, by_exact_marks, by_local_amax)
        by_blocks_alone |= step in (by_other_given_scales, by_part_of_the_block)
        if step is by_signature:
            return [
                claim.of(symptom.wrong) if len(sample) < len(symptom.wrong) else claim
                for claim in step(replace(symptom, wrong=sample))
            ]
        if by_blocks_alone and len(sample) < len(symptom.wrong) and not list(step(replace(symptom, wrong=sample))):
            return []
        return list(step(symptom))
    return []


def _left(symptom: Symptom, found: Iterable[Attribution]) -> Symptom:
    wrong = symptom.wrong
    for attribution in found:
        if attribution.blocks is not None:
            wrong = without_blocks(wrong, attribution.blocks)
    return replace(symptom, wrong=wrong)


def _unexplained(symptom: Symptom) -> list[Attribution]:
    return _by_rule(symptom.wrong, symptom.broken[symptom.wrong])


def _by_rule(blocks: Tensor, broken: Tensor) -> list[Attribution]:
    return [
        Attribution(rule.cause, f"{rule.text}; the cause is unexplained", blocks[broken == rule])
        for rule in map(Rule, broken[broken > 0].unique().flip(0).tolist())
    ]
