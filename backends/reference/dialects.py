"""Dialects as data: every choice that the reference can be told to make differently.

In formulas, A is the tensor's amax, b the block's, Q the value that b is scaled towards, N = Q * bound, G = N/A,
D = A/N, s the stored scale, e = Q/b and x an element. Each operation rounds to float32, in bracket order. rcp~ is the
GPU's approximate reciprocal.

A knob's `values` are choices that correct kernels make. Its `defects` are common mistakes, kept so that a report can
show a cause by reproducing it.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache

from ..spec.recipes import Recipe

Dialect = Mapping[str, str]
"""Values by knob name. A knob left out has its default."""


@dataclass(frozen=True)
class Defect:
    cause: str
    """A stable id, which known differences refer to."""
    text: str


@dataclass(frozen=True)
class Knob:
    name: str
    about: str
    applies: Callable[[Recipe], bool]
    values: tuple[str, ...]
    """Default first."""
    defects: Mapping[str, Defect] = field(default_factory=dict)

    @property
    def choices(self) -> tuple[str, ...]:
        return (*self.values, *self.defects)


def _in(*schemes: str) -> Callable[[Recipe], bool]:
    return lambda recipe: recipe.scheme in schemes


def _narrowed(cause: str, text: str) -> dict[str, Defect]:
    return {dtype: Defect(cause, text.format(dtype)) for dtype in ("bf16", "fp16")}


def _four_over_six(recipe: Recipe) -> bool:
    return recipe.four_over_six


def _summed(recipe: Recipe) -> bool:
    return recipe.get("rule") in ("mse", "mae")


_ANY = _in("nvfp4", "mx", "fp8", "codebook")
_MINIFLOAT = _in("nvfp4", "mx", "fp8")
_EPSILONS = ("1e-38", "1e-30", "1e-20", "1e-12", "1e-10", "1e-8", "1e-6", "1e-5", "1e-4")
_LARGE_EPSILONS = {
    value: Defect("large-epsilon", f"the block's amax is floored at {value}, which crushes ordinary small blocks")
    for value in ("1e-3", "1e-2")
}
_UNGUARDED = Defect("zero-block", "a block of zeros is divided by its zero scale")
_UNDERFLOW = Defect("scale-underflow", "the scale of a tiny block underflows, and its reciprocal is infinite")
_UNROUNDED = Defect("unrounded-scale", "codes are made with the scale before rounding, not with the stored one")
_BYTE_AS_VALUE = Defect("scale-byte-as-value", "elements are divided by the exponent byte, not by the scale it encodes")

# fmt: off
KNOBS = (
    Knob("input", "what is done to the input first", _ANY, ("exact", "flush-subnormals"),
         _narrowed("narrowed-input", "the input is rounded to {} before it is quantized")),
    Knob("block-amax", "which elements set a block's amax", _ANY, ("all", "skips-nan"), {
        "signed": Defect("signed-amax", "the block's amax is the largest value, not the largest magnitude"),
        "skips-first": Defect("partial-amax", "the block's amax misses its first element"),
        "skips-last": Defect("partial-amax", "the block's amax misses its last element"),
        "first-half": Defect("partial-amax", "the block's amax covers only its first half"),
    }),
    Knob("epsilon", "floor under a block's amax", _MINIFLOAT, ("0", *_EPSILONS), _LARGE_EPSILONS),
    Knob("epsilon-type", "precision of that floor", _in("fp8"), ("fp32", "fp64", "input")),

    Knob("tensor-scale", "operation order of the tensor's scale", _in("nvfp4"), ("N/A", "N*(1/A)"),
         _narrowed("narrowed-scale", "the tensor's scale is rounded to {}")),
    Knob("tensor-guard", "guard on the tensor's scale", _in("nvfp4"), ("finite", "nonzero", "capped-multiplier"), {
        "none": Defect("zero-tensor", "the tensor's scale is not guarded against an amax of 0"),
    }),
    Knob("subnormal-steps", "subnormal b/Q, D, 1/G and s*(1/G)", _in("nvfp4"), ("kept", "flushed")),
    Knob("scale-order", "operation order of the scale", _in("nvfp4"), (
        "(b/Q)*G", "b*(G*(1/Q))", "G*(b*(1/Q))", "(b/Q)/D", "(b*(1/Q))/D", "b/(Q*D)", "(b*G)/Q", "b*(G/Q)",
        "(b/A)*(N/Q)",
    )),
    Knob("four-scale", "scale of the map-to-4 candidate", _four_over_six, ("1.5*t", "Q=4")),
    Knob("scale-floor", "smallest scale", _in("nvfp4"), ("0", "2^-9", "2^-6")),
    Knob("scale-type", "precision of the scale before it is rounded", _in("nvfp4"), ("fp32",),
         _narrowed("narrowed-scale", "the scale is rounded to {} before it is rounded to E4M3")),
    Knob("scale-rounding", "rounding of the scale", _in("nvfp4"), ("ties-even", "ties-away", "ties-toward-zero"), {
        "truncate": Defect("scale-rounding", "the scale is truncated to E4M3, not rounded to nearest"),
        "up": Defect("scale-rounding", "the scale is rounded up to E4M3, not to nearest"),
        "flush-subnormals": Defect("subnormal-scale", "subnormal scales are flushed to zero"),
    }),
    Knob("scale-overflow", "scales beyond 448", _in("nvfp4"), ("saturate",), {
        "carry": Defect("scale-overflow", "a scale beyond 448 becomes NaN instead of saturating"),
    }),
    Knob("zero-scale", "what replaces a zero scale", _in("nvfp4"), ("0", "1-if-b=0", "1", "0.125"), {
        "G": Defect("zero-block", "a zero block's stand-in scale is multiplied by G and overflows E4M3"),
    }),
    Knob("code-scale", "the scale that codes are made with", _in("nvfp4"), ("stored",), {
        "unrounded": _UNROUNDED,
        "subnormal-as-normal": Defect("subnormal-scale", "subnormal scales are decoded as if they were normal"),
    }),
    Knob("element-order", "operation order of the elements", _in("nvfp4"), (
        "x*(1/(s*(1/G)))", "x*((1/D)/s)", "x/(s*D)", "x/(s/G)", "x*(G/s)", "(x*G)/s", "x*(1/(s*D))", "x/(s*(1/G))",
        "x*(1/(s/G))", "(x/D)/s", "x*rcp~(s*rcp~(G))",
    )),
    Knob("zero-scale-codes", "codes under a zero scale", _in("nvfp4"),
         ("zero", "signed-zero", "saturated", "unscaled", "unguarded", "saturated-if-b>0", "unguarded-if-b>0")),

    Knob("scale-order", "operation order of the scale", _in("fp8"), ("1/(Q/b)", "b/Q", "b*(1/Q)", "1/(Q*(1/b))")),
    Knob("exponent-method", "how the scale's exponent is found", lambda r: r.get("rule") == "rceil",
         ("bits", "bits(b/Q)", "bits(b*(1/Q))", "log2(b/Q)", "log2(b*(1/Q))")),
    Knob("exponent-method", "how the scale's exponent is found", lambda r: r.pow2 or r.get("rule") in ("floor", "ceil"),
         ("bits", "log2")),
    Knob("even-threshold", "mantissa from which amax rounds up", lambda r: r.get("rule") == "even",
         ("element", "1.75")),
    Knob("exponent-rule", "rounding of the scale's exponent", lambda r: r.scheme == "mx" or r.pow2, ("recipe",), {
        "floor(b/Q)": Defect("exponent-rule", "the exponent of amax/Q is rounded down, so block maxima clip"),
        "nearest(b/Q)": Defect("exponent-rule", "the exponent of amax/Q is rounded to nearest, so block maxima clip"),
        "floor(b/Q)+1": Defect("exponent-rule", "the exponent is raised even where amax/Q is a power of two"),
        "one-more": Defect("exponent-rule", "the scale is twice what the rule gives"),
        "one-less": Defect("exponent-rule", "the scale is half what the rule gives"),
    }),
    Knob("scale-floor", "smallest scale", _in("mx"), ("0", "2^-126", "2^-126-if-b>0")),
    Knob("scale-floor", "smallest scale", _in("fp8"), ("0", "2^-126", "1e-12", "1e-10", "1e-8", "2^-23")),
    Knob("scale-type", "precision of the scale", lambda r: r.scheme in ("fp8", "codebook") and not r.pow2, ("fp32",),
         _narrowed("narrowed-scale", "the scale is rounded to {}")),
    Knob("zero-scale", "scale of a zero block", _in("mx"), ("rule", "1")),
    Knob("zero-scale", "scale of a zero block", _in("fp8"), ("1", "0"), {"unguarded": _UNGUARDED}),
    Knob("largest-multiplier", "what replaces an e that overflows", _in("fp8"), ("input-max", "fp32-max"), {
        "inf": _UNDERFLOW,
    }),
    Knob("byte-0-multiplier", "multiplier at scale byte 0", _in("mx"), ("2^127", "1", "0"), {
        "2^126": Defect("byte-0-scale", "blocks with scale byte 0 are divided by 2^-126, not by the stored 2^-127"),
        "inf-if-b>0": _UNDERFLOW,
        "inf": Defect("zero-block", "scale byte 0 is read as 0.0, and zero or tiny blocks are divided by it"),
    }),
    Knob("code-scale", "the scale that codes are made with", lambda r: r.scheme == "mx" or r.pow2, ("stored",), {
        "unrounded": _UNROUNDED,
        "byte": _BYTE_AS_VALUE,
        "rcp~(byte)": _BYTE_AS_VALUE,
    }),
    Knob("element-order", "operation order of the elements", _in("fp8"), ("x*e", "x/s", "x*(1/s)")),

    Knob("epsilon", "floor under a block's amax when dividing", _in("codebook"),
         (_EPSILONS[0], "0", *_EPSILONS[1:]), _LARGE_EPSILONS),
    Knob("stored-amax", "whether the stored scale is floored too", _in("codebook"), ("exact", "floored", "1-if-b=0")),
    Knob("element-order", "operation order of the elements", _in("codebook"), ("x*(1/b)", "x/b", "x*rcp~(b)")),
    Knob("short-block", "a short last block", _in("codebook"), ("same", "x/b-floored")),
    Knob("search", "how the nearest entry is found", _in("codebook"),
         ("ties-down", "ties-up", "ties-even-index", "distance", "thresholds"), {
        "grid": Defect("grid-search", "values snap to a 65,536-point grid first, so the code is not the nearest"),
        "below": Defect("truncation", "the entry below the value is taken, not the nearest"),
        "above": Defect("truncation", "the entry above the value is taken, not the nearest"),
    }),
    Knob("mean", "summation of the nested offset", lambda r: r.nested, ("fp64", "torch")),

    Knob("multiplier-type", "precision of the multiplier", lambda r: r.scheme != "mx" and not r.pow2, ("fp32",),
         _narrowed("narrowed-multiplier", "the multiplier that scales the elements is rounded to {}")),
    Knob("scaled-type", "precision of the scaled element", _ANY, ("fp32",),
         _narrowed("double-rounding", "the scaled value is rounded to {} before it is rounded to a code")),
    Knob("rounding", "rounding of elements", _MINIFLOAT, ("ties-even",), {
        "ties-away": Defect("tie-rule", "exact ties round away from zero, not to even"),
        "ties-toward-zero": Defect("tie-rule", "exact ties round toward zero, not to even"),
        "ties-up": Defect("tie-rule", "exact ties round toward +Inf, not to even"),
        "ties-down": Defect("tie-rule", "exact ties round toward -Inf, not to even"),
        "truncate": Defect("truncation", "elements are truncated toward zero, not rounded to nearest"),
        "flush-subnormals": Defect("subnormal-elements", "elements in the format's subnormal range become zero"),
    }),
    Knob("overflow", "values beyond the largest code", _MINIFLOAT, ("saturate",), {
        "carry": Defect("no-saturation", "values beyond the largest code turn into -0, NaN or Inf, and must saturate"),
        "wrap": Defect("no-saturation", "values beyond the largest code wrap around to small ones, and must saturate"),
    }),
    Knob("negative-zero", "sign of a zero code", _MINIFLOAT,
         ("kept", "dropped-if-exact", "dropped", "dropped-from-fp16-input")),

    Knob("reconstruction", "how a candidate's error is measured", _four_over_six,
         ("(q*s)*(1/G)", "((q*s)*A)/N", "(q*s)*D", "(q*s)/G", "q*(s*D)", "x*G", "(q*s)*rcp~(G)")),
    Knob("summation", "order in which errors are summed", _summed,
         ("pairs", "sequential", "halves", "runs-of-8", "runs-of-4", "runs-of-16-bytes", "torch")),
    Knob("fused", "whether squares are added by fused multiply-add", lambda r: r.get("rule") == "mse",
         ("no", "first", "second")),
    Knob("row-summation", "order in which a tile's rows are summed", lambda r: _summed(r) and r.block[0] > 1,
         ("pairs", "halves", "sequential", "warps", "flat")),
    Knob("error-type", "precision in which errors are compared", _four_over_six, ("fp32",),
         _narrowed("narrowed-error", "the candidates' errors are compared in {}, so near-ties go the wrong way")),
    Knob("selection", "choice between the candidates", _four_over_six, ("ties-6", "ties-4"), {
        "always-6": Defect("selection", "the map-to-4 candidate is never chosen"),
        "always-4": Defect("selection", "the map-to-6 candidate is never chosen"),
        "worse": Defect("selection", "the candidate with the larger error is chosen"),
    }),

    Knob("non-finite", "blocks that share a scale with NaN or Inf", _ANY, ("nan", "arithmetic")),
    Knob("nan-code", "code of a NaN quotient", lambda r: r.element.bits < 8 or r.scheme == "codebook",
         ("largest", *map(str, range(16)), "127", "255")),
)
# fmt: on


@cache
def knobs_for(recipe: Recipe) -> dict[str, Knob]:
    """The knobs that bear on a recipe, in the order in which a quantizer meets them."""
    return {knob.name: knob for knob in KNOBS if knob.applies(recipe)}


def settle(recipe: Recipe, dialect: Dialect) -> dict[str, str]:
    """A value for every knob of the recipe. Values meant for other recipes are passed over."""
    return {
        name: dialect[name] if dialect.get(name) in knob.choices else knob.values[0]
        for name, knob in knobs_for(recipe).items()
    }


def departures(recipe: Recipe, dialect: Dialect) -> dict[str, str]:
    """The knobs that are not at their default."""
    knobs = knobs_for(recipe)
    return {name: value for name, value in settle(recipe, dialect).items() if value != knobs[name].values[0]}


def without_defects(recipe: Recipe, dialect: Dialect) -> dict[str, str]:
    knobs = knobs_for(recipe)
    return {name: value for name, value in departures(recipe, dialect).items() if value not in knobs[name].defects}
