"""The staged comparison: amax, then scales, then codes. It looks at raw bits, on the device that holds them."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from ...backends.machine import nvrtc
from ...backends.protocol import Quantized, Task
from ...backends.spec.formats import raw_bits
from ...backends.spec.grid import ceil_div
from ...reports.model import Stage

_FUSED = Path(__file__).with_name("count_differences.cu")
_SCALARS = ("amax", "offset")


def _fields(task: Task, ours: Quantized, theirs: Quantized) -> dict[str, tuple[Tensor | None, Tensor | None]]:
    fields: dict[str, tuple[Tensor | None, Tensor | None]] = {}
    if task.recipe.has_amax:
        fields["amax"] = ours.amax, theirs.amax
    if ours.statistics and theirs.statistics:
        fields["offset"] = ours.statistics.offset, theirs.statistics.offset
        fields["scale scales"] = ours.statistics.scales, theirs.statistics.scales
        fields["scale codes"] = ours.statistics.codes, theirs.statistics.codes
    return fields | {"scales": _scales(ours, theirs), "codes": (ours.codes, theirs.codes)}


def _scales(ours: Quantized, theirs: Quantized) -> tuple[Tensor, Tensor]:
    """Two stored inverses are compared as stored, since their reciprocals might round to the same value."""
    if ours.inverse_scales is not None and theirs.inverse_scales is not None:
        return ours.inverse_scales, theirs.inverse_scales
    return ours.scales, theirs.scales


def count_differences(pairs: Sequence[tuple[Tensor, Tensor]]) -> list[int]:
    """How many elements of each pair differ in their bits. It waits for the device once."""
    totals = pairs[0][0].new_zeros(len(pairs), dtype=torch.int64)
    for place, (ours, theirs) in enumerate(pairs):
        if nvrtc.accelerates(ours) and nvrtc.accelerates(theirs):
            kernel = nvrtc.kernel(_FUSED, ELEMENT_BYTES=ours.element_size())
            kernel.launch(ceil_div(ours.nbytes, 256 * 64), 256, ours, theirs, totals, place, ours.nbytes)
        else:
            totals[place] = (raw_bits(ours) != raw_bits(theirs)).count_nonzero()
    return totals.tolist()


def compare_stages(task: Task, ours: Quantized, theirs: Quantized, names: tuple[str, str]) -> tuple[Stage, ...]:
    fields = _fields(task, ours, theirs)
    exposed = {name: (a, b) for name, (a, b) in fields.items() if a is not None and b is not None}
    counts = dict(zip(exposed, count_differences(list(exposed.values())), strict=True))

    stages = []
    for name, pair in fields.items():
        if name not in exposed:
            hiding = [backend for backend, value in zip(names, pair, strict=True) if value is None]
            stages.append(Stage(name, 0, exposed=False, detail=f"by {' or '.join(hiding)}"))
        elif name in _SCALARS:
            detail = " and ".join(f"{value.item():.10g}" for value in exposed[name][: 1 + counts[name]])
            stages.append(Stage(name, 1, counts[name], detail=detail))
        else:
            detail = _first(task, name, *exposed[name]) if counts[name] else ""
            stages.append(Stage(name, exposed[name][0].numel(), counts[name], detail=detail))
    return tuple(stages)


def _first(task: Task, name: str, ours: Tensor, theirs: Tensor) -> str:
    differs = raw_bits(ours) != raw_bits(theirs)
    differs = task.grid.split(differs).any(dim=1) if name == "codes" else differs.flatten()
    first = int(differs.view(torch.uint8).argmax())
    return f"first in {position(task, first)}" if name in ("scales", "codes") else f"first at {first}"


def differing_blocks(task: Task, ours: Quantized, theirs: Quantized) -> Tensor:
    """The numbers of the blocks whose scale or codes differ."""
    left, right = _scales(ours, theirs)
    differs = task.grid.split(ours.codes != theirs.codes).any(dim=1) | task.grid.per_block(
        raw_bits(left) != raw_bits(right)
    )
    if ours.statistics and theirs.statistics:
        differs |= ours.statistics.codes != theirs.statistics.codes
    return differs.nonzero()[:, 0]


def position(task: Task, block: int) -> str:
    grid = task.grid
    rows, columns = grid.span(block)
    across = f"{columns[0]}-{columns[-1]}"
    if task.recipe.scheme == "codebook":
        return f"block {block} (elements {across})"
    if task.recipe.per_tensor:
        return f"row {rows[0]}, columns {across}"
    if grid.block_rows == 1:
        return f"row {rows[0]}, block {block % grid.across} (columns {across})"
    where = f"column {columns[0]}" if grid.block_columns == 1 else f"columns {across}"
    return f"block ({block // grid.across}, {block % grid.across}) (rows {rows[0]}-{rows[-1]}, {where})"
