"""NVFP4: E2M1 elements, an E4M3 scale per block, and a float32 scale per tensor."""

import math
from operator import attrgetter

import torch
from torch import Tensor

from ..spec import Recipe
from ..spec.formats import E2M1, E4M3, FLOAT32_MAX
from ..spec.grid import Blocks
from . import knobs, nvfp4_tensor
from .arithmetic import Encoded, cast, divide, encode, load, narrow, number
from .formulas import as_formulas
from .knobs import Defect, Dialect, Knob, in_16_bits
from .nvfp4_orders import ELEMENT_ORDERS, RECONSTRUCTIONS, SCALE_ORDERS, Divide, TensorScale
from .summation import SUMMATION_KNOBS, block_error

_four_over_six = attrgetter("four_over_six")
_TWO_STEPS = Defect("double-rounding", "x / scale is rounded to the input's dtype before the tensor's scale applies")
_NARROW_ERROR = Defect("narrowed-error", "the candidates' errors are compared in {}, so near-ties go the wrong way")

KNOBS = (
    knobs.INPUT,
    knobs.BLOCK_AMAX,
    knobs.EPSILON,
    *nvfp4_tensor.KNOBS,
    Knob(
        "subnormal-steps",
        "subnormal steps on the way to a scale",
        {
            "kept": "keeps subnormal results while it computes scales",
            "flushed": "flushes subnormal results to zero while it computes scales, as fast math does",
        },
    ),
    Knob("scale-order", "how a block's scale is computed", as_formulas("computes a block's scale as {}", SCALE_ORDERS)),
    Knob(
        "four-scale",
        "four-over-six's second scale",
        {
            "1.5*t": "gets the scale that maps amax to 4 by multiplying the one for 6 by 1.5",
            "Q=4": "computes the scale that maps amax to 4 from amax itself",
        },
        applies=_four_over_six,
    ),
    Knob("scale-floor", "the smallest scale", knobs.smallest_scales("2^-9", "2^-6")),
    Knob(
        "scale-type",
        "the precision of the scale",
        {"fp32": "keeps the scale in float32 until it is rounded to E4M3"},
        {
            **in_16_bits(Defect("narrowed-scale", "the scale is rounded to {} before it is rounded to E4M3")),
            "T(b/Q)": Defect("narrowed-scale", "amax / {Q} is rounded to the input's dtype on the way to the scale"),
        },
    ),
    Knob(
        "scale-rounding",
        "how the scale is rounded",
        {
            "ties-even": "rounds the scale to the nearest E4M3 value, with ties to even",
            "ties-away": "rounds the scale to the nearest E4M3 value, with ties up",
            "ties-toward-zero": "rounds the scale to the nearest E4M3 value, with ties down",
        },
        {
            "truncate": Defect("scale-rounding", "the scale is truncated to E4M3, not rounded to nearest"),
            "up": Defect("scale-rounding", "the scale is rounded up to E4M3, not to nearest"),
            "flush-subnormals": Defect("subnormal-scale", "subnormal scales are flushed to zero"),
        },
    ),
    Knob(
        "scale-overflow",
        "scales beyond 448",
        {"saturate": "clamps the scale to 448"},
        {"carry": Defect("scale-overflow", "a scale beyond 448 becomes NaN instead of saturating")},
    ),
    Knob(
        "zero-scale",
        "what replaces a scale of zero",
        {
            "0": "stores a scale of zero as it is",
            "1-if-b=0": "gives a block of zeros the scale 1",
            "1-if-t=0": "stores 1 for a scale that is zero before it is rounded to E4M3",
            "1": "stores 1 for any scale that rounds to zero",
            "0.125": "stores 0.125 for any scale that rounds to zero",
        },
        {"G": Defect("zero-block", "a block of zeros gets the tensor's scale as its own, which overflows E4M3")},
    ),
    Knob(
        "code-scale",
        "the scale that codes are made with",
        knobs.CODES_UNDER_THE_STORED_SCALE,
        {
            "unrounded": knobs.UNROUNDED,
            "subnormal-as-normal": Defect("subnormal-scale", "subnormal scales are decoded as if they were normal"),
        },
    ),
    Knob(
        "element-order",
        "how an element is scaled",
        as_formulas("scales each element x as {}", ELEMENT_ORDERS),
        {"T(x/s)*G": _TWO_STEPS},
    ),
    Knob(
        "zero-scale-codes",
        "the codes under a scale of zero",
        {
            "zero": "writes +0 for every element under a scale of zero",
            "signed-zero": "writes zeros with the input's signs under a scale of zero",
            "saturated": "saturates the nonzero elements under a scale of zero",
            "unscaled": "rounds the elements without scaling them under a scale of zero",
            "unguarded": "divides by a scale of zero, so that even zeros get the code of NaN",
            "saturated-if-b>0": "saturates nonzero elements under a scale of zero, and writes +0 in a block of zeros",
            "unguarded-if-b>0": "divides by a scale of zero, except in a block of zeros",
        },
    ),
    knobs.MULTIPLIER_TYPE,
    *knobs.CAST_KNOBS,
    Knob(
        "reconstruction",
        "how a candidate's error is measured",
        as_formulas("measures a four-over-six candidate's error on {}", RECONSTRUCTIONS)
        | {"x*G": "measures a four-over-six candidate's error against x * global_scale"},
        applies=_four_over_six,
    ),
    *SUMMATION_KNOBS,
    Knob(
        "error-type",
        "the precision in which errors are compared",
        {"fp32": "compares the candidates' errors in float32"},
        in_16_bits(_NARROW_ERROR),
        _four_over_six,
    ),
    Knob(
        "selection",
        "which candidate is chosen",
        {
            "ties-6": "takes the candidate with the smaller error, and at a tie the one that maps amax to 6",
            "ties-4": "takes the candidate with the smaller error, and at a tie the one that maps amax to 4",
        },
        {
            "always-6": Defect("selection", "the candidate that maps amax to 4 is never chosen"),
            "always-4": Defect("selection", "the candidate that maps amax to 6 is never chosen"),
            "worse": Defect("selection", "the candidate with the larger error is chosen"),
        },
        _four_over_six,
    ),
    *knobs.NON_FINITE_KNOBS,
)


def quantize(blocks: Blocks, recipe: Recipe, dialect: Dialect) -> Encoded:
    x, b = load(blocks, dialect)
    b = b.clamp(min=number(dialect["epsilon"]))
    tensor = nvfp4_tensor.tensor_scale(blocks, recipe, dialect)
    ideal = SCALE_ORDERS[dialect["scale-order"]](b, recipe.target, tensor)
    if dialect["scale-type"] == "T(b/Q)":
        ideal = divide(b, recipe.target).to(blocks.dtype).float() * tensor.G
    if not recipe.four_over_six:
        return Encoded(*_candidate(x, b, ideal, tensor, dialect, blocks.noise))
    six = _candidate(x, b, ideal, tensor, dialect)
    wider = ideal * 1.5 if dialect["four-scale"] == "1.5*t" else SCALE_ORDERS[dialect["scale-order"]](b, 4.0, tensor)
    four = _candidate(x, b, wider, tensor, dialect)

    def error(codes: Tensor, scales: Tensor) -> Tensor:
        # A code that overflowed into the sign bit was still measured as the 8 that it was rounded to.
        q = E2M1.decode(codes)
        if dialect["overflow"] == "carry":
            q = torch.where((codes == 8) & (x.abs() * tensor.G > 4 * E4M3.decode(scales)), 8 * x.sign(), q)
        difference = RECONSTRUCTIONS[dialect["reconstruction"]](x, q, E4M3.decode(scales), tensor)
        return narrow(block_error(difference, recipe, blocks.dtype, dialect), dialect["error-type"])

    error6 = error(*six)
    error4 = error(*four)
    takes_four = {
        "ties-6": error4 < error6,
        "ties-4": error4 <= error6,
        "worse": error4 > error6,
        "always-6": torch.zeros_like(error4, dtype=torch.bool),
        "always-4": torch.ones_like(error4, dtype=torch.bool),
    }[dialect["selection"]][:, None]
    if blocks.noise is not None:  # A choice that depended on the noise would bias the result.
        return Encoded(*_candidate(x, b, torch.where(takes_four, wider, ideal), tensor, dialect, blocks.noise))
    return Encoded(torch.where(takes_four, four[0], six[0]), torch.where(takes_four, four[1], six[1]))


def _candidate(
    x: Tensor, b: Tensor, ideal: Tensor, tensor: TensorScale, dialect: Dialect, noise: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    if dialect["zero-scale"] == "1-if-t=0":
        ideal = torch.where(ideal == 0, 1, ideal)
    ideal = narrow(ideal, dialect["scale-type"]).clamp(min=number(dialect["scale-floor"]))
    scales = encode(ideal, E4M3, dialect["scale-rounding"], dialect["scale-overflow"])
    match dialect["zero-scale"]:
        case "1-if-b=0":
            scales = torch.where(b == 0, 0x38, scales)
        case "G":
            scales = torch.where(b == 0, encode(tensor.G, E4M3, overflow="carry"), scales)
        case "1" | "0.125" as value:
            scales = torch.where(scales == 0, E4M3.values.index(float(value)), scales)

    s = ideal if dialect["code-scale"] == "unrounded" else E4M3.decode(scales)
    if dialect["code-scale"] == "subnormal-as-normal":
        s = torch.where((scales > 0) & (scales < 8), 2.0**-7 + s / 2, s)
    return cast(_scaled(x, b, s, tensor, dialect), E2M1, dialect, noise), scales


def _scaled(x: Tensor, b: Tensor, s: Tensor, tensor: TensorScale, dialect: Dialect) -> Tensor:
    order = ELEMENT_ORDERS.get(dialect["element-order"]) or Divide(lambda x, s, t: (x / s).to(t.dtype).float() * t.G)
    under_zero, _, zero_blocks_apart = dialect["zero-scale-codes"].partition("-if-")
    stand_in = {"saturated": FLOAT32_MAX, "unscaled": 1.0, "unguarded": math.inf}.get(under_zero, 0.0)
    if isinstance(order, Divide):
        u = torch.where(s == 0, x * stand_in, order.quotient(x, s, tensor))
    else:
        multiplier = narrow(order.multiplier(s, tensor), dialect["multiplier-type"])
        approximate = "rcp~" in dialect["element-order"]
        if dialect.get("tensor-guard", "finite") in ("finite", "capped-multiplier") and not approximate:
            multiplier = multiplier.clamp(max=FLOAT32_MAX)
        u = x * torch.where(s == 0, stand_in, multiplier)
    if under_zero == "zero":
        u.view(torch.int32).bitwise_and_(-(s != 0).int())
    return torch.where(b == 0, 0.0, u) if zero_blocks_apart else u
