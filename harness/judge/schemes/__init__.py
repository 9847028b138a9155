"""The judge's rules for each way of computing scales."""

from ....backends.spec import Recipe
from .base import Rules
from .codebook import CodebookRules
from .fp8 import Fp8Rules
from .integer import IntegerRules
from .mx import MxRules
from .nvfp4 import Nvfp4Rules

_RULES: dict[str, Rules] = {
    "nvfp4": Nvfp4Rules(),
    "mx": MxRules(),
    "fp8": Fp8Rules(),
    "integer": IntegerRules(),
    "codebook": CodebookRules(),
}


def rules_for(recipe: Recipe) -> Rules:
    """A scheme that has no rules is a KeyError. It is never judged as another."""
    return _RULES[recipe.scheme]
