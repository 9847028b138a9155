"""Exhaustive sweeps: every finite pair of a block amax and an element no larger, in a 16-bit dtype.

Bit patterns of non-negative floats are in increasing order, so the elements for amax number i are the patterns 0 to i
in both signs. They fill as many blocks as they need, each with the amax in its first place. The sweep is cut into
parts, and a part's number is its case's seed. NVFP4's blocks also depend on the tensor's amax, so there the sweep is
repeated for 128 amaxes, one per 7-bit mantissa, over the block amaxes that the scale can tell apart.
"""

from dataclasses import dataclass
from functools import lru_cache

import torch

from ..backends.errors import UsageError
from ..backends.spec import Recipe
from ..backends.spec.formats import INPUT_DTYPES, raw_bits
from ..backends.spec.grid import Grid, ceil_div, round_up

_COLUMNS = 8192
_MOST_ROWS = 12288
_MANTISSAS = 128
_SCALE_BINADES = 20  # From 448 down to 2^-11, where every scale has become zero.


@dataclass(frozen=True)
class Part:
    amaxes: range
    """As bit patterns."""
    first_block: int
    blocks: int
    rows: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, _COLUMNS


def is_sweepable(recipe: Recipe) -> bool:
    independent = not recipe.blocking.one_scale and not recipe.nested and recipe.get("scale") in (None, "dynamic")
    independent &= all(recipe.block) and not recipe.operands and not recipe.transform and not recipe.has_zero_points
    return independent and recipe.blocking.size in [2**power for power in range(1, 15)]


def _pattern(value: float, dtype: torch.dtype) -> int:
    return int(raw_bits(torch.tensor(value, dtype=dtype)))


def _amax_ranges(recipe: Recipe, dtype: torch.dtype) -> list[range]:
    if not recipe.two_level:
        return [range(_pattern(torch.inf, dtype))]
    binade = _pattern(2.0, dtype) - _pattern(1.0, dtype)
    tops = (_pattern(2048.0 * (1 + step / _MANTISSAS), dtype) for step in range(_MANTISSAS))
    return [range(top - _SCALE_BINADES * binade, top + 1) for top in tops]


def _block_ends(amaxes: range, size: int, device: torch.device | str) -> torch.Tensor:
    elements = 2 * (torch.arange(amaxes.start, amaxes.stop, device=device) + 1)
    return ((elements + size - 2) // (size - 1)).cumsum(0)


@lru_cache(maxsize=64)
def parts(recipe: Recipe, dtype: str) -> list[Part]:
    size = recipe.blocking.size
    found = []
    most = _MOST_ROWS * _COLUMNS // size - 1  # The last block is filling, and holds the tensor's amax.
    for amaxes in _amax_ranges(recipe, INPUT_DTYPES[dtype]):
        total = int(_block_ends(amaxes, size, "cpu")[-1])
        for first in range(0, total, most):
            blocks = min(most, total - first)
            found.append(Part(amaxes, first, blocks, round_up(ceil_div((blocks + 1) * size, _COLUMNS), 128)))
    return found


def draw(recipe: Recipe, shape: tuple[int, ...], dtype: str, number: int, device: torch.device) -> torch.Tensor:
    every = parts(recipe, dtype) if dtype in ("bf16", "fp16") and is_sweepable(recipe) else []
    if number >= len(every) or every[number].shape != shape:
        raise UsageError(f"the exhaustive sweep of {recipe} in {dtype} has no part {number} of that shape")
    part = every[number]
    grid = Grid.of(recipe, shape)
    bits = torch.zeros((grid.count, grid.size), dtype=torch.int16, device=device)
    fill_blocks(bits[: part.blocks], part.amaxes, part.first_block)
    bits[part.blocks :, 0] = part.amaxes[-1] if recipe.two_level else _pattern(1.0, INPUT_DTYPES[dtype])
    return grid.join(bits).view(INPUT_DTYPES[dtype])


def fill_blocks(bits: torch.Tensor, amaxes: range, first_block: int) -> None:
    count, size = bits.shape
    device = bits.device
    ends = _block_ends(amaxes, size, device)
    block = torch.arange(first_block, first_block + count, device=device)
    which = torch.searchsorted(ends, block, right=True)
    amax = (which + amaxes.start).int()[:, None]
    before = torch.nn.functional.pad(ends, (1, 0))[which]
    first_element = ((block - before) * (size - 1)).int()[:, None]
    element = first_element + torch.arange(-1, size - 1, device=device, dtype=torch.int32)
    torch.minimum(element, 2 * amax + 1, out=element)
    bits.copy_(element >> 1).bitwise_or_(element.short() << 15)
    bits[:, :1] = amax


def coverage(recipe: Recipe, dtype: str) -> str:
    """What a sweep covers and what it does not."""
    ranges = _amax_ranges(recipe, INPUT_DTYPES[dtype])
    pairs = sum(len(amaxes) * (amaxes.start + amaxes.stop + 1) for amaxes in ranges)
    covered = f"every finite {dtype} pair of block amax and element"
    missed = "an element's position in its block, the amax's position and sign, NaN and Inf"
    if recipe.two_level:
        covered += f" with the block amax within 2^-{_SCALE_BINADES} of the tensor's, for {_MANTISSAS} tensor amaxes"
        covered += " from 2048 up to 4096"
        missed += ", other tensor amaxes"
    if recipe.four_over_six:
        missed += ", four-over-six selection"
    return f"Swept for {recipe.family}: {covered} ({pairs:,} pairs). Not covered: {missed}"
