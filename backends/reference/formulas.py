"""Formulas as a reader wants them.

A knob's value is often a short formula, such as `(b/Q)*G`, since it has to fit on a command line. Each operation in it
rounds to float32, in the order of its brackets. A report never shows the letters: it shows the names below.
"""

import re
from collections.abc import Iterable

from ..spec import Recipe

LETTERS = {
    "x": ("x", "an element"),
    "q": ("code", "the value that the element's code stands for"),
    "b": ("{b}", "the block's amax. With zero points, the width of its range"),
    "A": ("tensor_amax", "the tensor's amax"),
    "Q": ("{Q}", "the value that amax is scaled to, such as 6 or 448"),
    "N": ("{N}", "in NVFP4, that value times the largest block scale: usually 2688"),
    "s": ("scale", "the block's stored scale"),
    "t": ("unrounded_scale", "that scale before it is rounded"),
    "e": ("({e})", "the multiplier that encodes"),
    "G": ("global_scale", "NVFP4's second level as it encodes"),
    "D": ("tensor_scale", "NVFP4's second level as it decodes"),
    "m": ("minimum", "the least value of the block's range"),
    "L": ("lowest_code", "the lowest code"),
    "T": ("to_input_dtype", "rounding to the input's dtype"),
    "rcp~": ("fast_reciprocal", "the GPU's approximate reciprocal"),
}
"""For each letter, its name in a sentence and what it stands for. Names in braces depend on the recipe."""

_DEFINITIONS = {
    "global_scale": "{N} / tensor_amax",
    "tensor_scale": "tensor_amax / {N}",
    "fast_reciprocal": "the GPU's rcp.approx",
}


def spelt_out(formula: str) -> str:
    named = re.sub(r"rcp~|[A-Za-z]+", lambda word: LETTERS[word[0]][0] if word[0] in LETTERS else word[0], formula)
    return re.sub(r"[*/+-]", r" \g<0> ", named)


def as_formulas(template: str, formulas: Iterable[str]) -> dict[str, str]:
    """For each formula, the template with that formula spelt out in place of `{}`."""
    return {formula: template.replace("{}", spelt_out(formula)) for formula in formulas}


def filled_in(text: str, recipe: Recipe | None = None) -> str:
    """With the recipe's numbers. Without a recipe, with names for them."""
    if recipe is None:
        return text.format(b="amax", Q="qmax", N="2688", e="qmax / amax")
    size = "range" if recipe.has_zero_points else "amax"
    multiplier = "1 / scale" if recipe.given or recipe.pow2 else f"{recipe.target:g} / {size}"
    return text.format(b=size, Q=f"{recipe.target:g}", N=f"{recipe.numerator:g}", e=multiplier)


def with_definitions(text: str, recipe: Recipe) -> str:
    """With the meaning of each name in it that does not explain itself."""
    meanings = [f"{name} is {filled_in(meaning, recipe)}" for name, meaning in _DEFINITIONS.items() if name in text]
    return f"{text}, where {' and '.join(meanings)}" if meanings else text
