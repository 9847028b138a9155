"""Recipes say what to compute, as `FAMILY[:key=value,...]`. They are data: nothing here computes."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import product

from ..errors import UsageError, choose, parse_options
from . import fields
from .codebooks import CODEBOOKS
from .families import FOUR_OVER_SIX, RECIPE_FAMILIES, STORED_FAMILIES, Family, conflict_in
from .fields import Field
from .formats import E8M0, INTEGERS, MINIFLOATS, Format, Minifloat
from .transforms import TRANSFORMS, Transform


@dataclass(frozen=True)
class Blocking:
    """The shape of the blocks that share a scale."""

    rows: int
    columns: int
    flat: bool = False
    """Whether blocks run over the flattened tensor."""
    one_scale: bool = False
    """Whether all blocks share one scale. They are then runs of 128, on which the bits of seeded cases depend."""
    whole_row: bool = False
    """Whether a block is as wide as the tensor. `columns` is then only a typical width, and `Grid` has the real one."""
    whole_column: bool = False

    @property
    def size(self) -> int:
        return self.rows * self.columns


@dataclass(frozen=True)
class Recipe:
    """A family with a value for every option. `recipe["rule"]` reads one; `str(recipe)` parses back to it."""

    family: str
    options: tuple[tuple[str, str], ...]

    @staticmethod
    def parse(text: str) -> "Recipe":
        """The recipe that `text` names, with defaults for the options left out."""
        return _checked(_complete(*_read(text)))

    @staticmethod
    def integers(bits: int, rule: str, block: str) -> "Recipe":
        """For any width from 2 to 8 bits."""
        return _complete(f"int{bits}", _read(f"int8:rule={rule},block={block}")[1])

    def __getitem__(self, key: str) -> str:
        return self._settings[key]

    def get(self, key: str) -> str | None:
        return self._settings.get(key)

    def __str__(self) -> str:
        return self._text

    def __reduce__(self) -> tuple[object, ...]:
        """A worker keeps one object per recipe, so that its cached properties serve every job."""
        return _shared, (self.family, self.options)

    @property
    def slug(self) -> str:
        """The recipe in characters that suit a file name and `pytest -k`."""
        words = (key if value == "true" else value for key, value in self._shown.items() if value != "false")
        return "-".join((self.family, *words))

    def is_default(self, key: str) -> bool:
        return self[key] == self._row.options[key].default_after(self._settings)

    @cached_property
    def scheme(self) -> str:
        """How scales are computed: `nvfp4`, `mx`, `fp8`, `integer` or `codebook`."""
        return self._row.scheme.name

    @cached_property
    def element(self) -> Format:
        if "map" in self._settings:
            return CODEBOOKS[self["map"]]
        return INTEGERS.get(self["element"]) or self.minifloat

    @property
    def minifloat(self) -> Minifloat:
        """The element format, for every scheme but codebooks and integers."""
        return MINIFLOATS[self["element"]]

    @cached_property
    def scale_format(self) -> Format | None:
        """None where scales are float32."""
        return self._row.scheme.scale_format

    @cached_property
    def blocking(self) -> Blocking:
        if self["block"] == "tensor":
            return Blocking(1, 128, one_scale=True)
        if self["block"] == "row":
            return Blocking(1, 128, whole_row=True)
        if self["block"] == "column":
            return Blocking(128, 1, whole_column=True)
        rows, _, columns = self["block"].rpartition("x")
        return Blocking(int(rows or 1), int(columns), flat=self._row.scheme.flat)

    @cached_property
    def block(self) -> tuple[int, int]:
        """Rows and columns. 0 stands for the whole axis."""
        blocking = self.blocking
        return 0 if blocking.whole_column else blocking.rows, 0 if blocking.whole_row else blocking.columns

    @cached_property
    def per_tensor(self) -> bool:
        return self.blocking.one_scale

    @cached_property
    def two_level(self) -> bool:
        """Whether a scale for the whole tensor, usually `amax / numerator`, multiplies the blocks' scales."""
        return self._row.scheme.two_level

    @cached_property
    def has_amax(self) -> bool:
        """Whether the tensor's amax feeds a tensor-level scale."""
        return (self.two_level or self.per_tensor) and self["scale"] in ("dynamic", "row")

    @cached_property
    def given(self) -> bool:
        """Whether the caller brings the scales: NVFP4's second level, or else each block's."""
        return self.get("scale") == "given"

    @property
    def has_given_block_scales(self) -> bool:
        return self.given and not self.two_level

    @cached_property
    def has_zero_points(self) -> bool:
        return self.get("rule") == "minmax"

    @cached_property
    def experts(self) -> str | None:
        """How rows belong to experts: `masked` or `offsets`."""
        return None if self.get("experts") == "none" else self.get("experts")

    @cached_property
    def is_one_tensor(self) -> bool:
        """Whether a block means the same in every row. Not so where rows or experts are tensors of their own."""
        return not self.experts and self.get("scale") != "row"

    @cached_property
    def operands(self) -> tuple[str, ...]:
        """The names of what it takes beside `x`."""
        names = {"masked": ["counts"], "offsets": ["offsets"], None: []}[self.experts]
        if self.given:
            names += ["tensor_scale", "global_scale"] if self.two_level else ["scales"]
        if self.given and self.has_zero_points:
            names.append("zero_points")
        if self.transform:
            names += self.transform.operands
        return (*names, "seed") if self.stochastic else tuple(names)

    @cached_property
    def transform(self) -> Transform | None:
        """What is computed before quantizing."""
        return TRANSFORMS.get(self.get("before") or "")

    @cached_property
    def stochastic(self) -> bool:
        return self.get("rounding") == "stochastic"

    @property
    def rounds_its_input_to_nearest(self) -> bool:
        """Whether there is no transform and no noise, so that the input alone decides each code."""
        return not (self.transform or self.stochastic)

    @property
    def halves(self) -> int:
        """How many of the input's columns give one of the output's."""
        return self.transform.halves if self.transform else 1

    @property
    def takes_any_matrix(self) -> bool:
        """Whether blocks can be put into a matrix of another shape, with nothing else changed."""
        return not (self.given or self.experts or self.transform)

    @property
    def run_axis(self) -> int:
        """The axis of the matrix along which a block's elements follow each other."""
        return 0 if self.blocking.columns == 1 else 1

    @cached_property
    def by_expert(self) -> bool:
        return self._row.by_expert

    @cached_property
    def four_over_six(self) -> bool:
        return self.two_level and self["rule"] in FOUR_OVER_SIX

    @property
    def pow2(self) -> bool:
        """Whether float32 scales are rounded to powers of two."""
        return self.get("pow2") == "true"

    @property
    def scales_are_powers_of_two(self) -> bool:
        return self.pow2 or self.scale_format is E8M0

    @cached_property
    def nested(self) -> bool:
        return self.get("nested") == "true"

    @cached_property
    def target(self) -> float:
        """The element value that a block's amax is scaled towards or, with zero points, that its range is."""
        largest = self.element.largest
        if not self.two_level and "bound" in self._settings:
            return float(self["bound"])
        by_rule = {"static4": 4.0, "centered": largest + 0.5, "minmax": 2 * largest + 1}
        return by_rule.get(self.get("rule") or "", largest)

    @property
    def bound(self) -> int:
        """The scale that the block with the tensor's amax gets, where there are two levels."""
        return int(self["bound"])

    @property
    def numerator(self) -> float:
        """The tensor-level scale is `amax / numerator`."""
        return self.target * self.bound if self.two_level else self.target

    @cached_property
    def fields(self) -> tuple[Field, ...]:
        """What its output consists of, in the order in which two outputs are compared."""
        if self.nested:
            return (*fields.NESTED_FIELDS, fields.CODES)
        found = [fields.AMAX] if self.has_amax and not self.has_zero_points else []
        if self.two_level:
            found += fields.SECOND_LEVEL
        found.append(fields.BYTE_SCALES if self.scale_format else fields.FLOAT_SCALES)
        if self.has_zero_points:
            found.append(fields.ZERO_POINTS)
        return (*found, fields.INTEGER_CODES if self.element.name in INTEGERS else fields.CODES)

    @property
    def statistics(self) -> "Recipe":
        """The recipe by which a nested codebook quantizes its own scales."""
        block = 256 if self.element.bits == 4 else self["block"]
        return Recipe.parse(f"codebook:map=dynamic,block={block}")

    @property
    def without_nesting(self) -> "Recipe":
        return self.but(nested="false") if self.nested else self

    @property
    def without_transform(self) -> "Recipe":
        return self.but(before="none") if self.transform else self

    def but(self, **changes: str) -> "Recipe":
        """This recipe with other values for some options."""
        return _complete(self.family, self._shown | changes)

    def siblings(self) -> list["Recipe"]:
        """The recipes that differ in one option, take no other operands, and give output of the same form."""
        others = (
            self.but(**{key: value})
            for key, option in self._row.options.items()
            if not option.reshapes
            for value in option.listed
            if value != self[key]
        )
        return [
            other
            for other in others
            if (other.element.bits, other.has_zero_points) == (self.element.bits, self.has_zero_points)
            and set(other.operands) <= set(self.operands)
            and not conflict_in(other._settings)
        ]

    @property
    def _row(self) -> Family:
        return STORED_FAMILIES[self.family]

    @cached_property
    def _settings(self) -> dict[str, str]:
        return {**self._row.fixed, **dict(self.options)}

    @cached_property
    def _shown(self) -> dict[str, str]:
        options = self._row.options
        return {key: value for key, value in self.options if not (options[key].quiet and self.is_default(key))}

    @cached_property
    def _text(self) -> str:
        options = ",".join(f"{key}={value}" for key, value in self._shown.items())
        return f"{self.family}:{options}" if options else self.family


def expand(text: str) -> list[Recipe]:
    """Every recipe that `text` stands for: an option left out takes all its values, unless it is quiet."""
    family, given = _read(text)
    options = RECIPE_FAMILIES[family].options
    free = {key: option.values for key, option in options.items() if key not in given and not option.quiet}
    recipes = [_complete(family, given | dict(zip(free, values, strict=True))) for values in product(*free.values())]
    return [recipe for recipe in recipes if not conflict_in(recipe._settings)] or [_checked(recipes[0])]


def matches(text: str, recipe: Recipe) -> bool:
    """Whether the recipe has the family, and every option, that `text` names."""
    family, given = _read(text)
    return family == recipe.family and all(recipe[key] == value for key, value in given.items())


def split_recipe(text: str) -> tuple[str, dict[str, str]]:
    """The family, and the options that are named, with their values as typed."""
    typed, _, rest = text.partition(":")
    family = choose(typed, RECIPE_FAMILIES, "recipe family")
    return family, parse_options(rest, RECIPE_FAMILIES[family].options, family)


def _read(text: str) -> tuple[str, dict[str, str]]:
    family, given = split_recipe(text)
    options = RECIPE_FAMILIES[family].options
    return family, {key: options[key].read(typed, f"{family} {key}") for key, typed in given.items()}


def _complete(family: str, given: Mapping[str, str]) -> Recipe:
    chosen: dict[str, str] = {}
    for key, option in STORED_FAMILIES[family].options.items():
        chosen[key] = given.get(key) or option.default_after(chosen)
    return _shared(family, tuple(chosen.items()))


def _checked(recipe: Recipe) -> Recipe:
    if conflict := conflict_in(recipe._settings):
        raise UsageError(f"{recipe}: {conflict}")
    return recipe


@cache
def _shared(family: str, options: tuple[tuple[str, str], ...]) -> Recipe:
    return Recipe(family, options)
