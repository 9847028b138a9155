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
    if recipe.transform:
        traits |= {"fused", recipe["before"]}
    if recipe.stochastic:
        traits.add("stochastic")
    if recipe.experts:
        traits.add("experts")
    if recipe.given:
        traits.add("given")
    if recipe.get("scale") == "row":
        traits.add("row-scaled")
    if recipe.scheme in ("fp8", "integer") and recipe["block"][0].isdigit():
        traits.add("groups")
    traits.add("pow2" if recipe.pow2 else "not-pow2")
    if torch.tensor(1000.0).to(torch.float8_e4m3fn).float().isnan():  # torch's cast saturates from 2.13 on
        traits.add("old-cast")
    if device == "cuda" and missing_gpu(BLACKWELL) is None:
        traits.add("blackwell")
    return traits
