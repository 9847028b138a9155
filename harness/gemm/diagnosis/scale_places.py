"""Faults in which a block gets another block's scale."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ....backends.gemm.task import Operand
from ....backends.spec.grid import round_up
from .codes import as_misread, shared_misreadings
from .equal_scales import HARMLESS, is_right_under
from .symptom import GemmFault, GemmSymptom, Reading, Sides, names_of, quantized_sides, reading_of, with_operands

Index = Callable[[Tensor, Tensor, int], Tensor]
"""From a row of scales, a block along K and the number of such blocks, to a place among the flattened scales."""

_WRONG_INDICES: dict[str, Index] = {
    "takes the first row's scales for every row": lambda row, block, across: 0 * row + block,
    "takes each row's first scale for all of its blocks": lambda row, block, across: row * across + 0 * block,
    "takes one scale for two blocks along K": lambda row, block, across: row * across + block // 2 * 2,
    "takes blocks along K to be twice as long": lambda row, block, across: row * across + block // 2,
    "takes the scale of the block before": lambda row, block, across: row * across + (block - 1).clamp(min=0),
    "takes the scale of the block after": lambda row, block, across: row * across + (block + 1).clamp(max=across - 1),
    "takes the rows of scales to be one shorter": lambda row, block, across: row * (across - 1) + block,
}


def misread_places(symptom: GemmSymptom) -> GemmFault | None:
    """A layout or an index that gives the wrong outputs."""
    for sides in quantized_sides(symptom.product):
        for cause, text, reading in _misplacements(symptom, sides):
            if symptom.proves(reading):
                shows = partial(_shows_again, reading, sides)
                return GemmFault(cause, text + symptom.limits_of(reading), shows, strays=True)
    return None


def misplaced_scales(symptom: GemmSymptom) -> GemmFault | None:
    """The result is right once all scales are equal, and wrong under harmless ones that are not."""
    for sides in quantized_sides(symptom.product):
        if is_right_under(HARMLESS, symptom, sides) and any(
            _shows_under_two_scales(symptom, sides, bit) for bit in (0, 1)
        ):
            text = f"it takes scales of {names_of(sides)} from other blocks: the result is right once all are equal"
            return GemmFault("misplaced-scales", text, partial(_shows_again, None, sides), strays=True)
    return None


def _shows_again(reading: Reading | None, sides: Sides, symptom: GemmSymptom) -> bool:
    return (reading is not None and symptom.follows(reading)) or is_right_under(HARMLESS, symptom, sides)


def _shows_under_two_scales(symptom: GemmSymptom, sides: Sides, bit: int) -> bool:
    """Which of the two a block gets follows from one bit of its own scale's rank."""

    def harmless(operand: Operand) -> Operand:
        ranks = operand.scales.unique(return_inverse=True)[1]
        return replace(operand, scales=HARMLESS / (1 + (ranks >> bit & 1)).float())

    return symptom.still_shows_in(with_operands(symptom.task, sides, harmless))


def _misplacements(symptom: GemmSymptom, sides: Sides) -> Iterator[tuple[str, str, Reading]]:
    names = names_of(sides)
    if symptom.task.parts[0].operand(sides[-1]).factor.recipe.per_tensor:
        return
    declared = symptom.subject.kernel(symptom.product).form(sides[-1]).scale_layout
    for misreading in shared_misreadings(symptom, sides[-1], "scales"):
        storage = misreading.storage.scales
        moves_scales = misreading.cause not in ("inverse-scales", "scale-bias")
        suits_the_declared_layout = storage.shift or storage.undone == (declared != "linear")
        if moves_scales and suits_the_declared_layout:
            text = f"it reads {names} as if the {misreading.text}"
            if storage.undone:
                text = f"it reads the scales of {names} row by row, though they have the layout {declared}"
            yield misreading.cause, text, reading_of(sides, partial(as_misread, misreading))

    across = symptom.task.parts[0].operand(sides[-1]).scales.shape[1]
    for step in (step for step in (4, 2, 8, 16) if across % step):
        text = (
            f"it reads the scales of {names} as if each row of them were padded to a multiple of {step}, so that rows "
            f"of {across} are {round_up(across, step)} apart"
        )
        yield "misplaced-scales", text, reading_of(sides, partial(_indexed, partial(_at_a_wider_pitch, step)))
    for words, index in _WRONG_INDICES.items():
        yield "misplaced-scales", f"in {names}, it {words}", reading_of(sides, partial(_indexed, index))


def _at_a_wider_pitch(step: int, row: Tensor, block: Tensor, across: int) -> Tensor:
    return row * round_up(across, step) + block


def _indexed(index: Index, operand: Operand) -> Tensor:
    """Beyond the last scale lie zeros."""
    down, across = operand.scales.shape
    rows, blocks = (torch.arange(length, device=operand.scales.device) for length in (down, across))
    flat = torch.nn.functional.pad(operand.scales.flatten(), (0, 1))
    return replace(operand, scales=flat[index(rows[:, None], blocks, across).clamp(max=down * across)]).values
