"""Runs a plan and gathers a `Run`: results, known differences, reproducers, and what was left undone."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ...backends.errors import UsageError
from ...reports import digest
from ...reports.model import Result, Run, Verdict
from ..subjects.loading import kind_of
from ..subjects.worker import WorkerLost
from ..trials.session import Description, Job
from . import known as known_differences
from .known import KnownDifference
from .plan import Plan, jobs_for
from .supervisor import Engine

Advance = Callable[[int, int | None, str], None]

_MOST_REPRODUCERS = 8


@dataclass(frozen=True)
class Mode:
    """What a command does with a plan."""

    pairs: bool
    alone: bool
    require: str = "identical"
    survey: bool = False
    """Every backend takes part if it can, and known differences are expected failures whose witnesses are run."""
    required: Sequence[str] = ()
    known: Sequence[KnownDifference] = ()
    shard: tuple[int, int] = (0, 1)
    out: Path | None = None
    """Where reproducers go."""


def execute(engine: Engine, specs: Sequence[str], plan: Plan, mode: Mode, run: Run, advance: Advance) -> Run:
    """Fills in `run`. After Ctrl-C it returns the results so far."""
    results: list[Result] = []
    problems: list[str] = []
    origins: dict[int, Job] = {}
    try:
        backends = []
        for spec in specs:
            advance(0, None, f"loading {spec}")
            backends.append(engine.describe(spec, plan.recipes))
        relevant = [b for b in backends if not mode.survey or _is_relevant(b, mode)]
        notes = (*plan.notes, *engine.notes())
        run = replace(run, backends=tuple(backend.info for backend in relevant), notes=notes, plan=plan.digest)
        if not mode.survey:
            insist(backends, plan)
        jobs = [job for item in plan.shard(*mode.shard) for job in jobs_for(item, backends, mode.pairs, mode.alone)]
        infos, torch = {info.name: info for info in run.backends}, run.environment["torch"]
        answers = engine.run_all(jobs)
        for done, job in enumerate(jobs):
            advance(done, len(jobs), f"{job.recipe} {job.source.id}")
            for result in next(answers):
                results.append(known_differences.mark(result, mode.known, infos, torch))
                origins[id(results[-1])] = job
        for spec, entry in _witnesses(engine, backends, plan, mode, run):
            advance(len(jobs), len(jobs), f"known difference {entry.backend} {entry.cause}")
            with suppress(NotImplementedError):
                problems += filter(None, [entry.complaint(spec, engine.run)])
        problems += _absent(run, results, mode)
        if engine.broken:
            problems.append(f"The run was cut short: after {engine.broken.culprit}, only a new process can use the GPU")
        mishaps = (f"In {what}, {how.refusal}; samebits check finds the input" for what, how in engine.mishaps.items())
        run = replace(run, results=tuple(results), problems=tuple(problems), notes=(*run.notes, *mishaps))
        return _with_reproducers(engine, run, origins, mode.out, advance) if mode.out else run
    except KeyboardInterrupt:
        return replace(run, results=tuple(results), problems=tuple(problems), interrupted=True)


def _is_relevant(backend: Description, mode: Mode) -> bool:
    """One that broke at import could not say what it offers."""
    return bool(backend.offers) or backend.info.spec in mode.required or "broken" in (backend.info.reason or "")


def insist(backends: Sequence[Description], plan: Plan) -> None:
    """Backends that were named must be able to take part."""
    for backend in backends:
        if backend.info.reason:
            install = f". To install it: {backend.info.install}" if backend.info.install else ""
            raise UsageError(f"{backend.info.name} cannot run here: {backend.info.reason}{install}")
    if not frozenset.intersection(*(backend.offers for backend in backends)):
        wanted = str(plan.recipes[0]) if len(plan.recipes) == 1 else "any of the recipes asked for"
        idle = [backend.info.name for backend in backends if not backend.offers]
        names = " and ".join(backend.info.name for backend in backends)
        problem = f"{idle[0]} does not offer {wanted}" if idle else f"{names} have no recipe in common"
        raise UsageError(f"{problem}; samebits backends lists who offers what")


def _witnesses(
    engine: Engine, backends: Sequence[Description], plan: Plan, mode: Mode, run: Run
) -> list[tuple[str, KnownDifference]]:
    families = {recipe.family for recipe in plan.recipes}
    found = [
        (backend.info.spec, entry)
        for entry in (mode.known if mode.survey else ())
        for backend in backends
        if backend.info.reason is None
        and kind_of(backend.info.spec) != "recording"
        and entry.witness.recipe.family in families
        and entry.applies_to(backend.info, run.environment["torch"])
        and not (entry.witness.against and engine.info(entry.witness.against).reason)
    ]
    return found[mode.shard[0] :: mode.shard[1]]


def _absent(run: Run, results: Sequence[Result], mode: Mode) -> list[str]:
    """A shard may have had no work for a backend, so it insists only that the backend could have run."""
    ran = {name for result in results if result.verdict is not Verdict.SKIPPED for name in result.backends}
    return [
        f"Required backend {info.name} did not run: {info.reason or 'no case was compared with it'}"
        for info in run.backends
        if info.spec in mode.required and (info.reason or (info.name not in ran and mode.shard[1] == 1))
    ]


def _with_reproducers(engine: Engine, run: Run, origins: dict[int, Job], folder: Path, advance: Advance) -> Run:
    infos = {info.name: info for info in run.backends}
    shrunk: dict[int, Result] = {}
    for finding in digest.findings(run):
        result, cause, job = finding.example, finding.cause, origins[id(finding.example)]
        if not finding.failed or cause.verdict is Verdict.ERROR or job.operation != "quantize":
            continue
        if len(shrunk) == _MOST_REPRODUCERS:
            break
        advance(len(shrunk), None, f"shrinking {cause.id}")
        group = [infos[name] for name in ([cause.backend] if cause.backend else result.backends)]
        with suppress(WorkerLost):  # The finding stands without its reproducer.
            if (paths := engine.call("shrink", job, group, cause, folder)) and id(result) not in shrunk:
                shrunk[id(result)] = replace(result, reproducer=paths[0], script=paths[1])
    return replace(run, results=tuple(shrunk.get(id(result), result) for result in run.results))
