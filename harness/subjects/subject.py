"""A backend in a session: its name in the report, and calls that are watched in case they take the worker down."""

import math
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial

from ...backends.machine.library import Availability
from ...backends.spec import Quantized, Recipe, Task
from ...backends.spec.formats import DTYPE_NAMES
from ...cases.case import Case
from ...cases.shapes import usual_shape
from .caller import Caller
from .declarations import Declaration, Sample, advice_for, find_declaration, kept_for_a_search
from .outcome import Outcome
from .pace import Pace, clock
from .worker import Callee, Watch


@dataclass(frozen=True)
class Restriction:
    """What the parent has learnt from workers that a backend took down."""

    instead: Outcome | None = None
    """If set, what every call gives, and the backend is not called."""
    no_experiments: bool = False


UNRESTRICTED = Restriction()

_SECONDS_FOR_EXPERIMENTS = 2.5
"""In the calls of a slow backend, for one input."""


class Subject:
    def __init__(self, caller: Caller, name: str, device: str, watch: Watch = nullcontext) -> None:
        self.caller = caller
        self.backend = caller.backend
        self.name = name
        self.device = device
        """Where the session keeps its inputs."""
        self.own_device = device if caller.backend.device == "any" else caller.backend.device
        self.restriction = UNRESTRICTED
        self.last_placements: dict[Recipe, str] = {}
        """For a fused kernel, the one that explained its last output. The judge tries it first."""
        self.excused: frozenset[str] = frozenset()
        """The causes that may not fail the run. Diagnosis must then find all else, however long it takes."""
        self.pace = Pace()
        self._in_experiments = 0.0
        self._watch = watch
        self._builds: dict[Recipe, bool] = {}
        self._declarations: dict[Recipe, Declaration | None] = {}

    def availability(self) -> Availability:
        with self._watch(Callee(self.name)):
            return self.caller.availability()

    def forget_builds(self) -> None:
        self._builds.clear()

    def remarks(self, recipe: Recipe) -> tuple[str, ...]:
        live = (f"{self.name} {text}" for text in self.caller.remarks(recipe, self.own_device))
        return (*self.backend.remarks(recipe), *live)

    def quantize(self, task: Task, variation: str | None = None) -> Outcome:
        """A recipe whose kernel does not compile is one finding, and not one for every case."""
        if self._builds.get(task.recipe) is False:
            return Outcome(refusal="was not called again, since its kernel for this recipe does not compile")
        if self.restriction.instead:
            return self.restriction.instead
        self._in_experiments = 0.0
        with self._watch(Callee(self.name)):
            outcome = self.pace.timed(task, partial(self.caller.quantize, task, variation))
        if outcome.outputs and task.x.numel():
            self._builds[task.recipe] = True
        elif outcome.failure and outcome.failure.in_build:
            self._builds.setdefault(task.recipe, False)
        return outcome

    def with_advice(self, task: Task, outcome: Outcome) -> Outcome:
        """For an output that could not be read: with the options that would read it."""
        if not outcome.failure or outcome.failure.returned is None:
            return outcome
        unread = Sample(task, outcome.failure.returned)
        return replace(outcome, failure=replace(outcome.failure, advice=advice_for(unread, self.declaration(unread))))

    def declaration(self, failing: Sample) -> Declaration | None:
        """What a user should declare, going by normal data in whole tiles and in shapes that show any padding."""
        recipe = failing.task.recipe
        if self.backend.declared_form is None:
            return None
        if recipe not in self._declarations:
            rows, columns = usual_shape(recipe)
            taller, wider = (rows + recipe.blocking.rows, columns), (rows, columns + recipe.blocking.columns)
            dtype = DTYPE_NAMES[failing.task.inputs.dtype]
            cases = [Case("normal", shape, dtype, 0) for shape in ((rows, columns), taller, wider, (rows, 2))]
            samples = list(filter(None, (self._sample(case.task(recipe, self.own_device)) for case in cases)))
            found = find_declaration(self.backend.declared_form, samples or [failing])
            if not (samples or found):  # Another of its inputs may tell more.
                return None
            self._declarations[recipe] = found
        return self._declarations[recipe]

    def _sample(self, task: Task) -> Sample | None:
        outcome = self._experiment(task)
        if outcome.failure and outcome.failure.returned is not None:
            return Sample(task, outcome.failure.returned)
        return Sample(task, kept_for_a_search(outcome.outputs[0].native)) if outcome.outputs else None

    def dequantize(self, task: Task, quantized: Quantized) -> Outcome:
        if self.restriction.instead:
            return self.restriction.instead
        with self._watch(Callee(self.name)):
            return self.caller.dequantize(task, quantized)

    def experiment(self, task: Task, variation: str | None = None) -> tuple[Quantized, ...]:
        """The outputs of a call that diagnosis makes up. If it takes the worker down, that is not the case's fault."""
        return self._experiment(task, variation).outputs

    def _experiment(self, task: Task, variation: str | None = None) -> Outcome:
        if self.restriction.instead or self.restriction.no_experiments or self._has_no_time_for(task):
            return Outcome()
        start = clock([self.pace])
        with self._watch(Callee(self.name, in_experiment=True)):
            outcome = self.pace.timed(task, partial(self.caller.quantize, task, variation))
        self._in_experiments += clock([self.pace]) - start
        return outcome

    def _has_no_time_for(self, task: Task) -> bool:
        """The experiments on a stochastic kernel are part of its verdict, as are those behind an excused cause."""
        if self.excused or task.recipe.stochastic or not self.pace.is_slow(task.recipe):
            return False
        seconds = self.pace.seconds_for(task.recipe, math.prod(task.grid.shape))
        return 4 * seconds > _SECONDS_FOR_EXPERIMENTS - self._in_experiments

    def output(self, task: Task) -> Quantized | None:
        """That of a plain experiment."""
        return next(iter(self.experiment(task)), None)
