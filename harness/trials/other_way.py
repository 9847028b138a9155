"""Of a kernel's row-wise and column-wise output, the one that the recipe does not describe gets the same check."""

import weakref
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from ...backends.native.two_ways import orientation, the_other_way
from ...backends.spec import Quantized, Recipe, Task
from ...backends.spec.operands import with_usual_operands
from ...reports.model import Result, Verdict
from ..diagnosis.faults.noise import shared_between_outputs
from ..subjects.outcome import Outcome
from ..subjects.subject import Subject
from .jobs import Check
from .trial import Trial

_WORDS = {"rowwise": "column-wise", "columnwise": "row-wise"}

_turned: "weakref.WeakKeyDictionary[Subject, dict[Recipe, _Turned]]" = weakref.WeakKeyDictionary()


class _Turned(Subject):
    """The same backend, called under `recipe`, with its other output taken for its own."""

    def __init__(self, subject: Subject, recipe: Recipe) -> None:
        super().__init__(subject.caller, subject.name, subject.device)
        self._subject = weakref.proxy(subject)
        self._recipe = recipe
        self.excused = subject.excused
        self.pace = subject.pace

    def quantize(self, task: Task, variation: str | None = None) -> Outcome:
        return _other_of(self._subject.quantize(self._as_called(task), variation))

    def experiment(self, task: Task, variation: str | None = None) -> tuple[Quantized, ...]:
        return _other_of(Outcome(self._subject.experiment(self._as_called(task), variation))).outputs

    def _as_called(self, task: Task) -> Task:
        called = replace(task, recipe=self._recipe, intermediate=None)
        missing = [name for name in self._recipe.operands if getattr(called, name) is None]
        usual = with_usual_operands(called) if missing else called
        return replace(called, **{name: getattr(usual, name) for name in missing})


def _other_of(outcome: Outcome) -> Outcome:
    others = tuple(output.other for output in outcome.outputs if output.other)
    if outcome.outputs and not others:
        return Outcome(refusal="gives no second output for this input")
    return replace(outcome, outputs=others, modified_input=False)


def run_both_ways(check: Check, trial: Trial, subjects: Sequence[Subject]) -> Result:
    result = check.run(trial, subjects)
    if result.operation != "quantize" or result.verdict in (Verdict.SKIPPED, Verdict.ERROR):
        return result
    outputs = [trial.output(subject) for subject in subjects]
    if not all(output.other for output in outputs):
        return result
    if len({output.other_is_plain for output in outputs}) > 1:
        return replace(result, note="Only one side transforms its second output, so those were not compared")

    recipe = trial.task.recipe
    views = [_turned.setdefault(each, {}).setdefault(recipe, _Turned(each, recipe)) for each in subjects]
    transposed = Trial(the_other_way(trial.task, outputs[0].other_is_plain), trial.source)
    for subject, view in zip(subjects, views, strict=True):
        transposed.adopt(view, _other_of(trial.outcome(subject)))
    other = check.run(transposed, views)

    # Block numbers belong to one output's grid, so they are left out.
    where = f"in the {_WORDS[orientation(recipe)]} output"
    causes = [replace(cause, text=f"{where}, {cause.text}", first_block=None) for cause in other.causes]
    if recipe.stochastic and not check.variation:
        for subject, view in zip(subjects, views, strict=True):
            if shared := shared_between_outputs(trial.judgement(subject), transposed.judgement(view)):
                causes.append(trial.cause(result, shared, Verdict.WRONG, subject.name, [trial.output(subject)]))
    shown = other if other.verdict.rank > result.verdict.rank else result
    both = replace(
        shown,
        recipe=result.recipe,
        blocks=result.blocks + other.blocks,
        judged=(result.judged or 0) + (other.judged or 0),
        allowed=dict(Counter(result.allowed) + Counter(other.allowed)),
        elements=result.elements + other.elements,
        choices=result.choices + other.choices,
        losses=result.losses + other.losses,
        drawn=None if result.drawn is None else result.drawn + (other.drawn or 0),
    )
    return both.with_causes([*result.causes, *causes], result.verdict)
