"""One input, put to any number of backends. Each runs once and is judged once, however many pairs it is in."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from ...backends import reference
from ...backends.reference.dialects import without
from ...backends.spec import Quantized, Task
from ...backends.spec.formats import raw_bits
from ...cases.case import Case
from ...cases.encoded import every_code
from ...cases.source import Source
from ...reports.causes import under_variation
from ...reports.model import Cause, Reach, Result, Skip, Verdict
from ..diagnosis import Attribution, unless_it_fails
from ..diagnosis.dialect.profile import profile_of
from ..diagnosis.faults.blame import blame
from ..diagnosis.faults.noise import faults_between_calls, faults_in_the_noise
from ..diagnosis.impact import measured
from ..judge import Judgement, allowances, judge
from ..judge.allowances import Allowance
from ..judge.fused.intermediate import elements_with_a_choice
from ..judge.noise import ENOUGH_DRAWS
from ..judge.rules import Rule
from ..mismatch.excerpt import excerpt, heat
from ..subjects.outcome import Outcome
from ..subjects.subject import Subject
from ..subjects.worker import tell
from .floors import loss_of

MODIFIES_INPUT = Attribution("modifies-input", "the call changes its input")

_UNEXPLAINED = Attribution("unexplained", "the output breaks the recipe; the cause is unexplained")


class Trial:
    def __init__(self, task: Task, source: Source) -> None:
        self.task = task
        self.source = source
        self.instabilities: dict[Subject, str | None] = {}
        """By backend: the variation under which its plain call disagrees with itself."""
        self._outcomes: dict[Subject, Outcome] = {}
        self._decoded: dict[Subject, Outcome] = {}
        self._judgements: dict[Subject, Judgement] = {}
        self._between_calls: dict[Subject, list[Attribution]] = {}
        self._faults: dict[Subject, list[Attribution]] = {}

    def outcome(self, subject: Subject, guard_input: bool = False) -> Outcome:
        """Our own backends are given the input itself, to save a copy. With `guard_input` they too are checked."""
        if subject.restriction.instead:
            return subject.restriction.instead
        if subject not in self._outcomes:
            x = self.task.x
            kept = x.clone() if guard_input and subject.backend.trusted and not subject.backend.replays else None
            self._outcomes[subject] = subject.quantize(self.task)
            with unless_it_fails():
                self._outcomes[subject] = subject.with_advice(self.task, self._outcomes[subject])
            if kept is not None and not torch.equal(raw_bits(kept), raw_bits(x)):
                self._outcomes[subject] = replace(self._outcomes[subject], modified_input=True)
                raw_bits(x).copy_(raw_bits(kept))
        return self._outcomes[subject]

    def adopt(self, subject: Subject, outcome: Outcome) -> None:
        """In place of a call."""
        self._outcomes[subject] = outcome

    def output(self, subject: Subject) -> Quantized:
        """For a backend that has given one."""
        return self.outcome(subject).outputs[0]

    def judgement(self, subject: Subject) -> Judgement:
        if subject not in self._judgements:
            recipe = self.task.recipe
            self._judgements[subject] = judge(self.task, self.output(subject), subject.last_placements.get(recipe))
            if self._judgements[subject].valid and (placement := self._judgements[subject].placement):
                subject.last_placements[recipe] = placement
        return self._judgements[subject]

    def task_of(self, subject: Subject) -> Task:
        """For a fused kernel, with the intermediate under which it was judged."""
        return self.judgement(subject).task if self.task.recipe.transform else self.task

    def is_valid(self, subject: Subject) -> bool:
        valid_alone = self.judgement(subject).valid and not self.outcome(subject).modified_input
        return valid_alone and not self.faults_between_calls(subject)

    def faults_between_calls(self, subject: Subject) -> list[Attribution]:
        if subject not in self._between_calls:
            self._between_calls[subject] = []
            if self.task.recipe.stochastic and self.judgement(subject).valid and not subject.backend.replays:
                found = faults_between_calls(subject, self.task, self.output(subject), self.judgement(subject))
                self._between_calls[subject] = found
        return self._between_calls[subject]

    def faults(self, subject: Subject) -> list[Attribution]:
        """Why it is not valid. Diagnosis is not asked about an output that is."""
        if self.is_valid(subject):
            return []
        if subject not in self._faults:
            self._announce(subject)
            faults = [_UNEXPLAINED]
            with unless_it_fails():
                faults = blame(subject, self.task, self.output(subject), self.judgement(subject))
            faults += self.faults_between_calls(subject) or self._noise_behind(faults, subject)
            if self.outcome(subject).modified_input:
                faults.append(MODIFIES_INPUT)
            self._faults[subject] = faults
        return self._faults[subject]

    def _announce(self, subject: Subject) -> None:
        """The verdict does not wait for its cause, unless that might excuse it."""
        if subject.excused:
            return
        judgement = self.judgement(subject)
        judged = judgement.layers[0]
        rule = "its noise must be unbiased and independent" if judgement.noise else "its output breaks the recipe"
        if len(judged.wrong):
            rule = Rule(int(judged.broken.max())).text
        reach = Reach(self.source.reach)
        cause = Cause("undiagnosed", Verdict.WRONG, rule, subject.name, len(judged.wrong), reach=reach)
        result = Result(Verdict.WRONG, str(self.task.recipe), self.source.id, (subject.name,), causes=(cause,))
        tell(replace(result, reach=reach, input_options=self.source.options))

    def _noise_behind(self, faults: Sequence[Attribution], subject: Subject) -> list[Attribution]:
        """A fault that ends the judge's work before it has tested all of the noise may be one that is excused."""
        if not self.task.recipe.stochastic or any(fault.id not in subject.excused for fault in faults):
            return []
        found = faults_in_the_noise(subject, self.task, self.output(subject), self.judgement(subject))
        return [fault for fault in found if fault.id not in subject.excused]

    def tallied(self, result: Result, judged: Sequence[Subject] = ()) -> Result:
        """With how much it rests on. Blocks that were only compared all count, unless there is nothing in them."""
        ordinary = result.reach is Reach.ORDINARY
        layers = {subject.name: self.judgement(subject).layers[0] for subject in judged}
        allowed: Counter[Allowance] = Counter()
        for layer in layers.values():
            allowed |= Counter({allowance: len(blocks) for allowance, blocks in layer.allowed.items()})
        live = self.task.blocks.live if self.task.recipe.experts else None
        blocks = self.task.grid.count if live is None else int(live.sum())
        hollow = sum(allowed[each] for each in allowances.UNJUDGED)
        if ordinary:
            result = replace(result, losses=tuple(filter(None, map(loss_of, layers, layers.values()))))
            lost = max((loss.blocks for loss in result.losses), default=0)
            hollow = max(hollow + lost, sum(allowed[each] for each in allowances.SHOWING_NOTHING))
        if ordinary and not isinstance(self.source, Case):
            hollow += self._zero_blocks - (self.task.grid.count - blocks)
        if judged:
            result = self._with_counts_of_elements(result, judged)
        if ordinary and result.drawn is not None and result.drawn < ENOUGH_DRAWS and all(map(self.is_valid, judged)):
            hollow = blocks
        by_id = {allowance.id: number for allowance, number in allowed.items()}
        return replace(result, blocks=blocks, judged=max(blocks - hollow, 0), allowed=by_id)

    def _with_counts_of_elements(self, result: Result, judged: Sequence[Subject]) -> Result:
        judgements = [self.judgement(subject) for subject in judged]
        elements = self.output(judged[0]).codes.numel()
        if self.task.recipe.transform:
            tasks = [judgement.task for judgement in judgements]
            choices = max(map(elements_with_a_choice, tasks, map(self.output, judged)))
            result = replace(result, elements=elements, choices=choices)
        if self.task.recipe.stochastic:
            drawn = min(judgement.draws.count if judgement.draws else 0 for judgement in judgements)
            result = replace(result, elements=elements, drawn=drawn)
        return result

    def cause(
        self, result: Result, found: Attribution, verdict: Verdict, backend: str | None, outputs: Sequence[Quantized]
    ) -> Cause:
        """With its reach and its harm."""
        with unless_it_fails():
            culprit = next((subject for subject in self._outcomes if subject.name == backend), None)
            floors = (
                without(profile_of(culprit, self.task.recipe.without_nesting).floors, [found.id]) if culprit else {}
            )
            return measured(found, verdict, backend, self.task, result.reach or Reach.EDGE, outputs, floors)
        return replace(found.cause(verdict, backend), reach=result.reach)

    @cached_property
    def _zero_blocks(self) -> int:
        return self.task.grid.count - int(self.task.blocks.x.any(dim=1).sum())

    @cached_property
    def encoded(self) -> Quantized:
        """What every decoder is given."""
        return every_code(self.task) if self.source.for_decoders else reference.quantize(self.task, {})

    def decoded(self, subject: Subject) -> Outcome:
        if subject.restriction.instead:
            return subject.restriction.instead
        if subject not in self._decoded:
            self._decoded[subject] = subject.dequantize(self.task, self.encoded)
        return self._decoded[subject]

    def illustrated(self, result: Result, outputs: Mapping[str, Quantized], differing: Tensor) -> Result:
        """With the first block, and a map of the numbered ones."""
        if not len(differing):
            return result
        shown = excerpt(self.task, outputs, first_block(result, differing))
        return replace(result, excerpt=shown, heat=heat(self.task, differing))


def first_block(result: Result, blocks: Tensor) -> int:
    """The first block of the worst cause that has any."""
    return next((cause.first_block for cause in result.causes if cause.first_block is not None), int(blocks[0]))


def unfinished(blank: Result, outcomes: Sequence[Outcome]) -> Result | None:
    """The result when one of its backends, whose outcomes these are, failed or declined. None if all gave an output."""
    named = list(zip(blank.backends, outcomes, strict=True))
    if failures := [(name, outcome.failure) for name, outcome in named if outcome.failure]:
        causes = []
        for name, failure in failures:
            text = failure.text + failure.advice
            cause = Cause(under_variation(failure.cause, blank.variation), Verdict.ERROR, text, name)
            shows = {name: failure.shows} if failure.shows else {}
            causes.append(replace(cause, reach=blank.reach, harm=math.inf, shows=shows))
        detail = "\n".join(failure.detail for _, failure in failures if failure.detail)
        return replace(blank, reason=detail).with_causes(causes, Verdict.ERROR)
    for name, outcome in named:
        if outcome.refusal:
            skip = Skip.NEEDS_GPU if outcome.needs_gpu else None
            return replace(blank, reason=f"{name} {outcome.refusal}", skip=skip)
    return None
