"""Who has taken a worker down, and how. A restart costs seconds, so nobody is asked again and again in that way."""

from collections import Counter
from collections.abc import Collection

from ...backends.gemm.product import AnyRecipe
from ..subjects.outcome import Failure, Outcome
from ..subjects.subject import Restriction
from ..subjects.worker import WorkerLost
from ..trials.jobs import AnyJob

_MOST_IN_A_RECIPE = 3
_NOT_CALLED = Outcome(refusal="was not called, since it has taken the worker down in such a call")


class Losses:
    def __init__(self) -> None:
        self._counts: Counter[tuple[str, AnyRecipe | str]] = Counter()
        """By backend, and by the variation or else the recipe."""
        self._in_experiments: dict[str, str] = {}
        self._job: AnyJob | None = None
        self._on_the_job: dict[str, Outcome] = {}

    def pin_on_a_backend(self, lost: WorkerLost, job: AnyJob, names: Collection[str]) -> bool:
        """False if no backend can be held to blame, so that doing the job again would change nothing."""
        if lost.culprit is None or lost.culprit.name not in names:
            return False
        name = lost.culprit.name
        if name in (self._in_experiments if lost.culprit.in_experiment else self._on_the_job):
            return False
        if lost.culprit.in_experiment:
            self._in_experiments[name] = lost.text
        else:
            self._job = job
            self._on_the_job[name] = Outcome(failure=Failure(lost.cause, lost.text, lost.output))
            self._counts[name, job.variation or job.recipe] += 1
        return True

    def finish_job(self) -> None:
        self._on_the_job.clear()

    def restrictions(self, job: AnyJob) -> dict[str, Restriction]:
        most = 1 if job.variation else _MOST_IN_A_RECIPE
        counts = {name: count for (name, way), count in self._counts.items() if way == (job.variation or job.recipe)}
        instead = {} if job.fresh else {name: _NOT_CALLED for name, count in counts.items() if count >= most}
        if job is self._job:
            instead |= self._on_the_job
        names = instead.keys() | self._in_experiments.keys()
        return {name: Restriction(instead.get(name), name in self._in_experiments) for name in names}

    def notes(self) -> list[str]:
        return [
            f"In an experiment on {name}, {text}; samebits check finds the input"
            for name, text in self._in_experiments.items()
        ]
