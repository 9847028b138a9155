"""Faults that are not in the arithmetic. Each experiment keeps a block's values and changes what surrounds them."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...backends.protocol import Quantized, Task
from ...backends.spec.formats import DTYPE_NAMES
from ...backends.spec.grid import round_up
from ...cases.case import expert_tokens
from ...cases.variations import VARIATIONS
from ..judge import Evidence, judge_blocks
from ..mismatch.stages import differing_blocks
from ..subjects.subject import Subject
from . import Attribution

Experiment = Callable[[Subject, Task, Quantized, Tensor], Attribution | None]
"""Takes the numbers of the wrong blocks."""

_LARGEST_PADDED = 2**25


def _cured(subject: Subject, task: Task, x: Tensor, blocks: Tensor) -> Tensor:
    """Which of the numbered blocks come out valid when the backend is given `x`."""
    tokens = task.tokens if x.shape == task.x.shape else expert_tokens(task.recipe, tuple(x.shape))
    changed = replace(task, x=x, tokens=tokens, input_scales=None)
    output = subject.output(changed)
    if output is None:
        return torch.zeros_like(blocks, dtype=torch.bool)
    return judge_blocks(Evidence.of(changed, output)[blocks]) == 0


def _most(cured: Tensor, wrong: Tensor, cause: str, text: str) -> Attribution | None:
    return Attribution(cause, text, wrong[cured]) if 2 * int(cured.sum()) >= len(wrong) else None


def races(subject: Subject, task: Task) -> bool:
    """Repeated calls all start from the same dirty memory, so what differs between them is a race."""
    outputs = subject.experiment(task, "repeated")
    return any(len(differing_blocks(task, outputs[0], other)) for other in outputs[1:])


def race(subject: Subject, task: Task, output: Quantized, wrong: Tensor) -> Attribution | None:
    again = subject.output(task)
    if again is None or not len(differing_blocks(task, output, again)) or not races(subject, task):
        return None
    return Attribution(VARIATIONS["repeated"].cause, VARIATIONS["repeated"].text, wrong)


def unwritten(subject: Subject, task: Task, output: Quantized, wrong: Tensor) -> Attribution | None:
    """Looks for the bytes that dirty memory was filled with."""
    for dirty in subject.experiment(task, "dirty"):
        seen = Evidence.of(task, dirty)[wrong]
        filled = (seen.codes == 2**task.recipe.element.bits - 1).all(dim=1) | (seen.codes == 255).any(dim=1)
        filled |= seen.scales.isnan() if seen.scales.is_floating_point() else seen.scales == 255
        changed = torch.isin(wrong, differing_blocks(task, output, dirty))
        if (filled & changed).any():
            return Attribution(VARIATIONS["dirty"].cause, VARIATIONS["dirty"].text, wrong[filled])
    return None


def non_finite_spreads(subject: Subject, task: Task, output: Quantized, wrong: Tensor) -> Attribution | None:
    if task.amax.isfinite():
        return None
    cured = _cured(subject, task, task.values.nan_to_num(1, 1, -1), wrong)
    return _most(cured, wrong, "non-finite-spreads", "a NaN or Inf damages blocks that share no scale with it")


def tail(subject: Subject, task: Task, output: Quantized, wrong: Tensor) -> Attribution | None:
    grid = task.grid
    rows = 1 if task.recipe.scheme == "codebook" else max(1 << (grid.rows - 1).bit_length(), 128)
    columns = round_up(max(1 << (grid.columns - 1).bit_length(), 256), grid.block_columns)
    if (rows, columns) == (grid.rows, grid.columns) or rows * columns > _LARGEST_PADDED:
        return None
    x = pad(task.values.reshape(grid.rows, grid.columns), (0, columns - grid.columns, 0, rows - grid.rows))
    moved = wrong // grid.across * (columns // grid.block_columns) + wrong % grid.across
    text = f"a last partial tile or block is mishandled: padded with zeros to {rows}x{columns}, the same values pass"
    return _most(_cured(subject, task, x, moved), wrong, "tail", text)


def neighbours(subject: Subject, task: Task, output: Quantized, wrong: Tensor) -> Attribution | None:
    blocks = task.blocks.x[wrong[:1]].repeat(task.grid.count, 1)
    first = int(wrong[0])
    if task.recipe.has_amax and task.grid.count > 1:
        blocks[0 if first > task.grid.count // 2 else -1, 0] = task.amax
    if not _cured(subject, task, task.grid.join(blocks), wrong[:1]).all():
        return None
    text = "other blocks leak into this one: the first such block passes among copies of itself"
    return Attribution("neighbours", text, wrong)


def _passes_at_the_start(subject: Subject, task: Task, block: int) -> bool:
    blocks = task.blocks.x.clone()
    blocks[[0, block]] = blocks[[block, 0]]
    return block > 0 and bool(_cured(subject, task, task.grid.join(blocks), blocks.new_zeros(1, dtype=torch.long)))


def index_overflow(subject: Subject, task: Task, output: Quantized, wrong: Tensor) -> Attribution | None:
    grid, first = task.grid, int(wrong[0])
    rows, columns = grid.span(first)
    start = rows[0] * grid.columns + columns[0]
    if start < 2**15 or 2 * len(wrong) <= grid.count - first or not _passes_at_the_start(subject, task, first):
        return None
    text = f"most blocks from element {start:,} on are wrong, and the first passes when moved to the start"
    return Attribution("index-overflow", text, wrong)


def position(subject: Subject, task: Task, output: Quantized, wrong: Tensor) -> Attribution | None:
    if not _passes_at_the_start(subject, task, int(wrong[0])):
        return None
    return Attribution(
        "position", "a block's place matters: the first such block passes when moved to the start", wrong
    )


def input_dtype(subject: Subject, task: Task, output: Quantized, wrong: Tensor) -> Attribution | None:
    if task.values.dtype == torch.float32:
        return None
    text = (
        f"{DTYPE_NAMES[task.x.dtype]} input is misread or computed in its own precision: as fp32 the same values pass"
    )
    return _most(_cured(subject, task, task.values.float(), wrong), wrong, "input-dtype", text)


def one_expert(subject: Subject, task: Task, output: Quantized, wrong: Tensor) -> Attribution | None:
    if task.tokens is None or len(task.tokens) == 1:
        return None
    cured = _cured(subject, replace(task, tokens=(task.grid.rows,)), task.values, wrong)
    return _most(cured, wrong, "expert-offsets", "the split by expert is off: as one expert the same rows pass")


SURROUNDINGS: tuple[Experiment, ...] = (
    race,
    non_finite_spreads,
    tail,
    unwritten,
    one_expert,
    index_overflow,
    neighbours,
    position,
)
