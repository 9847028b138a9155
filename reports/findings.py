"""A run's causes, each gathered once for its backend or pair, with how far it reaches and how much it harms."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from .model import Cause, Reach, Result, Run, Verdict, family_of

_Input = tuple[str, str, str | None, str]
"""A recipe, a case, a variation and an operation."""


SERIOUS = 0.1
"""From this much more error over all of the ordinary data, a fault is serious."""


class Change(NamedTuple):
    """How much of a pair's scales, codes or values a valid difference changes."""

    field: str
    share: float
    is_exact: bool
    """Where an output has other causes too, the share is only an upper bound."""


@dataclass
class Finding:
    """One cause, wherever it showed for one backend or pair."""

    who: str
    status: str
    """`failed`, `known`, `allowed`, or `passed` where the requirement lets its verdict pass."""
    cause: Cause
    example: Result
    position: int
    """Where the example stands among the run's results."""
    sightings: dict[_Input, Cause] = field(default_factory=dict)
    results: dict[_Input, Result] = field(default_factory=dict)
    """The result of each sighting."""
    ordinary: list[Result] = field(default_factory=list)
    """The results of its backend or pair on ordinary data, in the recipes where it shows."""

    @property
    def failed(self) -> bool:
        return self.status == "failed"

    @cached_property
    def reach(self) -> Reach | None:
        """None in results from before it was measured."""
        seen = {cause.reach for cause in self.sightings.values()}
        return next((reach for reach in Reach if reach in seen), None)

    @cached_property
    def harms(self) -> list[float]:
        """What it does on each input of the kind that `reach` names."""
        at_its_reach = (cause for cause in self.sightings.values() if cause.reach == self.reach)
        return [cause.harm for cause in at_its_reach if cause.harm is not None]

    @property
    def harm(self) -> float | None:
        return max(self.harms, default=None)

    @cached_property
    def fatal_on(self) -> Reach | None:
        """The most ordinary data on which it gives NaN or Inf, or no output."""
        seen = {cause.reach for cause in self.sightings.values() if cause.harm == math.inf}
        return next((reach for reach in Reach if reach in seen), None)

    @cached_property
    def worst_on_edge_data(self) -> tuple[float, Result] | None:
        """Its greatest harm there, and where."""
        on_edge_data = [
            (cause.harm, place) for place, cause in self.sightings.items() if cause.reach is Reach.EDGE and cause.harm
        ]
        if not on_edge_data:
            return None
        harm, place = max(on_edge_data, key=lambda each: each[0])
        return harm, self.results[place]

    @property
    def recipes(self) -> list[str]:
        return list(dict.fromkeys(recipe for recipe, *_ in self.sightings))

    @property
    def families(self) -> list[str]:
        return list(dict.fromkeys(map(family_of, self.recipes)))

    @property
    def backends(self) -> tuple[str, ...]:
        return (self.cause.backend,) if self.cause.backend else self.example.backends

    def shown_on(self, reach: Reach | None) -> list[Result]:
        return [self.results[place] for place, cause in self.sightings.items() if cause.reach is reach]

    def typical(self, reach: Reach | None) -> Result:
        """Its example, or else another result that shows it on such data."""
        shown = self.shown_on(reach)
        return self.example if any(result is self.example for result in shown) else shown[0]

    @cached_property
    def share(self) -> float | None:
        """Of the blocks of ordinary data, in the recipes where it shows on such data."""
        total = sum(result.blocks for result in self.comparable)
        blocks = sum(cause.blocks for cause in self.sightings.values() if cause.reach is Reach.ORDINARY)
        return min(blocks / total, 1.0) if total and blocks else None

    @cached_property
    def changes(self) -> list[Change]:
        """For a pair: on ordinary data if it shows there, and otherwise in one case."""
        shown = self.shown_on(self.reach) if self.reach is Reach.ORDINARY else [self.typical(self.reach)]
        totals: Counter[str] = Counter()
        for result in self.comparable or shown:
            totals.update({stage.field: stage.total for stage in result.stages})
        differing: Counter[str] = Counter()
        is_exact = True
        for result in shown:
            own = [cause for cause in result.causes if cause.id == self.cause.id]
            is_alone = len(own) == len(result.causes)
            is_exact &= is_alone
            part = 1.0 if is_alone else sum(cause.blocks for cause in own) / max(result.blocks, 1)
            differing.update(
                {stage.field: min(stage.differing, math.ceil(part * stage.total)) for stage in result.stages}
            )
        fields = (name for name in ("codes", "values", "scales") if differing[name] and totals[name])
        return [Change(name, min(differing[name] / totals[name], 1.0), is_exact) for name in fields]

    @cached_property
    def comparable(self) -> list[Result]:
        """The ordinary results for the recipes and operations in which it shows on ordinary data."""
        kinds = {(result.recipe, result.operation) for result in self.shown_on(Reach.ORDINARY)}
        return [result for result in self.ordinary if (result.recipe, result.operation) in kinds]


def findings(run: Run) -> list[Finding]:
    """What fails the run comes first. Then faults before dialects, and what matters most before the rest."""
    found: dict[tuple[str, str, str], Finding] = {}
    for position, result in enumerate(run.results):
        for cause in result.causes:
            who = cause.backend or " vs ".join(result.backends)
            status = run.status_of(cause)
            finding = found.setdefault((who, cause.id, status), Finding(who, status, cause, result, position))
            if _fitness(result, cause) > _fitness(finding.example, finding.cause):
                finding.cause = cause
                finding.example = result
                finding.position = position
            earlier = finding.sightings.get(_input_of(result))
            if earlier is None or cause.blocks > earlier.blocks:
                finding.sightings[_input_of(result)] = cause
                finding.results[_input_of(result)] = result
    shown = [finding for finding in found.values() if not _repeats_the_reference(finding, found)]
    _gather_ordinary_results(run, shown)
    return sorted(shown, key=_urgency)


def with_status(found: Sequence[Finding], *statuses: str) -> list[Finding]:
    return [finding for finding in found if finding.status in statuses]


def _input_of(result: Result) -> _Input:
    return result.recipe, result.case, result.variation, result.operation


def _fitness(result: Result, cause: Cause) -> tuple[int, ...]:
    """A result's block shows its first cause."""
    if result.module:
        return cause.first_block is not None, cause is result.causes[0], cause.verdict.rank
    nearness = -cause.reach.rank if cause.reach else 0
    is_fatal = cause.harm == math.inf and cause.reach is not Reach.EXTREME
    has_values = result.excerpt is not None and (result.is_of_a_gemm or any(result.excerpt.inputs))
    return cause is result.causes[0], is_fatal, nearness, result.reproducer is not None, has_values


def _repeats_the_reference(finding: Finding, found: Collection[tuple[str, str, str]]) -> bool:
    """Where a backend differs from the reference for some cause, its other pairs with that cause say nothing new."""
    pair = finding.example.backends
    if finding.cause.backend or "reference" in pair:
        return False
    return any((f"reference vs {name}", finding.cause.id, finding.status) in found for name in pair)


def _gather_ordinary_results(run: Run, found: Sequence[Finding]) -> None:
    ordinary: dict[tuple[str, str], dict[_Input, Result]] = defaultdict(dict)
    for result in run.results:
        # A decoder's case holds every code, so that a fault all over it reaches ordinary data.
        reaches_ordinary_data = result.reach is Reach.ORDINARY or result.operation != "quantize"
        if result.judged and reaches_ordinary_data and not result.variation:
            for who in {*result.backends, " vs ".join(result.backends)}:
                ordinary[who, result.recipe][_input_of(result)] = result
    for finding in found:
        finding.ordinary = [each for recipe in finding.recipes for each in ordinary[finding.who, recipe].values()]


def _urgency(finding: Finding) -> tuple[float, ...]:
    harm = (finding.harm or 0.0) * (finding.share or 1.0)
    reasons_to_come_first = (
        finding.failed,
        finding.cause.backend is not None,
        finding.reach is Reach.ORDINARY and harm >= SERIOUS,
        finding.fatal_on in (Reach.ORDINARY, Reach.EDGE),
        finding.cause.verdict is not Verdict.EQUIVALENT,
    )
    return *(not holds for holds in reasons_to_come_first), finding.reach.rank if finding.reach else 0, -harm
