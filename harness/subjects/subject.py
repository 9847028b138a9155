"""A backend as the harness sees it: something to call, and what has been learnt about its arithmetic."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from ...backends.machine import hardware
from ...backends.protocol import Availability, Quantized, Quantizer, Task, guessed_dialect
from ...backends.spec.recipes import Recipe
from ...cases.case import Case
from ...cases.suites import probes
from ..diagnosis.profile import Profile
from ..stored.recording import Recording
from . import calls
from .calls import Outcome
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
        self._built: dict[Recipe, bool] = {}

    def availability(self) -> Availability:
        with self._watch(self.name):
            return self.backend.availability()

    def declines(self, task: Task) -> str | None:
        return self.backend.declines(task)

    @property
    def hardware(self) -> str:
        """Where its outputs are made."""
        if isinstance(self.backend, Recording):
            return self.backend.manifest.backend.hardware
        return hardware.tag(self.own_device)

    def remarks(self, recipe: Recipe) -> tuple[str, ...]:
        """What a reader must know about how its outputs were made."""
        return self.backend.remarks(recipe) if isinstance(self.backend, Recording) else ()

    def quantize(self, task: Task, variation: str | None = None) -> Outcome:
        """A recipe whose kernel does not compile is one finding, and not one for every case."""
        if self._built.get(task.recipe) is False:
            return Outcome(refusal="was not called again, since its kernel for this recipe does not compile")
        outcome = self._call("quantize", task, variation)
        if outcome.outputs and task.x.numel():
            self._built[task.recipe] = True
        elif outcome.failure and outcome.failure.in_build:
            self._built.setdefault(task.recipe, False)
        return outcome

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
            return self._enter(method, task, argument)

    def _enter(self, method: str, task: Task, argument: Any) -> Outcome:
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
