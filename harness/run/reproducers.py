"""Gives the findings that fail a run their reproducers. A finding stands without one if it cannot be saved."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...backends.errors import UsageError
from ...backends.gemm.product import Product
from ...cases.case import Case
from ...reports.findings import findings
from ...reports.model import Run, Verdict
from ..gemm.reproduce import save_gemm_reproducer
from ..subjects.naming import runs_own_code
from ..subjects.worker import WorkerLost
from ..trials.jobs import AnyJob, Step
from ..trials.reproduce import save_reproducer
from .steps import check_for
from .supervisor import Supervisor

_MOST = 8
_SECONDS_OF_SHRINKING = 3.0
"""For the first finding. Each later one gets less."""


def with_reproducers(
    supervisor: Supervisor, run: Run, jobs: Sequence[AnyJob], folder: Path, advance: Callable[[int, None, str], None]
) -> Run:
    origins = [(job, step) for job in jobs for step in job.steps]
    infos = {info.name: info for info in run.backends}
    results = list(run.results)
    notes = list(run.notes)
    saved = 0
    for finding in findings(run):
        cause = finding.cause
        job, step = origins[finding.position]
        if not finding.failed or cause.verdict is Verdict.ERROR or not step.check.shrinks:
            continue
        if saved == _MOST:
            break
        advance(saved, None, f"shrinking {cause.id}")
        group = [infos[name] for name in ([cause.backend] if cause.backend else finding.example.backends)]
        again = Step(check_for(job.source, len(group), job.variation), tuple(info.spec for info in group))
        if job.terms.paced and isinstance(job.source, Case):  # The case may have been given another shape.
            job = replace(job, source=Case.parse(finding.example.case))
        try:
            seconds = _SECONDS_OF_SHRINKING / (saved + 1)
            save: Any = save_gemm_reproducer if isinstance(job.recipe, Product) else save_reproducer
            paths = supervisor.call(save, job.only(again), group, cause, folder, seconds)
        except (WorkerLost, UsageError, RuntimeError) as error:
            notes.append(f"No reproducer was saved: {str(error).strip().splitlines()[-1]}")
            continue
        if paths and results[finding.position].reproducer is None:
            reproducer, script = paths
            named = again.specs if any(map(runs_own_code, again.specs)) else ()
            shown = replace(finding.example, reproducer=reproducer, script=script, replay_with=named)
            results[finding.position] = shown
            saved += 1
    return replace(run, results=tuple(results), notes=tuple(dict.fromkeys(notes)))
