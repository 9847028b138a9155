"""Whether a cause matters: how ordinary the data is that it needs, and how much error it adds."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from ...backends import reference
from ...backends.reference.knobs import Dialect
from ...backends.spec import Quantized, Recipe, Task
from ...backends.spec.formats import FLOAT32_MAX
from ...backends.spec.grid import Blocks, ceil_div
from ...cases.case import Case
from ...cases.shapes import usual_shape
from ...reports.model import Cause, Reach, Verdict
from ..judge.evidence import Evidence
from . import Attribution

_MOST_ELEMENTS = 2**17
"""Harm is measured on a sample of the cause's blocks."""

_USUAL_MAGNITUDES = (2.0**-64, 2.0**64)
"""A block whose amax is outside these is extreme, whatever case it comes from."""

_NEXT_TO_NO_ERROR = 1e-3
"""As a share of the usual squared error. Where correct quantization has less, the usual one stands in for it."""


def sample_of(blocks: Tensor, size: int, elements: int = _MOST_ELEMENTS) -> Tensor:
    """Evenly spaced ones, the first included, that hold about so many elements."""
    return blocks[:: max(1, ceil_div(len(blocks) * size, elements))]


def measured(
    found: Attribution,
    verdict: Verdict,
    backend: str | None,
    task: Task,
    reach: Reach,
    outputs: Sequence[Quantized],
    floors: Dialect,
) -> Cause:
    """`reach` is that of the input. `outputs` are those that the cause is in: of a pair, the worse one counts.

    What the backend's valid `floors` cost is not put down to the cause.
    """
    everything = torch.arange(task.grid.count, device=task.x.device)
    blocks = sample_of(everything if found.blocks is None or found.span > 1 else found.blocks, task.grid.size)
    seen = [Evidence.of(task, output)[blocks] for output in outputs]
    if reach is Reach.EDGE and _all_extreme(task.blocks[blocks].x.double()):
        reach = Reach.EXTREME
    cause = replace(found.cause(verdict, backend), reach=reach)
    if found.harm is not None or verdict is Verdict.EQUIVALENT:
        return replace(cause, harm=found.harm or 0.0)
    finite = task.blocks[blocks].finite & task.blocks.amax[blocks, 0].isfinite()
    if task.blocks.live is not None:
        finite &= task.blocks.live[blocks, 0]
    if not finite.any():  # No value is right for NaN or Inf.
        return cause
    has_lost_an_offset = any(each.nested_scales and not each.nested_scales.offset.isfinite() for each in outputs)
    if found.blocks is not None and has_lost_an_offset:  # That is a cause of its own.
        return cause
    inputs = task.blocks[blocks[finite]]
    least = error_of_the_reference(task.recipe, inputs, floors)
    errors = (squared_error(_held(side.results[finite], side), inputs.x.double()) for side in seen)
    return replace(cause, harm=_added(max(errors), least, task.recipe))


def _held(values: Tensor, evidence: Evidence) -> Tensor:
    """A right code near the top of float32 may stand for a little more than it holds. That is not the cause's doing."""
    is_near_the_top = evidence.blocks.x.abs().max() > FLOAT32_MAX / 2
    return values.where(~(is_near_the_top & (values.abs() < 2 * FLOAT32_MAX)), values.clamp(-FLOAT32_MAX, FLOAT32_MAX))


def is_about_as_near(task: Task, output: Quantized, other: Quantized) -> bool:
    """Whether the first decodes to within twice the error of the second."""
    ours, theirs = (Evidence.of(task, each) for each in (output, other))
    blocks = (ours.finite & theirs.results.isfinite().all(dim=1)).nonzero()[:, 0]
    our_error, their_error = (squared_error(each.results[blocks], each.inputs[blocks]) for each in (ours, theirs))
    return not our_error > 4 * their_error


def measured_decoding(
    found: Attribution,
    verdict: Verdict,
    backend: str | None,
    task: Task,
    evidence: Evidence,
    decoded: Tensor,
    reach: Reach | None,
) -> Cause:
    """One case holds every code under every scale, so a cause in a good part of it reaches ordinary data."""
    assert found.blocks is not None
    blocks = sample_of(found.blocks, task.grid.size)
    exact = evidence[blocks].decoded
    has_value = exact.abs() <= FLOAT32_MAX
    if _all_extreme(exact.where(has_value, 0)) or not has_value.any():
        reach = Reach.EXTREME
    elif reach is not Reach.ORDINARY:
        reach = Reach.ORDINARY if 4 * len(found.blocks) > task.grid.count else Reach.EDGE
    error = squared_error(torch.where(has_value, decoded[blocks].double(), 0), torch.where(has_value, exact, 0))
    least = error_of_the_reference(task.recipe, task.blocks[blocks])
    return replace(found.cause(verdict, backend), reach=reach, harm=_added(least + error, least, task.recipe))


def _all_extreme(blocks: Tensor) -> bool:
    if not blocks.numel():
        return False
    amax = blocks.abs().amax(dim=1)
    low, high = _USUAL_MAGNITUDES
    return not bool(((amax == 0) | ((low < amax) & (amax < high))).any())


def round_trip(recipe: Recipe, inputs: Blocks, dialect: Dialect | None = None) -> Tensor:
    """What correct quantization makes of these blocks."""
    return Evidence(recipe, inputs, *reference.quantize_blocks(inputs, recipe, dialect or {})).decoded


def error_of_the_reference(recipe: Recipe, inputs: Blocks, dialect: Dialect | None = None) -> float:
    return squared_error(round_trip(recipe, inputs, dialect).clamp(-FLOAT32_MAX, FLOAT32_MAX), inputs.x.double())


def squared_error(values: Tensor, exact: Tensor) -> float:
    """Each block counts by its own amax, so that small blocks weigh as much as large ones."""
    amax = exact.abs().amax(dim=1, keepdim=True)
    error = ((values - exact) / torch.where(amax == 0, 1, amax)).square().mean()
    return float(error.where(values.float().isfinite().all(), math.inf))


@cache
def usual_error(recipe: Recipe) -> float:
    """The squared error of correct quantization on normal values."""
    plain = recipe.without_transform.without_nesting
    plain = plain.but(experts="none") if plain.experts else plain
    x = Case("normal", usual_shape(plain), "fp32", 0).task(plain, "cpu").x
    return error_of_the_reference(plain, Task.of(plain, x).blocks)


def _added(error: float, least: float, recipe: Recipe) -> float:
    """As a share of the root mean square error of correct quantization."""
    if error == math.inf:
        return math.inf
    if least < _NEXT_TO_NO_ERROR * usual_error(recipe):
        error, least = error + usual_error(recipe), least + usual_error(recipe)
    return round(max(math.sqrt(error / least) - 1, 0.0), 6)
