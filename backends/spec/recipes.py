"""Recipes say what to compute, as `FAMILY[:key=value,...]`. They are data: nothing here computes."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import product
from typing import Literal

from ..errors import UsageError, choose, parse_options
from .codebooks import CODEBOOKS
from .formats import E4M3, E8M0, MINIFLOATS, Format, Minifloat

Scheme = Literal["nvfp4", "mx", "fp8", "codebook"]
"""How scales are computed. Families that share a scheme share their reference and their judge."""

FOUR_OVER_SIX = ("mse", "mae", "absmax")
_MX_RULES = ("floor", "rceil", "ceil", "even")
_FLAG = ("false", "true")


@dataclass(frozen=True)
class Family:
    scheme: Scheme
    options: Mapping[str, tuple[str, ...]]
    """Each option's values, default first."""
    fixed: Mapping[str, str]


FAMILIES = {
    "nvfp4": Family(
        "nvfp4",
        {"rule": ("static6", "static4", *FOUR_OVER_SIX), "block": ("1x16", "16x16"), "bound": ("448", "256")},
        {"element": "e2m1"},
    ),
    "mxfp4": Family("mx", {"rule": _MX_RULES}, {"element": "e2m1", "block": "1x32"}),
    "mxfp6": Family("mx", {"rule": _MX_RULES, "element": ("e2m3", "e3m2")}, {"block": "1x32"}),
    "mxfp8": Family("mx", {"rule": _MX_RULES, "element": ("e4m3", "e5m2")}, {"block": "1x32"}),
    "fp8": Family(
        "fp8", {"block": ("1x128", "128x128", "128x1", "tensor"), "pow2": _FLAG, "element": ("e4m3", "e5m2")}, {}
    ),
    "fp8-experts": Family("fp8", {"pow2": _FLAG}, {"element": "e4m3", "block": "128x1"}),
    "codebook": Family(
        "codebook", {"map": tuple(CODEBOOKS), "block": tuple(str(2**n) for n in range(5, 13)), "nested": _FLAG}, {}
    ),
}


@dataclass(frozen=True)
class Recipe:
    """A family with a value for every option. `recipe["rule"]` reads one; `str(recipe)` parses back to it."""

    family: str
    options: tuple[tuple[str, str], ...]

    @staticmethod
    def parse(text: str) -> "Recipe":
        """The recipe that `text` names, with defaults for the options left out."""
        return _complete(*_read(text))

    @cached_property
    def _settings(self) -> dict[str, str]:
        return {**FAMILIES[self.family].fixed, **dict(self.options)}

    def __getitem__(self, key: str) -> str:
        return self._settings[key]

    def get(self, key: str) -> str | None:
        return self._settings.get(key)

    @cached_property
    def _shown(self) -> dict[str, str]:
        usual = {"bound": _default(self.family, "bound", self._settings)} if self.family == "nvfp4" else {}
        return {key: value for key, value in self.options if usual.get(key) != value}

    def __str__(self) -> str:
        return self._text

    def __reduce__(self) -> tuple[object, ...]:
        """A worker keeps one object per recipe, so that its cached properties serve every job."""
        return _shared, (self.family, self.options)

    @cached_property
    def _text(self) -> str:
        return f"{self.family}:" + ",".join(f"{key}={value}" for key, value in self._shown.items())

    @property
    def slug(self) -> str:
        """The recipe in characters that suit a file name and `pytest -k`."""
        words = (key if value == "true" else value for key, value in self._shown.items() if value != "false")
        return "-".join((self.family, *words))

    @cached_property
    def scheme(self) -> Scheme:
        return FAMILIES[self.family].scheme

    @cached_property
    def element(self) -> Format:
        return CODEBOOKS[self["map"]] if self.scheme == "codebook" else self.minifloat

    @property
    def minifloat(self) -> Minifloat:
        """The element format, for every scheme but codebooks."""
        return MINIFLOATS[self["element"]]

    @cached_property
    def scale_format(self) -> Format | None:
        """None where scales are float32."""
        return {"nvfp4": E4M3, "mx": E8M0}.get(self.scheme)

    @cached_property
    def block(self) -> tuple[int, int]:
        """Rows and columns. A per-tensor recipe is handled as runs of 128 that share one scale."""
        rows, _, columns = ("1x128" if self.per_tensor else self["block"]).rpartition("x")
        return int(rows or 1), int(columns)

    @cached_property
    def per_tensor(self) -> bool:
        return self["block"] == "tensor"

    @cached_property
    def has_amax(self) -> bool:
        """Whether the tensor's amax feeds a tensor-level scale."""
        return self.scheme == "nvfp4" or self.per_tensor

    @cached_property
    def four_over_six(self) -> bool:
        return self.get("rule") in FOUR_OVER_SIX

    @property
    def pow2(self) -> bool:
        return self.get("pow2") == "true"

    @cached_property
    def nested(self) -> bool:
        return self.get("nested") == "true"

    @property
    def target(self) -> float:
        """The element value that a block's amax is scaled towards."""
        return 4.0 if self.get("rule") == "static4" else self.element.largest

    @property
    def numerator(self) -> float:
        """NVFP4's tensor scale is `amax / numerator`."""
        return self.target * int(self["bound"])

    @property
    def statistics(self) -> "Recipe":
        """The recipe by which a nested codebook quantizes its own scales."""
        return Recipe.parse(f"codebook:map=dynamic,block={256 if self.element.bits == 4 else self['block']}")

    def but(self, **changes: str) -> "Recipe":
        """This recipe with other values for some options."""
        return _complete(self.family, self._shown | changes)

    def siblings(self) -> list["Recipe"]:
        """The recipes that differ in one option and give output of the same shape and width."""
        others = (
            self.but(**{key: value})
            for key, values in FAMILIES[self.family].options.items()
            if key not in ("block", "nested")
            for value in values
            if value != self[key]
        )
        return [other for other in others if other.element.bits == self.element.bits]


@cache
def _shared(family: str, options: tuple[tuple[str, str], ...]) -> Recipe:
    return Recipe(family, options)


def expand(text: str) -> list[Recipe]:
    """Every recipe that `text` stands for: an option left out takes all its values. `bound` follows the rule."""
    family, given = _read(text)
    free = {key: values for key, values in FAMILIES[family].options.items() if key not in (*given, "bound")}
    return [_complete(family, given | dict(zip(free, values, strict=True))) for values in product(*free.values())]


def matches(text: str, recipe: Recipe) -> bool:
    """Whether the recipe has the family, and every option, that `text` names."""
    family, given = _read(text)
    return family == recipe.family and all(recipe[key] == value for key, value in given.items())


def all_recipes() -> list[Recipe]:
    return [recipe for family in FAMILIES for recipe in expand(family)]


def _read(text: str) -> tuple[str, dict[str, str]]:
    typed, _, rest = text.partition(":")
    family = choose(typed, FAMILIES, "recipe family")
    options = FAMILIES[family].options
    given = parse_options(rest, options, family)
    for key, value in given.items():
        if (family, key) != ("codebook", "block"):
            given[key] = choose(value, options[key], f"{family} {key}")
        elif value.isascii() and value.isdigit() and 1 <= int(value) <= 65536:
            given[key] = str(int(value))
        else:
            raise UsageError(f"codebook block must be a whole number from 1 to 65536, not {value!r}")
    return family, given


def _default(family: str, key: str, chosen: Mapping[str, str]) -> str:
    if key == "bound":
        return "256" if chosen["rule"] in FOUR_OVER_SIX else "448"
    if (family, key) == ("codebook", "block"):
        return "64" if CODEBOOKS[chosen["map"]].bits == 4 else "4096"
    return FAMILIES[family].options[key][0]


def _complete(family: str, given: Mapping[str, str]) -> Recipe:
    chosen: dict[str, str] = {}
    for key in FAMILIES[family].options:
        chosen[key] = given.get(key) or _default(family, key, chosen)
    return _shared(family, tuple(chosen.items()))
