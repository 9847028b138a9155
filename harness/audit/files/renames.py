"""The names that transformers 5 gives to linear layers as it loads them. `make library-facts` writes the table."""

import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from .names import without_numbers

TABLE = Path(__file__).with_name("renames.json")
"""For each model type, the first words of a name in the files with those in the model, and the prefix of its heads."""


def loaded_name(module: str, model_type: str) -> str:
    entry = _table().get(model_type)
    if not entry:
        return module
    prefix = f"{entry['prefix']}."
    without_a_head = renamed(prefix + module, entry["names"]).removeprefix(prefix) if entry["prefix"] else module
    return name if (name := renamed(module, entry["names"])) != module else without_a_head


def renamed(module: str, names: Mapping[str, str]) -> str:
    """By the longest start that has an entry. A star stands for a number."""
    words = module.split(".")
    for length in range(len(words), 0, -1):
        start = ".".join(words[:length])
        by_last_number = without_numbers(".".join([*words[: length - 1], ""])) + words[length - 1]
        if new := names.get(by_last_number) or names.get(without_numbers(start)):
            numbers = [word for word in words[:length] if word.isdigit()]
            return ".".join([new.replace("*", "{}").format(*numbers), *words[length:]])
    return module


@cache
def _table() -> dict[str, Any]:
    return json.loads(TABLE.read_bytes())
