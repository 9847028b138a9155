"""Output that is right but for how it is laid out, or right for a neighbouring recipe."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ....backends.spec.quantized import Quantized
from ....backends.spec.recipes import Recipe
from ....backends.spec.task import Task
from ...judge.blocks import judge_blocks
from ...judge.evidence import Evidence
from ...judge.rules import Rule
from ...mismatch.stages import differing_blocks
from .. import Attribution, Symptom, unless_it_fails
from ..dialect.observation import Observation
from ..dialect.profile import profile_of
from ..impact import error_of_the_reference, sample_of, squared_error
from .layout import rearrangements

# With a second fault, a rearrangement must still cut the squared error to a quarter, and leave it near the least.
_LEAST_GAIN = 4
_MOST_ERROR_LEFT = 16


@dataclass(frozen=True, eq=False)
class Rereading:
    """Another way to take a backend's outputs: under another recipe, or else rearranged as the cause says."""

    cause: Attribution
    recipe: Recipe | None = None

    def apply(self, task: Task, output: Quantized) -> tuple[Task, Quantized] | None:
        """None if an output of this shape has no such arrangement."""
        if self.recipe:
            return replace(task, recipe=self.recipe), output
        mended = (mended for found, mended in rearrangements(task, output) if found.text == self.cause.text)
        return next(((task, each) for each in mended), None)

    def changes(self, symptom: Symptom) -> bool:
        """Whether it bears on this output at all."""
        reread = None if self.recipe else self.apply(symptom.task, symptom.output)
        return reread is not None and bool(len(differing_blocks(symptom.task, symptom.output, reread[1])))


def find_rereading(symptom: Symptom, despite_other_faults: bool) -> Rereading | None:
    with unless_it_fails():
        return _other_layout(symptom, despite_other_faults) or _other_recipe(symptom, despite_other_faults)
    return None


def _other_layout(symptom: Symptom, despite_other_faults: bool) -> Rereading | None:
    """The first rearrangement that leaves a tenth as many blocks wrong or, failing that, the one with least error."""
    task = symptom.task
    blocks = _sample(symptom)
    given = Evidence.of(task, symptom.output)[blocks]
    most_wrong = int(symptom.broken[blocks].count_nonzero()) // 10
    nearest = None
    error = 0.0
    if despite_other_faults:
        least = error_of_the_reference(task.recipe, given.blocks)
        error = min(squared_error(given.decoded, given.inputs) / _LEAST_GAIN, least * _MOST_ERROR_LEFT)
    for found, output in rearrangements(task, symptom.output):
        mended = Evidence.of(task, output)[blocks]
        if int(judge_blocks(mended).count_nonzero()) <= most_wrong:
            return Rereading(found)
        if despite_other_faults and (left := squared_error(mended.decoded, mended.inputs)) < error:
            nearest = Rereading(found)
            error = left
    return nearest


def _other_recipe(symptom: Symptom, despite_other_faults: bool) -> Rereading | None:
    """A recipe, one option away, under which this output is valid, and so are most of the backend's others."""
    task = symptom.task
    blocks = _sample(symptom)
    wrong = symptom.broken[blocks] > 0
    scales_are_wrong = 2 * int(_in_the_scale(symptom.broken[blocks]).sum()) > int(wrong.sum())
    for recipe in task.recipe.siblings():
        seen = Observation.of(replace(task, recipe=recipe), symptom.output, blocks)
        broken = judge_blocks(seen.evidence)
        # Under another fault the codes may be wrong, but its scales, which tell the recipes apart, may not.
        if (_in_the_scale(broken) if despite_other_faults and scales_are_wrong else broken).any():
            continue
        if recipe.element is not task.recipe.element and broken.all():  # Its largest value is all that fits.
            continue
        # Being let through by one of the judge's allowances is not enough: most scales must be the rule's own.
        own_scale = torch.isclose(seen.evidence.scale_values, seen.redone({}).evidence.scale_values, atol=0)
        if own_scale[wrong].double().mean() < 0.5:
            continue
        if despite_other_faults or profile_of(symptom.subject, task.recipe).is_valid_for(recipe):
            fits = f"the scales fit {recipe}" if broken.any() else f"the output fits {recipe} exactly"
            found = Attribution(
                "other-recipe", f"{fits}; if that is meant, say so in --recipe", shows={"": str(recipe)}
            )
            return Rereading(found, recipe)
    return None


def _sample(symptom: Symptom) -> Tensor:
    """Blocks from all over the output, and enough of the wrong ones."""
    grid = symptom.task.grid
    everything = torch.arange(grid.count, device=symptom.wrong.device)
    return torch.cat((sample_of(everything, grid.size), sample_of(symptom.wrong, grid.size))).unique()


def _in_the_scale(broken: Tensor) -> Tensor:
    return (broken == Rule.SCALE) | (broken == Rule.SELECTION)
