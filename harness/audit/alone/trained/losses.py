"""Values that are gone, although a scale or a norm was made for them."""

import torch
from torch import Tensor

from ...flaws import Flaw
from ...weight import Weight
from .sample import RowSample

_FEWEST_SCALES = 3
"""A block that was zero to begin with gets a placeholder or a floor, which is the same in every such block."""
_ORDINARY = 4
_RUN = 32
_CRUSHED = 0.98
_PART = 2**23
_OUTLIER = 4
_SHRUNK = 0.25
"""GPTQ moves an element by up to half its size."""


def emptied_rows(sample: RowSample) -> Flaw | None:
    scales = sample.scales
    is_empty = ~sample.steps.view(len(scales), -1).any(dim=1)
    if not is_empty.any():
        return None
    usual = (RowSample.of(sample.weight) if is_empty.all() else sample).scales.median()
    slack = sample.weight.scale_slack(sample.rows)  # Scales that are quantized in turn scatter around zero.
    own = scales[is_empty] if slack is None else scales.where(scales > slack.view(scales.shape), 0)[is_empty]
    if len(own[own > usual / _ORDINARY].unique()) < _FEWEST_SCALES:
        return None
    row = sample.rows.start + int(is_empty.nonzero()[0]) * sample.part.task.grid.block_rows
    text = f"row {row:,} is zero throughout, under scales of an ordinary size that were made for other values"
    return Flaw("zeroed-codes", f"{sample.weight.subject} {text}")


def emptied_columns(sample: RowSample, gain: Tensor) -> Flaw | None:
    """Channels that only pad a model have one gain, and trained ones each have their own."""
    runs = len(gain) // _RUN
    is_empty = ~sample.column_sizes[: runs * _RUN].view(runs, _RUN).any(dim=1)
    if is_empty.float().mean() > 0.5:  # An outlier may have crushed the rest, or the weight is not in use.
        return None
    for first in (is_empty.nonzero()[:, 0] * _RUN).tolist():
        own = gain[first : first + _RUN].abs()
        is_trained = len(own.unique()) > _RUN // 4 and own.median() > gain.abs().median() / _ORDINARY
        if is_trained and not RowSample.at_the_end(sample.weight).column_sizes[first : first + _RUN].any():
            text = f"columns {first:,} to {first + _RUN - 1:,} are zero, yet the norm before it has gains for them"
            return Flaw("zeroed-codes", f"{sample.weight.subject} {text}")
    return None


def crushed_columns(sample: RowSample, gain: Tensor) -> Flaw | None:
    """Sound smoothing shrinks the columns whose inputs are small, and does not round them away."""
    sizes, columns = gain.abs().topk(len(gain) // 10)
    if sample.weight.bits < 4 or not (times := float(sizes.median() / gain.abs().median())) > _ORDINARY:
        return None
    zeros = (sample.values == 0).float().mean(dim=0)
    if (share := float(zeros[columns].mean())) < _CRUSHED or zeros.quantile(0.1) > _CRUSHED / 2:
        return None
    text = f"the norm before it magnifies a tenth of them {times:.0f} times, and {share:.0%} of their values are zero"
    return Flaw("magnified-error", f"{sample.weight.subject} weightiest columns are rounded away: {text}")


def lost_outlier(sample: RowSample) -> Flaw | None:
    """The greatest scale was made for the weight's greatest element, on which a whole model can depend."""
    weight = sample.weight
    if weight.format.recipe.per_tensor:
        return None
    around = RowSample.of(weight, _row_of_the_greatest_scale(weight), 1)
    if flaw := emptied_rows(around):
        return flaw
    scales = around.scales.flatten()
    block = int(scales.argmax())
    times = float(scales[block] / sample.scales.median())
    reach = float(around.steps[block].abs().max() / sample.steps.abs().amax(dim=1).median())
    if not (times > _OUTLIER and 0 < reach < _SHRUNK):
        return None
    text = f"its scale is {times:.0f} times the usual one, and the codes under it reach {reach:.0%} of the usual"
    return Flaw("damaged-blocks", f"{weight.subject} greatest element is lost: {text}")


def _row_of_the_greatest_scale(weight: Weight) -> int:
    def greatest(rows: range) -> tuple[float, int]:
        scales = weight.block_scales(rows)
        sizes = (scales if scales.dtype == torch.uint8 else scales.abs()).flatten().numpy()
        place = int(sizes.argmax())
        return float(sizes[place]), rows.start + place * len(rows) // len(sizes)

    return max(map(greatest, weight.runs(_PART)))[1]
