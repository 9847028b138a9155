"""Libraries' dialects as tables. Each adapter holds its own; these are for libraries that have none."""

from collections.abc import Iterable, Mapping

import torch

from ..machine.hardware import BLACKWELL, missing_gpu
from ..spec.recipes import Recipe
from .knobs import Dialect

DialectTable = Mapping[str, Dialect]
"""By scheme. A key such as "nvfp4 on cuda" or "codebook 4-bit" adds to the plain scheme's entry where it applies."""

# From reading their source.
WITHOUT_ADAPTERS: dict[str, DialectTable] = {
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


def dialect_from(table: DialectTable, recipe: Recipe, device: str, switches: Iterable[str] = ()) -> Dialect:
    """A library's dialect for a recipe. Plain torch code divides differently on `cpu` and `cuda`."""
    if not table:
        return {}
    traits = _traits(recipe, device).union(switches)
    dialect: dict[str, str] = {}
    for condition, knobs in table.items():
        if traits.issuperset(condition.split()):
            dialect |= knobs
    return dialect


def _traits(recipe: Recipe, device: str) -> set[str | None]:
    """The words that a table's key may hold, if it is to apply."""
    traits = {recipe.scheme, "on", device, f"{recipe.element.bits}-bit", recipe["block"], recipe.get("rule")}
    if recipe.four_over_six:
        traits.add("four-over-six")
    if recipe.pow2:
        traits.add("pow2")
    if torch.tensor(1000.0).to(torch.float8_e4m3fn).float().isnan():  # torch's cast saturates from 2.13 on
        traits.add("old-cast")
    if device == "cuda" and missing_gpu(BLACKWELL) is None:
        traits.add("blackwell")
    return traits
