"""What the commands that describe a backend ask of the worker."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from ...backends.spec import Recipe, Task
from ...cases.source import NoInput, Source
from ...reports.model import BackendInfo
from ..diagnosis.dialect.profile import profile_of
from ..diagnosis.explain import Explanation, explain
from ..stored.recording import Recorded
from .host import threads_for
from .session import Session
from .trial import MODIFIES_INPUT


def explain_dialect(session: Session, info: BackendInfo, recipe: Recipe, seed: int) -> Explanation:
    subject = session.subject(info.spec, info.name)
    with threads_for(None):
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


def call_to_record(session: Session, info: BackendInfo, recipe: Recipe, source: Source) -> Recorded | None:
    """None where the recipe does not apply to this input or this machine."""
    subject = session.subject(info.spec, info.name)
    with threads_for(source), torch.no_grad():
        try:
            trial = session.trial(recipe, source)
        except NoInput:
            return None
        if trial.task.unsupported() or subject.caller.cannot_run(recipe):
            return None
        outcome = trial.outcome(subject, guard_input=True)
    blank = Recorded(source, replace(trial.task), dialect=profile_of(subject, recipe).declared)
    if outcome.failure:
        return replace(blank, failure=(outcome.failure.cause, outcome.failure.text))
    if outcome.modified_input:
        return replace(blank, failure=(MODIFIES_INPUT.id, MODIFIES_INPUT.text))
    if outcome.refusal:
        return replace(blank, refusal=outcome.refusal)
    return replace(blank, output=replace(outcome.outputs[0], native={}), remarks=subject.remarks(recipe))


def peak_memory(session: Session) -> int:
    """The most GPU memory that tensors have held since the last time this was asked."""
    peak = torch.cuda.max_memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    return peak
