"""The libraries' dialects, defects included. `reference,dialect=NAME` takes one up and leaves the defects out."""

from collections.abc import Iterable

import torch

from ..machine.hardware import BLACKWELL, missing_gpu
from ..spec.recipes import Recipe
from .dialects import Dialect

_FOUROVERSIX = {
    "tensor-guard": "nonzero",
    "negative-zero": "dropped-if-exact",
    "reconstruction": "((q*s)*A)/N",
    "non-finite": "arithmetic",
}
_FOUROVERSIX_MX = {"scale-floor": "2^-126-if-b>0", "negative-zero": "dropped-if-exact"}
_TRANSFORMER_ENGINE = {
    "scale-order": "b*(G*(1/Q))",
    "zero-scale-codes": "saturated",
    "reconstruction": "((q*s)*A)/N",
    "summation": "sequential",
    "row-summation": "halves",
    "non-finite": "arithmetic",
}
_TORCHAO_FP8 = {"epsilon": "1e-12", "epsilon-type": "fp64", "exponent-method": "log2"}

# By library, then by scheme. A key such as "nvfp4 on cuda" or "codebook 4-bit" adds to the plain scheme's entry.
LIBRARIES: dict[str, dict[str, Dialect]] = {
    "fouroversix_torch": {
        "nvfp4": _FOUROVERSIX | {"summation": "torch", "row-summation": "flat", "nan-code": "11", "overflow": "carry"},
        "nvfp4 on cuda": {"nan-code": "3"},
        "nvfp4 old-cast": {"scale-overflow": "carry"},
        "mx": _FOUROVERSIX_MX | {"exponent-method": "bits(b/Q)", "byte-0-multiplier": "inf", "nan-code": "11"},
        "mx 4-bit": {"overflow": "carry"},
        "mx on cuda": {"exponent-method": "bits(b*(1/Q))", "nan-code": "3"},
    },
    "fouroversix_triton": {
        "nvfp4": _FOUROVERSIX
        | {"summation": "runs-of-16-bytes", "fused": "second", "row-summation": "warps", "nan-code": "15"},
        "mx": _FOUROVERSIX_MX | {"exponent-method": "bits(b*(1/Q))", "code-scale": "rcp~(byte)", "nan-code": "15"},
        "4-bit on blackwell": {"negative-zero": "kept", "nan-code": "largest"},
    },
    "fouroversix_cuda": {
        "nvfp4": {
            "block-amax": "skips-nan",
            "tensor-guard": "capped-multiplier",
            "zero-scale-codes": "saturated",
            "reconstruction": "((q*s)*A)/N",
            "summation": "sequential",
            "fused": "first",
            "row-summation": "halves",
            "non-finite": "arithmetic",
        },
    },
    "transformer_engine": {
        "nvfp4": _TRANSFORMER_ENGINE,
        "nvfp4 four-over-six": {"scale-order": "(b/Q)*G"},
        "mx": {
            "exponent-method": "bits(b*(1/Q))",
            "block-amax": "skips-nan",
            "negative-zero": "dropped-from-fp16-input",
        },
        "fp8": {"block-amax": "skips-nan"},
        "fp8 tensor": {"largest-multiplier": "fp32-max"},
    },
    "transformer_engine_ref": {
        "nvfp4": _TRANSFORMER_ENGINE | {"negative-zero": "dropped-if-exact", "nan-code": "0"},
        "nvfp4 four-over-six": {"scale-order": "(b/Q)*G"},
    },
    "flashinfer": {
        "nvfp4": {
            "input": "flush-subnormals",
            "block-amax": "skips-nan",
            "subnormal-steps": "flushed",
            "scale-order": "G*(b*(1/Q))",
            "element-order": "x*rcp~(s*rcp~(G))",
            "zero-scale-codes": "signed-zero",
        },
        "nvfp4 four-over-six": {
            "zero-scale-codes": "unguarded-if-b>0",
            "reconstruction": "(q*s)*rcp~(G)",
            "summation": "sequential",
        },
        "nvfp4 exact-math": {
            "scale-order": "b*(G*(1/Q))",
            "element-order": "x*(1/(s*(1/G)))",
            "zero-scale-codes": "saturated",
        },
        "nvfp4 four-over-six exact-math": {
            "scale-order": "(b/Q)*G",
            "zero-scale-codes": "saturated-if-b>0",
            "reconstruction": "(q*s)*(1/G)",
        },
        "mx": {"exponent-method": "bits(b*(1/Q))", "byte-0-multiplier": "0", "block-amax": "skips-nan"},
        "fp8": {"scale-order": "b/Q", "element-order": "x/s", "epsilon": "1e-10", "block-amax": "skips-nan"},
        "fp8 pow2": {"scale-floor": "1e-10"},
    },
    "flashinfer_host": {"mx": {"exponent-method": "bits(b*(1/Q))", "byte-0-multiplier": "1"}},
    "torchao": {
        "nvfp4": {
            "tensor-guard": "none",
            "scale-order": "(b/Q)/D",
            "element-order": "x*((1/D)/s)",
            "scale-floor": "2^-6",
            "non-finite": "arithmetic",
            "nan-code": "12",
        },
        "nvfp4 on cuda": {"tensor-scale": "N*(1/A)", "scale-order": "(b*(1/Q))/D", "nan-code": "4"},
        "mx": {"byte-0-multiplier": "2^126"},
        "mx rceil": {"exponent-method": "log2(b/Q)", "byte-0-multiplier": "1"},
        "mx rceil on cuda": {"exponent-method": "log2(b*(1/Q))"},
        "fp8": _TORCHAO_FP8,
        "fp8 128x1": {"epsilon-type": "input", "zero-scale": "unguarded"},
    },
    "torchao_triton": {"fp8": {"epsilon": "1e-12"}},
    "bitsandbytes": {
        "codebook": {
            "input": "flush-subnormals",
            "block-amax": "skips-nan",
            "epsilon": "0",
            "element-order": "x*rcp~(b)",
            "search": "ties-even-index",
            "nan-code": "0",
            "mean": "torch",
        },
        "codebook 4-bit": {"search": "thresholds"},
    },
    "bitsandbytes_cpu": {
        "codebook 8-bit": {"epsilon": "0", "search": "grid", "nan-code": "0", "mean": "torch"},
        "codebook 4-bit": {"short-block": "x/b-floored", "mean": "torch"},
    },
    # Libraries without an adapter here, from reading their source.
    "vllm": {
        "nvfp4": {
            "scale-order": "G*(b*(1/Q))",
            "element-order": "x*rcp~(s*rcp~(G))",
            "zero-scale-codes": "signed-zero",
        },
        "mx": {"byte-0-multiplier": "0"},
        "fp8": {"scale-order": "b/Q", "element-order": "x/s", "epsilon": "1e-10"},
        "fp8 pow2": {"scale-floor": "1e-10", "exponent-method": "log2"},
    },
    "modelopt": {
        "nvfp4": {
            "scale-order": "b/(Q*D)",
            "element-order": "x/(s*D)",
            "scale-floor": "2^-9",
            "zero-scale": "1-if-b=0",
            "negative-zero": "dropped-if-exact",
        },
        "mx rceil": {"exponent-method": "log2(b/Q)"},
    },
    "compressed_tensors": {
        "nvfp4": {"tensor-scale": "N*(1/A)", "element-order": "x/(s/G)", "zero-scale": "0.125"},
        "mx": {"even-threshold": "1.75"},
    },
    "deepgemm": {
        "fp8": {"scale-order": "b/Q", "element-order": "x*(1/s)", "epsilon": "1e-4"},
        "mx": {"exponent-method": "bits(b/Q)", "epsilon": "1e-4", "negative-zero": "dropped"},
    },
}


def library_dialect(name: str, recipe: Recipe, device: str, switches: Iterable[str] = ()) -> Dialect:
    """The named library's dialect for a recipe. Plain torch code divides differently on `cpu` and `cuda`."""
    traits = {*switches, recipe.scheme, "on", device, f"{recipe.element.bits}-bit", recipe["block"], recipe.get("rule")}
    traits |= {"four-over-six" * recipe.four_over_six, "pow2" * recipe.pow2}
    if torch.tensor(1000.0).to(torch.float8_e4m3fn).float().isnan():  # torch's cast saturates from 2.13 on
        traits.add("old-cast")
    if device == "cuda" and missing_gpu(BLACKWELL) is None:
        traits.add("blackwell")
    dialect: dict[str, str] = {}
    for condition, knobs in LIBRARIES.get(name, {}).items():
        if traits.issuperset(condition.split()):
            dialect |= knobs
    return dialect
