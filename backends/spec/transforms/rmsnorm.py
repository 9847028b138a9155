"""`before=rmsnorm`: x * r * weight, where r = rsqrt(mean(x^2) + eps) over the last axis."""

import math
from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor

from ..formats import FLOAT32_MAX, FLOAT32_TINY
from .base import ULP, Arithmetic, KnownMistake, Operands, Transform, Value

_FIXED_EPS = ("1e-5", "1e-6", "1e-8", "1e-12")
_TILES = {f"tiles of {tile}": tile for tile in (32, 64, 128, 256, 512, 1024)}
_FIRST = {f"first {length}": length for length in (128, 256, 512, 1024, 2048, 4096, 8192, 16384, 65536)}


class RmsNorm(Transform):
    operands = ("weight", "eps")
    methods = ("squares",)
    orders = ("x*w", "r*w")
    stressed_by = "near-eps"
    placements: ClassVar[Mapping[str, str]] = {
        "x*r*w": "",
        "T(T(x*r)*w)": "normalised product",
        "T(x*r*w)": "product",
        "T(x*r)*w": "normalised",
        "T(T(x*T(r))*w)": "r normalised product",
        "T(x*w)*r": "x*w",
        "T(T(x*w)*r)": "x*w product",
        "T(T(x*w)*T(r))": "x*w r product",
        "T(x*T(r*w))": "r*w product",
        "T(x*T(T(r)*w))": "r*w r product",
        "x*T(r)*w": "r",
        "T(x*T(r))*w": "r normalised",
        "T(T(x*r16)*w)": "squares r normalised product",
        "T(T(x/rms16)*w)": "squares root normalised product",
        "T(T(x*w)*r16)": "x*w squares r product",
        "T(T(x*w)/rms16)": "x*w squares root product",
        "T(x*T(r16*w))": "r*w squares r product",
        "T(x*T(w/rms16))": "r*w squares root product",
        "bf16(x*r*w)": "product",
    }
    step_names: ClassVar[Mapping[str, str]] = {
        "squares": "takes the mean of the squares in the input's dtype",
        "root": "rms",
        "r": "1 / rms",
        "normalised": "x / rms",
        "x*w": "x * weight",
        "r*w": "weight / rms",
        "product": "the final product",
    }
    known_mistakes: ClassVar[Mapping[str, KnownMistake]] = {
        "outside": KnownMistake("misplaced-eps", "eps is added to the root, not under it"),
        "on-the-sum": KnownMistake("misplaced-eps", "eps is added to the sum of squares, not to their mean"),
        "floor": KnownMistake("misplaced-eps", "eps is a floor under the mean of the squares, and is not added to it"),
        "squared": KnownMistake("misplaced-eps", "the square of eps is added"),
        "0": KnownMistake("misplaced-eps", "eps is left out"),
        **{text: KnownMistake("misplaced-eps", f"eps is fixed at {text}, whatever is given") for text in _FIXED_EPS},
        "sum": KnownMistake("mean-of-squares", "the squares are summed, and not divided by the width"),
        "less-one": KnownMistake("mean-of-squares", "the sum of squares is divided by one less than the width"),
        "padded": KnownMistake(
            "mean-of-squares", "the sum of squares is divided by the width padded to a power of two"
        ),
        **{
            name: KnownMistake("mean-of-squares", f"the sum is divided by the width padded to {name}")
            for name in _TILES
        },
        **{name: KnownMistake("mean-of-squares", f"the mean takes only a row's {name} elements") for name in _FIRST},
        "overflow": KnownMistake("mean-of-squares", "the squares overflow fp16"),
        "centred": KnownMistake("mean-of-squares", "the row's mean is subtracted first, as in LayerNorm"),
        "no-weight": KnownMistake("missing-factor", "the weight is not applied"),
        "one-plus": KnownMistake("misplaced-weight", "it multiplies by 1 + weight, as Gemma's norm does"),
        "weight-first": KnownMistake("misplaced-weight", "the weight is applied before the norm"),
    }

    def compute(self, arithmetic: Arithmetic[Value], given: Operands, mistake: str | None = None) -> Value:
        assert given.weight is not None and given.eps is not None
        x = given.x
        weight = given.weight.double()
        error = None
        if mistake == "centred":
            x, error = x - x.mean(dim=1, keepdim=True), x.abs().mean(dim=1, keepdim=True) * 64 * ULP
        elif mistake in ("no-weight", "weight-first"):
            x, weight = x * weight if mistake == "weight-first" else x, torch.ones_like(weight)
        elif mistake == "one-plus":
            weight = 1 + weight
        first, second = arithmetic.number(x, error), _reciprocal_root(arithmetic, x, given.eps, mistake)
        return self.product(arithmetic, "normalised", first, second, arithmetic.number(weight))

    def earlier_values(self, given: Operands) -> Mapping[str, Tensor]:
        assert given.weight is not None and given.eps is not None
        normalised = given.x * (given.x.square().mean(dim=1, keepdim=True) + given.eps).rsqrt()
        return {"the input": given.x, "x * weight": given.x * given.weight, "the norm without its weight": normalised}


def _reciprocal_root(arithmetic: Arithmetic[Value], x: Tensor, eps: float, mistake: str | None) -> Value:
    squares = x[:, : _FIRST.get(mistake or "")].square()
    narrow = arithmetic.narrowed("squares", squares)
    total = torch.where(narrow.isinf(), squares, narrow).sum(dim=1, keepdim=True)  # To overflow fp16 is a fault.
    total = torch.where(total > FLOAT32_MAX / 2, torch.nan, total)
    if mistake == "overflow":
        total = torch.where(squares.amax(dim=1, keepdim=True) >= 65520, FLOAT32_MAX, total)
    mean = total / _divisor(squares.shape[1], mistake)
    # In any order, a sum of n squares is off by at most n half steps. Subnormal squares may be flushed.
    error = mean * math.expm1((x.shape[1] + 8) * ULP / 2) + FLOAT32_TINY
    under_the_root = arithmetic.number(mean, error)
    if arithmetic.rounds("squares"):  # On a CPU, torch rounds eps to the tensor's dtype too.
        narrow_eps = float(arithmetic.narrowed("squares", torch.tensor(eps, dtype=torch.float64)))
        rounded = arithmetic.after("squares", under_the_root)
        ulps = abs(narrow_eps / eps - 1) / ULP if eps and math.isfinite(narrow_eps) else 0
        added = arithmetic.after("squares", arithmetic.through(lambda each: each + eps, rounded, ulps))
        root = arithmetic.through(lambda each: each.where(each.isfinite(), torch.nan).sqrt(), added)
    else:
        root = arithmetic.through(lambda each: _root(each.clamp(min=0), eps, x.shape[1], mistake), under_the_root)
    # The 8 steps cover an approximate root and division, and any order of the products.
    ulps = 8
    if arithmetic.rounds("squares") and arithmetic.has("r"):  # In the tail of a vector, torch rounds the root too.
        ulps += 2.0**-8 / ULP
    return arithmetic.after("r", arithmetic.through(torch.reciprocal, arithmetic.after("root", root), ulps))


def _divisor(width: int, mistake: str | None) -> int:
    if mistake in _TILES:
        return -(-width // _TILES[mistake]) * _TILES[mistake]
    return {"sum": 1, "less-one": max(width - 1, 1), "padded": 1 << (width - 1).bit_length()}.get(mistake or "", width)


def _root(mean: Tensor, eps: float, width: int, mistake: str | None) -> Tensor:
    if mistake == "outside":
        return mean.sqrt() + eps
    if mistake == "floor":
        return mean.clamp(min=eps).sqrt()
    if mistake in ("0", *_FIXED_EPS):
        return (mean + float(mistake)).sqrt()
    return (mean + {"on-the-sum": eps / width, "squared": eps**2}.get(mistake or "", eps)).sqrt()
