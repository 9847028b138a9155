"""Known differences: causes that are expected of a backend, each with a witness that shows it still happens."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from ...backends.errors import fold
from ...backends.spec.recipes import Recipe, matches
from ...cases.case import Case
from ...reports.model import BackendInfo, Cause, Result, Verdict
from ..trials.jobs import Job, Step
from .steps import check_for

_WITNESS_SEEDS = 12


@dataclass(frozen=True)
class Witness:
    recipe: Recipe
    case: Case
    variation: str | None
    against: str | None
    """The other backend, for a dialect. Without one, the backend is judged alone."""


class Testimony(NamedTuple):
    """Both are None if the witness still shows its cause."""

    declined: str | None = None
    complaint: str | None = None


@dataclass(frozen=True)
class KnownDifference:
    origin: str
    backend: str
    cause: str
    reason: str
    witness: Witness
    versions: SpecifierSet
    torch: SpecifierSet
    hardware: tuple[str, ...]
    recipes: tuple[str, ...]

    def applies_to(self, info: BackendInfo, torch_version: str) -> bool:
        """A recording, or a backend in another environment, goes by the name before its `@`."""
        places = {fold(info.hardware), "cpu" if info.hardware == "cpu" else "cuda"}
        return (
            self.backend in (info.name, info.name.partition("@")[0])
            and _within(info.version, self.versions)
            and ("@" in info.name or _within(torch_version, self.torch))
            and (not self.hardware or bool(places.intersection(self.hardware)))
        )

    def covers(self, cause: Cause, recipe: Recipe) -> bool:
        in_scope = not self.recipes or any(matches(pattern, recipe) for pattern in self.recipes)
        return fold(cause.id) == fold(self.cause) and in_scope and (self.witness.against is None) == bool(cause.backend)

    def try_witness(self, spec: str, run: Callable[[Job], list[Result]]) -> Testimony:
        """Whether a summation order shows can depend on the processor, so the next few seeds get their chance too."""
        witness = self.witness
        specs = (spec,) if witness.against is None else (witness.against, spec)
        step = Step(check_for(witness.case, len(specs), witness.variation), specs)
        for seed in range(witness.case.seed, witness.case.seed + _WITNESS_SEEDS):
            (result,) = run(Job(witness.recipe, replace(witness.case, seed=seed), (step,)))
            if result.verdict is Verdict.SKIPPED:
                return Testimony(declined=result.reason)
            if any(self.covers(cause, witness.recipe) for cause in result.causes):
                return Testimony()
        return Testimony(
            complaint=f"A known difference no longer reproduces: {self.backend} shows no {self.cause} for "
            f"{witness.recipe} on {witness.case.id}. Narrow its versions or remove it ({self.origin})."
        )


def mark_known(
    result: Result, known: Sequence[KnownDifference], infos: Mapping[str, BackendInfo], torch: str
) -> Result:
    """Gives each known cause its reason. A dialect is known if it is listed for either backend of the pair."""

    def marked(cause: Cause) -> Cause:
        suspects = [infos[name] for name in ([cause.backend] if cause.backend else result.backends) if name in infos]
        entries = (entry for entry in known if entry.covers(cause, recipe))
        entry = next((entry for entry in entries if any(entry.applies_to(info, torch) for info in suspects)), None)
        return replace(cause, known=entry.reason) if entry else cause

    if not result.causes:
        return result
    recipe = Recipe.parse(result.recipe)
    return replace(result, causes=tuple(map(marked, result.causes)))


def _within(version: str, versions: SpecifierSet) -> bool:
    try:
        return not versions or Version(version).base_version in versions
    except InvalidVersion:
        return False
