"""What is known of one backend's arithmetic for one recipe. It is found out only when a mismatch asks for it."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from ...backends.protocol import Quantized, Task
from ...backends.reference.dialects import Dialect, departures
from ...backends.spec.recipes import Recipe
from ..judge import Evidence, judge_blocks
from .observation import Observation
from .search import borne_out, fit

_MOST_FRUITLESS_FITS = 2
_MOST_PARTIAL_FITS = 3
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
        self._partial: list[Dialect] = []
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
            failing = sum(not is_valid_for(other, *probe) for probe in self.probes)
            self._valid_for[other] = failing <= len(self.probes) // 10  # It may have another defect besides.
        return self._valid_for[other]

    def partial_dialects(self, observation: Observation) -> list[Dialect]:
        """For a backend that no one dialect fits: those that reproduce at least the blocks that it gets wrong."""
        own = observation.to(self.device)

        def fitting(dialect: Dialect) -> bool:
            return int(own.follows(dialect).sum()) >= max(0.6 * len(own), 2)

        if len(self._partial) < _MOST_PARTIAL_FITS and len(own) > 1 and not any(map(fitting, self._partial)):
            found = fit(self.recipe, [own[torch.arange(min(len(own), _MOST_BLOCKS))]], self.dialect)
            alike = [probe for probe in self.observations if probe.dtype == own.dtype]
            self._partial.append(borne_out(self.recipe, found, alike))
        return list(filter(fitting, self._partial))[:1]

    def reproduces(self, observation: Observation) -> Tensor:
        """Which blocks the backend's dialect reproduces, after a search for a better one if some are missed."""
        own = observation.to(self.device)
        followed = own.follows(self.dialect)
        if self._fruitless < _MOST_FRUITLESS_FITS and not followed.all():
            lesson = own[(~followed).nonzero()[:_MOST_BLOCKS, 0]]
            known = own[followed.nonzero()[:_MOST_BLOCKS, 0]]
            seen = [*self.observations, *self._lessons, lesson, known]
            self.dialect = borne_out(self.recipe, fit(self.recipe, seen, self.dialect), seen)
            followed = own.follows(self.dialect)
            if followed.all():
                self._lessons.append(lesson)
            else:
                # If the probes are not all reproduced either, another case will not help.
                hopeless = not all(probe.follows(self.dialect).all() for probe in self.observations)
                self._fruitless += _MOST_FRUITLESS_FITS if hopeless else 1
        return followed.to(observation.inside.device)
