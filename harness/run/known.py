"""Known differences: causes that are expected of a backend, each with a witness that shows it still happens."""

import codecs
import re
import tomllib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version

from ...backends.errors import UsageError, choose, fold
from ...backends.machine.hardware import EMULATED_BLACKWELL
from ...backends.registry import backend_names
from ...backends.spec.recipes import Recipe, matches
from ...cases.case import Case
from ...cases.variations import VARIATIONS
from ...reports.model import BackendInfo, Cause, Result
from ..subjects.loading import kind_of
from ..trials.session import Job

SHIPPED = Path(__file__).with_name("shipped")
"""A folder with one file for each library."""
LOCAL = Path("samebits-known.toml")
"""Read from the current folder, if it is there."""

_WITNESS_SEEDS = 12
_REQUIRED = ("backend", "cause", "reason", "witness")
_KEYS = (*_REQUIRED, "versions", "torch", "hardware", "recipe")


@dataclass(frozen=True)
class Witness:
    recipe: Recipe
    case: Case
    variation: str | None
    against: str | None
    """The other backend, for a dialect. Without one, the backend is judged alone."""


@dataclass(frozen=True)
class KnownDifference:
    origin: str
    backend: str
    cause: str
    reason: str
    witness: Witness
    versions: SpecifierSet
    torch: SpecifierSet
    hardware: tuple[str, ...]
    recipes: tuple[str, ...]

    def applies_to(self, info: BackendInfo, torch_version: str) -> bool:
        """A recording, or a backend in another environment, goes by the name before its `@`."""
        places = {fold(info.hardware), "cpu" if info.hardware == "cpu" else "cuda"}
        return (
            self.backend in (info.name, info.name.partition("@")[0])
            and _within(info.version, self.versions)
            and ("@" in info.name or _within(torch_version, self.torch))
            and (not self.hardware or bool(places.intersection(self.hardware)))
        )

    def covers(self, cause: Cause, recipe: Recipe) -> bool:
        in_scope = not self.recipes or any(matches(pattern, recipe) for pattern in self.recipes)
        return fold(cause.id) == fold(self.cause) and in_scope and (self.witness.against is None) == bool(cause.backend)

    def complaint(self, spec: str, run: Callable[[Job], list[Result]]) -> str | None:
        """Runs the witness, and complains if the cause does not show. Raises NotImplementedError if it is declined.

        Whether a summation order shows can depend on the processor, so the next few seeds get their chance too.
        """
        witness = self.witness
        operation = "dequantize" if witness.case.family == "every-code" else "quantize"
        group = (spec,) if witness.against is None else (witness.against, spec)
        for step in range(_WITNESS_SEEDS):
            case = replace(witness.case, seed=witness.case.seed + step)
            (result,) = run(Job(witness.recipe, case, (group,), operation, witness.variation))
            if result.verdict == "skipped":
                raise NotImplementedError(result.reason)
            if any(self.covers(cause, witness.recipe) for cause in result.causes):
                return None
        return (
            f"A known difference no longer reproduces: {self.backend} shows no {self.cause} for {witness.recipe} on "
            f"{witness.case.id}. Narrow its versions or remove it ({self.origin})."
        )


def mark(result: Result, known: Sequence[KnownDifference], infos: Mapping[str, BackendInfo], torch: str) -> Result:
    """Gives each known cause its reason. A dialect is known if it is listed for either backend of the pair."""

    def marked(cause: Cause) -> Cause:
        suspects = [infos[name] for name in ([cause.backend] if cause.backend else result.backends) if name in infos]
        entries = (entry for entry in known if entry.covers(cause, recipe))
        entry = next((entry for entry in entries if any(entry.applies_to(info, torch) for info in suspects)), None)
        return replace(cause, known=entry.reason) if entry else cause

    if not result.causes:
        return result
    recipe = Recipe.parse(result.recipe)
    return replace(result, causes=tuple(map(marked, result.causes)))


def load(paths: Sequence[Path] = (), shipped: bool = True) -> list[KnownDifference]:
    files = [*[LOCAL] * LOCAL.is_file(), *paths]
    own = [entry for path in {path.resolve(): path for path in files}.values() for entry in read(path)]
    return own + list(shipped_entries() if shipped else ())


@cache
def shipped_entries() -> tuple[KnownDifference, ...]:
    return tuple(entry for path in sorted(SHIPPED.glob("*.toml")) for entry in read(path))


def read(path: Path) -> list[KnownDifference]:
    place = str(path)
    try:
        data = path.read_bytes()
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
        tables = _table(tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n")), ["difference"]).get(
            "difference", []
        )
        entries = []
        for number, table in enumerate(tables if isinstance(tables, list) else [tables], 1):
            place = f"{path}, entry {number}"
            entries.append(_entry(table, place))
        return entries
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"{path}: not UTF-8 text (byte {error.start}); save it as UTF-8") from error
    except (UsageError, tomllib.TOMLDecodeError, InvalidSpecifier) as error:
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
    return choose(typed, backend_names(), "backend") if kind_of(typed) == "named" and "," not in typed else typed


def _entry(value: Any, origin: str) -> KnownDifference:
    table = _table(value, _KEYS, _REQUIRED)
    shown = _table(table["witness"], ("recipe", "case", "variation", "against"), ("recipe", "case"))
    witness = Witness(
        Recipe.parse(_text(shown, "recipe")),
        Case.parse(_text(shown, "case")),
        choose(_text(shown, "variation"), VARIATIONS, "variation") if "variation" in shown else None,
        _backend(_text(shown, "against")) if "against" in shown else None,
    )
    recipes, hardware = _texts(table, "recipe"), tuple(map(fold, _texts(table, "hardware")))
    if recipes and not [pattern for pattern in recipes if matches(pattern, witness.recipe)]:
        raise UsageError(f"the witness's recipe, {witness.recipe}, is not among the entry's own")
    for place in hardware:
        if not re.fullmatch(r"sm\d+|gfx\w+", place):
            choose(place, ("cpu", "cuda", "sm_90", "sm_100", EMULATED_BLACKWELL), "hardware")
    versions, torch = (_versions(_text(table, key)) for key in ("versions", "torch"))
    backend, cause, reason = _backend(_text(table, "backend")), _text(table, "cause"), _text(table, "reason")
    return KnownDifference(origin, backend, cause, reason, witness, versions, torch, hardware, recipes)


def _versions(text: str) -> SpecifierSet:
    return SpecifierSet(f"=={text}" if text[:1].isdigit() else text, prereleases=True)


def _within(version: str, versions: SpecifierSet) -> bool:
    try:
        return not versions or Version(version).base_version in versions
    except InvalidVersion:
        return False
