"""What the parent asks of the worker. It is all plain data."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Generic, NamedTuple, Self

from typing_extensions import TypeVar

from ...backends.base import Backend
from ...backends.gemm.kernel import Needs
from ...backends.gemm.product import AnyRecipe, Product
from ...backends.plugins import BrokenPlugin
from ...backends.spec import Recipe
from ...cases.source import RecipeT, Source
from ...reports.model import REQUIREMENTS, BackendInfo, Cause, Reach, Result, Skip, Verdict
from ..subjects.subject import Subject
from .trial import Trial


class Question:
    """One thing to do with an input and one backend, or two, as far as the parent knows of it."""

    operation: ClassVar[str] = "quantize"
    """Its name in results and in test ids."""
    shrinks: ClassVar[bool] = True
    """Whether what it finds can be saved as a reproducer."""

    @property
    def variation(self) -> str | None:
        return None

    def skipped(self, recipe: AnyRecipe, source: Source[Any, Any], names: Iterable[str]) -> Result:
        """The result until more is known."""
        reach = Reach(source.reach)
        if self.variation and reach is Reach.ORDINARY:
            reach = Reach.EDGE
        return Result(
            Verdict.SKIPPED,
            str(recipe),
            source.id,
            tuple(names),
            self.operation,
            self.variation,
            reach=reach,
            model_shape=source.model_shape(recipe),
            input_options=source.options,
        )


class Check(Question, ABC):
    """One that is put to quantizers. Each kind is a frozen dataclass in a file of its own."""

    @abstractmethod
    def run(self, trial: Trial, subjects: Sequence[Subject]) -> Result: ...

    def blank(self, trial: Trial, subjects: Sequence[Subject]) -> Result:
        return self.skipped(trial.task.recipe, trial.source, [subject.name for subject in subjects])


CheckT = TypeVar("CheckT", bound=Question, default=Check)


class Step(NamedTuple, Generic[CheckT]):
    check: CheckT
    specs: tuple[str, ...]
    """The backends, as typed."""


@dataclass(frozen=True)
class Terms:
    """What the worker must know of how the run passes."""

    require: str = "valid"
    excused: frozenset[str] = frozenset()
    """The causes that are allowed, or may be known."""
    paced: bool = False
    """Whether the cases may be cut to fit a budget of time."""

    def fails(self, cause: Cause) -> bool:
        return cause.verdict.rank > REQUIREMENTS[self.require].rank and cause.id not in self.excused


@dataclass(frozen=True)
class Job(Generic[RecipeT, CheckT]):
    """One input, and the steps to take with it. Each step gives one result.

    Its steps all call their backends in the same way, so one that takes the worker down fails in all of them.
    """

    recipe: RecipeT
    source: Source[RecipeT, Any]
    steps: tuple[Step[CheckT], ...]
    terms: Terms = Terms()
    fresh: bool = False
    """Whether its backends are called even if such a call has failed them before, as a witness must be."""

    @property
    def variation(self) -> str | None:
        return self.steps[0].check.variation

    def only(self, step: Step[CheckT]) -> Self:
        return replace(self, steps=(step,))

    def skipped(self, names: Mapping[str, str], reason: str, skip: Skip | None = None) -> list[Result]:
        """`names` is by spec."""
        return [
            replace(check.skipped(self.recipe, self.source, [names[spec] for spec in specs]), reason=reason, skip=skip)
            for check, specs in self.steps
        ]


AnyJob = Job[Any, Any]


@dataclass(frozen=True)
class Description:
    """A backend, and what it can do among the recipes of a run."""

    info: BackendInfo
    offers: frozenset[AnyRecipe] = frozenset()
    decodes: frozenset[Recipe] = frozenset()
    loaded: bool = True
    """If not, it could not say what it offers."""
    takes_recipe: bool = False
    needs: Mapping[Product, Needs] = field(default_factory=dict)
    """For a GEMM, by each product that it offers."""

    @staticmethod
    def of(backend: Backend, info: BackendInfo, recipes: Iterable[Recipe]) -> "Description":
        offers = frozenset(filter(backend.offers, recipes))
        plain = (recipe for recipe in offers if recipe.rounds_its_input_to_nearest)  # A decoder feels nothing else.
        decodes = frozenset(filter(backend.decodes, plain))
        return Description(info, offers, decodes, not isinstance(backend, BrokenPlugin), backend.takes_recipe)
