"""What a worker holds of quantizers: the backends that it has loaded, and the one input in hand."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import chain

import torch

from ...backends.base import Backend
from ...backends.errors import UsageError, one_line
from ...backends.machine import nvrtc
from ...backends.spec import Recipe
from ...cases.case import Case
from ...cases.source import NoInput, Source
from ...cases.variations import VARIATIONS
from ...reports.model import BackendInfo, Result, Skip, Verdict
from ..subjects.caller import Caller
from ..subjects.loading import load_caller
from ..subjects.pace import clock
from ..subjects.raised import is_a_failed_allocation
from ..subjects.subject import UNRESTRICTED, Restriction, Subject
from ..subjects.worker import Callee, Watch
from .budget import Budget
from .host import Host, free_name, own_failure, threads_for
from .jobs import Check, Description, Job
from .other_way import run_both_ways
from .trial import Trial


class Session(Host):
    """Emulation passes `wrap`, which every backend's caller goes through, and its own part of the environment."""

    def __init__(
        self,
        watch: Watch,
        device: str | None = None,
        wrap: Callable[[Caller], Caller] = lambda caller: caller,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(watch, device, environment)
        self._wrap = wrap
        self._subjects: dict[str, Subject] = {}
        self._trial: Trial | None = None
        self._budgets: dict[Recipe, Budget] = {}

    def add(self, spec: str, backend: Backend) -> None:
        """A backend that is an object in this process, under a spec made up for it."""
        self._add(spec, Caller(backend))

    def notes(self) -> list[str]:
        if self.device == "cuda" and (reason := nvrtc.availability().reason):
            note = "Cases were generated, compared and judged in plain torch, which is slower"
            return [f"{note}. The fused way: {reason}"]
        return []

    def describe(self, spec: str, recipes: Sequence[Recipe], taken: Sequence[str] = ()) -> Description:
        subject = self._subjects.get(spec) or self._load(spec, spec)
        subject.name = free_name(subject.name, spec, taken)
        info = BackendInfo(subject.name, hardware=subject.caller.hardware(subject.own_device), spec=spec)
        try:
            found = subject.availability()
            info = replace(info, version=found.version, reason=found.reason, install=found.install)
            info = replace(info, newer_than=found.newer_than)
            if self.device == "cpu" and subject.backend.device == "cuda" and not found.reason:
                info = replace(info, reason="runs on the GPU, and --device cpu was given")
            return Description.of(subject.backend, info, recipes)
        except UsageError:
            raise
        except (Exception, SystemExit) as error:
            return Description(replace(info, reason=f"is broken: it raised {one_line(error)}"), loaded=False)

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
                if not is_a_failed_allocation(error):
                    raise
                raise NoInput("the input does not fit in memory") from error
        return self._trial

    def run(self, job: Job, names: Mapping[str, str], restrictions: Mapping[str, Restriction]) -> list[Result]:
        groups = [
            [self.subject(spec, names[spec], restrictions.get(names[spec], UNRESTRICTED)) for spec in step.specs]
            for step in job.steps
        ]
        subjects = list(dict.fromkeys(chain.from_iterable(groups)))
        for subject in subjects:
            subject.excused = job.terms.excused
            if job.fresh:
                subject.forget_builds()
        if not (job.terms.paced and isinstance(job.source, Case)):
            return self._take_steps(job, names, groups)

        budget = self._budgets.setdefault(job.recipe, Budget(job.recipe, self.device))
        if reason := budget.reason_to_leave_out(job.source, job.steps[0].check.operation, subjects):
            return job.skipped(names, reason, Skip.NOT_RUN)
        paces = [subject.pace for subject in subjects]
        tried = {}
        for case in budget.forms_of(job.source, subjects):
            start = clock(paces)
            tried[case] = self._take_steps(replace(job, source=case), names, groups)
            budget.charge(case, tried[case], job.terms, clock(paces) - start)
            if any(result.skip is not Skip.DECLINED for result in tried[case]):
                return tried[case]
        return tried[job.source]

    def _take_steps(self, job: Job, names: Mapping[str, str], groups: Sequence[Sequence[Subject]]) -> list[Result]:
        with threads_for(job.source), torch.no_grad():
            try:
                trial = self.trial(job.recipe, job.source)
            except NoInput as error:
                return job.skipped(names, str(error), Skip.INAPPLICABLE)
            except UsageError as error:
                return job.skipped(names, str(error), Skip.UNREADABLE)
            return [_run_step(step.check, trial, group) for step, group in zip(job.steps, groups, strict=True)]

    def _load(self, spec: str, name: str) -> Subject:
        with self._watch(Callee(name)):
            caller = load_caller(spec)
        return self._add(spec, caller)

    def _add(self, spec: str, caller: Caller) -> Subject:
        self._subjects[spec] = Subject(self._wrap(caller), caller.name, self.device, self._watch)
        return self._subjects[spec]


def _run_step(check: Check, trial: Trial, subjects: Sequence[Subject]) -> Result:
    try:
        result = run_both_ways(check, trial, subjects)
    except Exception as error:
        return own_failure(check.blank(trial, subjects), error)
    if result.verdict is Verdict.SKIPPED:
        applies = _is_applicable(check, trial, subjects)
        return replace(result, skip=(result.skip or Skip.DECLINED) if applies else Skip.INAPPLICABLE)
    remarks = tuple(text for subject in subjects for text in subject.remarks(trial.task.recipe))
    return replace(result, remarks=remarks) if remarks else result


def _is_applicable(check: Check, trial: Trial, subjects: Sequence[Subject]) -> bool:
    if trial.task.unsupported() or any(subject.caller.cannot_run(trial.task.recipe) for subject in subjects):
        return False
    if check.variation and any(subject.backend.replays for subject in subjects):
        return False
    needs_gpu = check.variation is not None and VARIATIONS[check.variation].needs_gpu
    return not needs_gpu or all(subject.own_device == "cuda" for subject in subjects)
