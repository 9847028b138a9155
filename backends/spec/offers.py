"""Sets of recipes that a backend implements, written as `fp8:block=1x128|128x128,pow2=false|true`.

An offer is closed: an option that it leaves out is offered at its default only. So a value or an option that is added
to a family is claimed by nobody. `block=*` is for code that really takes any value.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from .families import RECIPE_FAMILIES
from .recipes import Recipe, split_recipe

_ANY = "*"


@dataclass(frozen=True)
class _Offer:
    family: str
    values: Mapping[str, frozenset[str]]

    def covers(self, recipe: Recipe) -> bool:
        return recipe.family == self.family and all(self._takes(recipe, key) for key, _ in recipe.options)

    def _takes(self, recipe: Recipe, key: str) -> bool:
        if key not in self.values:
            return recipe.is_default(key)
        return _ANY in self.values[key] or recipe[key] in self.values[key]


def is_among(recipe: Recipe, offers: Sequence[str]) -> bool:
    return any(_parse(text).covers(recipe) for text in offers)


@cache
def _parse(text: str) -> _Offer:
    family, given = split_recipe(text)
    values = {}
    for key, typed in given.items():
        option = RECIPE_FAMILIES[family].options[key]
        words = typed.split("|")
        values[key] = frozenset(word if word == _ANY else option.read(word, f"{family} {key}") for word in words)
    return _Offer(family, values)
