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
from ...backends.gemm.product import Product, fits_pattern, parse_any
from ...backends.gemm.registry import canonical_gemm
from ...backends.machine.hardware import AVX512_ALONE, EMULATED_BLACKWELL, OTHER_CPU
from ...cases.case import Case
from ...cases.gemm.case import GemmCase
from ...cases.variations import VARIATIONS
from ..subjects.naming import canonical
from .known import KnownDifference, Witness

SHIPPED = Path(__file__).with_name("shipped")
"""A folder with one file for each library."""
LOCAL = Path("samebits-known.toml")
"""Read from the current folder, if it is there."""

_REQUIRED = ("backend", "cause", "reason", "witness")
_KEYS = (*_REQUIRED, "versions", "torch", "hardware", "recipe", "shows")


def load(paths: Sequence[Path] = (), shipped: bool = True, of_gemms: bool = False) -> list[KnownDifference]:
    """Those of quantizers, or else those of GEMMs. A library's name may stand for either."""
    files = [LOCAL, *paths] if LOCAL.is_file() else paths
    own = [entry for path in {path.resolve(): path for path in files}.values() for entry in read(path)]
    return [entry for entry in (*own, *(shipped_entries() if shipped else ())) if entry.is_of_a_gemm == of_gemms]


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


def _backend(typed: str, is_a_gemm: bool) -> str:
    return typed if "," in typed else (canonical_gemm if is_a_gemm else canonical)(typed)


def _entry(value: Any, origin: str) -> KnownDifference:
    table = _table(value, _KEYS, _REQUIRED)
    shown = _table(table["witness"], ("recipe", "case", "variation", "against"), ("recipe", "case"))
    recipe = parse_any(_text(shown, "recipe"))
    is_of_a_gemm = isinstance(recipe, Product)
    witness = Witness(
        recipe,
        (GemmCase if is_of_a_gemm else Case).parse(_text(shown, "case")),
        choose(_text(shown, "variation"), VARIATIONS, "variation") if "variation" in shown else None,
        _backend(_text(shown, "against"), is_of_a_gemm) if "against" in shown else None,
    )
    recipes = _texts(table, "recipe")
    hardware = tuple(map(fold, _texts(table, "hardware")))
    if recipes and not [pattern for pattern in recipes if fits_pattern(pattern, witness.recipe)]:
        raise UsageError(f"the witness's recipe, {witness.recipe}, is not among the entry's own")
    for place in hardware:
        if not re.fullmatch(r"sm\d+|gfx\w+", place):
            choose(place, ("cpu", AVX512_ALONE, OTHER_CPU, "cuda", "sm_90", "sm_100", EMULATED_BLACKWELL), "hardware")
    versions, torch = (_versions(_text(table, key)) for key in ("versions", "torch"))
    backend = _backend(_text(table, "backend"), is_of_a_gemm)
    cause, reason = _text(table, "cause"), _text(table, "reason")
    shows = _texts(table, "shows")
    return KnownDifference(origin, backend, cause, reason, witness, versions, torch, hardware, recipes, shows)


def _versions(text: str) -> SpecifierSet:
    return SpecifierSet(f"=={text}" if text[:1].isdigit() else text, prereleases=True)
