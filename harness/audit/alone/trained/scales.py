"""Whether each scale lies with its own codes.

A block with an outlier has a large scale, and so its other codes are small. That holds for any weight that is not
uniform, trained or not.
"""

from collections.abc import Iterator

from torch import Tensor

from .....backends.spec.grid import ceil_div
from ...flaws import Flaw
from .sample import RowSample
from .statistics import BEYOND_CHANCE, correlation, significance

_OF_PLACES = ("swizzled-scales", "unswizzled-scales", "transposed-scales", "shifted-scales", "inverse-scales")
_FITTING = 0.25
_FEWEST_BLOCKS = 256
_CLEARLY = 3


def misplaced_scales(sample: RowSample) -> Flaw | None:
    weight = sample.weight
    if weight.format.recipe.per_tensor or fit(sample.scales, sample) > _FITTING:
        return None
    if (blocks := sample.scales.numel()) < _FEWEST_BLOCKS:
        sample = RowSample.of(weight, count=len(sample.rows) * ceil_div(_FEWEST_BLOCKS, blocks))
    declared = fit(sample.scales, sample)
    others = ((fit(scales, sample), flaw) for scales, flaw in _other_scales(sample))
    best, flaw = max(others, key=lambda each: each[0])
    if best < max(_FITTING, _CLEARLY * declared) or significance(best, sample.scales.numel()) < BEYOND_CHANCE:
        return None
    proof = f"large scales go with small codes by a correlation of {declared:.2f}, and {best:.2f} once that is undone"
    return Flaw(flaw.id, f"{weight.subject} {flaw.text}: {proof}")


def fit(scales: Tensor, sample: RowSample) -> float:
    """How closely large scales go with small codes, apart from what whole rows and columns of blocks share."""
    sizes = sample.steps.norm(dim=1).view(scales.shape)
    is_filled = (scales > 0) & (sizes > 0) & scales.isfinite() & sizes.isfinite()
    if not is_filled.any():
        return 0.0
    return -correlation(_own_part(scales, is_filled), _own_part(sizes, is_filled))


def _own_part(values: Tensor, is_filled: Tensor) -> Tensor:
    """Of their logarithms. It is cut off, so that a few blocks cannot make a correlation."""
    logs = values.log().where(is_filled, values[is_filled].median().log())
    for axis in (0, 1):
        if logs.shape[axis] > 2:
            logs = logs - logs.mean(dim=axis, keepdim=True)
    limit = 3 * float(logs.abs().mean())
    return logs.clamp(-limit, limit)


def _other_scales(sample: RowSample) -> Iterator[tuple[Tensor, Flaw]]:
    for other, flaw in sample.misread(*_OF_PLACES):
        # An inverse only turns the correlation's sign, so it must also make the weight smaller.
        if flaw.id != "inverse-scales" or other.scales.median() < sample.scales.median():
            yield other.scales, flaw
    for shift, neighbour in ((1, "after"), (-1, "before")):
        yield sample.scales.roll(shift, 0), Flaw("shifted-scales", f"scales are those of the row {neighbour}")
