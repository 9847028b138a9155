"""From what the user asked for to a list of jobs."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path

from ...backends.errors import UsageError, choose, fold
from ...backends.spec.recipes import Recipe, expand
from ...cases.case import Case, Source
from ...cases.files import find_tensors
from ...cases.suites import COMMON_RECIPES, SUITES, WIDE_RECIPES, Suite, select, variation_cases
from ..stored.output_file import FileInput
from ..stored.recording import Recording
from ..subjects.loading import kind_of, load_backend
from ..trials.session import Description, Job


@dataclass(frozen=True)
class Request:
    """The options that choose recipes and inputs."""

    recipes: Sequence[str] = ()
    suites: Sequence[str] = ()
    cases: Sequence[str] = ()
    seed: int = 0
    inputs: Sequence[Path] = ()
    tensors: Sequence[str] = ()


@dataclass(frozen=True)
class Item:
    """One input for one recipe, before it is known who can take it."""

    recipe: Recipe
    source: Source
    suite: Suite | None = None
    variation: str | None = None


@dataclass
class Plan:
    items: list[Item] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def recipes(self) -> list[Recipe]:
        return list(dict.fromkeys(item.recipe for item in self.items))

    @property
    def digest(self) -> str:
        text = "\n".join(f"{item.recipe} {item.source.id} {item.variation}" for item in self.items)
        return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]

    def shard(self, index: int, count: int) -> list[Item]:
        """Whole recipes where there are enough, since kernels are compiled and dialects learnt per recipe."""
        place = {recipe: number for number, recipe in enumerate(self.recipes)}
        by_recipe = len(place) >= 2 * count
        return [item for n, item in enumerate(self.items) if (place[item.recipe] if by_recipe else n) % count == index]


def parse_shard(text: str | None) -> tuple[int, int]:
    """`I/N`, counted from 1, as an index from 0 and a count."""
    found = re.fullmatch(r"(\d+)/(\d+)", "1/1" if text is None else text.strip(), re.ASCII)
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise UsageError(f"--shard takes I/N with I from 1 to N, as in 2/4, not {text!r}")
    return int(found[1]) - 1, int(found[2])


def named_recipes(texts: Sequence[str], defaults: bool = False) -> list[Recipe]:
    """With `defaults`, an option left out takes its default; otherwise it stands for all its values."""
    texts = [each for text in texts for each in (WIDE_RECIPES if fold(text) == "all" else [text])]
    return list(dict.fromkeys(r for text in texts for r in ([Recipe.parse(text)] if defaults else expand(text))))


def make_plan(request: Request, specs: Sequence[str], gpu: bool, default_suite: str, variations: bool) -> Plan:
    kinds = [kind_of(spec) for spec in specs]
    own_kernel = "function" in kinds or "file" in kinds
    named = named_recipes(request.recipes, defaults=own_kernel)
    suites = [choose(name, SUITES, "suite") for typed in request.suites for name in typed.split(",")]
    if own_kernel and not named and not all(SUITES[name].recipes for name in suites or ["quick"]):
        raise UsageError("say what the function or file computes, as in --recipe nvfp4")
    if request.tensors and not request.inputs:
        raise UsageError("--tensors filters the tensors of --input, and there is no --input")
    if request.inputs and (suites or request.cases):
        raise UsageError("--input takes the place of --suite and --cases, so give one or the other")
    usual = named or named_recipes(COMMON_RECIPES if default_suite == "quick" else WIDE_RECIPES)

    if "file" in kinds:
        source = FileInput(Path(specs[kinds.index("file")].partition(",")[0]).expanduser())
        return Plan([Item(recipe, source) for recipe in named])
    if request.inputs:
        tensors = find_tensors(request.inputs, request.tensors)
        return Plan([Item(recipe, tensor) for tensor in tensors for recipe in usual])
    if "recording" in kinds and not suites:
        return _recorded(load_backend(specs[kinds.index("recording")]), named, request.cases)

    plan = Plan()
    for name in suites or [default_suite]:
        suite = SUITES[name]
        recipes = named_recipes(suite.recipes, defaults=own_kernel and not named) if suite.recipes else usual
        recipes = [recipe for recipe in named if recipe in recipes] if named else recipes
        if not recipes and len(suites) == 1:
            raise UsageError(f"the {name} suite is for {' and '.join(suite.recipes)}, and --recipe names none of that")
        if suite.reduced and not gpu:
            plan.notes.append(f"The {name} suite is reduced without a GPU: {suite.reduced}")
        if suite.note and not request.cases:
            plan.notes += dict.fromkeys(map(suite.note, recipes))
        for recipe in recipes:
            cases = select(suite.cases(recipe, request.seed, gpu), request.cases, recipe, request.seed)
            plan.items += [Item(recipe, case, suite) for case in cases]
            if variations and name in ("quick", "thorough"):
                plan.items += [Item(recipe, case, suite, how) for case, how in _varied(recipe, cases, request)]
    if not plan.items:
        raise UsageError("; ".join(plan.notes) or "these suites have no case for these recipes")
    return plan


def _varied(recipe: Recipe, cases: Sequence[Case], request: Request) -> list[tuple[Case, str]]:
    if not request.cases:
        return variation_cases(recipe, request.seed)
    seeds = dict.fromkeys(case.seed for case in cases)
    return [(case, how) for seed in seeds for case, how in variation_cases(recipe, seed) if case in cases]


def _recorded(recording: object, named: Sequence[Recipe], typed: Sequence[str]) -> Plan:
    assert isinstance(recording, Recording)
    words = {fold(word) for item in typed for word in item.split(",")}
    return Plan(
        [
            Item(recipe, case)
            for recipe, case in recording.cases
            if (not named or recipe in named) and (not words or words & {fold(case.id), fold(case.id.split("/")[0])})
        ]
    )


def jobs_for(item: Item, backends: Sequence[Description], pairs: bool, alone: bool) -> Iterator[Job]:
    recipe, source, suite = item.recipe, item.source, item.suite
    able = [backend for backend in backends if backend.info.reason is None and recipe in backend.offers]
    decoders = [backend.info.spec for backend in able if recipe in backend.decodes]

    def job(specs: Sequence[str], operation: str) -> Iterator[Job]:
        groups = [(spec,) for spec in specs] * alone + list(combinations(specs, 2)) * (pairs and not item.variation)
        if groups:
            yield Job(recipe, source, tuple(groups), operation, item.variation)

    decoders_only = isinstance(source, Case) and source.family == "every-code"
    if not decoders_only:
        yield from job([backend.info.spec for backend in able], "quantize")
    if decoders_only or (suite and suite.decode):
        yield from job(decoders, "dequantize")
    if suite and suite.round_trip and decoders and (alone or len(able) > 1):
        yield Job(recipe, source, tuple((spec,) for spec in decoders), "round-trip", tolerance=suite.round_trip)
