"""A `Host` kept at arm's length. A backend that takes the worker down gets an `error`, and the run goes on.

All backends of a run share one worker, so that tensors stay on the device and are compared where they are. When the
worker is lost, a new one does the case again from its seed, without the culprit. No result is ever taken from a
process that has crashed on that case.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from operator import methodcaller
from typing import Any, Self

from ...backends.errors import UsageError, choose
from ...backends.gemm.product import AnyRecipe
from ...backends.machine.hardware import best_device
from ...reports.causes import under_variation
from ...reports.model import BackendInfo, Cause, Reach, Result, Verdict
from ..gemm.session import GemmSession
from ..subjects.outcome import BrokenContext
from ..subjects.worker import TIMEOUT, Arguments, Callee, Returned, Worker, WorkerLost
from ..trials.host import Host
from ..trials.jobs import AnyJob, Description
from ..trials.session import Session
from .losses import Losses

_QUEUED = 4


class Supervisor(AbstractContextManager["Supervisor"]):
    def __init__(self, device: str | None) -> None:
        self.gpu = (device or best_device()) == "cuda"
        self._described: dict[str, BackendInfo] = {}

    def __exit__(self, *_: object) -> None:
        """Ends its worker, if it has one."""

    @abstractmethod
    def call(self, work: Callable[[Any, *Arguments], Returned], *args: *Arguments) -> Returned:
        """`work(session, ...)` wherever the session is. Raises `WorkerLost`."""

    @abstractmethod
    def run_all(self, jobs: Sequence[AnyJob]) -> Iterator[list[Result]]:
        """Each job's results, in order."""

    def run(self, job: AnyJob) -> list[Result]:
        return next(self.run_all([job]))

    def problems(self) -> list[str]:
        """What has happened to the session that fails a run."""
        return []

    def notes(self) -> list[str]:
        """What has happened to the session that a reader should know."""
        return []

    def environment(self) -> dict[str, str]:
        try:
            return self.call(methodcaller("environment"))
        except WorkerLost as lost:
            raise UsageError(f"the worker does not start: {lost.last_words}") from None

    def describe(self, spec: str, recipes: Sequence[AnyRecipe]) -> Description:
        taken = [info.name for other, info in self._described.items() if other != spec]
        try:
            description = self.call(methodcaller("describe", spec, recipes, taken))
        except WorkerLost as lost:
            info = BackendInfo(spec, reason=f"broken at import: {lost.text}", spec=spec)
            description = Description(info, loaded=False)
        self._described[spec] = description.info
        return description

    def info(self, spec: str) -> BackendInfo:
        return self._described.get(spec) or self.describe(spec, []).info

    def _names(self, jobs: Sequence[AnyJob]) -> dict[str, str]:
        return {spec: self.info(spec).name for job in jobs for step in job.steps for spec in step.specs}


class InWorker(Supervisor):
    def __init__(self, worker: Worker[Any], device: str | None) -> None:
        super().__init__(device)
        self._worker = worker
        self._losses = Losses()

    def __enter__(self) -> Self:
        self._worker.start()  # It imports torch while the caller plans.
        return self

    def __exit__(self, *_: object) -> None:
        self._worker.close()

    def call(self, work: Callable[[Any, *Arguments], Returned], *args: *Arguments) -> Returned:
        return self._worker.call(work, *args)

    def notes(self) -> list[str]:
        return self._losses.notes()

    def run_all(self, jobs: Sequence[AnyJob]) -> Iterator[list[Result]]:
        names = self._names(jobs)
        sent = 0
        for number, job in enumerate(jobs):
            results = None
            while results is None:
                for ahead in jobs[sent : number + _QUEUED]:
                    self._worker.send(methodcaller("run", ahead, names, self._losses.restrictions(ahead)))
                    sent += 1
                try:
                    results = self._worker.receive()
                except WorkerLost as lost:
                    if not self._losses.pin_on_a_backend(lost, job, names.values()):
                        results = _our_own_failure(job, names, lost)
                    sent = number if results is None else number + 1
            self._losses.finish_job()
            yield results


class InProcess(Supervisor):
    """For debuggers and assertions. A segfault ends the process, and an error that breaks CUDA ends the run."""

    def __init__(self, device: str | None = None, host: type[Host] = Session) -> None:
        super().__init__(device)
        self.session: Any = host(self._watch, device)
        self._callee: Callee | None = None
        self._broken: WorkerLost | None = None

    def call(self, work: Callable[[Any, *Arguments], Returned], *args: *Arguments) -> Returned:
        if self._broken is None:
            try:
                return work(self.session, *args)
            except BrokenContext as error:
                self._broken = WorkerLost("crash", f"it broke its process: {error}", self._callee)
        raise self._broken

    def problems(self) -> list[str]:
        if self._broken is None:
            return []
        return [f"The run was cut short: after {self._culprit}, only a new process can use the GPU"]

    def run_all(self, jobs: Sequence[AnyJob]) -> Iterator[list[Result]]:
        names = self._names(jobs)
        return (self._run(job, names) for job in jobs)

    def _run(self, job: AnyJob, names: Mapping[str, str]) -> list[Result]:
        not_run = "was not run, since CUDA is broken for the rest of this process"
        if self._broken:
            return job.skipped(names, not_run)
        try:
            return self.call(methodcaller("run", job, names, {}))
        except WorkerLost as lost:
            name = under_variation(lost.cause, job.variation)
            cause = Cause(name, Verdict.ERROR, lost.text, self._culprit, reach=Reach(job.source.reach), harm=math.inf)
        return [
            replace(result, reason="").with_causes([cause], Verdict.ERROR)
            if self._culprit in result.backends
            else result
            for result in job.skipped(names, not_run)
        ]

    @property
    def _culprit(self) -> str:
        return self._callee.name if self._callee else "samebits"

    def _watch(self, callee: Callee) -> AbstractContextManager[None]:
        self._callee = callee
        return nullcontext()


def supervise(
    device: str | None = None,
    in_process: bool = False,
    timeout: float = TIMEOUT,
    environment: Mapping[str, str] | None = None,
    emulate: str | None = None,
    of_gemms: bool = False,
) -> Supervisor:
    """`environment` holds variables for the worker."""
    if emulate is not None:
        from ..emulation import NAME, launch

        choose(emulate, [NAME], "GPU to emulate")
        if of_gemms:
            raise UsageError(
                "Blackwell's tensor cores cannot be emulated, so GEMMs run only on the GPU that they are for"
            )
        if in_process or device == "cpu":
            reason = "emulation acts only in a worker on the GPU"
            raise UsageError(f"{reason}, so it takes neither in-process nor device cpu")
        launch.check_machine()
        return InWorker(launch.emulating_worker(device, timeout, environment or {}), device)
    host = GemmSession if of_gemms else Session
    if in_process:
        return InProcess(device, host)
    return InWorker(Worker(partial(host, device=device), timeout=timeout, environment=environment), device)


def _our_own_failure(job: AnyJob, names: Mapping[str, str], lost: WorkerLost) -> list[Result]:
    cause = Cause(lost.cause, Verdict.ERROR, f"outside any backend's call, {lost.text}", "samebits")
    return [result.with_causes([cause], Verdict.ERROR) for result in job.skipped(names, lost.output)]
