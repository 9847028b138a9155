"""Turns tensors into the small, plain pieces that a report shows: one block's elements, and a heat map."""

import bisect
import math
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from ...backends.native.bits import pack
from ...backends.spec import Quantized, Task
from ...backends.spec.formats import Format, Minifloat, raw_bits
from ...reports.model import Excerpt, Side
from ..judge.evidence import Evidence
from ..judge.nested import layers
from ..judge.values import explains
from .stages import differing_values, position

_SHOWN = 16
_HEAT_CELLS = 32


def excerpt(
    task: Task,
    outputs: Mapping[str, Quantized],
    block: int,
    marked: Tensor | None = None,
    within: tuple[Task, int] | None = None,
) -> Excerpt:
    """`marked` says which of the block's positions to point at; by default, those whose codes differ.

    Where the task holds some rows of a larger one, `within` is that one, and the block's number there.
    """
    first, *others = (Evidence.of(task, output)[block : block + 1] for output in outputs.values())
    if marked is None:
        marked = first.codes[0] != others[0].codes[0]
        if first.values is not None or others[0].values is not None:
            marked = differing_values(first, others[0])[0]
    inside = task.grid.inside(torch.tensor([block]))[0].nonzero()[:, 0].tolist()
    x = first.inputs[0].cpu()
    marks = marked.cpu().tolist()
    shown = _choose(inside, marks, int(x.abs().nan_to_num(torch.inf).argmax()))

    whole = len(shown) == len(inside)
    sides = tuple(_side(name, task, output, block, shown, whole) for name, output in outputs.items())
    marks = tuple(marks[index] for index in shown)
    neighbours = _neighbours(task.recipe.element, sides[0].scaled[marks.index(True)]) if any(marks) else ()
    place = within or (task, block)
    axis, labels = _labels(*place, shown)
    inputs = tuple(x[shown].tolist())
    return Excerpt(place[1], position(*place), len(inside), axis, labels, inputs, marks, sides, neighbours)


def decoded_excerpt(
    task: Task, quantized: Quantized, values: Mapping[str, Tensor], block: int, marked: Tensor
) -> Excerpt:
    """For decoders: the `input` column holds the exact value of each code."""
    exact = task.grid.split(torch.zeros_like(task.x, dtype=torch.float64))
    exact[block] = Evidence.of(task, quantized)[block : block + 1].decoded[0]
    base = excerpt(task.with_input(task.grid.join(exact)), {"": quantized}, block, marked)
    _, everything = _labels(task, block, list(range(task.grid.size)))
    shown = [everything.index(label) for label in base.labels]
    sides = (
        replace(base.sides[0], backend=name, values=tuple(task.grid.split(decoded)[block, shown].tolist()), scaled=())
        for name, decoded in values.items()
    )
    return replace(base, sides=tuple(sides), neighbours=())


def heat(task: Task, blocks: Tensor) -> tuple[tuple[float, ...], ...]:
    """The share of the numbered blocks in each cell of a coarse grid."""
    grid = task.grid
    if not len(blocks):
        return ()
    down = min(grid.down, _HEAT_CELLS)
    across = min(grid.across, _HEAT_CELLS if grid.down > 1 else 4 * _HEAT_CELLS)
    row = blocks // grid.across * down // grid.down
    column = blocks % grid.across * across // grid.across
    shares = torch.bincount(row * across + column, minlength=down * across).cpu() * (down * across / grid.count)
    return tuple(tuple(round(min(share, 1.0), 6) for share in line) for line in shares.view(down, across).tolist())


def _side(name: str, task: Task, output: Quantized, block: int, shown: list[int], whole: bool) -> Side:
    element = task.recipe.element
    evidence = Evidence.of(task, output)[block : block + 1]
    outer = layers(task, output)[0].evidence()[block : block + 1]
    evidence, outer = evidence.to("cpu"), outer.to("cpu")  # On a GPU, each number below would be a wait of its own.
    x = evidence.inputs[0, shown]
    codes = evidence.codes[0, shown]
    zero_point = None if evidence.zero_points is None else evidence.zero_points.item()
    values = element.decode(codes)
    if evidence.values is not None:  # Its own value, in units of the inferred scale.
        own = (evidence.values / evidence.units)[0, shown] + (zero_point or 0)
        values = torch.where(explains(evidence, evidence.values)[0, shown], values, own.float())
    stores_a_scale = evidence.implied_amax is not None or evidence.blocks.tensor_scale is not None
    usually_packed = isinstance(element, Minifloat) and element.bits == 4
    return Side(
        name,
        _hexadecimal(int(raw_bits(evidence.scales)), 8 * evidence.scales.element_size()),
        float(evidence.scale_values),
        None if output.amax is None else float(task.spread(output.amax)[block]),
        tuple(_hexadecimal(code, 4 if element.bits == 4 and code < 16 else 8) for code in codes.tolist()),
        tuple(values.tolist()),
        tuple(torch.where(x == 0, x if zero_point is None else zero_point, outer.scaled[0, shown]).tolist()),
        bytes(pack(codes, 4).tolist()).hex(" ") if usually_packed and whole else "",
        zero_point,
        float(evidence.tensor_amax) / task.recipe.numerator if stores_a_scale else None,
        output.values is not None,
    )


def _hexadecimal(value: int, bits: int) -> str:
    return f"0x{value % 2**bits:0{bits // 4}x}"


def _neighbours(element: Format, scaled: float) -> tuple[float, ...]:
    if not math.isfinite(scaled):
        return ()
    above = min(max(bisect.bisect(element.levels, scaled), 1), len(element.levels) - 1)
    return element.levels[above - 1 : above + 1]


def _choose(inside: list[int], marks: list[bool], largest: int) -> list[int]:
    """The block's first marked elements and its amax, filled up with those that follow the first."""
    marked = [index for index in inside if marks[index]]
    start = bisect.bisect_left(inside, marked[0]) if marked else 0
    start = max(min(start - 2, len(inside) - _SHOWN), 0)
    ranked = marked[: _SHOWN - 4]
    if largest in inside:
        ranked.append(largest)
    ranked += inside[start : start + _SHOWN]
    return sorted(list(dict.fromkeys(ranked))[:_SHOWN])


def _labels(task: Task, block: int, shown: list[int]) -> tuple[str, tuple[str, ...]]:
    grid = task.grid
    rows, columns = grid.span(block)
    places = [(rows[0] + index // grid.block_columns, columns[0] + index % grid.block_columns) for index in shown]
    if grid.block_rows > 1:
        return "row,column", tuple(f"{row},{column}" for row, column in places)
    return "element" if task.recipe.blocking.flat else "column", tuple(str(column) for _, column in places)
