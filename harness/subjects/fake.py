"""Finds codes and scales that explain a fake quantizer's values.

This is only a search. Scales are proposed by the reference in many dialects, and the judge says whether one will do.
Where none does, the proposal is kept that at least has the values on its grid, so that diagnosis has a block to read.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from ...backends.native.two_ways import the_other_way
from ...backends.reference import quantize_blocks
from ...backends.reference.dialects import knobs_for
from ...backends.reference.knobs import Dialect
from ...backends.spec import Quantized, Recipe, Task
from ...backends.spec.formats import Format
from ...backends.spec.intermediate import Intermediate, transformed
from ...backends.spec.quantized import TENSOR_LEVEL
from ..judge import allowances, screen_cpu
from ..judge.blocks import element_faults, judge_unscreened
from ..judge.evidence import Evidence
from ..judge.fused.intermediate import with_intermediate
from ..judge.fused.placements import placements_of
from ..judge.schemes import rules_for
from ..judge.schemes.floats import highest_floor
from ..judge.tensor_level import hidden_readings
from ..judge.values import explains


class _Proposal(NamedTuple):
    dialect: Dialect
    scale_step: int = 0
    """By how many steps its scale byte is moved."""
    zero_point_step: int = 0
    floor: float = 0.0
    """One under amax, for which the reference has no knob."""


_SAMPLE = 16
_MOST_PLACEMENTS = 3
_MOST_FLOORS = 4
_LONG_BLOCK = 1024
"""Most such blocks have an element that another order of operations rounds the other way."""
_FLOORS = ("epsilon", "scale-floor")
_ROUND_NUMBERS = [digit * 10.0**-power for power in range(4, 16) for digit in (1, 2, 5)]
_ROUND_NUMBERS += [2.0**-power for power in range(13, 41)]
_ROUNDINGS = ("scale-type", "range", "range-type")
_OTHER_SCALE_KNOBS = ("scale-order", "zero-scale", "even-threshold", "selection", "stored-amax", "block-amax", "input")

_last_floors: dict[Recipe, list[_Proposal]] = {}
"""Those that were last found for a recipe. They are tried early, which only saves time."""
_last_placements: dict[tuple[Recipe, torch.dtype], str] = {}
"""Likewise."""


def with_inferred_bits(task: Task, output: Quantized) -> Quantized:
    """The output itself, unless it is a fake quantizer's."""
    if output.values is None or not task.x.numel():
        return output
    if output.other:
        output = replace(output, other=with_inferred_bits(the_other_way(task, output.other_is_plain), output.other))
    if not task.recipe.transform:
        return _under_any_reading(task, output)[0]
    tried = []
    for placement, completed in _likeliest_intermediates(task, output):
        tried.append(_under_any_reading(completed, output))
        if not tried[-1][1]:
            _last_placements[task.recipe, task.x.dtype] = placement
            break
    return min(tried, key=lambda each: each[1])[0]


def _likeliest_intermediates(task: Task, output: Quantized) -> Iterator[tuple[str, Task]]:
    """The placement that last served, and then those from which the plain reference gives the most values."""

    def misses(placement: str) -> int:
        rounded = replace(task, intermediate=Intermediate(transformed(task, placement), placement))
        proposal = _proposed(Evidence.of(rounded, output)[:: max(1, task.grid.count // 512)], _Proposal({}))
        return int(element_faults(replace(proposal, codes=_codes_for(proposal))).count_nonzero())

    if last := _last_placements.get((task.recipe, task.x.dtype)):
        yield last, with_intermediate(task, output, last)
    for placement in sorted(placements_of(task), key=misses)[:_MOST_PLACEMENTS]:
        if placement != last:
            yield placement, with_intermediate(task, output, placement)


def _under_any_reading(task: Task, output: Quantized) -> tuple[Quantized, int]:
    likely = _with_likely_scales(task, output)
    best, fewest = _infer(task, likely)
    if fewest and likely is not output:
        best, fewest = min(_infer(task, output), (best, fewest), key=lambda each: each[1])
    for reading in _other_tensor_scales(task, output) if fewest else ():
        other, wrong = _infer(task, reading)
        if 2 * wrong < fewest:
            best, fewest = other, wrong
        if not fewest:
            break
    return best, fewest


def _other_tensor_scales(task: Task, output: Quantized) -> Iterator[Quantized]:
    yield from hidden_readings(task, output)
    if task.recipe.two_level and task.recipe.has_amax and all(getattr(output, name) is None for name in TENSOR_LEVEL):
        floors = [*allowances.HIDDEN_FLOORS, *(task.recipe.numerator * floor for floor in (1e-8, 1e-10, 1e-12))]
        for floor in floors:
            if (task.amaxes < floor).any():
                yield replace(output, amax=task.amaxes.clamp(min=floor).squeeze())


def _with_scales_in(dtype: torch.dtype, output: Quantized) -> Quantized:
    return replace(output, narrow_scales=output.scales.to(dtype))


def _with_likely_scales(task: Task, output: Quantized) -> Quantized:
    """Whatever the input's dtype, a kernel may round its scales to that in which a checkpoint stores them."""
    if task.recipe.scale_format or task.recipe.given or task.recipe.pow2:
        return output
    sample = Evidence.of(task, output)[:: max(1, task.grid.count // (4 * _SAMPLE))]

    def misses(dtype: torch.dtype) -> int:
        (*_, broken), _ = _search(replace(sample, scale_dtype=dtype), [_Proposal({})])
        return int(broken.count_nonzero())

    if not (in_float32 := misses(torch.float32)):
        return output
    fewest, dtype = min(((misses(each), each) for each in (torch.bfloat16, torch.float16)), key=lambda each: each[0])
    return _with_scales_in(dtype, output) if fewest < in_float32 and dtype != task.x.dtype else output


def _infer(task: Task, output: Quantized) -> tuple[Quantized, int]:
    """With how many blocks no valid proposal explains."""
    blank = Evidence.of(task, output)
    proposals = _worth_trying(blank)
    codes, scales, zero_points, broken = _search_in_chunks(blank, proposals)
    for _ in range(_MOST_FLOORS):  # Half of the true floor explains many blocks too.
        if not broken.any() or not (floors := _rarer_floors(blank[broken.nonzero()[:, 0]])):
            break
        _last_floors[task.recipe] = floors
        proposals = [*floors, *proposals]
        codes, scales, zero_points, broken = _search_in_chunks(blank, proposals)
    recipe = task.recipe
    if recipe.per_tensor:
        scales, zero_points = (task.first_of_each_expert(each) for each in (scales, zero_points))
    inferred = replace(
        output,
        codes=task.grid.join(codes).view(recipe.element.code_dtype),
        scales=scales.reshape(task.scale_shape),
        zero_points=zero_points.reshape(task.scale_shape) if recipe.has_zero_points else None,
    )
    if output.narrow_scales is not None:
        inferred = _with_scales_in(output.narrow_scales.dtype, inferred)
    return inferred.without_idle_rows(task), int(broken.count_nonzero())


def _search_in_chunks(blank: Evidence, proposals: Sequence[_Proposal]) -> list[Tensor]:
    found = [_search(blank[rows], proposals)[0] for rows in blank.chunks()]
    return [torch.cat(parts) for parts in zip(*found, strict=True)]


def _rarer_floors(left: Evidence) -> list[_Proposal]:
    """If only small blocks are unexplained: the round number, as a floor, that explains the largest of them."""
    amaxes = left.blocks.x.abs().amax(dim=1)
    if left.recipe.given or amaxes.max() > highest_floor(left):
        return []
    sample = left[amaxes.argsort(descending=True)[:4]]
    largest = float(amaxes.max())
    under_the_scale = (number * left.recipe.target for number in _ROUND_NUMBERS)
    for floor in sorted({*_ROUND_NUMBERS, *under_the_scale}):
        if largest <= floor <= highest_floor(left):
            roundings = [_Proposal(dialect, floor=floor) for dialect in ({}, {"scale-type": "input"})]
            (*_, broken), useful = _search(sample, roundings)
            if not broken.any():
                return useful
    return []


def _worth_trying(blank: Evidence) -> Sequence[_Proposal]:
    """Those that are of use on a sample come first. If they leave most of it wrong, the verdict needs no others."""
    plainest, *others = _proposals(blank.recipe)
    proposals = [plainest, *_last_floors.get(blank.recipe, ()), *others]
    if len(blank) < 4 * _SAMPLE:
        return proposals
    (*_, broken), useful = _search(blank[:: len(blank) // _SAMPLE], proposals)
    if 2 * int(broken.count_nonzero()) > len(broken):
        return useful
    first = [*useful, *_last_floors.get(blank.recipe, ())]
    return [*first, *(each for each in proposals if each not in first)]


def _search(blank: Evidence, proposals: Sequence[_Proposal]) -> tuple[tuple[Tensor, ...], list[_Proposal]]:
    """Codes, scales, zero points and the rule that each block still breaks; and the proposals that were of use."""
    useful = []
    shared = blank.recipe.per_tensor
    codes = torch.zeros_like(blank.codes)
    scales = torch.zeros_like(blank.scales).contiguous()
    zero_points = torch.zeros_like(scales, dtype=torch.int32)
    broken = torch.full_like(scales, 255, dtype=torch.uint8)
    left = torch.arange(len(blank), device=codes.device)
    tried: set[bytes] = set()
    for each in proposals:
        proposal = _proposed(blank[left], each)
        key = b"".join(each.cpu().numpy().tobytes() for each in (left, proposal.scales, _zero_points(proposal)))
        if key in tried:
            continue
        tried.add(key)
        found = _with_the_best_codes(proposal)
        better = found < broken[left]
        if shared:  # Its blocks must agree on one proposal.
            better = (found.sum() < broken[left].sum()).expand_as(found)
        rows = left[better]
        if len(rows):
            useful.append(each)
        codes[rows] = proposal.codes[better]
        scales[rows] = proposal.scales[better]
        zero_points[rows] = _zero_points(proposal)[better]
        broken[rows] = found[better]
        if not broken.any():
            break
        left = left if shared else broken.nonzero()[:, 0]
    return (codes, scales, zero_points, broken), useful


def _with_the_best_codes(proposal: Evidence) -> Tensor:
    """Replaces the reference's codes where they do not plainly give the values. Returns what each block then breaks."""
    broken = torch.zeros_like(proposal.scales, dtype=torch.uint8)
    rows = torch.arange(len(proposal), device=broken.device)
    if len(proposal) > _SAMPLE and screen_cpu.can_screen(proposal):
        rows = rows[~screen_cpu.cleared(proposal)]
    if len(rows) and proposal.codes.shape[1] > _LONG_BLOCK and screen_cpu.can_screen(proposal):
        proposal.codes[rows] = _codes_of_the_values(proposal[rows])
        rows = rows[~screen_cpu.cleared(proposal[rows])]
    if proposal.recipe.stochastic:
        proposal.codes[rows] = _codes_of_the_values(proposal)
        rows = rows[judge_unscreened(proposal) > 0]
    if len(rows):
        proposal.codes[rows] = _codes_for(proposal[rows])
        broken[rows] = judge_unscreened(proposal[rows])
    return broken


@cache
def _proposals(recipe: Recipe) -> Sequence[_Proposal]:
    """The likeliest come first."""
    if recipe.has_given_block_scales:
        return [_Proposal({})]
    knobs = knobs_for(recipe)

    def each_value(names: tuple[str, ...]) -> list[dict[str, str]]:
        return [{name: value} for name in names if name in knobs for value in knobs[name].choices[1:]]

    names = [name for name in _ROUNDINGS if name in knobs and not recipe.scale_format]
    choices = [[value for value in knobs[name].values if value != "returned-as-bf16"] for name in names]
    roundings = [dict(zip(names, values, strict=True)) for values in product(*choices)]
    floored = [rounding | floor for floor in each_value(_FLOORS) for rounding in roundings]
    moves = [(0, 0), (1, 0), (-1, 0)] if recipe.scale_format else [(0, 0)]
    if recipe.has_zero_points:
        moves += [(0, 1), (0, -1), (0, 2), (0, -2)]
    near = [_Proposal(dialect, *move) for dialect in roundings + each_value(("selection",)) for move in moves]
    others = each_value((*_OTHER_SCALE_KNOBS, "exponent-rule", "scale-type"))
    return near + [_Proposal(dialect) for dialect in floored + others]


def _proposed(blank: Evidence, proposal: _Proposal) -> Evidence:
    blocks = blank.blocks
    if blank.implied_amax is not None and blank.recipe.has_amax:
        blocks = replace(blocks, amax=blank.tensor_amax.float())
    if proposal.floor:
        x = blocks.x.to(torch.float32, copy=True)
        x[x.abs().amax(dim=1) < proposal.floor, 0] = proposal.floor
        amax = blocks.amax.clamp(min=proposal.floor) if blank.recipe.per_tensor else blocks.amax
        blocks = replace(blocks, x=x, amax=amax, input_dtype=blocks.dtype)
    codes, scales, zero_points = quantize_blocks(blocks, blank.recipe, proposal.dialect)
    if blank.scale_dtype != torch.float32:
        scales = scales.to(blank.scale_dtype).float()
    if proposal.scale_step:
        scales = (scales.int() + proposal.scale_step).clamp(0, 255).to(torch.uint8)
    if zero_points is not None:
        zero_points = zero_points + proposal.zero_point_step
    return replace(blank, codes=codes, scales=scales, zero_points=zero_points)


def _zero_points(proposal: Evidence) -> Tensor:
    if proposal.zero_points is None:
        return torch.zeros_like(proposal.scales, dtype=torch.int32)
    return proposal.zero_points


def _codes_for(proposal: Evidence) -> Tensor:
    """The input's own nearest code if it gives the value, and otherwise the code that is nearest to the value."""
    assert proposal.values is not None
    element = proposal.recipe.element
    scaled = proposal.scaled
    bound = rules_for(proposal.recipe).inner_bound(proposal)
    codes = _codes_of_the_values(proposal)
    for wanted in (scaled,) if bound is None else (scaled.clamp(-bound, bound), scaled):
        of_input = _nearest(element, wanted)
        codes = torch.where(explains(replace(proposal, codes=of_input), proposal.values), of_input, codes)
    return codes


def _codes_of_the_values(proposal: Evidence) -> Tensor:
    """An Inf is taken for the least value that overflows."""
    assert proposal.values is not None
    blocks = replace(proposal.blocks, x=proposal.values.nan_to_num())
    return _nearest(proposal.recipe.element, replace(proposal, blocks=blocks).scaled)


def _nearest(element: Format, scaled: Tensor) -> Tensor:
    cuts, codes = _table(element, scaled.device)
    scaled = scaled.nan_to_num(0).contiguous()
    below = codes.take(torch.bucketize(scaled, cuts))
    return torch.where(below & 1 == 0, below, codes.take(torch.bucketize(scaled, cuts, right=True)))


@cache
def _table(element: Format, device: torch.device) -> tuple[Tensor, Tensor]:
    """The midpoints between the format's levels, and each level's code."""
    levels = torch.tensor(element.levels, dtype=torch.float64, device=device)
    codes = torch.tensor([element.values.index(level) for level in element.levels], dtype=torch.uint8, device=device)
    return (levels[:-1] + levels[1:]) / 2, codes
