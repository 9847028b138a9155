"""Saves the smallest input that still shows a finding, and a script that shows it without samebits."""

from collections.abc import Sequence
from pathlib import Path

import torch

from ...backends.spec import Task
from ...cases.source import SMALL_INPUT
from ...reports.model import BackendInfo, Cause, Verdict
from ..diagnosis.dialect.profile import expected_of
from ..stored import reproducer
from ..stored.files import write_file
from ..subjects.pace import clock
from .host import threads_for
from .jobs import Job
from .other_way import run_both_ways
from .script import plain_call, script, varied_call
from .session import Session
from .shrink import shrink
from .trial import Trial


def save_reproducer(
    session: Session, job: Job, infos: Sequence[BackendInfo], cause: Cause, folder: Path, seconds: float
) -> tuple[str, str | None] | None:
    """The paths of the reproducer and of its script. `job` has one step, which is taken with the backends of `infos`.

    Shrinking stops after about so many seconds. None if the cause does not show again, or only on a large case.
    """
    with threads_for(job.source), torch.no_grad():
        return _save(session, job, infos, cause, folder, seconds)


def _save(
    session: Session, job: Job, infos: Sequence[BackendInfo], cause: Cause, folder: Path, seconds: float
) -> tuple[str, str | None] | None:
    subjects = [session.subject(info.spec, info.name) for info in infos]

    def shown(task: Task) -> Cause | None:
        causes = run_both_ways(job.steps[0].check, Trial(task, job.source), subjects).causes
        return next((found for found in causes if (found.id, found.verdict) == (cause.id, cause.verdict)), None)

    whole = session.trial(job.recipe, job.source).task
    paces = [subject.pace for subject in subjects]
    if any(pace.is_slow(job.recipe) for pace in paces):
        seconds /= 3
    deadline = clock(paces) + seconds
    task = shrink(whole, cause.first_block, lambda smaller: shown(smaller) is not None, lambda: clock(paces) < deadline)
    if (task.x.numel() > SMALL_INPUT and job.source.follows_from_id) or (last := shown(task)) is None:
        return None  # A case's id is a better reproducer than a large file.
    output = next(iter(subjects[0].quantize(task).outputs), None)

    header = reproducer.Header(
        recipe=str(job.recipe),
        backends=tuple(infos),
        cause=cause.id,
        text=last.text,
        found_in=job.source.id,
        environment=session.environment(),
        variation=job.variation,
        settings=task.settings(),
    )
    who = "-vs-".join(reproducer.file_name(info) for info in infos)
    path = folder / f"{who}-{job.recipe.slug}-{cause.id}.safetensors"
    reproducer.write(path, header, task, output)

    call = subjects[0].caller.standalone(task) if cause.verdict is Verdict.WRONG and output else None
    if call is None or output is None:
        return str(path), None
    if job.variation:
        ending = varied_call(job.variation)
    else:
        expected = expected_of(subjects[0], task, output, last.first_block)
        ending = plain_call(call.form, task, output, expected, last.first_block)
    write_file(path.with_suffix(".py"), script(call, header, path, subjects[0].own_device, ending))
    return str(path), str(path.with_suffix(".py"))
