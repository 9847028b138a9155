"""What a worker holds: the backends that it has loaded, and the one input in hand."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import torch

from ...backends.base import Backend
from ...backends.machine import hardware, nvrtc
from ...backends.machine.environment import describe_environment
from ...backends.registry import library_variables
from ...backends.spec.recipes import Recipe
from ...cases.source import NoInput, Source
from ...reports.model import BackendInfo, Result, Verdict
from ..subjects.caller import Caller
from ..subjects.loading import load_caller
from ..subjects.subject import UNRESTRICTED, Restriction, Subject
from ..subjects.worker import Callee, Watch
from .jobs import Check, Description, Job
from .trial import Trial


class Session:
    """Emulation passes `wrap`, which every backend's caller goes through, and its own part of the environment."""

    def __init__(
        self,
        watch: Watch,
        device: str | None = None,
        wrap: Callable[[Caller], Caller] = lambda caller: caller,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self.device = device or hardware.best_device()
        self._watch = watch
        self._wrap = wrap
        self._own_environment = dict(environment or {})
        self._subjects: dict[str, Subject] = {}
        self._trial: Trial | None = None

    def add(self, spec: str, backend: Backend) -> None:
        """A backend that is an object in this process, under a spec made up for it."""
        self._add(spec, Caller(backend))

    def environment(self) -> dict[str, str]:
        return self._environment

    def notes(self) -> list[str]:
        if self.device == "cuda" and (reason := nvrtc.availability().reason):
            return [
                f"Cases were generated, compared and judged in plain torch, which is slower. The fused way: {reason}"
            ]
        return []

    def describe(self, spec: str, recipes: Sequence[Recipe], taken: Sequence[str] = ()) -> Description:
        """A backend whose name is `taken` goes by all that was typed, options included."""
        subject = self._subjects.get(spec) or self._load(spec, spec)
        if subject.name in taken:
            subject.name = spec
        found = subject.availability()
        if self.device == "cpu" and subject.backend.device == "cuda" and not found.reason:
            found = replace(found, reason="runs on the GPU, and --device cpu was given")
        where = subject.caller.hardware(subject.own_device)
        info = BackendInfo(subject.name, found.version, found.reason, found.install, where, spec)
        return Description.of(subject.backend, info, recipes)

    def subject(self, spec: str, name: str, restriction: Restriction = UNRESTRICTED) -> Subject:
        """A backend that has been described, though perhaps by an earlier worker."""
        subject = self._subjects.get(spec)
        if subject is None:
            subject = self._load(spec, name)
            subject.name = name
            if not restriction.instead:
                subject.availability()  # This imports its library quietly.
        subject.restriction = restriction
        return subject

    def trial(self, recipe: Recipe, source: Source) -> Trial:
        """Raises NoInput."""
        if self._trial is None or (self._trial.task.recipe, self._trial.source) != (recipe, source):
            self._trial = None  # One input in memory at a time.
            try:
                self._trial = Trial(source.task(recipe, self.device), source)
            except (MemoryError, RuntimeError) as error:
                if "allocate" not in str(error) and not isinstance(error, MemoryError):
                    raise
                raise NoInput("the input does not fit in memory") from error
        return self._trial

    def run(self, job: Job, names: Mapping[str, str], restrictions: Mapping[str, Restriction]) -> list[Result]:
        """`names` is by spec, and `restrictions` by name."""
        groups = [
            [self.subject(spec, names[spec], restrictions.get(names[spec], UNRESTRICTED)) for spec in step.specs]
            for step in job.steps
        ]
        try:
            trial = self.trial(job.recipe, job.source)
        except NoInput as error:
            return job.skipped(names, str(error))
        with torch.no_grad():
            return [_run_step(step.check, trial, group) for step, group in zip(job.steps, groups, strict=True)]

    @cached_property
    def _environment(self) -> dict[str, str]:
        found = describe_environment(library_variables())
        if self.device == "cpu":
            found["hardware"] = hardware.describe_cpu()
        return found | self._own_environment

    def _load(self, spec: str, name: str) -> Subject:
        with self._watch(Callee(name)):
            caller = load_caller(spec)
        return self._add(spec, caller)

    def _add(self, spec: str, caller: Caller) -> Subject:
        self._subjects[spec] = Subject(self._wrap(caller), caller.name, self.device, self._watch)
        return self._subjects[spec]


def _run_step(check: Check, trial: Trial, subjects: Sequence[Subject]) -> Result:
    result = check.run(trial, subjects)
    remarks = tuple(text for subject in subjects for text in subject.remarks(trial.task.recipe))
    return replace(result, remarks=remarks) if remarks and result.verdict is not Verdict.SKIPPED else result
