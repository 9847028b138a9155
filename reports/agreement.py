"""Who gives the same bits as whom, by recipe family or, for GEMMs, by product."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from .model import Reach, Result, Run, Verdict, family_of, worst
from .words import listed, share, some


@dataclass
class Difference:
    """All of one pair's results in one family."""

    verdict: Verdict = Verdict.IDENTICAL
    field_name: str = "codes"
    codes: int = 0
    differing: int = 0
    causes: dict[str, None] = field(default_factory=dict)
    at_fault: dict[str, None] = field(default_factory=dict)

    def add(self, result: Result) -> None:
        self.verdict = worst((self.verdict, result.verdict))
        for stage in result.stages[-1:]:
            self.field_name = "outputs" if result.is_of_a_gemm else "codes"
            self.codes += stage.total
            self.differing += stage.differing
        for cause in result.causes:
            self.causes[cause.id] = None
            if cause.backend:
                self.at_fault[cause.backend] = None

    @property
    def extent(self) -> str:
        if not self.codes:
            return "no output"
        if self.differing:
            return share(self.differing, self.codes)
        return "scales only" if self.field_name == "codes" else "only in probes"

    @property
    def in_brief(self) -> str:
        return f"{self.extent}, by a defect" if self.at_fault and self.codes else self.extent

    def __str__(self) -> str:
        differ = f"{self.extent} of the {self.field_name} differ" if self.differing else "only scales differ"
        if self.field_name != "codes" and not self.differing:
            differ = "only probes differ"
        names = list(self.at_fault)
        blame = f"{listed(names)} {'is' if len(names) == 1 else 'are'} wrong" if names else "both are valid"
        return f"{differ}; {blame} [{some(list(self.causes), 2)}]" if self.codes else f"{listed(names)} gave no output"


@dataclass
class Agreement:
    family: str
    groups: list[list[str]]
    """Backends that gave the same bits. The first group has the run's first backend."""
    differences: list[Difference | None]
    """Between each later group and the first."""


def on_ordinary_data(run: Run) -> bool:
    """If the run had none, agreement is told for all its cases."""
    return any(result.reach is Reach.ORDINARY for result in run.results)


def agreements(run: Run) -> list[Agreement]:
    only_ordinary = on_ordinary_data(run)
    pairs: dict[str, dict[frozenset[str], Difference]] = defaultdict(lambda: defaultdict(Difference))
    for result in run.results:
        is_a_pair = len(result.backends) == 2 and result.operation in ("quantize", "gemm")
        was_compared = is_a_pair and result.verdict not in (Verdict.SKIPPED, Verdict.VALID)
        if was_compared and (result.reach is Reach.ORDINARY or not only_ordinary):
            pairs[result.recipe if result.is_of_a_gemm else family_of(result.recipe)][frozenset(result.backends)].add(
                result
            )
    names = [info.name for info in run.backends]
    return [_agreement(family, names, dict(found)) for family, found in pairs.items()]


def _agreement(family: str, names: Sequence[str], pairs: Mapping[frozenset[str], Difference]) -> Agreement:
    def with_group(name: str, group: Sequence[str]) -> list[Difference]:
        return [pairs[key] for other in group if (key := frozenset((name, other))) in pairs]

    groups: list[list[str]] = []
    for name in (name for name in names if any(name in key for key in pairs)):
        for group in groups:
            met = with_group(name, group)
            if met and all(difference.verdict is Verdict.IDENTICAL for difference in met):
                group.append(name)
                break
        else:
            groups.append([name])
    differences = [
        next((each for each in with_group(group[0], groups[0]) if each.verdict is not Verdict.IDENTICAL), None)
        for group in groups[1:]
    ]
    return Agreement(family, groups, differences)
