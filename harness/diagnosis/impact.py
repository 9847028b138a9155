"""Whether a cause matters: how ordinary the data is that it needs, and how much error it adds."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ...backends import reference
from ...backends.spec.formats import FLOAT32_MAX
from ...backends.spec.grid import Blocks, ceil_div
from ...backends.spec.quantized import Quantized
from ...backends.spec.recipes import Recipe
from ...backends.spec.task import Task
from ...reports.model import Cause, Reach, Verdict
from ..judge.evidence import Evidence
from . import Attribution

_MOST_ELEMENTS = 2**17
"""Harm is measured on a sample of the cause's blocks."""

_USUAL_MAGNITUDES = (2.0**-64, 2.0**64)
"""A block whose amax is outside these is extreme, whatever case it comes from."""

_LEAST_ERROR = 2.0**-48
"""Stands for the squared error of correct quantization where that is exact."""


def sample_of(blocks: Tensor, size: int, elements: int = _MOST_ELEMENTS) -> Tensor:
    """Evenly spaced ones, the first included, that hold about so many elements."""
    return blocks[:: max(1, ceil_div(len(blocks) * size, elements))]


def measured(
    found: Attribution, verdict: Verdict, backend: str | None, task: Task, reach: Reach, outputs: Sequence[Quantized]
) -> Cause:
    """`reach` is that of the input. `outputs` are those that the cause is in: of a pair, the worse one counts."""
    cause = found.cause(verdict, backend)
    everything = torch.arange(task.grid.count, device=task.x.device)
    blocks = sample_of(everything if found.blocks is None or found.span > 1 else found.blocks, task.grid.size)
    seen = [Evidence.of(task, output)[blocks] for output in outputs]
    if reach is Reach.EDGE and _all_extreme(task.blocks[blocks].x.double()):
        reach = Reach.EXTREME
    if found.harm is not None:
        return replace(cause, reach=reach, harm=found.harm)
    if verdict is Verdict.EQUIVALENT:
        return replace(cause, reach=reach, harm=0.0)
    finite = task.blocks[blocks].finite & task.blocks.amax[blocks, 0].isfinite()
    if task.blocks.live is not None:
        finite &= task.blocks.live[blocks, 0]
    if not finite.any():  # No value is right for NaN or Inf.
        return replace(cause, reach=reach)
    if found.blocks is not None and any(map(_has_lost_its_offset, outputs)):  # That is a cause of its own.
        return replace(cause, reach=reach)
    inputs = task.blocks[blocks[finite]]
    least = error_of_the_reference(task.recipe, inputs)
    harm = max(_added(squared_error(side.results[finite], inputs.x.double()), least) for side in seen)
    return replace(cause, reach=reach, harm=harm)


def measured_decoding(
    found: Attribution, verdict: Verdict, backend: str | None, task: Task, evidence: Evidence, decoded: Tensor
) -> Cause:
    """Its case holds every code under every scale, so a cause in a good part of it reaches ordinary data."""
    assert found.blocks is not None
    blocks = sample_of(found.blocks, task.grid.size)
    exact = evidence[blocks].decoded
    has_value = exact.abs() <= FLOAT32_MAX
    if _all_extreme(exact.nan_to_num(torch.inf)) or not has_value.any():
        reach = Reach.EXTREME
    else:
        reach = Reach.ORDINARY if 4 * len(found.blocks) > task.grid.count else Reach.EDGE
    error = squared_error(torch.where(has_value, decoded[blocks].double(), 0), torch.where(has_value, exact, 0))
    least = error_of_the_reference(task.recipe, task.blocks[blocks])
    return replace(found.cause(verdict, backend), reach=reach, harm=_added(least + error, least))


def _has_lost_its_offset(output: Quantized) -> bool:
    return output.statistics is not None and not output.fields()["offset"].isfinite()


def _all_extreme(blocks: Tensor) -> bool:
    if not blocks.numel():
        return False
    amax = blocks.abs().amax(dim=1)
    low, high = _USUAL_MAGNITUDES
    return not bool(((amax == 0) | ((low < amax) & (amax < high))).any())


def error_of_the_reference(recipe: Recipe, inputs: Blocks) -> float:
    decoded = Evidence(recipe, inputs, *reference.quantize_blocks(inputs, recipe, {})).decoded
    return squared_error(decoded.clamp(-FLOAT32_MAX, FLOAT32_MAX), inputs.x.double())


def squared_error(values: Tensor, exact: Tensor) -> float:
    """Each block counts by its own amax, so that small blocks weigh as much as large ones."""
    amax = exact.abs().amax(dim=1, keepdim=True)
    if not values.float().isfinite().all():
        return math.inf
    return float(((values - exact) / torch.where(amax == 0, 1, amax)).square().mean())


def _added(error: float, least: float) -> float:
    """As a share of the root mean square error of correct quantization."""
    if error == math.inf:
        return math.inf
    return round(max(math.sqrt(error / max(least, _LEAST_ERROR)) - 1, 0.0), 6)
