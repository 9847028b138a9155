"""What the commands that describe a backend ask of the worker."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from ...backends.spec.recipes import Recipe
from ...backends.spec.task import Task
from ...cases.source import NoInput, Source
from ...reports.model import BackendInfo
from ..diagnosis.explain import Explanation, explain
from ..diagnosis.profile import profile_of
from ..stored.recording import Recorded
from ..subjects.outcome import Outcome
from .session import Session


def explain_dialect(session: Session, info: BackendInfo, recipe: Recipe, seed: int) -> Explanation:
    subject = session.subject(info.spec, info.name)
    explanation = explain(subject, recipe, seed)
    return replace(explanation, remarks=subject.remarks(recipe))


def blocked_recipes(session: Session, info: BackendInfo, recipes: Sequence[Recipe]) -> dict[Recipe, str]:
    """The recipes for which the backend takes no ordinary matrix on this machine, with its reason."""
    caller = session.subject(info.spec, info.name).caller
    matrices = [torch.empty(256, 256, dtype=dtype) for dtype in (torch.bfloat16, torch.float32)]
    blocked = {}
    for recipe in recipes:
        reasons = [caller.declines(Task.of(recipe, x)) for x in matrices]
        if all(reasons):
            blocked[recipe] = reasons[0]
    return blocked


def output_to_record(session: Session, info: BackendInfo, recipe: Recipe, source: Source) -> Recorded | Outcome:
    """An `Outcome` says why there is none."""
    subject = session.subject(info.spec, info.name)
    try:
        trial = session.trial(recipe, source)
    except NoInput as error:
        return Outcome(refusal=str(error))
    if not trial.outcome(subject).outputs:
        return trial.outcome(subject)
    output = replace(trial.output(subject), native={})
    return Recorded(source, replace(trial.task), output, profile_of(subject, recipe).dialect, subject.remarks(recipe))


def peak_memory(session: Session) -> int:
    """The most GPU memory that tensors have held since the last time this was asked."""
    peak = torch.cuda.max_memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    return peak
