"""Output that is right but for how it is laid out, or right for a neighbouring recipe."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ....backends.native.form import NativeForm
from ....backends.native.misreadings import Misreading, misreadings
from ....backends.native.scale_storage import Frame
from ....backends.native.storage import Storage
from ....backends.spec import Quantized, Recipe, Task
from ...judge import judge
from ...judge.blocks import judge_blocks
from ...judge.evidence import Evidence
from ...judge.rules import Rule
from ...mismatch.stages import differing_blocks
from ...subjects.declarations import Declaration, Sample
from ...subjects.subject import Subject
from .. import Attribution, Symptom, unless_it_fails
from ..dialect.observation import Observation
from ..dialect.profile import profile_of
from ..impact import error_of_the_reference, sample_of, squared_error

# With a second fault, a misreading must still cut the squared error to a quarter, and leave it near the least.
_LEAST_GAIN = 4
_MOST_ERROR_LEFT = 16


@dataclass(frozen=True, eq=False)
class Rereading:
    """Another way to take a backend's outputs."""

    cause: Attribution
    way: Misreading | Declaration | Recipe

    def apply(self, task: Task, output: Quantized) -> tuple[Task, Quantized] | None:
        """None if an output of this shape cannot be taken so."""
        way = self.way
        if isinstance(way, Recipe):
            return replace(task, recipe=way), output
        if isinstance(way, Declaration):
            return Sample(task, output.native).read(way.form, way.recipe)
        frame = Frame.of(task)
        if output.values is None and way in misreadings(way.declared, frame):
            return task, way.apply(output, frame)
        return None

    def changes(self, symptom: Symptom) -> bool:
        """Whether it bears on this output at all."""
        reread = None if isinstance(self.way, Recipe) else self.apply(symptom.task, symptom.output)
        return reread is not None and bool(len(differing_blocks(symptom.task, symptom.output, reread[1])))


def misread_outputs(subject: Subject, task: Task, output: Quantized) -> Iterator[tuple[Misreading, Quantized]]:
    """The scales are taken in their canonical order, since a fault may come before a swizzle as well as in it."""
    frame = Frame.of(task)
    form = subject.backend.declared_form or NativeForm()
    packing = form.storage.packing
    if packing and task.recipe.element.bits not in packing.widths:  # These are a nested codebook's scales.
        packing = None
    storage = Storage(packing, unsigned=form.unsigned, inverse=output.inverse_scales is not None)
    for misreading in misreadings(storage, frame) if output.values is None else ():
        if misreading.cause != "scale-bias" or output.scales.any():  # Byte 0 has faults of its own.
            yield misreading, misreading.apply(output, frame)


def find_rereading(symptom: Symptom, despite_other_faults: bool) -> Rereading | None:
    """For a user's function or file it says what to declare: all of it, where one rereading is not enough."""
    found = None
    with unless_it_fails():
        found = _other_layout(symptom, despite_other_faults) or _other_recipe(symptom, despite_other_faults)
        output = symptom.output
        if not (found or despite_other_faults) or not output.native or output.values is not None or output.other:
            return found
        declaration = symptom.subject.declaration(Sample(symptom.task, output.native))
        if declaration is None:
            return found
        advice = f"; if that is meant, {declaration.advice}"
        reread = found and found.apply(symptom.task, output)
        if declaration.is_valid and not (reread and judge(*reread).valid):
            cause = Attribution("undeclared-form", f"its output is valid in another form{advice}")
            return Rereading(cause, declaration)
        if found and isinstance(found.way, Misreading):
            # A declaration also reads the shapes that have padding, which a misreading cannot.
            cause = replace(found.cause, text=found.cause.text + advice)
            return Rereading(cause, found.way if declaration.has_other_faults else declaration)
    return found


def _other_layout(symptom: Symptom, despite_other_faults: bool) -> Rereading | None:
    """The first misreading that leaves a tenth as many blocks wrong or, failing that, the one with least error."""
    task = symptom.task
    blocks = _sample(symptom)
    given = Evidence.of(task, symptom.output)[blocks]
    most_wrong = int(symptom.broken[blocks].count_nonzero()) // 10
    nearest = None
    error = 0.0
    if despite_other_faults:
        least = error_of_the_reference(task.recipe, given.blocks)
        error = min(squared_error(given.decoded, given.inputs) / _LEAST_GAIN, least * _MOST_ERROR_LEFT)
    for misreading, output in misread_outputs(symptom.subject, task, symptom.output):
        found = Rereading(Attribution(misreading.cause, f"the {misreading.text}"), misreading)
        mended = Evidence.of(task, output)[blocks]
        if int(judge_blocks(mended).count_nonzero()) <= most_wrong:
            return found
        if despite_other_faults and (left := squared_error(mended.decoded, mended.inputs)) < error:
            nearest = found
            error = left
    return nearest


def _other_recipe(symptom: Symptom, despite_other_faults: bool) -> Rereading | None:
    """A recipe, one option away, under which this output is valid, and so are most of the backend's others."""
    task = symptom.task
    blocks = _sample(symptom)
    wrong = symptom.broken[blocks] > 0
    scales_are_wrong = 2 * int(_in_the_scale(symptom.broken[blocks]).sum()) > int(wrong.sum())
    for recipe in (*task.recipe.siblings(), *_by_the_codes_dtype(symptom, blocks)):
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
            text = f"{fits}; if that is meant, say so in --recipe"
            return Rereading(Attribution("other-recipe", text, shows={"": str(recipe)}), recipe)
    return None


def _by_the_codes_dtype(symptom: Symptom, blocks: Tensor) -> Iterator[Recipe]:
    """FP8 codes that come in another format's dtype: that format, with the bound that the scales imply."""
    recipe = symptom.task.recipe
    codes = symptom.output.native.get("codes")
    if recipe.scheme != "fp8" or recipe.given or not isinstance(codes, Tensor):
        return
    for other in recipe.siblings():
        if other.element is not recipe.element and str(codes.dtype).removeprefix("torch.float8_") in (
            other.element.name,
            f"{other.element.name}fn",
        ):
            seen = Evidence.of(symptom.task, symptom.output)[blocks]
            bound = float((seen.block_amax / seen.scale_values).nanmedian())
            if 1 <= bound < other.element.largest:
                yield other.but(bound=str(round(bound)))


def _sample(symptom: Symptom) -> Tensor:
    """Blocks from all over the output, and enough of the wrong ones."""
    grid = symptom.task.grid
    everything = torch.arange(grid.count, device=symptom.wrong.device)
    return torch.cat((sample_of(everything, grid.size), sample_of(symptom.wrong, grid.size))).unique()


def _in_the_scale(broken: Tensor) -> Tensor:
    return (broken == Rule.SCALE) | (broken == Rule.SELECTION)
