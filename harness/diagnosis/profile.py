"""What is known of one backend's arithmetic for one recipe. It is found out only when a mismatch asks for it."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property

from torch import Tensor

from ...backends.protocol import Quantized, Task
from ...backends.recipes import Recipe
from ...backends.reference.dialects import Dialect, departures
from ..judge import Evidence, judge_blocks
from .observation import Observation
from .search import fit

_MOST_FRUITLESS_FITS = 2
_MOST_BLOCKS = 2048


def is_valid_for(recipe: Recipe, task: Task, output: Quantized) -> bool:
    return not judge_blocks(Evidence.of(replace(task, recipe=recipe), output)).any()


class Profile:
    def __init__(
        self, recipe: Recipe, guess: Dialect, device: str, probe: Callable[[], Iterable[tuple[Task, Quantized]]]
    ) -> None:
        self.recipe, self.device = recipe, device
        self.dialect: Dialect = departures(recipe, guess)
        self._probe = probe
        self._lessons: list[Observation] = []
        self._fruitless = 0
        self._valid_for: dict[Recipe, bool] = {}

    @cached_property
    def probes(self) -> list[tuple[Task, Quantized]]:
        """The backend's output on the probe cases. Empty for a file, which cannot be asked."""
        return list(self._probe())

    @cached_property
    def observations(self) -> list[Observation]:
        return [Observation.of(task, output) for task, output in self.probes]

    def is_valid_for(self, other: Recipe) -> bool:
        if other not in self._valid_for:
            self._valid_for[other] = all(is_valid_for(other, *probe) for probe in self.probes)
        return self._valid_for[other]

    def reproduces(self, observation: Observation, learn: bool = True) -> Tensor:
        """Which blocks the backend's dialect reproduces, after a search for a better one if some are missed."""
        own = observation.to(self.device)
        followed = own.follows(self.dialect)
        if learn and self._fruitless < _MOST_FRUITLESS_FITS and not followed.all():
            lesson = own[(~followed).nonzero()[:_MOST_BLOCKS, 0]]
            known = own[followed.nonzero()[:_MOST_BLOCKS, 0]]
            self.dialect = fit(self.recipe, [*self.observations, *self._lessons, lesson, known], self.dialect)
            followed = own.follows(self.dialect)
            if followed.all():
                self._lessons.append(lesson)
            else:
                self._fruitless += 1
        return followed.to(observation.inside.device)
