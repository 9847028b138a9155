"""Libraries' dialects as tables. Each adapter holds its own; these are for libraries that have none."""

import re
from collections.abc import Callable, Iterable, Mapping

import torch

from ..machine.hardware import BLACKWELL, missing_gpu
from ..spec import Recipe
from ..spec.families import RECIPE_FAMILIES
from ..spec.transforms import TRANSFORMS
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


_FACTS: dict[str, Callable[[Recipe], object]] = {
    "four-over-six": lambda recipe: recipe.four_over_six,
    "fused": lambda recipe: recipe.transform,
    "stochastic": lambda recipe: recipe.stochastic,
    "experts": lambda recipe: recipe.experts,
    "given": lambda recipe: recipe.given,
    "row-scaled": lambda recipe: recipe.get("scale") == "row",
    "groups": lambda recipe: recipe.scheme in ("fp8", "integer") and recipe["block"][0].isdigit(),
    "pow2": lambda recipe: recipe.pow2,
    "not-pow2": lambda recipe: not recipe.pow2,
    # torch's cast saturates from 2.13 on.
    "old-cast": lambda _: torch.tensor(1000.0).to(torch.float8_e4m3fn).float().isnan(),
}


def check_conditions(table: DialectTable, owner: str, switches: Iterable[str] = ()) -> None:
    """A word that no recipe or machine has would disable its entry in silence."""
    known = {*_FACTS, *TRANSFORMS, *switches, "on", "cpu", "cuda", "blackwell", "4-bit", "6-bit", "8-bit"}
    for family in RECIPE_FAMILIES.values():
        known.add(family.scheme.name)
        for key in family.options.keys() & {"block", "rule"}:
            known.update(family.options[key].listed)
    for word in " ".join(table).split():
        if word not in known and not re.fullmatch(r"\d+(x\d+)?", word):
            raise ValueError(f"the dialects of {owner} have the condition {word!r}; choose from {sorted(known)}")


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
    traits = {recipe.scheme, "on", device, f"{recipe.element.bits}-bit"}
    traits |= {recipe.get(key) for key in ("block", "rule", "before")}
    traits |= {word for word, holds in _FACTS.items() if holds(recipe)}
    if device == "cuda" and missing_gpu(BLACKWELL) is None:
        traits.add("blackwell")
    return traits
