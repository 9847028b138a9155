"""What a valid output loses to its floors. A library may have one, but a block that it ruins proves nothing."""

import torch
from torch import Tensor

from ...reports.model import Loss
from ..diagnosis.impact import round_trip, sample_of, usual_error
from ..judge import JudgedLayer
from ..judge.evidence import Evidence

_HIGHEST_FLOOR = 2.0**-6
"""No allowance reaches a block with a larger amax, unless the tensor's own scale makes it small."""
_LOST = 8
"""A block is lost at so many times the squared error that it would otherwise have, and that blocks usually have."""


def loss_of(backend: str, judged: JudgedLayer) -> Loss | None:
    task, output, _ = judged.layer
    # These may cost values without any allowance that is counted: by subnormal 16-bit scales, or a floored tensor.
    may_hide_a_floor = task.x.dtype == torch.float16 or output.narrow_scales is not None or task.recipe.two_level
    if not (judged.allowed or may_hide_a_floor):
        return None
    evidence = judged.layer.evidence()
    size = evidence.codes.shape[1]
    every_block = torch.arange(len(evidence), device=evidence.codes.device)
    if not judged.allowed and not len(_lost(evidence, sample_of(every_block, size, 2**14), judged.broken)):
        return None
    lost = torch.cat([_lost(evidence, every_block[rows], judged.broken) for rows in evidence.chunks()])
    if not len(lost):
        return None
    amaxes, errors, right_errors = lost.T
    return Loss(backend, len(lost), float(amaxes.max()), round(float(errors.sum() / right_errors.sum()) ** 0.5 - 1, 6))


def _lost(evidence: Evidence, blocks: Tensor, broken: Tensor) -> Tensor:
    """A row for each of these valid blocks that is lost: its amax, its error, and that of correct quantization."""
    amaxes = evidence.blocks.x[blocks].abs().amax(dim=1)
    highest = (evidence.blocks.amax[blocks, 0] * 2.0**-12).clamp(min=_HIGHEST_FLOOR)
    small = evidence[blocks[(amaxes > 0) & (amaxes < highest) & (broken[blocks] == 0)]]
    small = small[small.finite]
    if not len(small):
        return amaxes.new_empty((0, 3), dtype=torch.float64)
    errors = _errors(small, small.results)
    right_errors = _errors(small, round_trip(small.recipe, small.blocks)).clamp(min=usual_error(evidence.recipe))
    rows = torch.stack((small.inputs.abs().amax(dim=1), errors, right_errors), dim=1)
    return rows[errors > _LOST * right_errors]


def _errors(evidence: Evidence, values: Tensor) -> Tensor:
    """Mean squares, in units of each block's amax."""
    return ((values - evidence.inputs) / evidence.inputs.abs().amax(dim=1, keepdim=True)).square().mean(dim=1)
