"""What a worker holds of GEMMs: the backends that it has loaded, and what it has learnt of each."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

import torch

from ...backends.errors import UsageError
from ...backends.gemm.kernel import Gemm
from ...backends.gemm.product import Product
from ...backends.gemm.registry import load_gemm
from ...backends.gemm.task import GemmTask
from ...backends.machine import hardware
from ...cases.gemm.case import GemmCase
from ...cases.gemm.suites import WHOLE_TILES
from ...cases.source import NoInput, Source
from ...reports.model import BackendInfo, Result, Skip, Verdict
from ..subjects.raised import is_a_failed_allocation
from ..subjects.subject import UNRESTRICTED, Restriction
from ..subjects.worker import Callee, Watch
from ..trials.host import Host, free_name, own_failure, threads_for
from ..trials.jobs import Description, Job
from .checks import GemmCheck
from .subject import GemmSubject
from .trial import GemmTrial, History


class GemmSession(Host):
    def __init__(self, watch: Watch, device: str | None = None) -> None:
        super().__init__(watch, device)
        self._subjects: dict[str, GemmSubject] = {}
        self._histories: dict[Product, dict[GemmSubject, History]] = defaultdict(lambda: defaultdict(History))

    def add(self, spec: str, backend: Gemm) -> None:
        """A backend that is an object in this process."""
        self._subjects[spec] = GemmSubject(backend, self.device, self._watch)

    def describe(self, spec: str, recipes: Sequence[Product], taken: Sequence[str] = ()) -> Description:
        subject = self._loaded(spec, spec)
        subject.name = free_name(subject.name, spec, taken)
        with self._watch(Callee(subject.name)):
            found = subject.backend.availability()
        reason = found.reason
        if self.device == "cpu" and subject.device == "cuda" and not reason:
            reason = "runs on the GPU, and --device cpu was given"
        place = hardware.tag(subject.device)
        info = BackendInfo(subject.name, found.version, reason, found.install, place, spec, found.newer_than)
        needs = {product: kernel.needs(product) for product in recipes if (kernel := subject.offered(product))}
        return Description(info, frozenset(needs), needs=needs)

    def subject(self, spec: str, name: str, restriction: Restriction = UNRESTRICTED) -> GemmSubject:
        """A backend that has been described, though perhaps by an earlier worker."""
        is_new = spec not in self._subjects
        subject = self._loaded(spec, name)
        subject.name = name
        subject.restriction = restriction
        if is_new and not restriction.instead:
            with self._watch(Callee(name)):
                subject.backend.availability()  # This imports its library quietly.
        return subject

    def trial(self, task: GemmTask, source: Source[Product, GemmTask], is_paced: bool = False) -> GemmTrial:
        return GemmTrial(task, source, self._histories[task.product], is_paced)

    def run(
        self, job: Job[Product, GemmCheck], names: Mapping[str, str], restrictions: Mapping[str, Restriction]
    ) -> list[Result]:
        trial = None
        results = []
        with threads_for(job.source), torch.no_grad():
            for step in job.steps:
                subjects = [
                    self.subject(spec, names[spec], restrictions.get(names[spec], UNRESTRICTED)) for spec in step.specs
                ]
                (blank,) = job.only(step).skipped(names, "")
                if reason := self._reason_not_to_run(job, subjects):
                    results.append(replace(blank, reason=reason, skip=Skip.NOT_RUN))
                    continue
                try:
                    trial = trial or self.trial(_task_of(job, self.device), job.source, job.terms.paced)
                except (NoInput, UsageError) as error:
                    return job.skipped(
                        names, str(error), Skip.UNREADABLE if isinstance(error, UsageError) else Skip.INAPPLICABLE
                    )
                results.append(self._answer(step.check, trial, subjects))
        return results

    def _answer(self, check: GemmCheck, trial: GemmTrial, subjects: Sequence[GemmSubject]) -> Result:
        product = trial.task.product
        try:
            result = check.run(trial, subjects)
        except Exception as error:
            return own_failure(check.blank(trial, subjects), error)
        if result.verdict is Verdict.SKIPPED:
            return replace(result, skip=result.skip or Skip.DECLINED)
        return replace(result, remarks=tuple(text for subject in subjects for text in subject.remarks(product)))

    def _reason_not_to_run(self, job: Job[Product, GemmCheck], subjects: Sequence[GemmSubject]) -> str | None:
        case = job.source
        if not job.terms.paced or not isinstance(case, GemmCase):
            return None
        if case.shape[0] == WHOLE_TILES[0] or job.variation:  # Without these, a pass would say little.
            return None
        for subject in subjects:
            if not subject.paces[job.recipe].has_time_for(case.shape):
                return f"{subject.name} is too slow for a default run to reach this case; --suite thorough runs it"
        return None

    def _loaded(self, spec: str, name: str) -> GemmSubject:
        if spec not in self._subjects:
            with self._watch(Callee(name)), chdir(Path.cwd()):  # A file may change the folder as it is imported.
                self.add(spec, load_gemm(spec))
        return self._subjects[spec]


def _task_of(job: Job[Product, GemmCheck], device: str) -> GemmTask:
    try:
        return job.source.task(job.recipe, device)
    except (MemoryError, RuntimeError) as error:
        if not is_a_failed_allocation(error):
            raise
        raise NoInput("the operands do not fit in memory") from error
