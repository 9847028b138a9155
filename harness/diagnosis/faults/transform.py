"""Faults in a fused kernel's transform: its output is valid under another transform than the recipe's."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ....backends.spec import Quantized, Recipe, Task
from ....backends.spec.formats import DTYPE_NAMES
from ....backends.spec.intermediate import Intermediate, in_parts, joined
from ....backends.spec.transforms.hadamard import butterfly
from ....backends.spec.transforms.silu_mul import COARSE_SIGMOIDS
from ....cases.case import Case
from ....cases.shapes import usual_shape
from ...judge import Judgement, judge, judge_as_it_is
from ...judge.allowances import AMAX_FLOOR
from ...judge.blocks import judge_blocks
from ...judge.codes import code_faults
from ...judge.evidence import Evidence
from ...judge.fused.intermediate import rounding_to_its_code, with_intermediate
from ...judge.fused.intervals import bounds
from ...judge.fused.placements import placements_of, readings
from ...judge.rules import Rule
from ...judge.schemes import rules_for
from ...judge.tensor_level import wrong_fields
from ...subjects.subject import Subject
from .. import Attribution
from ..dialect.profile import profile_of
from ..impact import sample_of

_MOST_ELEMENTS = 2**18
"""A larger output is not searched. It can still be given a fault that smaller ones have shown."""
_USUAL_PLACEMENTS = 3
_LEAST_BLOCKS = 8


def transform_fault(subject: Subject, task: Task, output: Quantized, judgement: Judgement) -> Attribution | None:
    """One cause for all that is wrong with the output, if that lies in the transform.

    A fault that shows on normal data is taken to be in every case. One that shows only on the family that stresses
    the transform is in those cases where it would change the result.
    """
    found = _find(subject, task, output, judgement)
    return found and replace(found, undone=partial(_without_the_fault, found, task, output))


def _without_the_fault(found: Attribution, task: Task, output: Quantized, blocks: Tensor) -> Tensor:
    """The least `Rule` that each block breaks under any placement, with the transform as the kernel has it."""
    mistake = found.shows.get("") or found.fitted
    broken = []
    for placement in placements_of(task):
        for reading in readings(task, output, placement, mistake):
            evidence = Evidence.of(*reading)[blocks]
            if mistake:
                broken.append(judge_blocks(evidence))
            elif found.id in ("mixed-placement", "early-amax"):  # These leave the codes right under the stored scale.
                broken.append(code_faults(evidence, rules_for(task.recipe)).amax(dim=1))
            else:
                broken.append((~evidence.results.isfinite().all(dim=1) & evidence.finite) * Rule.NOT_FINITE)
    return torch.stack(broken).amin(dim=0)


def _find(subject: Subject, task: Task, output: Quantized, judgement: Judgement) -> Attribution | None:
    if everywhere := shown_on("normal", subject, task.recipe, task.x.dtype):
        return everywhere
    stressed = shown_on(task.transform.stressed_by, subject, task.recipe, task.x.dtype)
    mistake = stressed.shows.get("", "") if stressed else ""
    is_known = mistake in task.transform.known_mistakes
    if is_known and (_bears_on(judgement, mistake) or _is_valid(task, output, _tight(judgement), mistake, 0)):
        return stressed
    return _search(subject, task, output, judgement) if output.codes.numel() <= _MOST_ELEMENTS else None


def shown_on(family: str, subject: Subject, recipe: Recipe, dtype: torch.dtype) -> Attribution | None:
    known = profile_of(subject, recipe).shown_faults
    key = family, dtype
    if key not in known:
        known[key] = None
        case = Case(family, usual_shape(recipe), DTYPE_NAMES[dtype], 0)
        task = subject.pace.lightened(case, recipe, 2 * _LEAST_BLOCKS).task(recipe, subject.device)
        if (output := subject.output(task)) is not None:
            judgement = judge(task, output)
            if judgement.wrong_fields or len(judgement.layers[0].wrong):
                known[key] = _search(subject, task, output, judgement, every_placement=True)
    return known[key]


def _search(
    subject: Subject, task: Task, output: Quantized, judgement: Judgement, every_placement: bool = False
) -> Attribution | None:
    task = replace(task, intermediate=None)
    tight = _tight(judgement)
    placements = tight if every_placement or subject.backend.replays else tight[:_USUAL_PLACEMENTS]
    most_left = len(judgement.layers[0].wrong) // 10
    if found := _mixed_placements(task, output, judgement):
        return found
    if len(judgement.layers[0].wrong) < min(_LEAST_BLOCKS, task.grid.count // 4) and not judgement.wrong_fields:
        return None
    for mistake, (cause, text) in task.transform.known_mistakes.items():
        if _bears_on(judgement, mistake) and _is_valid(task, output, placements, mistake, most_left):
            return Attribution(cause, text, shows={"": mistake})
    if found := _early_amax(output, judgement):
        return found
    if task.signs is not None:
        return _other_signs(task, output, placements, most_left)
    if task.weight is not None:
        return _factor_for_each_row(judgement.task, output)
    # Where silu is the identity, any small fault would pass for one of the sigmoid.
    is_ordinary = task.x[..., : task.grid.columns].abs().min() < 1
    return _coarse_sigmoid(subject, task, output, placements, most_left) if is_ordinary else None


def _tight(judgement: Judgement) -> list[str]:
    """The placements under which a mistake is tried. Loose ones would let a near miss pass for it.

    Of the orders of the products, only the usual one and the nearest to the kernel's are worth the time.
    """
    transform = judgement.task.transform
    placements = placements_of(judgement.task, judgement.placement)
    orders = (None, transform.order_of(placements[0]))
    return [each for each in placements if not transform.is_loose(each) and transform.order_of(each) in orders]


def _is_valid(task: Task, output: Quantized, placements: list[str], mistake: str | None, most_left: int) -> bool:
    """But for so many blocks, which may have a second fault."""
    sample = sample_of(torch.arange(task.grid.count, device=task.x.device), task.grid.size, 2**11)
    for placement in placements:
        for completed, reading in readings(task, output, placement, mistake):
            evidence = Evidence.of(completed, reading)[sample]
            if not evidence.finite.any() or wrong_fields(completed, reading):
                continue
            if 2 * int(judge_blocks(evidence).count_nonzero()) > len(sample):
                continue
            if len(judge_as_it_is(completed, reading).layers[0].wrong) <= most_left:
                return True
    return False


def _bears_on(judgement: Judgement, mistake: str) -> bool:
    """Whether the mistake takes most of the wrong blocks out of the recipe's bounds. Wider bounds show nothing."""
    task = judgement.task
    unrounded = placements_of(task)[0]
    right, mistaken = bounds(task, unrounded), bounds(task, unrounded, mistake)
    apart = (mistaken.low > right.high) | (mistaken.high < right.low) | (mistaken.low.isnan() & ~right.low.isnan())
    by_block = task.grid.split(apart).any(dim=1)
    wrong = judgement.layers[0].wrong
    if task.recipe.has_amax or not len(wrong):  # Through the tensor's amax, one block can spoil all.
        return bool(by_block.any())
    return 2 * int(by_block[wrong].sum()) > len(wrong)


def _early_amax(output: Quantized, judgement: Judgement) -> Attribution | None:
    """The scales are right for an earlier stage of the transform, and the codes are right under them."""
    task = judgement.task
    if task.recipe.has_given_block_scales:
        return None
    stages = [task.transform.earlier_values(given) for given in in_parts(task)]
    for name in stages[0] if stages else ():
        earlier = joined(task, [stage[name].float() for stage in stages])
        # Each may have been rounded to 16 bits once or twice.
        uncertainty = earlier.abs() * 2.0**-6
        within = earlier - uncertainty, earlier + uncertainty
        if (task.values - earlier).abs().nan_to_num(0).max() <= 2 * uncertainty.nan_to_num(0).max():
            continue
        if task.recipe.has_amax and _has_the_amax_of(earlier, output, judgement):
            return Attribution("early-amax", f"the tensor's amax is taken from {name}, before the transform is done")
        if not task.recipe.per_tensor and _has_the_scales_of(within, output, judgement):
            return Attribution("early-amax", f"each block's amax is taken from {name}, before the transform is done")
    return None


def _has_the_amax_of(earlier: Tensor, output: Quantized, judgement: Judgement) -> bool:
    task = judgement.task
    extremes = torch.stack(replace(task, intermediate=Intermediate(earlier, "")).extremes)
    amax = extremes.abs().amax(dim=0)
    if torch.isclose(amax, task.amaxes, rtol=2.0**-6, atol=0).all() or amax.max() < AMAX_FLOOR.limit:
        return False
    if output.amax is not None:
        return bool(torch.isclose(output.amax, amax if output.amax.numel() > 1 else amax.max(), 2.0**-7, 0).all())
    stated = replace(output, amax=amax.squeeze()) if task.recipe.two_level else output
    for placement in placements_of(task, judgement.placement)[:_USUAL_PLACEMENTS]:
        intermediate = with_intermediate(task, stated, placement).intermediate
        assert intermediate
        under_it = judge_as_it_is(replace(task, intermediate=replace(intermediate, extremes=extremes)), stated)
        if not under_it.wrong_fields and len(under_it.layers[0].wrong) <= len(judgement.layers[0].wrong) // 10:
            return True
    return False


def _has_the_scales_of(earlier: tuple[Tensor, Tensor], output: Quantized, judgement: Judgement) -> bool:
    task = judgement.task
    wrong = judgement.layers[0].wrong
    if len(wrong) < _LEAST_BLOCKS or task.recipe.has_zero_points:
        return False
    evidence = Evidence.of(task, output)
    least, greatest = (task.grid.split(end).abs().amax(dim=1, keepdim=True).double() for end in earlier)
    least, greatest = torch.minimum(least, greatest), torch.maximum(least, greatest)
    rules = rules_for(task.recipe)
    candidates = (least, greatest, (evidence.units * task.recipe.target).clamp(least, greatest))
    fits = torch.stack([rules.scale_is_valid(evidence, amax) for amax in candidates]).any(dim=0)[:, 0]
    fits_its_own = rules.scale_is_valid(evidence, evidence.block_amax)[:, 0]
    far = (evidence.block_amax < least * 0.98) | (evidence.block_amax > greatest * 1.02)
    telling = ~fits_its_own & (far & (least > 100 * AMAX_FLOOR.limit))[:, 0]
    return int(telling.sum()) >= _LEAST_BLOCKS and bool(fits[evidence.finite].double().mean() >= 0.98)


def _mixed_placements(task: Task, output: Quantized, judgement: Judgement) -> Attribution | None:
    """Every block is valid under some placement, or else its scale is under one and its codes are under another."""
    if task.x.dtype == torch.float32 or len(judgement.layers[0].wrong) < _LEAST_BLOCKS:
        return None
    rules = rules_for(task.recipe)
    whole, scales, codes = [], [], []
    for placement in placements_of(task)[:4]:
        completed = with_intermediate(task, output, placement)
        evidence = Evidence.of(completed, output)
        whole.append(judge_blocks(evidence) == 0)
        scales.append(bool((rules.scale_faults(evidence, evidence.block_amax)[evidence.finite] == 0).all()))
        codes.append(not code_faults(evidence, rules)[evidence.finite].any())
    if torch.stack(whole).any(dim=0).all() and not judgement.wrong_fields:
        enough = 1 - max(each.double().mean() for each in whole) > 0.02
        text = "parts of the tensor round their intermediate in different places; one placement must explain all"
        return Attribution("mixed-placement", text) if enough else None
    if any(scales) and any(codes):
        text = "the scales come from an intermediate that is rounded in another way than that of the codes"
        return Attribution("mixed-placement", text)
    return None


def _other_signs(task: Task, output: Quantized, placements: list[str], most_left: int) -> Attribution | None:
    """Transformed back, the output goes with the input in each place, or against it."""
    assert task.signs is not None
    grid = task.grid
    decoded = grid.join(Evidence.of(task, output).results)
    back, given = (
        each.reshape(grid.rows, grid.columns).movedim(task.recipe.run_axis, 1).reshape(-1, task.run_length).double()
        for each in (decoded, task.inputs)
    )
    signs = (butterfly(back).sign() * given.sign()).nan_to_num(0).sum(dim=0).sign().float()
    differing = (signs != task.signs).nonzero()[:, 0].tolist()
    if not differing or not signs.all():
        return None
    if not _is_valid(replace(task, signs=signs), output, placements, None, most_left):
        return None
    if (signs > 0).all():
        return Attribution("hadamard-signs", "the signs are not applied")
    if len(differing) == 1:
        return Attribution("hadamard-signs", f"the sign in place {differing[0]} of each run is wrong")
    used = "".join("+" if sign > 0 else "-" for sign in signs[:32].tolist())
    return Attribution("hadamard-signs", f"it has other signs than the given ones: {used}")


def _coarse_sigmoid(
    subject: Subject, task: Task, output: Quantized, placements: list[str], most_left: int
) -> Attribution | None:
    """Some error in the sigmoid explains the output, and with very large gates much less of it is needed."""
    errors = list(COARSE_SIGMOIDS)
    error = next((each for each in errors if _is_valid(task, output, placements, each, most_left // 10)), None)
    if error is None:
        return None
    gate, up = task.x.float().chunk(2, dim=-1)
    easy = task.with_input(torch.cat(((1 + gate.abs().clamp(max=1)) * 2**12, up / 2**8), dim=-1).to(task.x.dtype))
    place = errors.index(error)
    smaller = errors[place - 2] if place >= 2 else None
    if (again := subject.output(easy)) is None or not _is_valid(easy, again, placements, smaller, most_left // 10):
        return None
    text = f"the sigmoid is off by up to {error}, far more than a float32 exp is"
    return Attribution("coarse-sigmoid", text, fitted=error)


def _factor_for_each_row(task: Task, output: Quantized) -> Attribution | None:
    """Under RMSNorm: the codes are right if r is a little off, by a factor that varies between rows."""
    if task.grid.rows < _LEAST_BLOCKS:
        return None
    evidence = Evidence.of(task, output)
    ends = torch.stack(rounding_to_its_code(evidence))
    ratios = (ends / evidence.inputs).where((evidence.inputs != 0) & evidence.finite[:, None], torch.nan)
    rounding = 2 * torch.finfo(task.x.dtype).eps
    lows = task.grid.join(ratios.amin(dim=0).nan_to_num(0)).view(task.grid.rows, -1)
    highs = task.grid.join(ratios.amax(dim=0).nan_to_num(torch.inf)).view(task.grid.rows, -1)
    least = lows.amax(dim=1) * (1 - rounding)
    most = highs.amin(dim=1) * (1 + rounding)
    if not task.recipe.given and task.recipe.scale_format is None and not task.recipe.pow2:
        by_scale = (evidence.units * task.recipe.target / evidence.block_amax).view(task.grid.down, -1)
        if task.recipe.blocking.rows == 1 and not task.recipe.per_tensor and not task.recipe.has_zero_points:
            least = least.maximum(by_scale.amax(dim=1) * (1 - rounding)).nan_to_num(0)
            most = most.minimum(by_scale.amin(dim=1) * (1 + rounding)).nan_to_num(torch.inf)
    each_has_one = ((least <= most) & (least < 1.125) & (most > 0.875)).all()
    if not each_has_one or least.max() <= most.min() or ((least > 1) | (most < 1)).double().mean() < 0.25:
        return None
    text = "each row is right but for one factor, so its mean of squares or that root is off"
    return Attribution("mean-of-squares", text)
