"""Runs a plan and gathers a `Run`: results, known differences, what was left untested, and reproducers."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import methodcaller
from typing import Any

from ...backends.errors import CannotRun, UsageError, comma_list, fold
from ...reports.coverage import with_coverage
from ...reports.model import BackendInfo, Result, Run, Skip
from ..subjects.naming import BackendSpec
from ..subjects.worker import listening
from ..trials.jobs import Description
from .known import Excuses, KnownDifference
from .mode import Mode
from .plan import Plan
from .reproducers import with_reproducers
from .steps import jobs_for, without_repeats
from .supervisor import Supervisor

Advance = Callable[[int, int | None, str], None]


def execute(
    supervisor: Supervisor,
    specs: Sequence[str],
    plan: Plan[Any],
    mode: Mode,
    known: Sequence[KnownDifference],
    command: str,
    advance: Advance,
    on_failure: Callable[[Run], None] = lambda _: None,
) -> Run:
    """After Ctrl-C it returns the results so far. `on_failure` gets the run as it stands when it first fails."""
    index, count = mode.shard
    run = Run(
        command,
        supervisor.environment(),
        backends=(),
        results=(),
        seed=plan.seed,
        require=mode.require,
        excuses_known=mode.excuses_known,
        shard=f"{index + 1}/{count}" if count > 1 else None,
        plan=plan.digest,
        allow=mode.allow,
        wanted=plan.wanted,
    )
    excuses = Excuses(known, supervisor, run.environment["torch"])
    results: list[Result] = []
    undiagnosed: list[Result] = []
    """The wrong outputs of the job in hand."""
    has_failed = False

    def consider(result: Result) -> None:
        nonlocal has_failed
        if not has_failed and not mode.excuses_known and run.status(result) == "failed":
            has_failed = True
            on_failure(replace(run, results=(result,), interrupted=True))

    def on_wrong_output(result: Result) -> None:
        undiagnosed.append(result)
        consider(result)
        advance(done, len(jobs), f"finding the cause in {result.recipe} {result.case}")

    try:
        backends = []
        for spec in specs:
            advance(0, None, f"loading {spec}")
            backends.append(supervisor.describe(spec, plan.recipes))
        if not mode.survey:
            refuse_unless_runnable(backends, plan)
        run = _with_backends(replace(run, notes=tuple(supervisor.call(methodcaller("notes")))), backends, plan, mode)
        causes = excuses.causes_of(run.backends) if mode.excuses_known else ()
        jobs = without_repeats(
            job for item in plan.shard(index, count) for job in jobs_for(item, backends, mode, causes)
        )
        run = replace(run, is_an_empty_shard=count > 1 and not jobs)
        answers = supervisor.run_all(jobs)
        for done, job in enumerate(jobs):
            advance(done, len(jobs), f"{job.recipe} {job.source.id}")
            with listening(on_wrong_output):
                answer = next(answers)
            results += answer
            undiagnosed.clear()
            for result in answer:
                consider(result)
        run = _with_results(run, results, excuses)
        run = _with_testimonies(run, plan, mode, excuses, advance)
        run = replace(run, problems=(*run.problems, *supervisor.problems()), notes=(*run.notes, *supervisor.notes()))
        if mode.needs_evidence:
            run = with_coverage(run)
        return with_reproducers(supervisor, run, jobs, mode.out, advance) if mode.out else run
    except KeyboardInterrupt:
        excuses.may_run_witnesses = False
        return replace(_with_results(run, [*results, *undiagnosed], excuses), interrupted=True)


def refuse_unless_runnable(backends: Sequence[Description], plan: Plan[Any]) -> None:
    """Backends that were named must be able to take part."""
    for backend in backends:
        if backend.info.reason:
            install = f". To install it: {backend.info.install}" if backend.info.install else ""
            refusal = CannotRun if backend.loaded else UsageError
            raise refusal(f"{backend.info.name} cannot run here: {backend.info.reason}{install}")
    if not frozenset.intersection(*(backend.offers for backend in backends)):
        wanted = str(plan.recipes[0]) if len(plan.recipes) == 1 else "any of the recipes asked for"
        idle = [backend.info.name for backend in backends if not backend.offers]
        names = " and ".join(backend.info.name for backend in backends)
        problem = f"{idle[0]} does not offer {wanted}" if idle else f"{names} have no recipe in common"
        raise UsageError(f"{problem}; samebits backends lists who offers what")


def _with_backends(run: Run, backends: Sequence[Description], plan: Plan[Any], mode: Mode) -> Run:
    shown = [each for each in backends if each.offers or not each.loaded or each.info.spec in mode.required]
    required = [each.info for each in shown if not mode.survey or each.info.spec in (*mode.required, *mode.named)]
    notes = [*plan.notes, *run.notes]
    for backend in backends:
        if backend.takes_recipe and plan.untried:
            notes.append(f"{backend.info.name} takes the recipe as an argument, and was not tried on {plan.untried}")
    return replace(
        run,
        backends=tuple(backend.info for backend in shown),
        required=tuple(info.name for info in required),
        problems=tuple(f"Required backend {info.name} did not run: {info.reason}" for info in required if info.reason),
        notes=tuple(notes),
    )


def _with_results(run: Run, results: Sequence[Result], excuses: Excuses) -> Run:
    infos = {info.name: info for info in run.backends}
    unreadable = dict.fromkeys(result.reason for result in results if result.skip is Skip.UNREADABLE)
    return replace(run, results=tuple(excuses.mark(result, infos) for result in results), bad_input=tuple(unreadable))


def _with_testimonies(run: Run, plan: Plan[Any], mode: Mode, excuses: Excuses, advance: Advance) -> Run:
    """The entries that bear on the plan are dealt out among its shards."""
    if not mode.excuses_known:
        return run
    recipes = plan.recipes
    families = {recipe.family for recipe in recipes} if mode.survey else set()
    witnessed = [
        (entry, info)
        for entry in excuses.entries
        if entry.witness.recipe.family in families or any(map(entry.is_for, recipes))
        for info in run.backends
        if info.reason is None and entry.applies_to(info, run.environment["torch"])
        if not (_has_switches(info) and entry.is_shipped)
        if mode.survey or (entry.witness.against is None) == mode.alone
    ]
    index, count = mode.shard
    for entry, info in witnessed[index::count]:
        advance(0, None, f"known difference {entry.backend} {entry.cause}")
        complaint = excuses.testimony(entry, info).complaint
        if complaint and entry.is_on_trial(info, run.environment["torch"]):
            run = replace(run, notes=(*run.notes, entry.mended_in(info)))
        elif complaint:
            run = replace(run, problems=(*run.problems, complaint))
    return run


def _has_switches(info: BackendInfo) -> bool:
    """Shipped entries are about a library's defaults, so under a switch it is no news if one does not show."""
    options = comma_list([BackendSpec.parse(info.spec).options])
    return any(not fold(option).startswith("version=") for option in options)
