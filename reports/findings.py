"""A run's causes, each gathered once for its backend or pair, with how far it reaches and how much it harms."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from .model import Cause, Reach, Result, Run, family_of, is_case_id

_Input = tuple[str, str, str | None, str]
"""A recipe, a case, a variation and an operation."""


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
    share: float | None = None
    """Of the blocks of ordinary data, in the recipes where it shows on such data."""

    @property
    def failed(self) -> bool:
        return self.status == "failed"

    @cached_property
    def reach(self) -> Reach | None:
        """None in results from before it was measured."""
        seen = {cause.reach for cause in self.sightings.values()}
        return next((reach for reach in Reach if reach in seen), None)

    @cached_property
    def harm(self) -> float | None:
        """The most that it does on the data that `reach` names."""
        harms = [cause.harm for cause in self.sightings.values() if cause.reach == self.reach]
        return max((harm for harm in harms if harm is not None), default=None)

    @cached_property
    def fatal_on(self) -> Reach | None:
        """The most ordinary data on which it gives NaN or Inf, or no output."""
        seen = {cause.reach for cause in self.sightings.values() if cause.harm == math.inf}
        return next((reach for reach in Reach if reach in seen), None)

    @property
    def families(self) -> list[str]:
        return list(dict.fromkeys(family_of(recipe) for recipe, *_ in self.sightings))

    @property
    def inputs(self) -> list[str]:
        """The variations, case families or tensors on which it has its reach."""
        names = (
            variation or (case.partition("/")[0] if is_case_id(case) else case)
            for (_, case, variation, _), cause in self.sightings.items()
            if cause.reach == self.reach
        )
        return list(dict.fromkeys(names))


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
    shown = [finding for finding in found.values() if not _repeats_the_reference(finding, found)]
    _measure_shares(run, shown)
    return sorted(shown, key=_urgency)


def examples(found: Iterable[Finding], limit: int) -> dict[int, Result]:
    """The results that illustrate the first findings, each once, by position."""
    chosen = {finding.position: finding.example for finding in found}
    return dict(list(chosen.items())[:limit])


def _input_of(result: Result) -> _Input:
    return result.recipe, result.case, result.variation, result.operation


def _fitness(result: Result, cause: Cause) -> tuple[bool, bool, int, bool]:
    """A result's block shows its first cause."""
    if result.module:
        return cause.first_block is not None, cause is result.causes[0], cause.verdict.rank, False
    nearness = -cause.reach.rank if cause.reach else 0
    is_fatal = cause.harm == math.inf and cause.reach is not Reach.EXTREME
    return cause is result.causes[0], is_fatal, nearness, result.reproducer is not None


def _repeats_the_reference(finding: Finding, found: Collection[tuple[str, str, str]]) -> bool:
    """Where a backend differs from the reference for some cause, its other pairs with that cause say nothing new."""
    pair = finding.example.backends
    if finding.cause.backend or "reference" in pair:
        return False
    return any((f"reference vs {name}", finding.cause.id, finding.status) in found for name in pair)


def _measure_shares(run: Run, found: Sequence[Finding]) -> None:
    ordinary: dict[tuple[str, str, str], dict[_Input, int]] = defaultdict(dict)
    for result in run.results:
        # A decoder's case holds every code, so that a fault all over it reaches ordinary data.
        reaches_ordinary_data = result.reach is Reach.ORDINARY or result.operation != "quantize"
        if result.judged and reaches_ordinary_data and not result.variation:
            for who in {*result.backends, " vs ".join(result.backends)}:
                ordinary[who, result.recipe, result.operation][_input_of(result)] = result.blocks
    for finding in found:
        seen = {place: cause for place, cause in finding.sightings.items() if cause.reach is Reach.ORDINARY}
        recipes = {(recipe, operation) for recipe, _, _, operation in seen}
        total = sum(sum(ordinary[finding.who, *each].values()) for each in recipes)
        if total and (blocks := sum(cause.blocks for cause in seen.values())):
            finding.share = min(blocks / total, 1.0)


def _urgency(finding: Finding) -> tuple[bool, bool, bool, int, float]:
    is_fault = finding.cause.backend is not None
    fatal = finding.fatal_on in (Reach.ORDINARY, Reach.EDGE)
    harm = (finding.harm or 0.0) * (finding.share or 1.0)
    return not finding.failed, not is_fault, not fatal, finding.reach.rank if finding.reach else 0, -harm
