"""NVFP4's second level: the float32 scale of the whole tensor, of a row or of an expert."""

import math
from operator import attrgetter

import torch
from torch import Tensor

from ..spec import Recipe
from ..spec.formats import FLOAT32_MAX
from ..spec.grid import Blocks
from .arithmetic import approximate_reciprocal, divide, flush, narrow
from .formulas import as_formulas
from .knobs import Defect, Dialect, Knob, in_16_bits
from .nvfp4_orders import TensorScale

# By value of the knob, the field that holds the rounded scale.
_ROUNDED = {"T(A/N)": "tensor_scale", "T(N/A)": "global_scale", "T(N*T(1/A))": "global_scale"}


_from_amax = attrgetter("has_amax")
_UNGUARDED = Defect("zero-tensor", "a tensor of zeros is divided by its amax of 0")
_REPLACED = Defect("tensor-scale-overflow", "a tensor scale that overflows its dtype is replaced by 1")

KNOBS = (
    Knob(
        "tensor-scale",
        "how the tensor's scale is computed",
        as_formulas("computes the tensor's scale as {}", ("N/A", "N*(1/A)", "rcp~(A*(1/N))", *_ROUNDED)),
        in_16_bits(Defect("narrowed-scale", "the tensor's scale is rounded to {}")),
        _from_amax,
    ),
    Knob(
        "tensor-guard",
        "what guards the tensor's scale",
        {
            "finite": "keeps the tensor's scale finite for an amax that is zero or tiny",
            "nonzero": "guards the tensor's scale against an amax of zero, and lets it overflow for a tiny one",
            "capped-multiplier": "lets the tensor's scale overflow for a tiny amax, and caps each block's multiplier",
        },
        {"none": _UNGUARDED, "1-if-overflow": _REPLACED},
        _from_amax,
    ),
)


def tensor_scale(blocks: Blocks, recipe: Recipe, dialect: Dialect) -> TensorScale:
    numerator = recipe.numerator
    if blocks.tensor_scale is not None and blocks.global_scale is not None:
        amax, encode, decode = blocks.tensor_scale * numerator, blocks.global_scale, blocks.tensor_scale
    else:
        amax, encode, decode = _dynamic(narrow(blocks.amax, dialect["input"]), blocks.dtype, numerator, dialect)
    flushes = dialect["subnormal-steps"] == "flushed"
    return TensorScale(amax, encode, flush(decode) if flushes else decode, numerator, flushes, blocks.dtype)


def stored(amax: Tensor, dtype: torch.dtype, recipe: Recipe, dialect: Dialect) -> dict[str, Tensor]:
    """The field that a dialect has to store because its scale does not follow from amax. Usually there is none."""
    name = _ROUNDED.get(dialect.get("tensor-scale", ""))
    if name is None:
        return {}
    _, encode, decode = _dynamic(amax, dtype, recipe.numerator, dialect)
    return {name: decode if name == "tensor_scale" else encode}


def _dynamic(amax: Tensor, dtype: torch.dtype, numerator: float, dialect: Dialect) -> tuple[Tensor, Tensor, Tensor]:
    """The amax that the scales stand for, and the scales that encode and decode."""
    guard = dialect["tensor-guard"]
    order = dialect["tensor-scale"]
    if guard != "none":
        amax = torch.where(amax == 0, numerator, amax)
    if order in ("N*(1/A)", "rcp~(A*(1/N))"):
        decode = amax * (1 / numerator)
        encode = amax.reciprocal() * numerator if order == "N*(1/A)" else approximate_reciprocal(decode)
    else:
        encode = narrow(divide(numerator, amax), order)
        decode = narrow(divide(amax, numerator), order)
    if order in _ROUNDED:
        unrounded = decode if order == "T(A/N)" else encode.clamp(max=math.inf if guard == "none" else FLOAT32_MAX)
        start = amax.reciprocal().to(dtype).float() * numerator if order == "T(N*T(1/A))" else unrounded
        rounded = start.to(dtype).float()
        rounded = torch.where((rounded > 0) & rounded.isfinite(), rounded, 1 if guard == "1-if-overflow" else unrounded)
        encode, decode = (rounded.reciprocal(), rounded) if order == "T(A/N)" else (rounded, rounded.reciprocal())
        amax = torch.where((decode * numerator).isfinite(), decode * numerator, amax)
    if guard == "finite":
        encode = torch.where(encode == 0, 1, encode.clamp(max=FLOAT32_MAX))
        decode = decode.clamp(min=2.0**-149)
    if order == "rcp~(A*(1/N))":  # Fast math flushes a subnormal D, and its reciprocal is then taken to be 0.
        encode = torch.where(flush(decode) == 0, 0, encode)
    return amax, encode, decode
