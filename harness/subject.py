"""A backend as the harness sees it: something to call, and what has been learnt about its arithmetic."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from ..backends.protocol import Quantized, Quantizer, Task, guessed_dialect
from ..backends.recipes import Recipe
from ..cases.case import Case
from ..cases.suites import probes
from . import calls
from .calls import Outcome
from .diagnosis.profile import Profile
from .remote import RemoteBackend

Watch = Callable[[str], AbstractContextManager[None]]
"""Entered with a backend's name around every call, so that a crash or a hang can be laid at its door."""

EXPERIMENT = "an experiment on "


def unwatched(name: str) -> AbstractContextManager[None]:
    return nullcontext()


class Subject:
    def __init__(self, backend: Quantizer, name: str, device: str, watch: Watch = unwatched) -> None:
        self.backend, self.name, self.device = backend, name, device
        self.excluded: Outcome | None = None
        """If set, what every call gives instead of running: it took the last worker down."""
        self.fragile = False
        """An experiment has taken a worker down, so no more are made."""
        self._watch = watch
        self._profiles: dict[Recipe, Profile] = {}

    def quantize(self, task: Task, variation: str | None = None) -> Outcome:
        return self._call("quantize", task, variation)

    def dequantize(self, task: Task, quantized: Quantized) -> Outcome:
        return self._call("dequantize", task, quantized)

    def experiment(self, task: Task, variation: str | None = None) -> tuple[Quantized, ...]:
        """The outputs of a call that diagnosis makes up. If it takes the worker down, that is not the case's fault."""
        return () if self.fragile else self._call("quantize", task, variation, EXPERIMENT).outputs

    def output(self, task: Task) -> Quantized | None:
        return next(iter(self.experiment(task)), None)

    def _call(self, method: str, task: Task, argument: Any, prefix: str = "") -> Outcome:
        if self.excluded:
            return self.excluded
        with self._watch(prefix + self.name):
            if isinstance(self.backend, RemoteBackend):
                return self.backend.forward(method, task, argument)
            return getattr(calls, method)(self.backend, task, argument)

    @property
    def own_device(self) -> str:
        return self.device if self.backend.device == "any" else self.backend.device

    def profile(self, recipe: Recipe) -> Profile:
        if recipe not in self._profiles:
            guess = guessed_dialect(self.backend, recipe, self.own_device)
            self._profiles[recipe] = Profile(
                recipe, guess, self.own_device, lambda: self.probe(recipe, probes(recipe, 0))
            )
        return self._profiles[recipe]

    def probe(self, recipe: Recipe, cases: Iterable[Case]) -> Iterator[tuple[Task, Quantized]]:
        for case in cases:
            task = case.task(recipe, self.own_device)
            if (output := self.output(task)) is not None:
                yield task, output
