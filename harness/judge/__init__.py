"""The judge: is one output, taken alone, a valid result of its recipe?

It works in float64, where the products of float32 inputs with codes and scales are exact, and it rounds nothing: it
looks up the interval that the stored code stands for and asks whether the input lies in it. It shares no rounding code
with the reference or with torch's narrow casts. Where float32 arithmetic or a floor that libraries use leaves room
for doubt, the output passes through one of the named `allowances`, because accusing a correct kernel is the worst
thing that the judge can do.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from torch import Tensor

from ...backends.spec import Quantized, Recipe, Task
from .allowances import NOISE_ROUNDING, Allowance
from .blocks import judge_and_count, judge_blocks
from .evidence import Evidence
from .floors import crushed_blocks
from .fused.placements import has_a_tie_rule, placements_of, readings
from .nested import Layer, layers, offset_is_valid
from .noise import Bias, Draws, Repeat, draws_of, most_fixed_points_moved, worst_bias, worst_repeat
from .rules import Rule
from .schemes import rules_for
from .tensor_level import hidden_readings, wrong_fields

_SAMPLE = 32
_SAMPLE_ROWS = 8
_LARGE = 2**17


@dataclass(frozen=True, eq=False)
class JudgedLayer:
    layer: Layer
    broken: Tensor
    """The gravest `Rule` that each block breaks, or 0."""
    wrong: Tensor
    """The numbers of the blocks that break one."""
    allowed: Mapping[Allowance, Tensor]
    """The numbers of the blocks that pass only through each allowance."""
    crushed: Tensor | None = None
    """Those of the blocks that would each pass through a floor, but not through one that the others have."""


@dataclass(frozen=True, eq=False)
class Judgement:
    stale_padding: Mapping[str, Tensor]
    """By field, the padding bytes that were not written."""
    wrong_fields: Mapping[str, Tensor] = field(default_factory=dict)
    """For `amax` and the tensor's scales, if they are wrong: which of their values."""
    wrong_offset: bool = False
    layers: tuple[JudgedLayer, ...] = ()
    """Under a wrong offset, only the outer one."""
    noise: Bias | Repeat | None = None
    """What is wrong with the stochastic rounding of an output whose blocks are all valid."""
    draws: Draws | None = None

    @property
    def valid(self) -> bool:
        if self.stale_padding or self.wrong_fields or self.wrong_offset or self.noise:
            return False
        return not any(len(judged.wrong) or judged.crushed is not None for judged in self.layers)

    @property
    def task(self) -> Task:
        """For a fused kernel, with the intermediate under which it was judged."""
        return self.layers[0].layer.task

    @property
    def placement(self) -> str | None:
        return self.task.intermediate.placement if self.task.intermediate else None


def judge(task: Task, output: Quantized, likeliest: str | None = None) -> Judgement:
    """`likeliest` is the placement to try first on a fused kernel. It is the one that the kernel has shown."""
    if not task.recipe.transform:
        return judge_as_it_is(task, output)
    best = None
    for placement in placements_of(task, likeliest):
        if best and _is_no_better_on_a_few_rows(placement, best):
            continue
        for reading in readings(task, output, placement):
            if _hides_behind_an_overflow(reading[0], placement, likeliest):
                continue
            if best and not _may_be_better(*reading, best):
                continue
            judgement = judge_as_it_is(*reading)
            if not _faults(judgement):
                return judgement
            # Wider bounds leave fewer faults in any output, so they must do much better.
            weight = 4 if task.transform.is_loose(placement) else 1
            if best is None or weight * _faults(judgement) < _faults(best):
                best = judgement
                if has_a_tie_rule(*reading, best.layers[0].broken):
                    return best
    assert best
    return best


def _hides_behind_an_overflow(task: Task, placement: str, likeliest: str | None) -> bool:
    """Another order of the products may overflow, which excuses anything. Only a kernel that has that order is."""
    if likeliest is None or task.transform.order_of(placement) in (None, task.transform.order_of(likeliest)):
        return False
    return not bool(task.values.isfinite().all())


def _faults(judgement: Judgement) -> int:
    """Those that depend on the placement."""
    return len(judgement.layers[0].wrong) + bool(judgement.wrong_fields or judgement.noise)


def _is_no_better_on_a_few_rows(placement: str, best: Judgement) -> bool:
    """For a large output whose rows stand alone, this spares most placements their bounds on all of it."""
    task, output, _ = best.layers[0].layer
    recipe, grid = task.recipe, task.grid
    stand_alone = grid.block_rows == 1 and not (recipe.two_level or recipe.per_tensor or recipe.given)
    wrong = best.layers[0].wrong
    if output.codes.numel() <= _LARGE or not stand_alone or output.values is not None or not len(wrong):
        return False
    rows = (wrong[:: max(1, len(wrong) // _SAMPLE_ROWS)] // grid.across).unique()
    plain = recipe.but(experts="none") if recipe.experts else recipe
    few = replace(task, recipe=plain, x=task.matrix[rows], counts=None, offsets=None, intermediate=None)
    zero_points = None if output.zero_points is None else output.zero_points[rows]
    theirs = Quantized(output.codes.view(grid.rows, -1)[rows], output.scales[rows], zero_points=zero_points)
    theirs = replace(theirs, narrow_scales=output.narrow_scales, inverse_scales=output.inverse_scales)
    left = judge_blocks(Evidence.of(*next(readings(few, theirs, placement))))
    return 2 * int(left.count_nonzero()) > int(best.layers[0].broken.view(grid.rows, -1)[rows].count_nonzero())


def _may_be_better(task: Task, output: Quantized, best: Judgement) -> bool:
    """A look at a few of the wrong blocks spares most readings the whole judge."""
    (judged,) = best.layers
    sample = judged.wrong[:: max(1, len(judged.wrong) // _SAMPLE)]
    return not len(sample) or int(judge_blocks(Evidence.of(task, output)[sample]).count_nonzero()) < len(sample)


def judge_as_it_is(task: Task, output: Quantized) -> Judgement:
    """A fused kernel's output is judged under the task's own intermediate."""
    stale = stale_padding(task.recipe, output)
    if wrong := wrong_fields(task, output):
        return Judgement(stale, wrong, layers=(_under_a_wrong_tensor_scale(task, output, wrong),))
    if not offset_is_valid(task, output):
        return Judgement(stale, wrong_offset=True, layers=(_judged(layers(task, output)[0]),))
    judged = [_judged(layer) for layer in layers(task, output)]
    if len(judged[0].wrong) and output.values is None:
        for reading in hidden_readings(task, output):
            other = _judged(Layer(task, reading))
            if 2 * len(other.wrong) < len(judged[0].wrong):
                judged = [other]
    judgement = Judgement(stale, layers=tuple(judged))
    return judgement if len(judged[0].wrong) else with_its_noise_tested(judgement)


def with_its_noise_tested(judgement: Judgement) -> Judgement:
    """In the blocks whose codes are all neighbours of their values, whatever is wrong with the others."""
    task, output, _ = judgement.layers[0].layer
    if task.recipe.stochastic and (draws := draws_of(task, output)):
        return replace(judgement, noise=worst_bias(draws) or worst_repeat(draws), draws=draws)
    return judgement


def _under_a_wrong_tensor_scale(task: Task, output: Quantized, wrong: Mapping[str, Tensor]) -> JudgedLayer:
    """The blocks may have been made with what is stored, or with the right value."""
    without = replace(output, **dict.fromkeys(wrong))
    readings = [without, *hidden_readings(task, without)]
    stored = [output.fields()[name] for name in wrong]
    if all(((each >= 0) & each.isfinite()).all() and each.any() for each in stored):
        readings.insert(0, output)
    return min((_judged(Layer(task, reading)) for reading in readings), key=lambda judged: len(judged.wrong))


def stale_padding(recipe: Recipe, output: Quantized) -> dict[str, Tensor]:
    """By field, the padding bytes that are neither zero nor what a block of zeros might get as its scale."""
    stale = {}
    for name, padding in output.padding.items():
        tidy = padding == 0
        if name == "scales":
            for byte in rules_for(recipe).tidy_padding:
                tidy |= padding == byte
        if not tidy.all():
            stale[name] = padding[~tidy]
    return stale


def _judged(layer: Layer) -> JudgedLayer:
    evidence = layer.evidence()
    broken, allowed = judge_and_count(evidence)
    if layer.task.recipe.stochastic:
        moved = broken == Rule.FIXED_POINT
        if 0 < int(moved.sum()) <= most_fixed_points_moved(layer.output.codes.numel()):
            allowed[NOISE_ROUNDING] = moved.nonzero()[:, 0]
            broken[moved] = 0
    return JudgedLayer(layer, broken, broken.nonzero()[:, 0], allowed, crushed_blocks(evidence, allowed))
