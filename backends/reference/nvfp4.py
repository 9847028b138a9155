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
from .knobs import Defect, Dialect, Knob, in_16_bits
from .nvfp4_orders import ELEMENT_ORDERS, RECONSTRUCTIONS, SCALE_ORDERS, Divide, TensorScale
from .summation import SUMMATION_KNOBS, block_error

_four_over_six = attrgetter("four_over_six")
_TWO_STEPS = Defect("double-rounding", "x/s is rounded to the input's dtype before the tensor's scale is applied")
_NARROW_ERROR = Defect("narrowed-error", "the candidates' errors are compared in {}, so near-ties go the wrong way")

KNOBS = (
    knobs.INPUT,
    knobs.BLOCK_AMAX,
    knobs.EPSILON,
    *nvfp4_tensor.KNOBS,
    Knob("subnormal-steps", "subnormal b/Q, D, 1/G and s*(1/G)", ("kept", "flushed")),
    Knob("scale-order", "operation order of the scale", tuple(SCALE_ORDERS)),
    Knob("four-scale", "scale of the map-to-4 candidate", ("1.5*t", "Q=4"), applies=_four_over_six),
    Knob("scale-floor", "smallest scale", ("0", "2^-9", "2^-6")),
    Knob(
        "scale-type",
        "precision of the scale before it is rounded",
        ("fp32",),
        {
            **in_16_bits(Defect("narrowed-scale", "the scale is rounded to {} before it is rounded to E4M3")),
            "T(b/Q)": Defect("narrowed-scale", "b/Q is rounded to the input's dtype before the scale is made of it"),
        },
    ),
    Knob(
        "scale-rounding",
        "rounding of the scale",
        ("ties-even", "ties-away", "ties-toward-zero"),
        {
            "truncate": Defect("scale-rounding", "the scale is truncated to E4M3, not rounded to nearest"),
            "up": Defect("scale-rounding", "the scale is rounded up to E4M3, not to nearest"),
            "flush-subnormals": Defect("subnormal-scale", "subnormal scales are flushed to zero"),
        },
    ),
    Knob(
        "scale-overflow",
        "scales beyond 448",
        ("saturate",),
        {"carry": Defect("scale-overflow", "a scale beyond 448 becomes NaN instead of saturating")},
    ),
    Knob(
        "zero-scale",
        "what replaces a zero scale",
        ("0", "1-if-b=0", "1-if-t=0", "1", "0.125"),
        {"G": Defect("zero-block", "a zero block's stand-in scale is multiplied by G and overflows E4M3")},
    ),
    Knob(
        "code-scale",
        "the scale that codes are made with",
        ("stored",),
        {
            "unrounded": knobs.UNROUNDED,
            "subnormal-as-normal": Defect("subnormal-scale", "subnormal scales are decoded as if they were normal"),
        },
    ),
    Knob("element-order", "operation order of the elements", tuple(ELEMENT_ORDERS), {"T(x/s)*G": _TWO_STEPS}),
    Knob(
        "zero-scale-codes",
        "codes under a zero scale",
        ("zero", "signed-zero", "saturated", "unscaled", "unguarded", "saturated-if-b>0", "unguarded-if-b>0"),
    ),
    knobs.MULTIPLIER_TYPE,
    *knobs.CAST_KNOBS,
    Knob("reconstruction", "how a candidate's error is measured", tuple(RECONSTRUCTIONS), applies=_four_over_six),
    *SUMMATION_KNOBS,
    Knob("error-type", "precision in which errors are compared", ("fp32",), in_16_bits(_NARROW_ERROR), _four_over_six),
    Knob(
        "selection",
        "choice between the candidates",
        ("ties-6", "ties-4"),
        {
            "always-6": Defect("selection", "the map-to-4 candidate is never chosen"),
            "always-4": Defect("selection", "the map-to-6 candidate is never chosen"),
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
