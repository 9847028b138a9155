"""Codebooks: each element becomes the entry nearest to its share of the block's amax."""

from functools import cache

import torch
from torch import Tensor

from ..spec import Recipe
from ..spec.formats import Format
from ..spec.grid import Blocks
from . import knobs
from .arithmetic import Encoded, approximate_reciprocal, divide, flushed, load, narrow, number, with_nan_code
from .knobs import Defect, Dialect, Knob

KNOBS = (
    knobs.INPUT,
    knobs.BLOCK_AMAX,
    knobs.FLOAT_SCALE_TYPE,
    Knob(
        "epsilon",
        "the floor under a block's amax",
        knobs.amax_floors(knobs.EPSILONS[0], "0", *knobs.EPSILONS[1:]),
        knobs.LARGE_EPSILONS,
    ),
    Knob(
        "stored-amax",
        "whether the stored scale is floored too",
        {
            "exact": "stores a block's amax as it is, without the floor that it divides by",
            "floored": "stores the floored amax that it divides by",
            "1-if-b=0": "stores 1 as the amax of a block of zeros",
        },
    ),
    Knob(
        "element-order",
        "how an element is scaled",
        {
            "x*(1/b)": "multiplies each element by 1 / amax",
            "x/b": "divides each element by amax",
            "x*rcp~(b)": "multiplies each element by the GPU's approximate reciprocal of amax",
        },
    ),
    Knob(
        "short-block",
        "a short last block",
        {
            "same": "treats a short last block as any other",
            "x/b-floored": "divides a short last block by its floored amax, and stores that",
        },
    ),
    Knob(
        "search",
        "how the nearest entry is found",
        {
            "ties-down": "takes the lower entry for a value on the midpoint of two",
            "ties-up": "takes the higher entry for a value on the midpoint of two",
            "ties-even-index": "takes the entry with the even index for a value on the midpoint of two",
            "distance": "finds the nearest entry by its float32 distance, and not by midpoints",
            "thresholds": "finds the nearest entry with midpoints that are written as short decimals",
        },
        {
            "grid": Defect("grid-search", "values snap to a 65,536-point grid first, so the code is not the nearest"),
            "below": Defect("truncation", "the entry below the value is taken, not the nearest"),
            "above": Defect("truncation", "the entry above the value is taken, not the nearest"),
        },
    ),
    Knob(
        "mean",
        "how the nested offset is summed",
        {
            "fp64": "takes the nested offset as a float64 mean of the scales",
            "torch": "takes the nested offset from torch's float32 mean of the scales",
        },
        applies=lambda recipe: recipe.nested,
    ),
    knobs.MULTIPLIER_TYPE,
    knobs.SCALED_TYPE,
    *knobs.NON_FINITE_KNOBS,
)

# bitsandbytes' GPU kernels compare with decimals, not with the float32 midpoints. FP4's are on the magnitude.
_NF4_THRESHOLDS = (
    *(-0.84809643, -0.6106329, -0.45999527, -0.33967942, -0.2346074, -0.13791174, -0.045525018, 0.03979015),
    *(0.120255254, 0.20352125, 0.29201376, 0.38931254, 0.5016634, 0.6427869, 0.8614784),
)
_FP4_THRESHOLDS = (0.00260417, 0.0859375, 0.20833333, 0.29166667, 0.4166667, 0.583333, 0.8333333)


@cache
def sorted_entries(format: Format, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """The entries in increasing order, their codes, and the float32 midpoints between neighbours."""
    entries, codes = torch.tensor(format.values).sort(stable=True)
    return entries.to(device), codes.to(device, torch.uint8), ((entries[:-1] + entries[1:]) / 2).to(device)


def load_with_scales(blocks: Blocks, dialect: Dialect) -> tuple[Tensor, Tensor, Tensor]:
    """The values in float32, and as columns what each block is divided by and what it stores."""
    x, b = load(blocks, dialect)
    b = narrow(b, dialect["scale-type"])
    if dialect["stored-amax"] == "1-if-b=0":
        b = torch.where(b == 0, 1, b)
    floored = b.clamp(min=number(dialect["epsilon"]))
    scales = floored if dialect["stored-amax"] == "floored" else b
    return x, floored, scales if dialect["short-block"] == "same" else torch.where(blocks.short, floored, scales)


def quantize(blocks: Blocks, recipe: Recipe, dialect: Dialect) -> Encoded:
    x, floored, scales = load_with_scales(blocks, dialect)
    match dialect["element-order"]:
        case "x/b":
            u = x / floored
        case "x*rcp~(b)":
            u = x * approximate_reciprocal(floored)
        case _:
            u = x * narrow(floored.reciprocal(), dialect["multiplier-type"])
    if dialect["short-block"] != "same":
        u = torch.where(blocks.short, x / floored, u)
    u = narrow(flushed(u, dialect), dialect["scaled-type"])
    codes = _search(u.nan_to_num(1.0).clamp(-1, 1), recipe.element, dialect["search"])
    return Encoded(with_nan_code(codes, u, recipe.element.bits, dialect), scales)


def _search(u: Tensor, format: Format, method: str) -> Tensor:
    entries, codes, midpoints = sorted_entries(format, u.device)
    last = len(entries) - 1
    if method == "thresholds" and format.name == "fp4":
        rank = torch.bucketize(u.abs(), torch.tensor(_FP4_THRESHOLDS, device=u.device))
        return codes[codes < 8][rank] + 8 * (u < 0).view(torch.uint8)
    if method == "thresholds" and format.name == "nf4":
        midpoints = torch.tensor(_NF4_THRESHOLDS, device=u.device)
    if method == "grid":
        point = ((u + 1) * 0.5 * 65535 + 0.5).floor()
        u = point * 2 / torch.full_like(point, 65535) - 1
    if method in ("below", "above", "distance"):
        upper = torch.bucketize(u, entries).clamp(max=last)
        lower = torch.where(entries[upper] > u, upper - 1, upper).clamp(min=0)
        nearer_below = (u - entries[lower]).abs() <= (u - entries[upper]).abs()
        index = {"below": lower, "above": upper, "distance": torch.where(nearer_below, lower, upper)}[method]
    else:
        index = torch.bucketize(u, midpoints, right=method == "ties-up")
        if method == "ties-even-index":
            # A map's two zeros are no tie: the search stops at the first.
            index += (index % 2 == 1) & (index < last) & (u == midpoints[index.clamp(max=last - 1)]) & (u != 0)
    return codes.take(index)


def mean(scales: Tensor, dialect: Dialect) -> Tensor:
    """The offset of nested statistics."""
    if scales.numel() == 0:
        return scales.new_zeros(())
    if dialect.get("mean") == "torch":
        return scales.mean()
    offset = divide(scales.double().sum(), scales.numel()).float()
    return torch.where(offset.isfinite(), offset, torch.nan)
