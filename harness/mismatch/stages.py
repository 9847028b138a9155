"""The staged comparison: amax, then scales, then codes. It looks at raw bits, on the device that holds them."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from ...backends.machine import nvrtc
from ...backends.spec import Quantized, Recipe, Task
from ...backends.spec.fields import VALUES, Field
from ...backends.spec.formats import Format, raw_bits
from ...backends.spec.grid import ceil_div
from ...reports.model import Stage
from ..judge.allowances import NARROW_DECODING
from ..judge.evidence import Evidence
from ..judge.values import explains

_FUSED = Path(__file__).with_name("count_differences.cu")
_THREADS = 256
_BYTES_PER_THREAD = 64


def compare_stages(task: Task, ours: Quantized, theirs: Quantized, names: tuple[str, str]) -> tuple[Stage, ...]:
    if ours.values is not None or theirs.values is not None:
        return _stages_of_a_fake(task, ours, theirs, names)
    left, right = _comparable(task, ours, theirs)
    exposed = [each.name for each in task.recipe.fields if each.name in left and each.name in right]
    counts = dict(zip(exposed, count_differences([(left[name], right[name]) for name in exposed]), strict=True))
    stages = []
    for each in task.recipe.fields:
        if each.name in counts:
            stages.append(_stage(task, each, left[each.name], right[each.name], counts[each.name]))
        elif each.optional and (not each.quiet or each.name in left or each.name in right):
            hiding = [name for name, side in zip(names, (left, right), strict=True) if each.name not in side]
            stages.append(Stage(each.stage, 0, exposed=False, detail=f"by {' or '.join(hiding)}"))
    return tuple(stages)


def _stages_of_a_fake(task: Task, ours: Quantized, theirs: Quantized, names: tuple[str, str]) -> tuple[Stage, ...]:
    fakes = " or ".join(name for name, side in zip(names, (ours, theirs), strict=True) if side.values is not None)
    shown = (each for each in task.recipe.fields if not each.quiet)
    hidden = [Stage(each.stage, 0, exposed=False, detail=f"by {fakes}") for each in shown]
    by_block = _differing_values_by_block(task, ours, theirs)
    first = f"first in {position(task, int(by_block.nonzero()[0]))}" if by_block.any() else ""
    return (*hidden, Stage(VALUES.stage, ours.codes.numel(), int(by_block.sum()), detail=first))


def differing_values(ours: Evidence, theirs: Evidence) -> Tensor:
    """Two fakes' values are compared bit for bit. Beside real bits, a fake's must be what those decode to."""
    if ours.values is not None and theirs.values is not None:
        return raw_bits(ours.values.float()) != raw_bits(theirs.values.float())
    real, values = (theirs, ours.values) if ours.values is not None else (ours, theirs.values)
    assert values is not None
    real = replace(real, withheld=frozenset([NARROW_DECODING]))  # That is valid, but it gives other values.
    return ~(explains(real, values) | (values.isnan() & real.decoded.isnan()))


def _differing_values_by_block(task: Task, ours: Quantized, theirs: Quantized) -> Tensor:
    """How many elements of each block differ."""
    left = Evidence.of(task, ours)
    right = Evidence.of(task, theirs)
    counts = left.codes.new_zeros(len(left), dtype=torch.int64)
    numbers = torch.arange(len(left), device=counts.device)
    for rows in left.chunks():
        counts[rows] = (differing_values(left[rows], right[rows]) & task.grid.inside(numbers[rows])).sum(dim=1)
    return counts if left.blocks.live is None else counts * left.blocks.live[:, 0]


def count_differences(pairs: Sequence[tuple[Tensor, Tensor]]) -> list[int]:
    """How many elements of each pair differ in their bits. It waits for the device once."""
    totals = pairs[0][0].new_zeros(len(pairs), dtype=torch.int64)
    for place, (ours, theirs) in enumerate(pairs):
        if nvrtc.accelerates(ours) and nvrtc.accelerates(theirs):
            kernel = nvrtc.kernel(_FUSED, ELEMENT_BYTES=ours.element_size())
            groups = ceil_div(ours.nbytes, _THREADS * _BYTES_PER_THREAD)
            kernel.launch(groups, _THREADS, ours, theirs, totals, place, ours.numel())
        else:
            totals[place] = (raw_bits(ours) != raw_bits(theirs)).count_nonzero()
    return totals.tolist()


def differing_blocks(task: Task, ours: Quantized, theirs: Quantized) -> Tensor:
    """The numbers of the blocks that differ in a value of their own."""
    if ours.values is not None or theirs.values is not None:
        return _differing_values_by_block(task, ours, theirs).nonzero()[:, 0]
    left, right = _comparable(task, ours, theirs)
    differs = torch.zeros(task.grid.count, dtype=torch.bool, device=ours.codes.device)
    for each in task.recipe.fields:
        if each.per in ("element", "block") and each.name in left and each.name in right:
            differs |= _differing_units(task, each, left[each.name], right[each.name])
    return differs.nonzero()[:, 0]


def position(task: Task, block: int) -> str:
    grid = task.grid
    rows, columns = grid.span(block)
    down, across = divmod(block, grid.across)
    extent = f"{columns[0]}-{columns[-1]}"
    if task.recipe.experts:
        expert = int(task.expert_of_row[rows[0]])
        own_row = rows[0] - int((task.expert_of_row < expert).sum())
        return f"expert {expert}, its row {own_row}, block {across} (columns {extent})"
    if task.recipe.blocking.flat:
        return f"block {block} (elements {extent})"
    if task.recipe.blocking.one_scale or task.recipe.blocking.whole_row:
        return f"row {rows[0]}, columns {extent}"
    if grid.block_rows == 1:
        return f"row {rows[0]}, block {across} (columns {extent})"
    where = f"column {columns[0]}" if grid.block_columns == 1 else f"columns {extent}"
    return f"block ({down}, {across}) (rows {rows[0]}-{rows[-1]}, {where})"


def _comparable(task: Task, ours: Quantized, theirs: Quantized) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Two stored inverses are compared as stored, since their reciprocals might round to the same value."""
    left = ours.fields()
    right = theirs.fields()
    if "inverse" in left and "inverse" in right:
        left["scales"] = left["inverse"]
        right["scales"] = right["inverse"]
    if task.recipe.operands:  # One side may have a value for each expert, and the other one for all.
        for name in left.keys() & right.keys():
            if left[name].shape != right[name].shape:
                left[name], right[name] = (task.spread(side[name]) for side in (left, right))
    return left, right


def _stage(task: Task, compared: Field, ours: Tensor, theirs: Tensor, differing: int) -> Stage:
    if compared.per == "tensor" and ours.numel() == 1:
        shown = (ours, theirs) if differing else (ours,)
        return Stage(compared.stage, 1, differing, detail=" and ".join(f"{value.item():.10g}" for value in shown))
    if not differing:
        return Stage(compared.stage, ours.numel())
    first = int(_differing_units(task, compared, ours, theirs).view(torch.uint8).argmax())
    where = f"in {position(task, first)}" if compared.name in ("scales", "zero_points", "codes") else f"at {first}"
    return Stage(compared.stage, ours.numel(), differing, detail=f"first {where}")


def _differing_units(task: Task, compared: Field, ours: Tensor, theirs: Tensor) -> Tensor:
    """Flat, with elements gathered by block."""
    differs = raw_bits(ours) != raw_bits(theirs)
    if compared.per == "element":
        return task.grid.split(differs).any(dim=1)
    return task.per_block(differs) if compared.per == "block" else differs.flatten()


def same_but_for_nans(task: Task, ours: Quantized, theirs: Quantized) -> bool:
    """A NaN's sign and payload depend on the instruction that made it, so they do not tell two calls apart."""

    def same(left: Quantized, right: Quantized) -> bool:
        return not any(stage.differing for stage in compare_stages(task, left, right, ("", "")))

    return same(ours, theirs) or same(with_plain_nans(task.recipe, ours), with_plain_nans(task.recipe, theirs))


def with_plain_nans(recipe: Recipe, output: Quantized) -> Quantized:
    def plain(codes: Tensor, format: Format | None) -> Tensor:
        return torch.where(format.is_nan(codes), format.nan_codes[0], codes) if format and format.nan_codes else codes

    bare = replace(output, native={})
    floats = bare.map(lambda each: torch.where(each.isnan(), torch.nan, each) if each.is_floating_point() else each)
    return replace(floats, codes=plain(floats.codes, recipe.element), scales=plain(floats.scales, recipe.scale_format))
