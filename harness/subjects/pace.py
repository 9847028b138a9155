"""How fast a backend is. A slow one, such as a kernel in Triton's interpreter, gets smaller inputs."""

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import replace

from ...backends.spec import Recipe, Task
from ...backends.spec.grid import round_up
from ...cases.case import Case
from ...cases.shapes import usual_shape
from .outcome import Outcome

_FEWEST_TIMED = 2**12
"""On fewer elements, a call's time is mostly its overhead."""
_SLOW_SECONDS = 0.25
"""For a case of the usual shape. Plain torch code takes a hundredth of that."""


class Pace:
    """The best that it has done counts, so that neither a compilation nor a busy machine makes it look slow."""

    def __init__(self) -> None:
        self.waited = 0.0
        """The seconds of its calls during which this thread did no work."""
        self._per_element: dict[Recipe, float] = {}
        self._seen: set[object] = set()
        self._warm: set[Recipe] = set()
        """Those for which a call has been like an earlier one, and so has compiled nothing."""

    def timed(self, task: Task, call: Callable[[], Outcome]) -> Outcome:
        start, worked = time.perf_counter(), time.thread_time()
        outcome = call()
        seconds = time.perf_counter() - start
        self.waited += seconds - (time.thread_time() - worked)
        elements = math.prod(task.grid.shape) * len(outcome.outputs)
        if elements >= _FEWEST_TIMED:
            recipe = task.recipe
            self._per_element[recipe] = min(seconds / elements, self._per_element.get(recipe, math.inf))
            kind = recipe, task.x.shape, task.x.dtype
            if kind in self._seen:
                self._warm.add(recipe)
            self._seen.add(kind)
        return outcome

    def seconds_for(self, recipe: Recipe, elements: int) -> float:
        """Zero until it is known."""
        return elements * self._per_element[recipe] if recipe in self._warm else 0.0

    def is_slow(self, recipe: Recipe) -> bool:
        return self.seconds_for(recipe, math.prod(usual_shape(recipe))) > _SLOW_SECONDS

    def lightened(self, case: Case, recipe: Recipe, most_rows: int) -> Case:
        """If it is slow, a case of the usual shape has fewer rows."""
        if not self.is_slow(recipe) or case.shape != usual_shape(recipe):
            return case
        step = 1 if recipe.blocking.whole_column else recipe.blocking.rows
        return replace(case, shape=(round_up(most_rows, step), case.shape[1]))


def clock(paces: Iterable[Pace]) -> float:
    """Seconds of work and of waiting for these backends. Other processes on a busy machine do not count."""
    return time.thread_time() + sum(pace.waited for pace in paces)
