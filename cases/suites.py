"""Suites: which recipes to run, and on which cases."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import product

from ..backends.errors import UsageError, choose, comma_list
from ..backends.spec import Recipe
from ..backends.spec.families import RECIPE_FAMILIES
from ..backends.spec.formats import E8M0, INPUT_DTYPES, Integers
from ..backends.spec.grid import round_up
from . import sweep
from .case import FAMILY_NAMES, NON_FINITE, Case
from .families import CASE_FAMILIES
from .plain import PLAIN
from .shapes import model_shapes, padded_shapes, unusual_shapes, usual_shape
from .variations import VARIATIONS, VIEWS

COMMON_RECIPES = (
    "nvfp4:rule=static6,block=1x16",
    "nvfp4:rule=mse,block=1x16",
    "nvfp4:rule=mae,block=16x16",
    "mxfp4:rule=rceil",
    "mxfp6:rule=even,element=e2m3",
    "mxfp8:rule=floor,element=e5m2",
    "mxfp8:rule=rceil,element=e4m3",
    "fp8:block=1x128,pow2=false,element=e4m3",
    "fp8:block=128x128,pow2=false,element=e4m3",
    "fp8:block=tensor,pow2=true,element=e5m2",
    "fp8-experts:pow2=true",
    "int8",
    "codebook:map=dynamic,block=256,nested=false",
    "codebook:map=nf4,block=64,nested=true",
)
"""One or two recipes of each kind: what runs when every backend is compared and no recipe is named."""

WIDE_RECIPES = tuple(f"{name}:{options}" for name, family in RECIPE_FAMILIES.items() for options in family.selection)
"""What `--recipe all` stands for. Where combinations are many, each value is tried but not each combination."""

_WIDE_ROWS = (1040, 4096, 5003, 16384 + 16, 2**17 + 48)
"""Beyond the tiles that kernels use for a row, and with and without a tail for their vector loads."""

_MOST_IN_EVERY_DTYPE = 2**21 + 2**17
_MOST_DECODED = 2**25


@dataclass(frozen=True)
class Suite:
    cases: Callable[[Recipe, int, bool], list[Case]]
    """From a recipe, a seed, and whether there is a GPU."""
    recipes: tuple[str, ...] = ()
    """The recipes that it is defined for; all if empty."""
    reduced: str = ""
    """How it is cut down without a GPU."""
    decodes: Callable[[Case, Recipe], bool] = lambda case, recipe: False
    """The cases that decoders get too, beside `every-code`."""
    round_trip: tuple[float, float] | None = None
    """An extra check: this share of the elements comes back within this distance."""
    note: Callable[[Recipe], str] | None = None
    """What the report must say about its reach."""
    varied: Callable[[int], Sequence[str]] = lambda seed: ()
    """From the seed, the dtypes in which a backend that is judged alone also gets the call variations."""
    pairs_beside_the_judge: bool = True
    """Whether pairs are compared in a run that also judges each backend alone."""


def family_names(recipe: Recipe) -> list[str]:
    spans_an_axis = not all(recipe.block)
    is_for = {
        "near-ties": recipe.four_over_six,
        "rows": spans_an_axis or bool(recipe.operands) or not recipe.is_one_tensor,
        "ends": spans_an_axis,
        "one-signed": isinstance(recipe.element, Integers),
        "smallest": recipe.rounds_its_input_to_nearest,  # Subnormals leave the others nothing to judge.
        "levels": recipe.stochastic,
        "fractions": False,
        "halves": False,
    }
    stressing = [recipe.transform.stressed_by] if recipe.transform else []
    return ["normal", *stressing, *(name for name in CASE_FAMILIES if is_for.get(name, True))]


def _extras(recipe: Recipe, seed: int) -> list[Case]:
    extras = [Case("every-code", usual_shape(recipe), "fp32", seed)] if recipe.rounds_its_input_to_nearest else []
    if recipe.stochastic:
        extras += [Case("fractions", (2048, 2048), "bf16", seed), Case("halves", (1024, 1024), "bf16", seed)]
    if "weight" in recipe.operands and not recipe.blocking.whole_row:  # The mean takes the whole row in any case.
        extras += [Case("ends", (4, round_up(width, 128)), "bf16", seed) for width in _WIDE_ROWS[:-1]]
    if recipe.by_expert:
        extras.append(Case("normal", (384, 200), "e4m3", seed))
    if recipe.blocking.whole_row or recipe.get("scale") == "row":
        extras += [Case("ends", (4, width), "bf16", seed) for width in _WIDE_ROWS]
    if recipe.blocking.whole_column:
        extras += [Case("ends", (height, 4), "bf16", seed) for height in _WIDE_ROWS]
    if recipe.experts:
        extras += [Case("rows", shape, "bf16", seed) for shape in ((33, 2 * recipe.blocking.rows, 128), (3, 384, 256))]
    return extras


def _models(recipe: Recipe, seed: int, gpu: bool) -> list[Case]:
    """Every shape in bf16, and those of moderate size in the other dtypes too."""
    axes = product(model_shapes(recipe, gpu), INPUT_DTYPES)
    cases = [Case(family, shape, dtype, seed) for (family, shape), dtype in axes]
    most = 2**25 if recipe.transform or not gpu else 2**28  # A transform's input is drawn on the CPU.
    kept = (case for case in cases if case.elements <= (most if case.dtype == "bf16" else _MOST_IN_EVERY_DTYPE))
    return list(dict.fromkeys(kept))


def _has_another_shape(case: Case, recipe: Recipe) -> bool:
    """A decoder does not feel the input's dtype, so one is enough."""
    return case.shape != usual_shape(recipe) and case.dtype == "bf16" and case.elements <= _MOST_DECODED


def _quick(recipe: Recipe, seed: int, gpu: bool) -> list[Case]:
    """Each family once, ordinary data in each dtype, the first five unusual shapes, and the first two of models."""
    dtypes = {"boundaries": "fp32", "scale-ties": "fp32", "near-ties": "fp32", "powers": "fp16"}
    left_out = ("constant", "heavy-tails", "outliers", "inf")
    names = [name for name in family_names(recipe) if name not in left_out]
    return [
        *(Case(name, usual_shape(recipe), dtypes.get(name, "bf16"), seed) for name in names),
        *(Case("normal", usual_shape(recipe), dtype, seed) for dtype in ("fp16", "fp32")),
        *(Case("outliers", shape, "bf16", seed) for shape in unusual_shapes(recipe)[:5]),
        *_extras(recipe, seed),
        *[case for case in _models(recipe, seed, gpu) if case.dtype == "bf16" and case.is_small][:2],
    ]


def _families(recipe: Recipe, seed: int) -> list[Case]:
    # What depends on the tensor's amax is drawn once per tensor, so those families get several tensors.
    repeats: dict[str, int] = dict.fromkeys(("boundaries", "scale-ties"), 4 if recipe.has_amax else 1)
    return [
        Case(name, usual_shape(recipe), dtype, seed + repeat)
        for name, dtype in product(family_names(recipe), INPUT_DTYPES)
        for repeat in range(repeats.get(name, 1))
    ]


def _thorough(recipe: Recipe, seed: int, gpu: bool) -> list[Case]:
    """Each family and each unusual shape in every dtype, and models' shapes. The most telling cases come first."""
    plain = [Case(name, usual_shape(recipe), "bf16", seed) for name in PLAIN if name != "normal"]
    axes = product([*unusual_shapes(recipe), *padded_shapes(recipe)], INPUT_DTYPES)
    shapes = [Case("outliers", shape, dtype, seed) for shape, dtype in axes]
    sizes = {"fractions": (1024, 1024), "halves": (512, 512)} if recipe.stochastic else {}
    noise = [Case(family, shape, dtype, seed) for family, shape in sizes.items() for dtype in ("fp16", "fp32")]
    models = _models(recipe, seed, gpu)
    small = [*_families(recipe, seed), *plain, *(case for case in models if case.is_small), *shapes]
    groups = [*small, *_extras(recipe, seed), *noise], [case for case in models if not case.is_small]
    return [case for group in groups for case in sorted(group, key=lambda case: case.dtype != "bf16")]


def probes(recipe: Recipe, seed: int) -> list[Case]:
    """The finite cases from which a dialect is inferred."""
    left_out = (*NON_FINITE, "normal", "constant", "heavy-tails")
    cases = [case for case in _families(recipe, seed) if case.family not in left_out]
    if recipe.blocking.flat:
        short = (recipe.block[1] * 3 // 2,)
        cases += [Case(name, short, "fp32", seed + n) for name in ("zeros", "boundaries") for n in range(3)]
    return cases


def deep_probes(recipe: Recipe, seed: int) -> list[Case]:
    """`probes`, and larger cases for what shows in one block out of hundreds: summation orders, and underflow."""
    rows, columns = usual_shape(recipe)
    rare = [("near-ties", dtype) for dtype in INPUT_DTYPES if "near-ties" in family_names(recipe)]
    if recipe.scale_format is E8M0:
        rare.append(("tiny", "fp32"))
    return [*probes(recipe, seed), *(Case(name, (16 * rows, columns), dtype, seed) for name, dtype in rare)]


def variation_cases(recipe: Recipe, seed: int) -> list[tuple[Case, str]]:
    """Each call variation, with the cases on which `check` tries it."""
    odd, ragged = unusual_shapes(recipe)[:2]
    tried = (
        ("tiny", usual_shape(recipe), VARIATIONS),
        ("outliers", odd, (*VIEWS, "dirty")),
        ("normal", ragged, ["dirty"]),
        *(("outliers", shape, ["dirty"]) for shape in padded_shapes(recipe)),
    )
    return [
        (Case(family, shape, dtype, seed), variation)
        for (family, shape, variations), dtype in product(tried, INPUT_DTYPES)
        for variation in variations
    ]


def _every_case(case: Case, recipe: Recipe) -> bool:
    return True


def _classic(recipe: Recipe, seed: int, gpu: bool) -> list[Case]:
    return [Case("classic", (1024, 1024), "bf16", seed + step) for step in range(10)]


def _mxfp8_layouts(recipe: Recipe, seed: int, gpu: bool) -> list[Case]:
    widths = [(512, None), (1024, None), (1568, 32), (1568, 64), (1568, 128)]
    axes = ((1, 2, 16, 1024 if gpu else 130), widths, INPUT_DTYPES, ("128x4", "linear"))
    return [
        Case("loud", (rows, columns), dtype, seed, layout=layout, alignment=alignment)
        for rows, (columns, alignment), dtype, layout in product(*axes)
    ]


def _blockwise_8bit(recipe: Recipe, seed: int, gpu: bool) -> list[Case]:
    shapes = product((64, 1024, 4096) if gpu else (64,), (1024, 2048, 4096))
    return [Case("quiet", shape, "fp32", seed) for shape in shapes]


def _fp8_maps(recipe: Recipe, seed: int, gpu: bool) -> list[Case]:
    draws = range(100 if gpu else 1)
    return [Case(family, (1024, 1024), "fp32", seed + draw) for family in ("normal", "uniform") for draw in draws]


_EXPERTS = (
    ((0, 0), 1024, False),
    ((1, 2), 0, True),
    ((1,), 1, False),
    ((0, 1, 0, 2), 127, True),
    ((3, 4, 5), 233, False),
    ((24, 1, 50, 16), 2162, True),
    ((7, 29, 3, 128, 13), 4000, False),
    ((18, 5, 24, 1, 6, 0, 27, 7), 7168, True),
)


def _experts(recipe: Recipe, seed: int, gpu: bool) -> list[Case]:
    return [
        Case("normal", (128 * sum(tokens), width), dtype, seed, tokens)
        for (tokens, width, pow2), dtype in product(_EXPERTS if gpu else _EXPERTS[:5], ("bf16", "e4m3"))
        if pow2 == recipe.pow2
    ]


def _huge(recipe: Recipe, seed: int, gpu: bool) -> list[Case]:
    return [Case("normal", (2**16 + 128, 2**15), "bf16", seed)]


def _exhaustive(dtype: str) -> Suite:
    def cases(recipe: Recipe, seed: int, gpu: bool) -> list[Case]:
        parts = sweep.parts(recipe, dtype) if sweep.is_sweepable(recipe) else []
        return [Case("exhaustive", part.shape, dtype, number) for number, part in enumerate(parts)]

    def note(recipe: Recipe) -> str:
        if sweep.is_sweepable(recipe):
            return sweep.coverage(recipe, dtype)
        return f"Not swept: the blocks of {recipe} are not independent"

    return Suite(cases, note=note)


SUITES = {
    "quick": Suite(_quick, varied=lambda seed: ("bf16", "fp32" if seed % 2 else "fp16")),
    "thorough": Suite(_thorough, decodes=_has_another_shape, varied=lambda seed: tuple(INPUT_DTYPES)),
    "models": Suite(_models, decodes=_has_another_shape, pairs_beside_the_judge=False),
    "classic": Suite(_classic, ("nvfp4",)),
    "mxfp8-layouts": Suite(
        _mxfp8_layouts,
        ("mxfp8:rule=rceil,element=e4m3",),
        "130 rows for 1024",
        decodes=_every_case,
        round_trip=(0.999, 8),
    ),
    "blockwise-8bit": Suite(
        _blockwise_8bit,
        tuple(f"codebook:map={name},block=2048,nested=false" for name in ("dynamic", "dynamic-unsigned")),
        "64 rows only",
        decodes=_every_case,
    ),
    "fp8-maps": Suite(
        _fp8_maps,
        tuple(
            f"codebook:map={name},block=4096,nested=false"
            for name in RECIPE_FAMILIES["codebook"].options["map"].values
            if name == "dynamic" or name.startswith("fp8")
        ),
        "1 draw for 100",
    ),
    "experts": Suite(_experts, ("fp8-experts",), "the five smallest of eight shapes"),
    "huge": Suite(_huge),
    "exhaustive-bf16": _exhaustive("bf16"),
    "exhaustive-fp16": _exhaustive("fp16"),
}


def select(cases: list[Case], typed: Sequence[str], recipe: Recipe, seed: int) -> list[Case]:
    """What `--cases` asks for: whole ids, and of `cases` those in the named families."""
    if not typed:
        return cases
    words = comma_list(typed)
    if not words:
        raise UsageError("--cases needs family names or case ids, as in ties,tiny or ties/128x256/bf16/0")
    chosen: list[Case] = []
    for word in words:
        if "/" in word:
            chosen.append(Case.parse(word))
        else:
            default = Case(choose(word, FAMILY_NAMES, "case family"), usual_shape(recipe), "", seed)
            in_suite = [case for case in cases if case.family == default.family]
            chosen += in_suite or [replace(default, dtype=dtype) for dtype in INPUT_DTYPES]
    return list(dict.fromkeys(chosen))
