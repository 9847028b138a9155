"""Runs a plan and gathers a `Run`: results, known differences, reproducers, and what was left undone."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ...backends.errors import UsageError
from ...reports import digest
from ...reports.model import Result, Run, Verdict
from ..subjects.naming import BackendSpec
from ..subjects.worker import WorkerLost
from ..trials.jobs import Description, Job, Step
from ..trials.reproduce import save_reproducer
from ..trials.session import Session
from .known import KnownDifference, mark_known
from .plan import Plan
from .steps import check_for, jobs_for
from .supervisor import Supervisor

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


def execute(supervisor: Supervisor, specs: Sequence[str], plan: Plan, mode: Mode, run: Run, advance: Advance) -> Run:
    """Fills in `run`. After Ctrl-C it returns the results so far."""
    results: list[Result] = []
    problems: list[str] = []
    try:
        backends = _describe(supervisor, specs, plan, advance)
        run = replace(
            run,
            backends=tuple(backend.info for backend in backends if _is_shown(backend, mode)),
            notes=(*plan.notes, *supervisor.call(Session.notes)),
            plan=plan.digest,
        )
        if not mode.survey:
            refuse_unless_runnable(backends, plan)
        jobs = [job for item in plan.shard(*mode.shard) for job in jobs_for(item, backends, mode.pairs, mode.alone)]
        infos = {info.name: info for info in run.backends}
        answers = supervisor.run_all(jobs)
        for done, job in enumerate(jobs):
            advance(done, len(jobs), f"{job.recipe} {job.source.id}")
            results += [mark_known(result, mode.known, infos, run.environment["torch"]) for result in next(answers)]
        for spec, entry in _witnesses(supervisor, backends, plan, mode, run):
            advance(len(jobs), len(jobs), f"known difference {entry.backend} {entry.cause}")
            if complaint := entry.try_witness(spec, supervisor.run).complaint:
                problems.append(complaint)
        problems += [*_absent(run, results, mode), *supervisor.problems()]
        run = replace(run, results=tuple(results), problems=tuple(problems), notes=(*run.notes, *supervisor.notes()))
        return _with_reproducers(supervisor, run, jobs, mode.out, advance) if mode.out else run
    except KeyboardInterrupt:
        return replace(run, results=tuple(results), problems=tuple(problems), interrupted=True)


def refuse_unless_runnable(backends: Sequence[Description], plan: Plan) -> None:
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


def _describe(supervisor: Supervisor, specs: Sequence[str], plan: Plan, advance: Advance) -> list[Description]:
    backends = []
    for spec in specs:
        advance(0, None, f"loading {spec}")
        backends.append(supervisor.describe(spec, plan.recipes))
    return backends


def _is_shown(backend: Description, mode: Mode) -> bool:
    return not mode.survey or bool(backend.offers) or not backend.loaded or backend.info.spec in mode.required


def _witnesses(
    supervisor: Supervisor, backends: Sequence[Description], plan: Plan, mode: Mode, run: Run
) -> list[tuple[str, KnownDifference]]:
    if not mode.survey:
        return []
    families = {recipe.family for recipe in plan.recipes}
    live = [
        backend.info
        for backend in backends
        if backend.info.reason is None and BackendSpec.parse(backend.info.spec).kind != "recording"
    ]
    found = [
        (info.spec, entry)
        for entry in mode.known
        if entry.witness.recipe.family in families
        for info in live
        if entry.applies_to(info, run.environment["torch"])
        and not (entry.witness.against and supervisor.info(entry.witness.against).reason)
    ]
    index, count = mode.shard
    return found[index::count]


def _absent(run: Run, results: Sequence[Result], mode: Mode) -> list[str]:
    """A shard may have had no work for a backend, so it asks only that the backend could have run."""
    ran = {name for result in results if result.verdict is not Verdict.SKIPPED for name in result.backends}
    return [
        f"Required backend {info.name} did not run: {info.reason or 'no case was compared with it'}"
        for info in run.backends
        if info.spec in mode.required and (info.reason or (info.name not in ran and mode.shard[1] == 1))
    ]


def _with_reproducers(supervisor: Supervisor, run: Run, jobs: Sequence[Job], folder: Path, advance: Advance) -> Run:
    origins = [(job, step) for job in jobs for step in job.steps]
    infos = {info.name: info for info in run.backends}
    results = list(run.results)
    saved = 0
    for finding in digest.findings(run):
        cause = finding.cause
        job, step = origins[finding.position]
        if not finding.failed or cause.verdict is Verdict.ERROR or not step.check.shrinks:
            continue
        if saved == _MOST_REPRODUCERS:
            break
        advance(saved, None, f"shrinking {cause.id}")
        group = [infos[name] for name in ([cause.backend] if cause.backend else finding.example.backends)]
        again = Step(check_for(job.source, len(group), job.variation), tuple(info.spec for info in group))
        with suppress(WorkerLost):  # The finding stands without its reproducer.
            paths = supervisor.call(save_reproducer, job.only(again), group, cause, folder)
            if paths and results[finding.position].reproducer is None:
                results[finding.position] = replace(finding.example, reproducer=paths.reproducer, script=paths.script)
                saved += 1
    return replace(run, results=tuple(results))
