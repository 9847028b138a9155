"""Turns tensors into the small, plain pieces that a report shows: one block's elements, and a heat map."""

import bisect
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from ...backends.native import layouts
from ...backends.protocol import Quantized, Task
from ...backends.spec.formats import raw_bits
from ...reports.model import Excerpt, Side
from ..judge import Evidence
from ..judge.nested import levels
from ..judge.scales import scale_values
from .stages import position

_SHOWN = 16
_HEAT_CELLS = 32


def excerpt(task: Task, outputs: Mapping[str, Quantized], block: int, marked: Tensor | None = None) -> Excerpt:
    """`marked` says which of the block's positions to point at; by default, those whose codes differ."""
    row = slice(block, block + 1)
    seen = {name: Evidence.of(task, output)[row] for name, output in outputs.items()}
    first, *others = seen.values()
    if marked is None:
        marked = first.codes[0] != others[0].codes[0]
    inside = task.grid.inside(torch.tensor([block]))[0].nonzero()[:, 0].tolist()
    x, marks = first.blocks.x[0].double().cpu(), marked.cpu().tolist()
    shown = _choose(inside, marks, int(x.abs().nan_to_num(torch.inf).argmax()))

    def side(name: str) -> Side:
        evidence, output = seen[name], outputs[name]
        codes, element = evidence.codes[0].cpu(), task.recipe.element
        units = Evidence.of(*levels(task, output)[0])[row].units().cpu()[0]
        scale = evidence.scales.cpu()
        packed = layouts.pack(codes[shown], "low").tolist() if element.name == "e2m1" and len(inside) <= _SHOWN else []
        return Side(
            name,
            f"{int(raw_bits(scale)) % 2 ** (8 * scale.element_size()):#0{2 + 2 * scale.element_size()}x}",
            float(scale_values(task.recipe, scale)),
            None if output.amax is None else float(output.amax),
            tuple(f"{code:#0{3 if element.bits == 4 else 4}x}" for code in codes[shown].tolist()),
            tuple(element.decode(codes[shown]).tolist()),
            tuple(torch.where(x == 0, x, x / units)[shown].tolist()),
            bytes(packed).hex(" "),
        )

    sides = tuple(map(side, outputs))
    axis, labels = _labels(task, block, shown)
    marks = tuple(marks[index] for index in shown)
    disputed = sides[0].scaled[marks.index(True)] if True in marks else torch.nan
    known = task.recipe.element.levels
    above = min(max(bisect.bisect(known, disputed), 1), len(known) - 1)
    neighbours = known[above - 1 : above + 1] if abs(disputed) < torch.inf else ()
    inputs = tuple(x[shown].tolist())
    return Excerpt(block, position(task, block), len(inside), axis, labels, inputs, marks, sides, neighbours)


def decoded_excerpt(
    task: Task, quantized: Quantized, values: Mapping[str, Tensor], block: int, marked: Tensor
) -> Excerpt:
    """For decoders: the `input` column holds the exact value of each code."""
    exact = task.grid.split(torch.zeros_like(task.x, dtype=torch.float64))
    exact[block] = Evidence.of(task, quantized)[block : block + 1].decoded()[0]
    base = excerpt(replace(task, x=task.grid.join(exact), input_scales=None), {"": quantized}, block, marked)
    _, everything = _labels(task, block, list(range(task.grid.size)))
    shown = [everything.index(label) for label in base.labels]
    sides = (
        replace(base.sides[0], backend=name, values=tuple(task.grid.split(decoded)[block, shown].tolist()), scaled=())
        for name, decoded in values.items()
    )
    return replace(base, sides=tuple(sides), neighbours=())


def _choose(inside: list[int], marks: list[bool], largest: int) -> list[int]:
    """The block's amax and its first marked elements, filled up with those that follow the first."""
    marked = [index for index in inside if marks[index]]
    start = bisect.bisect_left(inside, marked[0]) if marked else 0
    start = max(min(start - 2, len(inside) - _SHOWN), 0)
    ranked = dict.fromkeys([*marked[: _SHOWN - 4], *[largest] * (largest in inside), *inside[start : start + _SHOWN]])
    return sorted(list(ranked)[:_SHOWN])


def _labels(task: Task, block: int, shown: list[int]) -> tuple[str, tuple[str, ...]]:
    grid = task.grid
    rows, columns = grid.span(block)
    places = [(rows[0] + index // grid.block_columns, columns[0] + index % grid.block_columns) for index in shown]
    if grid.block_rows > 1:
        return "row,column", tuple(f"{row},{column}" for row, column in places)
    return "element" if task.recipe.scheme == "codebook" else "column", tuple(str(column) for _, column in places)


def heat(task: Task, blocks: Tensor) -> tuple[tuple[float, ...], ...]:
    """The share of the numbered blocks in each cell of a coarse grid."""
    grid = task.grid
    if not len(blocks):
        return ()
    down, across = min(grid.down, _HEAT_CELLS), min(grid.across, _HEAT_CELLS * (1 if grid.down > 1 else 4))
    cell = blocks // grid.across * down // grid.down * across + blocks % grid.across * across // grid.across
    shares = torch.bincount(cell, minlength=down * across).cpu() * (down * across / grid.count)
    return tuple(tuple(round(min(share, 1.0), 6) for share in row) for row in shares.view(down, across).tolist())
