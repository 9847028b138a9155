"""A `Session` kept at arm's length. A backend that takes the worker down gets an `error`, and the run goes on.

All backends of a run share one worker, so that tensors stay on the device and are compared where they are. When the
worker is lost, a new one does the case again from its seed, without the culprit. No result is ever taken from a
process that has crashed on that case.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, Self

from ...backends.errors import UsageError, choose
from ...backends.machine.hardware import best_device
from ...backends.spec.recipes import Recipe
from ...reports.model import BackendInfo, Cause, Result, Verdict
from ..subjects.calls import BrokenContext, Failure, Outcome
from ..subjects.subject import EXPERIMENT
from ..subjects.worker import Worker, WorkerLost
from ..trials.session import Description, Job, Session, skipped
from ..trials.trial import failure_id

TIMEOUT = 600.0
"""Seconds for one call. FlashInfer compiles for minutes on first use."""

_MOST_LOSSES = 3
_QUEUED = 4


class Engine:
    def __init__(
        self,
        device: str | None = None,
        in_process: bool = False,
        timeout: float = TIMEOUT,
        environment: Mapping[str, str] | None = None,
        emulate: str | None = None,
    ) -> None:
        self._calling: str | None = None
        self.broken: WorkerLost | None = None
        """Without a worker: what broke CUDA for this process. Nothing runs after that."""
        self.session = Session(self._watch, device) if in_process else None
        if emulate is None:
            self._worker = Worker(f"{Session.__module__}:Session", device, timeout=timeout, environment=environment)
        else:
            self._worker = _emulating_worker(emulate, device, in_process, timeout, environment or {})
        self.gpu = (device or best_device()) == "cuda"
        self.mishaps: dict[str, Outcome] = {}
        """The experiments that took a worker down."""
        self._described: dict[str, BackendInfo] = {}
        self._losses: Counter[tuple[str, object]] = Counter()

    def __enter__(self) -> Self:
        if self.session is None:
            self._worker.start()  # It imports torch while the caller plans.
        return self

    def __exit__(self, *_: object) -> None:
        self._worker.close()

    def call(self, method: str, *arguments: Any) -> Any:
        """A method of the session. Raises `WorkerLost`."""
        if self.session is None:
            return self._worker.call(method, *arguments)
        if self.broken is None:
            try:
                return getattr(self.session, method)(*arguments)
            except BrokenContext as error:
                self.broken = WorkerLost("crash", f"it broke its process: {error}", self._calling, "")
        raise self.broken

    def _watch(self, name: str) -> AbstractContextManager[None]:
        self._calling = name
        return nullcontext()

    def environment(self) -> dict[str, str]:
        return self._ask_at_the_start("environment")

    def notes(self) -> list[str]:
        return self._ask_at_the_start("notes")

    def _ask_at_the_start(self, method: str) -> Any:
        try:
            return self.call(method)
        except WorkerLost as lost:
            raise UsageError(f"the worker does not start: {lost.output.rpartition('| ')[2] or lost.text}") from None

    def describe(self, spec: str, recipes: Sequence[Recipe]) -> Description:
        taken = [info.name for other, info in self._described.items() if other != spec]
        try:
            description = self.call("describe", spec, recipes, taken)
        except WorkerLost as lost:
            description = Description(BackendInfo(spec, reason=f"broken at import: {lost.text}", spec=spec))
        self._described[spec] = description.info
        return description

    def info(self, spec: str) -> BackendInfo:
        return self._described.get(spec) or self.describe(spec, []).info

    def run(self, job: Job) -> list[Result]:
        return next(self.run_all([job]))

    def run_all(self, jobs: Sequence[Job]) -> Iterator[list[Result]]:
        """Each job's results, in order."""
        names = {spec: self.info(spec).name for job in jobs for group in job.groups for spec in group}
        if self.session:
            yield from (self._run_here(job, names) for job in jobs)
            return
        done = sent = 0
        failed: dict[str, Outcome] = {}  # On the job in hand.
        while done < len(jobs):
            for job in jobs[sent : done + _QUEUED]:
                self._worker.send("run", job, names, self._spared(job) | (failed if sent == done else {}))
                sent += 1
            job = jobs[done]
            try:
                results = self._worker.receive()
            except WorkerLost as lost:
                sent = done
                if lost.culprit and lost.culprit.startswith(EXPERIMENT) and lost.culprit not in self.mishaps:
                    self.mishaps[lost.culprit] = Outcome(refusal=lost.text)
                    continue
                if lost.culprit in names.values() and lost.culprit not in failed:
                    assert lost.culprit is not None
                    failed[lost.culprit] = Outcome(failure=Failure(lost.cause, lost.text, lost.output))
                    self._losses[lost.culprit, job.variation or job.recipe] += 1
                    continue
                cause = Cause(lost.cause, Verdict.ERROR, f"outside any backend's call, {lost.text}", "samebits")
                results = [result.with_causes([cause], Verdict.ERROR) for result in skipped(job, names, lost.output)]
                sent += 1
            done, failed = done + 1, {}
            yield results

    def _run_here(self, job: Job, names: Mapping[str, str]) -> list[Result]:
        blanks = skipped(job, names, "was not run, since CUDA is broken for the rest of this process")
        if self.broken:
            return blanks
        try:
            return self.call("run", job, names, {})
        except WorkerLost as lost:
            culprit = (lost.culprit or "samebits").removeprefix(EXPERIMENT)
            cause = Cause(failure_id(lost.cause, job.variation), Verdict.ERROR, lost.text, culprit)
            return [
                replace(blank, reason="").with_causes([cause], Verdict.ERROR) if culprit in blank.backends else blank
                for blank in blanks
            ]

    def _spared(self, job: Job) -> dict[str, Outcome]:
        """A restart costs seconds, so a backend is not asked again and again in a way that takes the worker down."""
        manner, most = (job.variation, 1) if job.variation else (job.recipe, _MOST_LOSSES)
        return self.mishaps | {
            name: Outcome(refusal="was not called, since it has taken the worker down in such a call")
            for (name, lost_in), losses in self._losses.items()
            if lost_in == manner and losses >= most
        }


def _emulating_worker(
    emulate: str, device: str | None, in_process: bool, timeout: float, environment: Mapping[str, str]
) -> Worker:
    from ..emulation import NAME, launch, machine

    choose(emulate, [NAME], "GPU to emulate")
    if in_process or device == "cpu":
        raise UsageError("emulation acts only in a worker on the GPU, so it takes neither in-process nor device cpu")
    machine.check_machine()
    planned = launch.plan_launch()
    return Worker(launch.WORKER, device, planned, timeout=timeout, environment=planned.environment | dict(environment))
