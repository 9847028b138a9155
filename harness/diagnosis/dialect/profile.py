"""What is known of one backend's arithmetic for one recipe. It is found out only when a mismatch asks for it."""

import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from ....backends import reference
from ....backends.reference.arithmetic import NeedsGpu
from ....backends.reference.dialects import departures, knobs_for, without, without_defects
from ....backends.reference.knobs import Dialect
from ....backends.spec import Quantized, Recipe, Task
from ....backends.spec.formats import INPUT_DTYPES
from ....backends.spec.grid import ceil_div
from ....cases.case import Case
from ....cases.shapes import usual_shape
from ....cases.suites import probes
from ...judge.blocks import judge_blocks
from ...judge.evidence import Evidence
from ...judge.fused.intermediate import with_intermediate
from ...judge.fused.placements import count_faults, effect_of, placements_of, readings
from ...judge.nested import layers
from ...subjects.declarations import Sample
from ...subjects.subject import Subject
from .observation import Observation, telling_blocks
from .search import fit, is_contradicted, without_chance_defects

_MOST_FRUITLESS_FITS = 2
_MOST_PARTIAL_FITS = 3
_MOST_BLOCKS = 2048
_ROWS_OF_A_SLOW_PROBE = 2

_profiles: "weakref.WeakKeyDictionary[Subject, dict[Recipe, Profile]]" = weakref.WeakKeyDictionary()


def profile_of(subject: Subject, recipe: Recipe) -> "Profile":
    """It lasts as long as the subject does."""
    known = _profiles.setdefault(subject, {})
    if recipe not in known:
        known[recipe] = Profile(weakref.proxy(subject), recipe)
    return known[recipe]


def is_valid_for(recipe: Recipe, task: Task, output: Quantized) -> bool:
    return not judge_blocks(Evidence.of(replace(task, recipe=recipe), output)).any()


def expected_of(subject: Subject, task: Task, output: Quantized, block: int | None) -> Quantized:
    """What the backend would give without its defects: the reference, as near to its dialect as is valid there."""
    dialect = without_defects(task.recipe, profile_of(subject, task.recipe.without_nesting).dialect)
    if block is not None and dialect:
        layer = layers(task, output)[0]
        try:
            near = Observation.of(layer.task, layer.output, torch.tensor([block], device=task.x.device)).redone(dialect)
            dialect = {} if judge_blocks(near.evidence).any() else dialect
        except NeedsGpu:
            dialect = {}
    if task.recipe.transform and not task.intermediate:
        task = profile_of(subject, task.recipe).completed(task, output)
    try:
        return reference.quantize(task, dialect)
    except NeedsGpu:
        return reference.quantize(task, {})


class _Reread(Subject):
    """A backend whose outputs are taken in another way than declared."""

    def __init__(self, subject: Subject, recipe: Recipe, apply: Callable[[Task, Quantized], Any]) -> None:
        super().__init__(subject.caller, subject.name, subject.device)
        self._subject = subject
        self._recipe = recipe
        self._apply = apply
        self.pace = subject.pace

    def experiment(self, task: Task, variation: str | None = None) -> tuple[Quantized, ...]:
        declared = replace(task, recipe=self._recipe)
        reread = (self._apply(declared, output) for output in self._subject.experiment(declared, variation))
        return tuple(pair[1] for pair in reread if pair)

    def declaration(self, failing: Sample) -> None:
        """Its user has been told already."""


class Profile:
    def __init__(self, subject: Subject, recipe: Recipe) -> None:
        self.recipe = recipe
        self.device = subject.own_device
        self.declared: Dialect = departures(recipe, subject.backend.dialect(recipe, self.device))
        self.dialect = self.declared
        self.baselines: dict[torch.dtype, Any] = {}
        """What `blame` has found on ordinary data."""
        self.shown_faults: dict[tuple[str, torch.dtype], Any] = {}
        """By case family and dtype, the fault of the transform or of the noise that shows there."""
        self._reread: dict[Hashable, Subject] = {}
        self._subject = subject
        self._counterexamples: list[Observation] = []
        """Blocks that an earlier dialect missed, and which every later one must reproduce."""
        self._fruitless_fits = 0
        self._partial: list[Dialect] = []
        self._valid_for: dict[Recipe, bool] = {}

    @cached_property
    def probes(self) -> list[tuple[Task, Quantized]]:
        """The backend's output on the probe cases. Empty for a file, which cannot be asked."""
        lighter = partial(self._subject.pace.lightened, recipe=self.recipe, most_rows=_ROWS_OF_A_SLOW_PROBE)
        return list(self.probe(map(lighter, probes(self.recipe, 0))))

    @property
    def floors(self) -> Dialect:
        """The valid floors that its dialect is known to have so far."""
        valid = without_defects(self.recipe, self.dialect)
        return {name: valid[name] for name in ("epsilon", "scale-floor") if name in valid}

    def probe(self, cases: Iterable[Case]) -> Iterator[tuple[Task, Quantized]]:
        for case in cases:
            task = case.task(self.recipe, self.device)
            if (output := self._subject.output(task)) is not None:
                yield self.completed(task, output), output

    def completed(self, task: Task, output: Quantized) -> Task:
        """For a fused kernel, with the intermediate that goes best with the output under its usual placement."""
        if not task.recipe.transform:
            return task
        placement = self.placement_for(task) or placements_of(task)[0]
        return with_intermediate(task, output, placement)

    @cached_property
    def placements(self) -> list[str]:
        """Those that leave the fewest faults in a fused kernel's output for ordinary data. Empty for a file."""
        transform = self.recipe.transform
        faults = dict.fromkeys(transform.placements if transform else (), 0)
        asked = False
        for family, dtype in product(("normal", transform.stressed_by) if transform else (), INPUT_DTYPES):
            task = Case(family, usual_shape(self.recipe), dtype, 0).task(self.recipe, self.device)
            if (output := self._subject.output(task)) is not None:
                asked = True
                by_effect = {
                    effect_of(placement, task): min(count_faults(*each) for each in readings(task, output, placement))
                    for placement in placements_of(task)
                }
                for placement in faults:
                    faults[placement] += by_effect[effect_of(placement, task)]
        fewest = [placement for placement, count in faults.items() if count == min(faults.values())]
        return sorted(fewest, key=lambda placement: placement != self.declared.get("placement")) if asked else []

    def placement_for(self, task: Task) -> str | None:
        if not task.recipe.transform:
            return None
        return next(iter(self.placements), task.intermediate and task.intermediate.placement)

    @cached_property
    def observations(self) -> list[Observation]:
        return [Observation.of(task, output) for task, output in self.probes]

    def is_valid_for(self, other: Recipe) -> bool:
        if other not in self._valid_for:
            failing = sum(not is_valid_for(other, task, output) for task, output in self.probes)
            self._valid_for[other] = failing <= len(self.probes) // 10  # It may have another defect besides.
        return self._valid_for[other]

    def reread(self, way: Hashable, apply: Callable[[Task, Quantized], Any]) -> Subject:
        """The backend with `apply` after it, which reads in that `way`. It has a profile of its own."""
        if way not in self._reread:
            self._reread[way] = _Reread(self._subject, self.recipe, apply)
        return self._reread[way]

    def can_name(self, knob: str) -> bool:
        """Whether the knob's value may explain a valid difference. A defect may not, if it is only a guess."""
        value = self.dialect.get(knob)
        if value not in knobs_for(self.recipe)[knob].defects or self.declared.get(knob) == value:
            return True
        reset = without(self.dialect, [knob])
        return any(
            ((judge_blocks(seen.evidence) > 0) & seen.follows(self.dialect) & ~seen.follows(reset)).any()
            for seen in self.observations
        )

    def partial_dialect(self, wrong: Observation) -> Dialect | None:
        """For a backend that no one dialect fits: one that reproduces at least the blocks that it gets wrong."""

        def fits(dialect: Dialect) -> bool:
            return int(wrong.follows(dialect).sum()) >= max(0.6 * len(wrong), 2)

        if len(self._partial) < _MOST_PARTIAL_FITS and len(wrong) > 1 and not any(map(fits, self._partial)):
            found = fit(self.recipe, [wrong[torch.arange(min(len(wrong), _MOST_BLOCKS))]], self.dialect)
            alike = [seen for seen in self.observations if seen.dtype == wrong.dtype]
            self._partial.append(without_chance_defects(self.recipe, found, alike))
        return next(filter(fits, self._partial), None)

    def reproduces(self, task: Task, output: Quantized, blocks: Tensor) -> Tensor:
        """Which of the blocks the backend's dialect reproduces, after a search for a better one if some are missed."""
        own = Observation.of(task, output, blocks).to(self.device)
        followed = own.follows(self.dialect)
        if self._fruitless_fits < _MOST_FRUITLESS_FITS and not followed.all():
            # The output's other blocks must bear a new dialect out. For a recording they are all that can.
            finite = telling_blocks(Evidence.of(task, output))
            others = Observation.of(task, output, finite[:: ceil_div(len(finite) + 1, _MOST_BLOCKS)])
            followed = self._fit_again(own, followed, others.to(self.device))
        return followed.to(blocks.device)

    def _fit_again(self, observation: Observation, followed: Tensor, others: Observation) -> Tensor:
        missed = observation[(~followed).nonzero()[:_MOST_BLOCKS, 0]]
        kept = observation[followed.nonzero()[:_MOST_BLOCKS, 0]]
        seen = [*self.observations, *self._counterexamples, missed, kept, others]
        found = without_chance_defects(self.recipe, fit(self.recipe, seen, self.dialect), seen)
        guessed = [name for name, value in found.items() if self.declared.get(name) != value]
        self.dialect = without(found, [name for name in guessed if is_contradicted(found, name, seen)])
        followed = observation.follows(self.dialect)
        if followed.all():
            self._counterexamples.append(missed)
        elif all(each.follows(self.dialect).all() for each in self.observations):
            self._fruitless_fits += 1
        else:  # The probes are not all reproduced either, so another case will not help.
            self._fruitless_fits = _MOST_FRUITLESS_FITS
        return followed
