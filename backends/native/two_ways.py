"""Row-wise and column-wise output from one call. The keys of the second begin with `columnwise_`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..spec import Recipe, Task
from .shapes import FormError

COLUMNWISE = "columnwise_"
ORIENTATIONS = ("rowwise", "columnwise")


def orientation(recipe: Recipe) -> str:
    """Which of the two outputs a recipe describes."""
    return ORIENTATIONS[recipe.run_axis == 0]


def by_orientation(returned: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Only those that are there."""
    parts: dict[str, dict[str, Any]] = {name: {} for name in ORIENTATIONS}
    for key, value in returned.items():
        if value is not None:
            parts[ORIENTATIONS[str(key).startswith(COLUMNWISE)]][str(key).removeprefix(COLUMNWISE)] = value
    return {name: part for name, part in parts.items() if part.keys() & {"codes", "values"}}


def the_other_way(task: Task, plain: bool) -> Task:
    """The same call as its other output sees it: with the blocks transposed, and if `plain` with no transform."""
    recipe = task.recipe
    rows, _, columns = recipe["block"].partition("x")
    block = f"{columns}x{rows}" if columns else {"row": "column", "column": "row"}.get(rows, rows)
    if recipe.blocking.flat or recipe.by_expert or not recipe.is_one_tensor:
        raise FormError(f"{recipe} has no column-wise form, so a {COLUMNWISE}codes key cannot be judged")
    if recipe.given and not (recipe.two_level or recipe.per_tensor):
        raise FormError("the given scales fit only one of its two outputs")
    if not plain and task.signs is not None and (rows == columns or not columns):
        raise FormError(f"under {recipe} only one output can be transformed; declare the other as plain=")
    transposed = recipe.but(block=block)
    return replace(task, recipe=transposed.without_transform if plain else transposed, intermediate=None)
