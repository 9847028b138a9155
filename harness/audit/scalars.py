"""What a module's other tensors show without the original: its global and static scales, and plain floats."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ...backends.spec.formats import FLOAT32_TINY, raw_bits
from ...reports.model import Verdict
from .checkpoint import CACHE_SCALES, Reading
from .flaws import Flaw
from .folder import Module
from .stored import FLOATS, Stored

_STATIC_SCALES = ("input_scale", "input_global_scale", "activation_scale", "output_scale", *CACHE_SCALES)
_PLAUSIBLE_INPUTS = (1e-6, 1e6)


def scalar_flaws(module: Module, reading: Reading) -> Iterator[Flaw]:
    scheme = reading.scheme
    if scheme and scheme.input_scale and scheme.input_scale not in module.tensors:
        yield Flaw("missing-input-scale", f"it has no {scheme.input_scale}, which static {scheme.label} needs")
    for role, stored in module.tensors.items():
        if stored.dtype not in FLOATS or (scheme and role in (scheme.codes.role, scheme.scales.role)):
            continue
        if scheme and role in (scheme.second_level, "weight_scale_2"):
            if problem := _why_unusable(stored):
                yield Flaw("unusable-global-scale", f"{role} {problem}")
        elif role in _STATIC_SCALES:
            yield from _static_scale_flaws(role, stored, reading)
        elif "mask" not in role and (index := _first_non_finite(stored)) is not None:
            place = [int(each) for each in torch.unravel_index(torch.tensor(index), stored.shape or (1,))]
            yield Flaw("non-finite-weight", f"{role} holds NaN or Inf, first at {place}")


def _static_scale_flaws(role: str, stored: Stored, reading: Reading) -> Iterator[Flaw]:
    scheme = reading.scheme
    is_needed = role in CACHE_SCALES or (scheme and role == scheme.input_scale)
    if problem := _why_unusable(stored):
        yield Flaw("unusable-input-scale", f"{role} {problem}", Verdict.WRONG if is_needed else Verdict.WARNING)
    elif scheme and role == scheme.input_scale:
        scales = stored.read().double()
        largest = (1 / scales if scheme.encodes else scales) * (scheme.recipe.numerator if scheme.second_level else 448)
        if (odd := (largest < _PLAUSIBLE_INPUTS[0]) | (largest > _PLAUSIBLE_INPUTS[1])).any():
            text = f"{role} {_first(scales, odd)}, which stands for inputs of up to {float(largest[odd][0]):.3g}"
            yield Flaw("implausible-scale", text, Verdict.WARNING)


def _why_unusable(stored: Stored) -> str | None:
    """Loaders take the reciprocal in float32, and kernels flush what is subnormal."""
    if not stored.count:
        return "is empty"
    scales = stored.read().double()
    if FLOAT32_TINY <= float(scales.min()) <= float(scales.max()) <= 1 / FLOAT32_TINY:
        return None
    unusable = ~((scales >= FLOAT32_TINY) & (scales <= 1 / FLOAT32_TINY))
    is_extreme = 0 < float(scales[unusable][0]) < math.inf
    return _first(scales, unusable) + (", too near the end of float32 to be inverted" if is_extreme else "")


def _first(scales: Tensor, marks: Tensor) -> str:
    index = int(marks.nonzero()[0])
    return f"is {float(scales[index]):.4g}" + (f" at index {index}" if len(scales) > 1 else "")


def _first_non_finite(stored: Stored) -> int | None:
    """As integers, NaN and Inf are the highest values of either sign."""
    infinity = int(raw_bits(torch.tensor([math.inf], dtype=stored.read_as)))
    width = stored.read_as.itemsize
    for piece in stored.pieces():
        values = stored.read(piece)
        bits = raw_bits(values).numpy()
        if int(bits.max()) >= infinity or int(bits.view(f"u{width}").max()) >= infinity + 2 ** (8 * width - 1):
            return piece.start + int((~values.isfinite()).nonzero()[0])
    return None
