"""Known differences: causes that are expected of a backend, each with a witness that shows it still happens.

An entry covers what its witness shows and no more: that recipe, and that knob value or exception.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from ...backends.errors import fold, without_numbers
from ...backends.gemm.product import AnyRecipe, Product, fits_pattern, parse_any
from ...backends.machine.hardware import processor
from ...cases.case import Case
from ...cases.gemm.case import GemmCase
from ...reports.model import BackendInfo, Cause, Reach, Result, Skip, Verdict
from ..subjects.naming import BackendSpec, same_backend
from ..trials.jobs import Job, Step
from .mode import ALL_CAUSES
from .steps import check_for
from .supervisor import Supervisor

_WITNESS_SEEDS = 12
_TRIED_TORCH = SpecifierSet("<2.14", prereleases=True)
"""Much of a library's arithmetic is torch's."""
_EXCEPTION = re.compile(r"\b[A-Z]\w*(?:Error|Exception)\b")


@dataclass(frozen=True)
class Witness:
    recipe: AnyRecipe
    case: Case | GemmCase
    variation: str | None
    against: str | None
    """The other backend, for a dialect. Without one, the backend is judged alone."""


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
    shows: tuple[str, ...]
    """The knob values, or the starts of the exceptions, that it is for. If empty, those that the witness shows."""
    is_shipped: bool = False
    """Its `versions` are then those that were tried. In any other, it holds for as long as its witness shows it."""

    @property
    def is_of_a_gemm(self) -> bool:
        return isinstance(self.witness.recipe, Product)

    def applies_to(self, info: BackendInfo, torch_version: str) -> bool:
        """A recording, or a backend in another environment, goes by the name before its `@`."""
        places = {fold(info.hardware), fold(processor()) if info.hardware == "cpu" else "cuda"}
        is_named = any(same_backend(self.backend, name) for name in (info.name, info.name.partition("@")[0]))
        fits_the_version = self.is_shipped or _within(info.version, self.versions)
        fits_torch = "@" in info.name or _within(torch_version, self.torch)
        fits_the_hardware = not self.hardware or not places.isdisjoint(self.hardware)
        return is_named and fits_the_version and fits_torch and fits_the_hardware

    def is_on_trial(self, info: BackendInfo, torch_version: str) -> bool:
        """Whether nobody has seen it in these releases, so that it is no news if it is gone."""
        return self.is_shipped and not (_within(info.version, self.versions) and _within(torch_version, _TRIED_TORCH))

    def mended_in(self, info: BackendInfo) -> str:
        if self.witness.against:
            return f"{info.name} {info.version} does not have the known difference {self.cause}"
        return f"Good news: {info.name} {info.version} does not have the known defect {self.cause}"

    def is_for(self, recipe: AnyRecipe) -> bool:
        return any(fits_pattern(pattern, recipe) for pattern in self.recipes) or recipe == self.witness.recipe

    def describes(self, cause: Cause, name: str) -> bool:
        """Whether the cause, as the named backend has it, is the one that this entry tells of."""
        if fold(cause.id) != fold(self.cause) or (self.witness.against is None) != bool(cause.backend):
            return False
        shown = cause.shows.get(name)
        if shown is None:
            return True
        if cause.verdict is not Verdict.ERROR:
            return not self.shows or shown in self.shows
        # An entry that does not say which exception it is for may still name one in its reason.
        starts = self.shows or _EXCEPTION.findall(self.reason)
        return not starts or shown.startswith(tuple(map(without_numbers, starts)))


class Testimony(NamedTuple):
    shown: Cause | None = None
    """The cause as the witness shows it."""
    complaint: str | None = None
    out_of_reach: str | None = None
    """Why the witness cannot be run on this machine, through no fault of its backend."""


class Excuses:
    """The known differences of a run. A witness is run when it is first needed, and only once."""

    def __init__(self, entries: Sequence[KnownDifference], supervisor: Supervisor, torch_version: str) -> None:
        self.entries = entries
        self._by_cause: dict[str, list[KnownDifference]] = defaultdict(list)
        for entry in entries:
            self._by_cause[fold(entry.cause)].append(entry)
        self._supervisor = supervisor
        self._torch = torch_version
        self._testimonies: dict[tuple[str, str], Testimony] = {}
        self.may_run_witnesses = True

    def mark(self, result: Result, infos: Mapping[str, BackendInfo]) -> Result:
        """Gives each known cause its reason. `infos` is by name."""
        if not result.causes:
            return result
        recipe = parse_any(result.recipe)
        causes = []
        for cause in result.causes:
            sides = [infos[name] for name in ([cause.backend] if cause.backend else result.backends) if name in infos]
            entries = {info.name: entry for info in sides if (entry := self._entry_for(cause, recipe, info))}
            # One side's entry does for a dialect, unless the other has done something that nobody expected of it.
            known = entries and entries.keys() >= set(cause.undeclared)
            causes.append(replace(cause, known=next(iter(entries.values())).reason) if known else cause)
        return replace(result, causes=tuple(causes))

    def causes_of(self, infos: Sequence[BackendInfo]) -> set[str]:
        """The ids of those that the entries for these backends may excuse."""
        folded = {fold(entry.cause) for entry in self.entries for info in infos if entry.applies_to(info, self._torch)}
        return {cause for cause in ALL_CAUSES if fold(cause) in folded}

    def testimony(self, entry: KnownDifference, info: BackendInfo) -> Testimony:
        if (entry.origin, info.spec) not in self._testimonies:
            self._testimonies[entry.origin, info.spec] = self._run_witness(entry, info)
        return self._testimonies[entry.origin, info.spec]

    def _entry_for(self, cause: Cause, recipe: AnyRecipe, info: BackendInfo) -> KnownDifference | None:
        for entry in self._by_cause[fold(cause.id)]:
            in_scope = entry.applies_to(info, self._torch) and entry.is_for(recipe)
            if in_scope and entry.describes(cause, info.name) and self._as_witnessed(entry, cause, info):
                return entry
        return None

    def _as_witnessed(self, entry: KnownDifference, cause: Cause, info: BackendInfo) -> bool:
        # These ids say too little to tell one fault from another, so they are known only on data like the witness's.
        vague = cause.backend and info.name not in cause.shows and cause.id.startswith(("unexplained", "crash", "hang"))
        if vague and cause.reach is Reach.ORDINARY and entry.witness.case.reach != Reach.ORDINARY:
            return False
        if entry.is_on_trial(info, self._torch) and self.may_run_witnesses and self.testimony(entry, info).complaint:
            return False
        if entry.shows or info.name not in cause.shows or not self.may_run_witnesses:
            return True
        testimony = self.testimony(entry, info)
        if testimony.shown is None:
            return testimony.complaint is None
        return testimony.shown.shows.get(info.name) == cause.shows[info.name]

    def _run_witness(self, entry: KnownDifference, info: BackendInfo) -> Testimony:
        """Whether a summation order shows can depend on the processor, so the next few seeds get their chance too."""
        witness = entry.witness
        if BackendSpec.parse(info.spec).kind in ("recording", "file"):
            return Testimony(out_of_reach="a recording cannot be asked")
        if witness.against and (reason := self._supervisor.info(witness.against).reason):
            return Testimony(out_of_reach=f"{witness.against}: {reason}")
        specs = (info.spec,) if witness.against is None else (witness.against, info.spec)
        step = Step(check_for(witness.case, len(specs), witness.variation), specs)
        what = f"{entry.backend} {entry.cause} for {witness.recipe} on {witness.case.id}"
        instead = ""
        for seed in range(witness.case.seed, witness.case.seed + _WITNESS_SEEDS):
            case: Any = replace(witness.case, seed=seed)
            (result,) = self._supervisor.run(Job(witness.recipe, case, (step,), fresh=True))
            if result.skip is Skip.INAPPLICABLE:
                return Testimony(out_of_reach=result.reason)
            if result.verdict is Verdict.SKIPPED:
                text = f"A known difference's witness can no longer run: {what}, since {result.reason} ({entry.origin})"
                return Testimony(complaint=text)
            for cause in result.causes:
                if entry.describes(cause, info.name):
                    return Testimony(shown=cause)
                if fold(cause.id) == fold(entry.cause):
                    instead = f", but {cause.text}"
        return Testimony(
            complaint=f"A known difference no longer reproduces: there is no {what}{instead}. "
            f"Narrow its versions or remove it ({entry.origin})."
        )


def _within(version: str, versions: SpecifierSet) -> bool:
    try:
        return not versions or Version(version).base_version in versions
    except InvalidVersion:
        return False
