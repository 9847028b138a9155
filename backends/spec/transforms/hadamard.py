"""`before=hadamard`: each block's run of n values becomes (run * signs) @ H / sqrt(n), with Sylvester's H."""

from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor

from ..formats import FLOAT32_MAX, FLOAT32_TINY
from .base import ULP, Arithmetic, KnownMistake, Operands, Transform, Value

LONGEST_RUN = 1024
"""Beyond this, the bound on a sum in any order would be wider than a code."""

_NARROW_STAGES = {
    f"{name} {order}": (dtype, order == "downwards")
    for name, dtype in (("bf16", torch.bfloat16), ("fp16", torch.float16))
    for order in ("upwards", "downwards")
}


class Hadamard(Transform):
    operands = ("signs",)
    methods = ("inexact",)
    stressed_by = "cancelling"
    placements: ClassVar[Mapping[str, str]] = {
        "(x@H)/sqrt(n)": "",
        "T((x@H)/sqrt(n))": "product",
        "x@T(H/sqrt(n))": "matrix",
        "T(x@T(H/sqrt(n)))": "matrix product",
        "T(T(x@H)/sqrt(n))": "sums product",
        "bf16((x@H)/sqrt(n))": "product",
        "x@(H/sqrt~(n))": "inexact",
        "T(x@(H/sqrt~(n)))": "inexact product",
    }
    step_names: ClassVar[Mapping[str, str]] = {
        "inexact": "applies the factor 1 / sqrt(n) before the Hadamard sums are complete",
        "matrix": "the Hadamard matrix with its factor 1 / sqrt(n)",
        "sums": "the Hadamard sums",
        "product": "the transformed values",
    }
    known_mistakes: ClassVar[Mapping[str, KnownMistake]] = {
        "none": KnownMistake("no-transform", "the Hadamard transform is left out"),
        "signs-after": KnownMistake("hadamard-signs", "the signs come after H, not before: the matrix is transposed"),
        "unscaled": KnownMistake("missing-factor", "the sums are not divided by sqrt(n)"),
        "over-n": KnownMistake("missing-factor", "the sums are divided by n, not by sqrt(n)"),
        "bit-reversed": KnownMistake("hadamard-order", "the outputs are in bit-reversed order, not in Sylvester's"),
        "sequency": KnownMistake("hadamard-order", "the outputs are in Walsh's order, not in Sylvester's"),
        "half": KnownMistake("hadamard-size", "each half of a block is transformed on its own"),
        "other-axis": KnownMistake("hadamard-size", "the transform runs across the blocks, not along them"),
        **{
            name: KnownMistake("narrowed-transform", f"every stage of the butterfly is rounded to {name.split()[0]}")
            for name in _NARROW_STAGES
        },
        "tf32": KnownMistake("narrowed-input", "the input is truncated to TF32 for the product with H"),
        "bf16": KnownMistake("narrowed-input", "the input is rounded to bf16 before the transform"),
    }

    def compute(self, arithmetic: Arithmetic[Value], given: Operands, mistake: str | None = None) -> Value:
        assert given.signs is not None
        signs = given.signs.double()
        axis = 1 - given.run_axis if mistake == "other-axis" else given.run_axis
        if mistake == "none" or given.x.shape[axis] % len(signs):
            return arithmetic.number(given.x)
        lines = _narrowed_input(given.x, mistake).movedim(axis, -1)
        runs = lines.reshape(-1, len(signs)) * (1 if mistake == "signs-after" else signs)
        if mistake == "half":
            runs = runs.reshape(-1, max(len(signs) // 2, 1))
        length = runs.shape[1]
        factor = runs.new_tensor({"unscaled": 1, "over-n": 1 / length}.get(mistake or "", length**-0.5))
        if arithmetic.rounds("matrix"):
            runs, factor = runs * arithmetic.narrowed("matrix", factor), torch.ones_like(factor)

        # Twice what n additions can lose if each truncates, as a tensor core's do.
        size = runs.abs().sum(dim=1, keepdim=True)
        error = torch.where(size > FLOAT32_MAX, torch.nan, size * 2 * length * ULP + length**2 * FLOAT32_TINY)
        terms_are_rounded = arithmetic.has("inexact") or (arithmetic.has("matrix") and bool(factor != factor.float()))
        error = torch.where(size == 0 if terms_are_rounded else _sums_are_exact(runs, size), 0, error)
        sums = butterfly(runs, *_NARROW_STAGES.get(mistake or "", (None, False)))
        if mistake in ("bit-reversed", "sequency"):
            sums = sums[:, _order(length, mistake)]
        elif mistake == "signs-after":
            sums = sums * signs

        def in_place(by_run: Tensor) -> Tensor:
            return by_run.expand_as(sums).reshape(lines.shape).movedim(-1, axis)

        total = arithmetic.after("sums", arithmetic.number(in_place(sums), in_place(error)))
        scaled = arithmetic.times(total, arithmetic.number(factor, factor * 4 * ULP * (factor != factor.float())))
        return arithmetic.after("product", scaled)


def butterfly(runs: Tensor, dtype: torch.dtype | None = None, downwards: bool = False) -> Tensor:
    """Each row times H."""
    distances = [2**stage for stage in range(runs.shape[1].bit_length() - 1)]
    for distance in reversed(distances) if downwards else distances:
        first, second = runs.reshape(-1, 2, distance).unbind(1)
        runs = torch.stack((first + second, first - second), dim=1).reshape(runs.shape)
        if dtype:
            runs = runs.to(dtype).double()
    return runs


def _sums_are_exact(runs: Tensor, size: Tensor) -> Tensor:
    """They are, in any order, if every term is a multiple of float32's step at the size of the largest sum."""
    step = torch.ldexp(torch.ones_like(size), torch.frexp(size).exponent - 24).clamp(min=FLOAT32_TINY * runs.shape[1])
    return ((runs / step).frac() == 0).all(dim=1, keepdim=True) & (size <= FLOAT32_MAX)


def _narrowed_input(x: Tensor, mistake: str | None) -> Tensor:
    if mistake == "tf32":
        return (x.float().view(torch.int32) & -(2**13)).view(torch.float32).double()
    return x.bfloat16().double() if mistake == "bf16" else x


def _order(length: int, name: str) -> list[int]:
    bits = length.bit_length() - 1
    places = [place ^ place >> 1 if name == "sequency" else place for place in range(length)]
    return [int(f"{place:0{bits}b}"[::-1], 2) for place in places]
