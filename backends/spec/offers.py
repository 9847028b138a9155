"""Sets of recipes that a backend implements, written as `fp8:block=1x128|128x128,pow2=false|true`.

An offer is closed: an option that it leaves out is offered at its default only. So a value or an option that is added
to a family is claimed by nobody. `block=*` is for code that really takes any value.
"""

from collections.abc import Mapping, Sequence
from functools import cache

from .families import RECIPE_FAMILIES
from .recipes import Recipe, split_recipe

_ANY = "*"


def is_among(recipe: Recipe, offers: Sequence[str]) -> bool:
    return any(family == recipe.family and _covers(values, recipe) for family, values in map(_parse, offers))


def _covers(values: Mapping[str, frozenset[str]], recipe: Recipe) -> bool:
    are_named = all(_ANY in words or recipe[key] in words for key, words in values.items())
    return are_named and all(recipe.is_default(key) for key, _ in recipe.options if key not in values)


@cache
def _parse(text: str) -> tuple[str, dict[str, frozenset[str]]]:
    family, given = split_recipe(text)
    values = {}
    for key, typed in given.items():
        option = RECIPE_FAMILIES[family].options[key]
        words = typed.split("|")
        values[key] = frozenset(word if word == _ANY else option.read(word, f"{family} {key}") for word in words)
    return family, values
