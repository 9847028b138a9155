"""Reads known differences from TOML files: the user's, and those that ship."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from ...backends.documents import read_toml
from ...backends.errors import UsageError, choose, fold
from ...backends.machine.hardware import AVX512_ALONE, EMULATED_BLACKWELL, OTHER_CPU
from ...backends.spec import Recipe
from ...backends.spec.recipes import matches
from ...cases.case import Case
from ...cases.variations import VARIATIONS
from ..subjects.naming import canonical
from .known import KnownDifference, Witness

SHIPPED = Path(__file__).with_name("shipped")
"""A folder with one file for each library."""
LOCAL = Path("samebits-known.toml")
"""Read from the current folder, if it is there."""

_REQUIRED = ("backend", "cause", "reason", "witness")
_KEYS = (*_REQUIRED, "versions", "torch", "hardware", "recipe", "shows")


def load(paths: Sequence[Path] = (), shipped: bool = True) -> list[KnownDifference]:
    files = [LOCAL, *paths] if LOCAL.is_file() else paths
    own = [entry for path in {path.resolve(): path for path in files}.values() for entry in read(path)]
    return own + list(shipped_entries() if shipped else ())


@cache
def shipped_entries() -> tuple[KnownDifference, ...]:
    return tuple(replace(entry, is_shipped=True) for path in sorted(SHIPPED.glob("*.toml")) for entry in read(path))


def read(path: Path) -> list[KnownDifference]:
    document = read_toml(path)
    place = str(path)
    try:
        tables = _table(document, ["difference"]).get("difference", [])
        entries = []
        for number, table in enumerate(tables if isinstance(tables, list) else [tables], 1):
            place = f"{path}, entry {number}"
            entries.append(_entry(table, place))
        return entries
    except (UsageError, InvalidSpecifier) as error:
        raise UsageError(f"{place}: {error}") from error


def _table(value: Any, keys: Sequence[str], required: Sequence[str] = ()) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise UsageError(f"expected a table with the keys {', '.join(keys)}, not {value!r}")
    table: dict[str, Any] = {}
    for typed, item in value.items():
        key = choose(typed, keys, "key")
        if key in table and key != "difference":
            raise UsageError(f"the key {key} is given twice")
        table[key] = table[key] + item if key in table else item
    if missing := [key for key in required if not table.get(key)]:
        raise UsageError(f"the key {missing[0]} is missing")
    return table


def _texts(table: Mapping[str, Any], key: str) -> tuple[str, ...]:
    value = table.get(key, [])
    values = value if isinstance(value, list) else [value]
    if not all(isinstance(item, str) for item in values):
        raise UsageError(f"{key} must be text in quotes, not {value!r}")
    return tuple(item.strip() for item in values)


def _text(table: Mapping[str, Any], key: str) -> str:
    if len(values := _texts(table, key)) > 1:
        raise UsageError(f"{key} takes one value, not a list")
    return "".join(values)


def _backend(typed: str) -> str:
    return typed if "," in typed else canonical(typed)


def _entry(value: Any, origin: str) -> KnownDifference:
    table = _table(value, _KEYS, _REQUIRED)
    shown = _table(table["witness"], ("recipe", "case", "variation", "against"), ("recipe", "case"))
    witness = Witness(
        Recipe.parse(_text(shown, "recipe")),
        Case.parse(_text(shown, "case")),
        choose(_text(shown, "variation"), VARIATIONS, "variation") if "variation" in shown else None,
        _backend(_text(shown, "against")) if "against" in shown else None,
    )
    recipes = _texts(table, "recipe")
    hardware = tuple(map(fold, _texts(table, "hardware")))
    if recipes and not [pattern for pattern in recipes if matches(pattern, witness.recipe)]:
        raise UsageError(f"the witness's recipe, {witness.recipe}, is not among the entry's own")
    for place in hardware:
        if not re.fullmatch(r"sm\d+|gfx\w+", place):
            choose(place, ("cpu", AVX512_ALONE, OTHER_CPU, "cuda", "sm_90", "sm_100", EMULATED_BLACKWELL), "hardware")
    versions, torch = (_versions(_text(table, key)) for key in ("versions", "torch"))
    backend = _backend(_text(table, "backend"))
    cause, reason = _text(table, "cause"), _text(table, "reason")
    shows = _texts(table, "shows")
    return KnownDifference(origin, backend, cause, reason, witness, versions, torch, hardware, recipes, shows)


def _versions(text: str) -> SpecifierSet:
    return SpecifierSet(f"=={text}" if text[:1].isdigit() else text, prereleases=True)
