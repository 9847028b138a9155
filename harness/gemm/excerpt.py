"""Shows a wrong result: the first wrong output, and the block of K that is at fault with its codes and scales."""

from dataclasses import replace

import torch
from torch import Tensor

from ...backends.gemm.task import Operand
from ...backends.spec.grid import ceil_div
from ...reports.model import Excerpt, Side, Stage
from .diagnosis.symptom import GemmSymptom
from .ways import Way

_SHOWN = 8
_CELLS = 32
_USUAL_BLOCK = 128


def place_of(row: int, column: int) -> str:
    return f"[{row}, {column}]"


def shown(symptom: GemmSymptom, way: Way) -> tuple[tuple[Stage, ...], Excerpt]:
    """The block is found by halving: the rest of `b` is made zero for as long as the output stays wrong."""
    part, row, column = symptom.first
    place = tuple(symptom.wrong.nonzero()[0].tolist())
    depth = part.a.depth
    step = min((each.factor.block[1] for each in (part.a, part.b) if each.factor.block[1]), default=_USUAL_BLOCK)
    has_a_term = part.a.levels[row] * part.b.levels[column] != 0
    terms = has_a_term.nonzero()[:, 0].tolist() or [0, depth - 1]
    blocks = range(terms[0] // step, terms[-1] // step + 1)
    alone = None
    without_terms = _with_only(symptom, range(0), step, way) if len(blocks) > 1 else None
    no_block_is_at_fault = without_terms is not None and without_terms.wrong[place]
    while len(blocks) > 1 and not no_block_is_at_fault:
        halves = blocks[: len(blocks) // 2], blocks[len(blocks) // 2 :]
        tried = ((half, _with_only(symptom, half, step, way)) for half in halves)
        found = next(((half, each) for half, each in tried if each and each.wrong[place]), None)
        if found is None:
            break
        blocks, alone = found

    expert = next(number for number, each in enumerate(symptom.task.parts) if each is part)
    name = place_of(row, column) + (f" of expert {expert}" if symptom.product.experts else "")
    stages = [
        Stage("outputs", symptom.output.numel(), symptom.count, detail=f"first at {name}: {_versus(symptom, place)}")
    ]
    start, stop = blocks[0] * step, min(blocks[-1] * step + step, depth)
    position = f"output {name}, K from {start} to {stop - 1}"
    if alone:
        position += f". Those terms alone: {_versus(alone, place)}"
    among = [k for k in range(start, min(start + step, depth)) if len(terms) > _SHOWN or k in terms or len(terms) == 2][
        :_SHOWN
    ]
    sides = tuple(
        _side(which, operand, at, among) for which, operand, at in (("a", part.a, row), ("b", part.b, column))
    )
    labels = tuple(map(str, among))
    return tuple(stages), Excerpt(blocks[0], position, len(labels), "k", labels, (), (False,) * len(labels), sides)


def _with_only(symptom: GemmSymptom, blocks: range, step: int, way: Way) -> GemmSymptom | None:
    block = torch.arange(symptom.task.shape[2], device=symptom.task.device) // step
    is_outside = (block < blocks.start) | (block >= blocks.stop)
    return symptom.tried(symptom.task.with_parts(lambda part: replace(part, b=part.b.zeroed(is_outside))), way)


def _versus(symptom: GemmSymptom, place: tuple[int, ...]) -> str:
    exact = symptom.expectation.with_bias[place]
    expected = float(exact.float().to(symptom.output.dtype))
    before = f" ({float(exact):.9g} before rounding)" if abs(expected - float(exact)) > abs(expected) * 2.0**-22 else ""
    return f"expected {expected:.9g}{before}, got {float(symptom.output[place]):.9g}"


def _side(name: str, operand: Operand, row: int, columns: list[int]) -> Side:
    def of_the_block(by_block: Tensor) -> Tensor:
        return operand.spread(by_block).expand(operand.codes.shape)[row, columns[0]]

    factor = operand.factor
    codes = operand.codes[row, columns]
    if factor.dtype:
        return Side(name, "", 1.0, None, ("",) * len(columns), tuple(codes.tolist()), ())
    scale = of_the_block(operand.scales)
    bits = f"0x{int(scale.view(torch.int32)):08x}"
    if factor.scale_format:
        bits = f"0x{factor.scale_format.values.index(float(scale)):02x}"
    return Side(
        name,
        bits,
        float(scale),
        None,
        tuple(f"0x{code:02x}" for code in codes.view(torch.uint8).tolist()),
        tuple(factor.element.decode(codes).tolist()),
        (),
        zero_point=None if operand.zero_points is None else int(of_the_block(operand.zero_points)),
        tensor_scale=None
        if operand.tensor_scale is None
        else float(operand.tensor_scale[row % len(operand.tensor_scale)]),
    )


def heat_of(marked: Tensor) -> tuple[tuple[float, ...], ...]:
    """The share of marked outputs in each cell of a coarse grid."""
    cell = [ceil_div(length, _CELLS) for length in marked.shape]
    shares = torch.nn.functional.avg_pool2d(marked[None].float(), cell, ceil_mode=True)[0]
    return tuple(tuple(round(share, 3) for share in row) for row in shares.tolist())
