"""What a module's global and static scales show without the original."""

import math
from collections.abc import Iterator

from torch import Tensor

from ....backends.spec.formats import FLOAT32_TINY
from ....reports.model import Verdict
from ..checkpoint import CACHE_SCALES, Checkpoint, ParsedModule
from ..files.folder import StoredModule
from ..files.names import parent_of
from ..files.tensors import FLOATS, Stored
from ..flaws import Flaw
from .inputs import bounds_of_input

STATIC_SCALES = (
    *("input_scale", "input_scale_2", "input_global_scale", "activation_scale", "output_scale", *CACHE_SCALES),
    *("_weight_act_quant_scale", "_weight_act_per_tensor_scale"),
)
_PLAUSIBLE_INPUTS = (1e-6, 1e6)
_WASTE = {"integer": 4, "nvfp4": 2**10, "fp8": 2**8}
"""By scheme, how far beyond the greatest possible input a scale's range must reach to be wrong."""


def flaws_in_scales(module: StoredModule, parsed: ParsedModule, checkpoint: Checkpoint) -> Iterator[Flaw]:
    format = parsed.format
    if format and format.input_scale and format.input_scale not in module.tensors:
        yield Flaw("missing-input-scale", f"it has no {format.input_scale}, which static {format.label} needs")
    for role in format.needs if format else ():
        if role not in module.tensors:
            yield Flaw("missing-tensor", f"it has no {role}, which its scheme in the config calls for")
    for role, stored in module.tensors.items():
        if stored.dtype not in FLOATS or (format and role in (format.codes.role, format.scales.role)):
            continue
        if format and role in (format.second_level, "weight_scale_2"):
            if problem := _why_unusable(stored):
                yield Flaw("unusable-global-scale", f"{role} {problem}")
        elif role in STATIC_SCALES:
            yield from _static_scale_flaws(role, stored, parsed, checkpoint)


def _static_scale_flaws(role: str, stored: Stored, parsed: ParsedModule, checkpoint: Checkpoint) -> Iterator[Flaw]:
    format = parsed.format
    is_needed = role in CACHE_SCALES or (format and role == format.input_scale)
    if problem := _why_unusable(stored):
        yield Flaw("unusable-input-scale", f"{role} {problem}", Verdict.WRONG if is_needed else Verdict.WARNING)
    elif format and role == format.input_scale:
        scales = stored.read().double()
        top, waste = (448, _WASTE["fp8"]) if format.input_is_fp8 else (127, _WASTE["integer"])
        if format.second_level:
            top, waste = format.recipe.numerator, _WASTE["nvfp4"]
        largest = (1 / scales if format.encodes else scales) * top
        least, greatest = bounds_of_input(parent_of(stored.name), checkpoint)
        if (odd := largest < least).any():
            verdict, bounds = Verdict.WRONG, f"; the layer's norm and weights make inputs well above {least:.3g}"
        elif (odd := largest > greatest * waste).any():
            verdict, bounds = Verdict.WRONG, f"; the layer's norm and weights make none above {greatest:.3g}"
        elif (odd := (largest < _PLAUSIBLE_INPUTS[0]) | (largest > _PLAUSIBLE_INPUTS[1])).any():
            verdict, bounds = Verdict.WARNING, ""
        else:
            return
        text = f"{role} {_first(scales, odd)}, which stands for inputs of up to {float(largest[odd][0]):.3g}{bounds}"
        yield Flaw("implausible-scale", text, verdict)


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
