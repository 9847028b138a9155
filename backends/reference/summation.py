"""The orders in which four-over-six kernels add up a block's error. Near-ties between candidates turn on them."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..spec import Recipe
from .knobs import Dialect, Knob


def _is_summed(recipe: Recipe) -> bool:
    return recipe["rule"] in ("mse", "mae")


SUMMATION_KNOBS = (
    Knob(
        "summation",
        "the order in which errors are added",
        {
            "pairs": "adds a block's errors in a tree of neighbouring pairs",
            "sequential": "adds a block's errors one after the other",
            "halves": "adds a block's errors by folding its second half onto its first, again and again",
            "runs-of-8": "adds a block's errors in runs of 8, and then adds the runs",
            "runs-of-4": "adds a block's errors in runs of 4, and then adds the runs",
            "runs-of-16-bytes": "adds a block's errors in runs of 16 input bytes, as Triton does",
            "torch": "adds a block's errors with torch.sum",
        },
        applies=_is_summed,
    ),
    Knob(
        "fused",
        "how squared errors are added",
        {
            "no": "rounds each square first, and then adds it",
            "first": "adds the squared errors with fused multiply-adds",
            "second": "adds the squared errors with fused multiply-adds, starting from the second square",
        },
        applies=lambda recipe: recipe["rule"] == "mse",
    ),
    Knob(
        "row-summation",
        "the order in which a tile's rows are added",
        {
            "pairs": "adds the errors of a tile's rows in a tree of neighbouring pairs",
            "halves": "adds the errors of a tile's rows by folding its lower half onto its upper, again and again",
            "sequential": "adds the errors of a tile's rows one after the other",
            "warps": "adds the errors of a tile's rows by thread and then by warp, as Triton does",
            "flat": "adds a tile's errors as one list, without regard to its rows",
        },
        applies=lambda recipe: _is_summed(recipe) and min(recipe.block) > 1,
    ),
)


def block_error(difference: Tensor, recipe: Recipe, dtype: torch.dtype, dialect: Dialect) -> Tensor:
    """One error per row of `difference`."""
    if recipe["rule"] == "absmax":
        return difference.abs().amax(dim=1)
    across_rows = dialect.get("row-summation", "flat")
    if across_rows != "flat":
        difference = difference.unflatten(1, (16, 16))
    order = dialect["summation"].replace("16-bytes", str(16 // dtype.itemsize))
    if recipe["rule"] == "mae":
        sums = _sum(difference.abs(), order)
    elif dialect["fused"] == "no" or order == "torch":
        sums = _sum(difference * difference, order)
    else:
        sums = _fused_sum(difference, order, dialect["fused"])
    if across_rows == "warps":
        # Triton, with 16 bytes to a thread: the rows that a thread holds, then those of a warp, then the four warps.
        rows = sums.unflatten(1, (-1, 4, 8 // dtype.itemsize)).sum(dim=1)
        return _sum(_sum(rows, "halves"), "halves")
    return sums if across_rows == "flat" else _sum(sums, across_rows)


def _runs(terms: Tensor, order: str) -> Tensor:
    """Terms as [..., thread, term]: each thread adds its own terms in sequence, then the threads merge by halves."""
    if order == "halves":
        return terms.unflatten(-1, (2, -1)).transpose(-1, -2)
    length = {"sequential": terms.shape[-1], "pairs": 2}.get(order) or int(order.removeprefix("runs-of-"))
    return terms.unflatten(-1, (-1, length))


def _merge(sums: Tensor, order: str) -> Tensor:
    while sums.shape[-1] > 1:
        first, second = (sums[..., 0::2], sums[..., 1::2]) if order == "pairs" else sums.chunk(2, dim=-1)
        sums = first + second
    return sums[..., 0]


def _sum(terms: Tensor, order: str) -> Tensor:
    if order == "torch":
        # CUDA spreads each sum over more threads when there are few of them, and libraries sum a tensor's worth.
        rows = terms.flatten(0, -2)
        return pad(rows, (0, 0, 0, max(32 - len(rows), 0))).sum(dim=1)[: len(rows)].view(terms.shape[:-1])
    total, *rest = _runs(terms, order).unbind(-1)
    for term in rest:
        total = total + term
    return _merge(total, order)


def _fused_sum(difference: Tensor, order: str, rounded_square: str) -> Tensor:
    """Only one of a thread's squares is rounded, its first or its second. Float64 holds the others exactly."""
    squares = list(_runs(difference.double().square(), order).unbind(-1))
    total = squares.pop(0 if rounded_square == "first" else 1).float()
    for square in squares:
        total = (square + total).float()
    return _merge(total, order)
