"""From what the user asked for to a list of inputs. `steps.py` then says who does what with each."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Generic

from ...backends.errors import UsageError, choose, comma_list, fold
from ...backends.spec import Recipe
from ...backends.spec.recipes import expand
from ...cases.case import Case
from ...cases.files import find_tensors
from ...cases.source import RecipeT, Source
from ...cases.suites import COMMON_RECIPES, SUITES, WIDE_RECIPES, Suite, select, variation_cases
from ...reports.words import some
from ..stored.recording import Recording
from ..subjects.naming import BackendSpec
from ..subjects.output_file import FileInput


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
class Item(Generic[RecipeT]):
    """One input for one recipe, before it is known who can take it."""

    recipe: RecipeT
    source: Source[RecipeT, Any]
    suite: Suite | None = None
    variation: str | None = None
    paced: bool = False
    """Whether it may be cut, or left out, to save time. What a user has named is not."""

    @property
    def decodes(self) -> bool:
        """Whether decoders get it too, as the reference quantizes it."""
        if self.suite is None or not isinstance(self.source, Case) or self.source.for_decoders or self.variation:
            return False
        return isinstance(self.recipe, Recipe) and self.suite.decodes(self.source, self.recipe)


@dataclass
class Plan(Generic[RecipeT]):
    items: list[Item[RecipeT]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    seed: int = 0
    wanted: dict[str, list[str]] = field(default_factory=dict)
    """The recipes that each `--recipe` stands for."""
    untried: str = ""
    """For a user's kernel: the options that were left at their defaults."""

    @property
    def recipes(self) -> list[RecipeT]:
        return list(dict.fromkeys(item.recipe for item in self.items))

    @property
    def digest(self) -> str:
        text = "\n".join(f"{item.recipe} {item.source.id} {item.variation}" for item in self.items)
        return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]

    def shard(self, index: int, count: int) -> list[Item[RecipeT]]:
        """Whole recipes where there are enough, since kernels are compiled and dialects learnt per recipe."""
        recipes = self.recipes
        if len(recipes) < 2 * count:
            return self.items[index::count]
        own = set(recipes[index::count])
        return [item for item in self.items if item.recipe in own]


def parse_shard(text: str | None) -> tuple[int, int]:
    """`I/N`, counted from 1, as an index from 0 and a count."""
    found = re.fullmatch(r"(\d{1,5})/(\d{1,5})", "1/1" if text is None else text.strip(), re.ASCII)
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise UsageError(f"--shard takes I/N with I from 1 to N and N below 100,000, as in 2/4, not {text!r}")
    return int(found[1]) - 1, int(found[2])


def named_recipes(texts: Sequence[str], defaults: bool = False) -> list[Recipe]:
    """With `defaults`, an option left out takes its default; otherwise it stands for all its values."""
    recipes = []
    for typed in texts:
        for text in WIDE_RECIPES if fold(typed) == "all" else [typed]:
            recipes += [Recipe.parse(text)] if defaults else expand(text)
    return list(dict.fromkeys(recipes))


def make_plan(request: Request, typed: Sequence[str], gpu: bool, default_suite: str, variations: bool) -> Plan:
    """`typed` names the backends, since a file or a recording brings its own inputs."""
    specs = [BackendSpec.parse(text) for text in typed]
    users_kernel = any(spec.is_users_kernel for spec in specs)
    plan = _inputs(request, specs, users_kernel, gpu, default_suite, variations)
    plan.seed = request.seed
    for text in request.recipes:
        if fold(text) != "all":
            plan.wanted[text] = list(map(str, named_recipes([text], defaults=users_kernel)))
    if users_kernel:
        plan.untried = _untried(plan.recipes, request.recipes)
    return plan


def _untried(tried: Sequence[Recipe], typed: Sequence[str]) -> str:
    others = [recipe for recipe in named_recipes(typed) if recipe not in tried]
    known = {option for recipe in tried for option in recipe.options}
    values: dict[str, dict[str, None]] = defaultdict(dict)
    for key, value in (option for recipe in others for option in recipe.options if option not in known):
        values[key][value] = None
    listed = "; ".join(f"{key}={', '.join(each)}" for key, each in values.items() if key != "bound")
    return listed and f"{listed}. Name each in a --recipe of its own"


def _inputs(
    request: Request, specs: Sequence[BackendSpec], users_kernel: bool, gpu: bool, default_suite: str, variations: bool
) -> Plan:
    named = named_recipes(request.recipes, defaults=users_kernel)
    suites = [choose(name, SUITES, "suite") for name in comma_list(request.suites) or request.suites]
    _refuse_contradictions(request, suites, users_kernel)
    usual = named or named_recipes(COMMON_RECIPES if default_suite == "quick" else WIDE_RECIPES)

    if file := next((spec for spec in specs if spec.kind == "file"), None):
        return Plan([Item(recipe, FileInput(file.path)) for recipe in named])
    if request.inputs:
        tensors = find_tensors(request.inputs, request.tensors)
        return Plan([Item(recipe, tensor) for tensor in tensors for recipe in usual])
    if not suites and (recording := next((spec for spec in specs if spec.kind == "recording"), None)):
        return _recorded(Recording(recording.path), named, request.cases)

    plan = Plan()
    for name in suites or [default_suite]:
        own = SUITES[name].recipes
        recipes = named_recipes(own, defaults=users_kernel and not named) if own else usual
        if named:
            recipes = [recipe for recipe in named if recipe in recipes]
        if not recipes and len(suites) == 1:
            raise UsageError(f"the {name} suite is for {' and '.join(own)}, and --recipe names none of that")
        plan.notes += _notes(name, recipes, request, gpu)
        for recipe in recipes:
            plan.items += _items(SUITES[name], recipe, request, gpu, variations)
    if default_suite == "thorough" and not suites and not request.cases:
        plan.items = [replace(item, paced=True) for item in plan.items]
    if not plan.items:
        raise UsageError("; ".join(plan.notes) or "these suites have no case for these recipes")
    return plan


def _refuse_contradictions(request: Request, suites: Sequence[str], users_kernel: bool) -> None:
    suites_name_recipes = suites and all(SUITES[name].recipes for name in suites)
    if users_kernel and not request.recipes and not suites_name_recipes:
        raise UsageError("say what the function or file computes, as in --recipe nvfp4")
    if request.tensors and not request.inputs:
        raise UsageError("--tensors filters the tensors of --input, and there is no --input")
    if request.inputs and (suites or request.cases):
        raise UsageError("--input takes the place of --suite and --cases, so give one or the other")


def _notes(name: str, recipes: Sequence[Recipe], request: Request, gpu: bool) -> list[str]:
    suite = SUITES[name]
    notes = []
    if suite.reduced and not gpu:
        notes.append(f"The {name} suite is reduced without a GPU: {suite.reduced}")
    if suite.note and not request.cases:
        notes += dict.fromkeys(map(suite.note, recipes))
    return notes


def _items(suite: Suite, recipe: Recipe, request: Request, gpu: bool, variations: bool) -> list[Item]:
    cases = select(suite.cases(recipe, request.seed, gpu), request.cases, recipe, request.seed)
    items = [Item(recipe, case, suite) for case in cases]
    if variations and (dtypes := suite.varied(request.seed)):
        varied = _varied(recipe, cases, request)
        items += [Item(recipe, case, suite, name) for case, name in varied if request.cases or case.dtype in dtypes]
    return items


def _varied(recipe: Recipe, cases: Sequence[Case], request: Request) -> list[tuple[Case, str]]:
    if not request.cases:
        return variation_cases(recipe, request.seed)
    seeds = dict.fromkeys(case.seed for case in cases)
    return [(case, variation) for seed in seeds for case, variation in variation_cases(recipe, seed) if case in cases]


def _recorded(recording: Recording, named: Sequence[Recipe], typed: Sequence[str]) -> Plan:
    items = [Item(recipe, case) for recipe, case in recording.cases if not named or recipe in named]
    if not items:
        raise UsageError(f"{recording.name} holds none of these recipes; it has {some(recording.recipes, 5)}")
    if not typed:
        return Plan(items)
    held = [name for item in items for name in (item.source.id.partition("/")[0], item.source.id)]
    chosen = {choose(word, held, f"case of {recording.name}") for word in comma_list(typed) or typed}
    return Plan([item for item in items if chosen & {item.source.id, item.source.id.partition("/")[0]}])
