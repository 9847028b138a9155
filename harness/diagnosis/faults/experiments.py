"""Faults that are not in the arithmetic. Each experiment keeps a block's values and changes what surrounds them."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from ....backends.reference.dialects import without_defects
from ....backends.spec import Quantized, Task, cutting
from ....backends.spec.formats import DTYPE_NAMES
from ....backends.spec.grid import next_power_of_two, round_up
from ....cases.variations import VARIATIONS
from ...judge.blocks import judge_blocks
from ...mismatch.stages import differing_blocks, same_but_for_nans
from ...subjects.subject import Subject
from .. import Attribution, Symptom, among
from ..dialect.observation import Observation
from ..dialect.profile import profile_of

_LARGEST_PADDED = 2**25
IDLE_ROWS = Attribution("idle-rows", "what idle rows hold leaks into live ones: with zeros there, the output changes")
RACE, _UNWRITTEN = (Attribution(VARIATIONS[name].cause, VARIATIONS[name].text) for name in ("repeated", "dirty"))


def races(subject: Subject, task: Task) -> bool:
    """Repeated calls all start from the same dirty memory, so what differs between them is a race."""
    outputs = subject.experiment(task, "repeated")
    return not all(same_but_for_nans(task, outputs[0], other) for other in outputs[1:])


def is_racing(subject: Subject, task: Task, output: Quantized) -> bool:
    again = subject.output(task)
    return again is not None and not same_but_for_nans(task, output, again) and races(subject, task)


def unwritten_blocks(subject: Subject, task: Task) -> Tensor | None:
    """Those that follow what fresh memory is filled with. None if there are none."""
    outputs = [output for fill in ("dirty", "zeroed") for output in subject.experiment(task, fill)]
    if len(outputs) < 2 or same_but_for_nans(task, *outputs):
        return None
    return differing_blocks(task, *outputs)


def feels_idle_rows(subject: Subject, task: Task, output: Quantized) -> bool:
    if task.live_rows is None or task.live_rows.all():
        return False
    clean = subject.output(task.with_input(task.inputs))
    return clean is not None and not same_but_for_nans(task, output, clean)


def idle_rows(symptom: Symptom) -> Iterator[Attribution]:
    task = symptom.task
    if feels_idle_rows(symptom.subject, task, symptom.output):
        yield from _if_most(IDLE_ROWS, symptom, _passing(symptom.subject, task.with_input(task.inputs), symptom.wrong))


def race(symptom: Symptom) -> Iterator[Attribution]:
    if is_racing(symptom.subject, symptom.task, symptom.output):
        yield RACE.of(symptom.wrong)


def unwritten(symptom: Symptom) -> Iterator[Attribution]:
    blocks = unwritten_blocks(symptom.subject, symptom.task)
    if blocks is None or not (marked := among(symptom.wrong, blocks)).any():
        return
    # Two calls also differ if one of them loses a race.
    yield (RACE if races(symptom.subject, symptom.task) else _UNWRITTEN).of(symptom.wrong[marked])


def non_finite_spreads(symptom: Symptom) -> Iterator[Attribution]:
    task = symptom.task
    if not task.amax.isfinite():
        cured = _passing(symptom.subject, task.with_input(task.inputs.nan_to_num(1, 1, -1)), symptom.wrong)
        found = Attribution("non-finite-spreads", "a NaN or Inf damages blocks that share no scale with it")
        yield from _if_most(found, symptom, cured)


def leading_axes(symptom: Symptom) -> Iterator[Attribution]:
    task = symptom.task
    if task.x.ndim != 2 and not task.recipe.experts and not task.recipe.blocking.flat:
        text = f"an input with {task.x.ndim} axes is misread: as a matrix the same values pass. If it takes only "
        found = Attribution("leading-axes", text + "matrices, declare ndim=2")
        yield from _if_most(found, symptom, _passing(symptom.subject, task.with_input(task.matrix), symptom.wrong))


def tail(symptom: Symptom) -> Iterator[Attribution]:
    task = symptom.task
    grid = task.grid
    if not task.recipe.takes_any_matrix:
        yield from _tail_alone(symptom)
        return
    rows = 1 if task.recipe.blocking.flat else _whole_tiles(grid.rows, 128, task.recipe.block[0])
    columns = _whole_tiles(grid.columns, 256, task.recipe.block[1])
    if (rows, columns) == (grid.rows, grid.columns) or rows * columns > _LARGEST_PADDED:
        return
    x = pad(task.values.reshape(grid.rows, grid.columns), (0, columns - grid.columns, 0, rows - grid.rows))
    padded = task.with_input(x)
    text = f"a last partial tile or block is mishandled: padded with zeros to {rows}x{columns}, the same values pass"
    yield from _if_padding_cures(Attribution("tail", text), symptom, padded)


def _tail_alone(symptom: Symptom) -> Iterator[Attribution]:
    """Only the columns are padded, and with given scales only as far as that adds no block."""
    task = symptom.task
    grid = task.grid
    columns = round_up(grid.columns, task.recipe.block[1] or 256)
    if task.recipe.transform and task.scales is None and task.signs is None:
        columns = _whole_tiles(grid.columns, 256, task.recipe.block[1])
    if columns > grid.columns:
        padded = cutting.widened(task, columns)
        text = f"a last partial block is mishandled: padded with zeros to {columns} columns, the same values pass"
        yield from _if_padding_cures(Attribution("tail", text), symptom, padded)


def _if_padding_cures(found: Attribution, symptom: Symptom, padded: Task) -> Iterator[Attribution]:
    """It does not if the fault has only moved to other blocks."""
    across = symptom.task.grid.across
    blocks = torch.arange(symptom.task.grid.count, device=symptom.wrong.device)
    passing = _passing(symptom.subject, padded, blocks // across * padded.grid.across + blocks % across)
    if 2 * int((~passing & (symptom.broken == 0)).sum()) < len(symptom.wrong):
        if symptom.task.recipe.has_zero_points:
            # Zeros widen the range of a block of one sign, which cures other faults.
            least, greatest = symptom.task.blocks.x.aminmax(dim=1)
            passing &= (least < 0) & (greatest > 0)
        yield from _if_most(found, symptom, passing[symptom.wrong])


def neighbours(symptom: Symptom) -> Iterator[Attribution]:
    task = symptom.task
    if not _blocks_can_move(task):
        return
    first = symptom.wrong[:1]
    copies = task.blocks.x[first].repeat(task.grid.count, 1)
    fillings = {"copies of itself": copies}
    if task.recipe.has_amax and task.grid.count > 1:
        far_end = 0 if int(first) > task.grid.count // 2 else -1
        copies[far_end, 0] = task.amax
    elif task.grid.count > 1:  # Its copies may leak just as its neighbours did.
        fillings["blocks of ones"] = torch.ones_like(copies).index_copy(0, first, task.blocks.x[first])
    for name, blocks in fillings.items():
        if _passing(symptom.subject, task.with_input(task.grid.join(blocks)), first).all():
            text = f"other blocks leak into this one: the first such block passes among {name}"
            yield Attribution("neighbours", text, symptom.wrong)
            return


def shape(symptom: Symptom) -> Iterator[Attribution]:
    """Tuned kernels choose their code by shape. The block keeps its index, in a shorter or a narrower matrix."""
    task = symptom.task
    grid = task.grid
    if not _blocks_can_move(task) or not task.recipe.takes_any_matrix or grid.rows < 8 or grid.columns < 2048:
        return
    matrix = task.values.reshape(grid.rows, grid.columns)
    first = symptom.wrong[:1]
    others = [matrix[: round_up(grid.span(int(first))[0].stop, 8)]]
    if grid.block_rows == 1 and grid.columns % 256 == 0 and 256 % grid.block_columns == 0 and all(task.recipe.block):
        others.append(matrix.reshape(-1, 256))
    for other in others:
        if other.shape != matrix.shape and _passing(symptom.subject, task.with_input(other.contiguous()), first).all():
            text = (
                f"the matrix's shape matters: the first such block is wrong in {grid.rows}x{grid.columns}, and right "
                f"at the same index in {len(other)}x{other.shape[1]}"
            )
            yield Attribution("shape", text, symptom.wrong)
            return


def index_overflow(symptom: Symptom) -> Iterator[Attribution]:
    grid = symptom.task.grid
    first = int(symptom.wrong[0])
    rows, columns = grid.span(first)
    start = rows[0] * grid.columns + columns[0]
    most_from_there = 2 * len(symptom.wrong) > grid.count - first
    if start >= 2**15 and most_from_there and _first_passes_at_the_start(symptom):
        text = f"most blocks from element {start:,} on are wrong, and the first passes when moved to the start"
        yield Attribution("index-overflow", text, symptom.wrong)


def place(symptom: Symptom) -> Iterator[Attribution]:
    if _first_passes_at_the_start(symptom):
        text = "a block's place matters: the first such block passes when moved to the start"
        yield Attribution("position", text, symptom.wrong)


def input_dtype(symptom: Symptom) -> Iterator[Attribution]:
    task = symptom.task
    if task.inputs.dtype != torch.float32:
        weight = None if task.weight is None else task.weight.float()
        cured = _passing(symptom.subject, replace(task.with_input(task.inputs.float()), weight=weight), symptom.wrong)
        dtype = DTYPE_NAMES[task.x.dtype]
        text = f"{dtype} input is misread or computed in its own precision: as fp32 the same values pass"
        yield from _if_most(Attribution("input-dtype", text), symptom, cured)


def one_expert(symptom: Symptom) -> Iterator[Attribution]:
    task = symptom.task
    if task.experts > 1:
        found = Attribution("expert-offsets", "the split by expert is off: as the only expert, the same rows pass")
        yield from _if_most(found, symptom, _passing_alone(symptom))
    elif task.tokens is not None and len(task.tokens) != 1:
        as_one = replace(task.with_input(task.values), tokens=(task.grid.rows,))
        found = Attribution("expert-offsets", "the split by expert is off: as one expert the same rows pass")
        yield from _if_most(found, symptom, _passing(symptom.subject, as_one, symptom.wrong))


SURROUNDINGS = (non_finite_spreads, tail, one_expert, shape, index_overflow, neighbours, place)


def _passing(subject: Subject, changed: Task, blocks: Tensor) -> Tensor:
    """Which of the numbered blocks come out valid, or only with the backend's known defects, for the changed task."""
    output = subject.output(changed)
    if output is None:
        return torch.zeros_like(blocks, dtype=torch.bool)
    seen = Observation.of(profile_of(subject, changed.recipe).completed(changed, output), output, blocks)
    passing = judge_blocks(seen.evidence) == 0
    dialect = profile_of(subject, changed.recipe).dialect
    return passing | seen.follows(dialect) if dialect != without_defects(changed.recipe, dialect) else passing


def _passing_alone(symptom: Symptom) -> Tensor:
    """Which of the wrong blocks come out valid when their expert is the only one."""
    task = symptom.task
    grid = task.grid
    owners = task.expert_of_row[symptom.wrong // grid.across * grid.block_rows]
    passing = torch.zeros_like(symptom.wrong, dtype=torch.bool)
    for expert in owners.unique().tolist():
        first_block = int((task.expert_of_row < expert).sum()) // grid.block_rows * grid.across
        alone = cutting.cut(task, cutting.EXPERTS, expert, expert + 1)
        passing[owners == expert] = _passing(symptom.subject, alone, symptom.wrong[owners == expert] - first_block)
    return passing


def _blocks_can_move(task: Task) -> bool:
    """Whether a block has the same right answer in any place."""
    shares_its_scale = task.recipe.two_level or task.recipe.per_tensor
    from_both_ends = task.recipe.per_tensor and task.recipe.has_zero_points
    if task.recipe.transform or from_both_ends:
        return False
    return task.recipe.is_one_tensor and (shares_its_scale or not task.recipe.given)


def _if_most(found: Attribution, symptom: Symptom, cured: Tensor) -> Iterator[Attribution]:
    if 2 * int(cured.sum()) >= len(symptom.wrong):
        yield found.of(symptom.wrong[cured])


def _first_passes_at_the_start(symptom: Symptom) -> bool:
    task = symptom.task
    first = int(symptom.wrong[0])
    if first == 0 or not _blocks_can_move(task):
        return False
    blocks = task.blocks.x.clone()
    blocks[[0, first]] = blocks[[first, 0]]
    return bool(_passing(symptom.subject, task.with_input(task.grid.join(blocks)), symptom.wrong.new_zeros(1)))


def _whole_tiles(length: int, least: int, block: int) -> int:
    return round_up(max(next_power_of_two(length), least), block or 1)
