"""Input families. Each aims at one way in which quantizers go wrong, and is built from the recipe.

Users store case ids, so the bits that a family gives must never change. To alter one, add a new family.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..backends.spec.formats import E2M1, E4M3, Minifloat
from .canvas import Canvas, midpoints, power_of_two
from .noise import NOISE_FAMILIES

_NEIGHBOURS = (0, 0, 0, 1, -1, 2, -2)


def _on_midpoints(canvas: Canvas, exact: bool) -> Tensor:
    units = canvas.units(exact)
    target = canvas.target
    boundaries = midpoints(canvas.recipe.element)
    values = canvas.draw.choice(*canvas.shape, of=boundaries[boundaries.abs() < target]) * units
    # Offsets that a detour through bf16 or fp16 erases, and that float32 arithmetic does not.
    values = values * canvas.draw.choice(*canvas.shape, of=(*[1] * 8, 1 + 2**-13, 1 - 2**-13, 1 + 2**-18, 1 - 2**-18))
    values = canvas.nudged(values, _NEIGHBOURS)
    if not canvas.recipe.has_zero_points:
        return canvas.under(target * units, values)
    # Both ends of the range are there, a few steps off centre.
    off_centre = canvas.per_scale(canvas.draw.choice(canvas.count, 1, of=(0, 1, -1)))
    ends = (torch.tensor([-0.5 - target, target - 0.5]) + off_centre) * units
    return torch.cat((ends, values.clamp(ends[:, :1], ends[:, 1:])[:, 2:]), dim=1)[:, : canvas.size]


def ties(canvas: Canvas) -> Tensor:
    """Exact ties between two codes and their neighbours, under power-of-two scales."""
    return _on_midpoints(canvas, exact=True)


def boundaries(canvas: Canvas) -> Tensor:
    """Elements within ulps of a rounding boundary under any scale, where operation order shows."""
    return _on_midpoints(canvas, exact=False)


def scale_ties(canvas: Canvas) -> Tensor:
    """Block amaxes on and next to the points where the scale changes."""
    recipe = canvas.recipe
    count = canvas.count
    if recipe.two_level:
        unit = canvas.choose_amax(exact=canvas.seed % 4 == 3) / recipe.bound
        scales = canvas.draw.choice(count, 1, of=midpoints(E4M3)[126:246])
        amaxes = scales * unit / canvas.draw.choice(count, 1, of=(1, 1.5) if recipe.four_over_six else (1,))
    else:
        largest = 2 * math.frexp(recipe.target)[0]
        element = recipe.element
        even = 2 - 2.0 ** -(element.mantissa_bits + 1) if isinstance(element, Minifloat) else 1.75
        mantissas = canvas.draw.choice(count, 1, of=(largest, largest, largest, 1, even, 1.75))
        amaxes = canvas.ordinary_powers() * canvas.per_scale(mantissas)
    ulps = _NEIGHBOURS + ((5, -5, 1000, -1000) if canvas.dtype == torch.float32 else ())
    return canvas.under(canvas.nudged(amaxes, ulps))


def _wide_powers(canvas: Canvas) -> Tensor:
    if canvas.recipe.two_level:
        return canvas.powers(-10, 13)
    return canvas.powers(-14, 13) if canvas.narrow else canvas.powers(-100, 100)


def powers(canvas: Canvas) -> Tensor:
    """Powers of two and their neighbours, as amaxes and as elements."""
    top = _wide_powers(canvas)
    values = top * power_of_two(canvas.draw.integers(*canvas.shape, low=-20, high=1)) * canvas.draw.signs(*canvas.shape)
    return canvas.under(canvas.nudged(top, _NEIGHBOURS), canvas.nudged(values, _NEIGHBOURS))


def spread(canvas: Canvas) -> Tensor:
    """Normal blocks whose magnitudes cover the scale's whole range."""
    return canvas.draw.normal(*canvas.shape) * _wide_powers(canvas)


def saturation(canvas: Canvas) -> Tensor:
    """Elements crowded near an amax that the scale's rounding leaves beyond the largest code."""
    if canvas.recipe.two_level:
        unit = canvas.choose_amax(exact=False) / canvas.recipe.bound
        scales = canvas.draw.choice(canvas.count, 1, of=midpoints(E4M3)[[*range(127, 134)] * 4 + [*range(134, 246, 8)]])
        amaxes = scales * unit * canvas.draw.uniform(canvas.count, 1, low=0.9, high=0.995)
    else:
        amaxes = canvas.ordinary_powers() * canvas.draw.uniform(canvas.count, 1, low=1.5, high=2)
    crowd = canvas.draw.uniform(*canvas.shape, low=0.7) * canvas.draw.signs(*canvas.shape)
    return canvas.under(amaxes, crowd * amaxes)


def tiny(canvas: Canvas) -> Tensor:
    """Zero blocks, blocks near the dtype's underflow and blocks with subnormal scales, among ordinary ones."""
    ordinary = canvas.powers(-2, 2)
    small = canvas.powers(-20, -6) if canvas.narrow else canvas.powers(-70, -6)
    if canvas.recipe.two_level:
        small = canvas.powers(-12, -6) * (canvas.choose_amax(exact=False) / canvas.recipe.bound)
    bottom = canvas.powers(-24, -14) if canvas.narrow else canvas.powers(-133, -108)
    lowest = canvas.powers(-149, -126) if canvas.dtype == torch.float32 else bottom
    kinds = torch.cat((ordinary, bottom, small, ordinary * 0, small, bottom, ordinary, lowest, small), dim=1)
    amaxes = kinds.gather(1, canvas.kind(kinds.shape[1])) * canvas.mantissas()
    values = canvas.draw.uniform(*canvas.shape, low=-1) * canvas.draw.choice(*canvas.shape, of=(1, 1, 1, 0))
    return canvas.under(amaxes, values * amaxes)


def signed_zeros(canvas: Canvas) -> Tensor:
    """Both zeros, values that round to them, and blocks of nothing else, in a tensor with a small amax."""
    factors = canvas.draw.choice(*canvas.shape, of=(2**-6, 2**-6, 0, 0, 2**-12, 2**-30))
    values = canvas.draw.normal(*canvas.shape) * factors
    kind = canvas.kind(7)
    return torch.where(kind == 1, 0.0, torch.where(kind == 3, -0.0, torch.where(kind == 5, values * 0, values)))


def zeros(canvas: Canvas) -> Tensor:
    """Nothing but zeros."""
    return torch.zeros(canvas.shape, dtype=torch.float64)


def constant(canvas: Canvas) -> Tensor:
    """Blocks of one value, and blocks of one sign."""
    amaxes = canvas.ordinary_powers() * canvas.mantissas() * canvas.draw.signs(canvas.count, 1)
    return amaxes * torch.where(canvas.kind(2) == 0, 1.0, canvas.draw.uniform(*canvas.shape))


def largest(canvas: Canvas) -> Tensor:
    """The dtype's largest finite value and the binades below it."""
    share = torch.where(canvas.kind(3) == 0, 1.0, canvas.powers(-9, -1) * canvas.mantissas())
    return canvas.under(share * torch.finfo(canvas.dtype).max)


def smallest(canvas: Canvas) -> Tensor:
    """A whole tensor around the dtype's smallest normal value, with no zero in it."""
    low = -24 if canvas.narrow else -133
    magnitudes = power_of_two(canvas.draw.integers(*canvas.shape, low=low, high=low + 10))
    return magnitudes * canvas.draw.uniform(*canvas.shape, low=1, high=2) * canvas.draw.signs(*canvas.shape)


def _sprinkled(canvas: Canvas, value: float) -> Tensor:
    values = canvas.draw.normal(*canvas.shape)
    places = canvas.draw.integers(canvas.count, 1, high=canvas.size)
    special = value * canvas.draw.signs(canvas.count, 1) if math.isinf(value) else values[:, :1] * 0 + value
    return torch.where(torch.arange(canvas.count)[:, None] % 11 == 0, values.scatter(1, places, special), values)


def nan(canvas: Canvas) -> Tensor:
    """A NaN in one block out of eleven."""
    return _sprinkled(canvas, math.nan)


def inf(canvas: Canvas) -> Tensor:
    """An infinity in one block out of eleven."""
    return _sprinkled(canvas, math.inf)


def outliers(canvas: Canvas) -> Tensor:
    """One large value per block, visiting every position. The tensor's largest is negative and in its last block."""
    block = torch.arange(canvas.count)[:, None]
    spread_out = block * (canvas.size - 1) // max(canvas.count - 1, 1)
    places = block % canvas.size if canvas.count >= canvas.size else spread_out
    large = canvas.draw.uniform(canvas.count, 1, low=8, high=40) * canvas.draw.signs(canvas.count, 1)
    values = canvas.draw.normal(*canvas.shape).scatter(1, places, large)
    values[-1, 0] = -61.3
    return values


def heavy_tails(canvas: Canvas) -> Tensor:
    """A normal over a uniform, whose tails fall off as a Cauchy distribution's do."""
    return canvas.draw.normal(*canvas.shape) / (canvas.draw.uniform(*canvas.shape) + 2**-14)


def rows(canvas: Canvas) -> Tensor:
    """Normal values whose rows, and columns, have magnitudes of their own, as tokens and channels do."""
    grid = canvas.grid
    mantissas = canvas.draw.uniform(grid.rows, 1, low=1, high=2)
    by_row = mantissas * power_of_two(canvas.draw.integers(grid.rows, 1, low=-6, high=5))
    by_column = canvas.draw.choice(1, grid.columns, of=(*[1] * 13, 0.3, 5, 19))
    return canvas.draw.normal(*canvas.shape) * grid.split(by_row * by_column)


def ends(canvas: Canvas) -> Tensor:
    """Each block's amax in its last place, its first, or shortly before its end."""
    last = canvas.size - 1
    places = torch.tensor([last, 0, max(last - 5, 0), last * 3 // 4])[canvas.kind(4)]
    large = canvas.draw.uniform(canvas.count, 1, low=8, high=40) * canvas.draw.signs(canvas.count, 1)
    return canvas.draw.normal(*canvas.shape).scatter(1, places, large)


def one_signed(canvas: Canvas) -> Tensor:
    """Blocks whose range leaves out zero, as after an activation, and blocks whose range is lopsided."""
    start = canvas.per_scale(torch.tensor([0.5, 0.0, 3.0, -0.1, 0.05], dtype=torch.float64)[canvas.kind(5)])
    signs = canvas.per_scale(canvas.draw.signs(canvas.count, 1))
    return (start + canvas.draw.uniform(*canvas.shape)) * signs * canvas.per_scale(canvas.powers(-4, 4))


def near_ties(canvas: Canvas) -> Tensor:
    """Four-over-six blocks whose candidates' errors nearly tie. For other recipes, the same as `boundaries`.

    A block that suits map-to-6 is blended into one that suits map-to-4, and the crossing is found by bisection.
    """
    if not canvas.recipe.four_over_six:
        return boundaries(canvas)
    levels = torch.tensor(E2M1.levels, dtype=torch.float64)
    cuts = midpoints(E2M1)
    scales = torch.tensor(E4M3.levels, dtype=torch.float64)
    scale_cuts = midpoints(E4M3)
    tensor_scale = canvas.choose_amax(exact=False) / canvas.recipe.numerator
    amaxes = canvas.rounded(6 * tensor_scale * canvas.powers(0, 7) * canvas.mantissas())
    six, four = (scales[torch.bucketize(amaxes / (q * tensor_scale), scale_cuts)] * tensor_scale for q in (6, 4))
    start = canvas.draw.choice(*canvas.shape, of=levels[1:-1]) * six
    end = canvas.draw.choice(*canvas.shape, of=levels[2:-2]) * four
    start[:, :1] = end[:, :1] = amaxes

    def error(x: Tensor, unit: Tensor) -> Tensor:
        distance = (levels[torch.bucketize(x / unit, cuts)] * unit - x).abs()
        if canvas.recipe["rule"] == "absmax":
            return distance.amax(dim=1, keepdim=True)
        return (distance * distance if canvas.recipe["rule"] == "mse" else distance).cumsum(dim=1)[:, -1:]

    share = torch.full_like(amaxes, 0.5)
    for step in range(2, 26 if canvas.dtype == torch.float32 else 14):
        x = start + (end - start) * share
        share += torch.where(error(x, six) < error(x, four), 2.0**-step, -(2.0**-step))
    return start + (end - start) * share


CASE_FAMILIES: dict[str, Callable[[Canvas], Tensor]] = {
    family.__name__.replace("_", "-"): family
    for family in (
        *(ties, boundaries, scale_ties, powers, spread, saturation, tiny, signed_zeros, zeros, constant),
        *(largest, smallest, outliers, heavy_tails, near_ties, nan, inf),
        *(rows, ends, one_signed),
        *NOISE_FAMILIES.values(),
    )
}
