"""`samebits explain`: infer a backend's dialect from probes alone, then confirm it on fresh cases."""

from dataclasses import dataclass

from ...backends.reference.dialects import Dialect, departures, knobs_for, settle
from ...backends.spec.recipes import Recipe
from ...cases.case import NON_FINITE, Case
from ...cases.suites import deep_probes, usual_shape
from ..subjects.subject import Subject
from .differences import dialect_scales, mean_method
from .observation import Observation, merged
from .policy import describe_policy
from .search import borne_out, fit

_FRESH_SEED = 1000


@dataclass(frozen=True)
class Setting:
    knob: str
    about: str
    value: str
    default: bool
    routine: bool
    """Whether there is only one valid value, so that having it goes without saying."""
    defect: str | None
    alternatives: tuple[str, ...]
    """Other values that gave the same bits on every probe."""


@dataclass(frozen=True)
class Explanation:
    backend: str
    recipe: str
    settings: tuple[Setting, ...] = ()
    fresh_cases: int = 0
    fresh_blocks: int = 0
    unexplained_blocks: int = 0
    policies: tuple[str, ...] = ()
    skipped: str | None = None
    remarks: tuple[str, ...] = ()

    @property
    def reference(self) -> str:
        """The backend that computes this dialect."""
        return ",".join(["reference", *(f"{s.knob}={s.value}" for s in self.settings if not s.default)])


def explain(subject: Subject, recipe: Recipe, seed: int) -> Explanation:
    plain = recipe.but(nested="false") if recipe.nested else recipe
    probes = _observe(subject, plain, seed)
    if not probes:
        outcome = subject.quantize(Case("normal", usual_shape(recipe), "bf16", seed).task(recipe, subject.device))
        reason = outcome.failure.text if outcome.failure else outcome.refusal
        return Explanation(subject.name, str(recipe), skipped=reason or "it took none of the probes")
    dialect = _inferred(plain, probes, {})
    fresh = _observe(subject, plain, seed + _FRESH_SEED)
    if _missed(fresh, dialect) and not _missed(probes, dialect):
        # The probes left a knob open. These cases become probes too, and others must confirm the result.
        probes += fresh
        dialect, fresh = _inferred(plain, probes, dialect), _observe(subject, plain, seed + 2 * _FRESH_SEED)
    missed = _missed(fresh, dialect)
    if recipe.nested:
        dialect["mean"], missed_means = _mean(subject, recipe, seed)
        missed += missed_means

    knobs, chosen, pooled = knobs_for(recipe), departures(recipe, dialect), merged(probes)
    pooled = [observation[observation.follows(dialect).nonzero()[:, 0]] for observation in pooled]
    settings = tuple(
        Setting(
            name,
            knobs[name].about,
            value,
            name not in chosen,
            len(knobs[name].values) == 1,
            knobs[name].defects[value].text if value in knobs[name].defects else None,
            () if name == "mean" else _alternatives(pooled, dialect, name, value),
        )
        for name, value in settle(recipe, dialect).items()
        if name != "non-finite" and (name != "nan-code" or name in chosen)
    )
    return Explanation(
        subject.name, str(recipe), settings, len(fresh), sum(map(len, fresh)), missed, _policies(subject, plain, seed)
    )


def _inferred(recipe: Recipe, probes: list[Observation], start: Dialect) -> dict[str, str]:
    return dict(borne_out(recipe, fit(recipe, probes, start), probes))


def _observe(subject: Subject, recipe: Recipe, seed: int) -> list[Observation]:
    return [Observation.of(*probe) for probe in subject.probe(recipe, deep_probes(recipe, seed))]


def _missed(observations: list[Observation], dialect: Dialect) -> int:
    return sum(int((~observation.follows(dialect)).sum()) for observation in observations)


def _alternatives(probes: list[Observation], dialect: Dialect, name: str, value: str) -> tuple[str, ...]:
    values = knobs_for(probes[0].evidence.recipe)[name].values
    others = (other for other in values if other != value and other != "skips-nan")
    return tuple(other for other in others if all(probe.follows({**dialect, name: other}).all() for probe in probes))


def _mean(subject: Subject, recipe: Recipe, seed: int) -> tuple[str, int]:
    """The summation that gives the nested offset, and on how many tensors none does."""
    methods = []
    for step in range(16):
        task = Case("heavy-tails", usual_shape(recipe), "fp32", seed + step).task(recipe, subject.device)
        if (output := subject.output(task)) and output.statistics:
            methods.append(mean_method(subject, task, dialect_scales(subject, task), output.statistics.offset))
    return "torch" if "torch" in methods else "fp64", methods.count(None)


def _policies(subject: Subject, recipe: Recipe, seed: int) -> tuple[str, ...]:
    policies = []
    for family in NON_FINITE:
        tasks = (
            Case(family, usual_shape(recipe), dtype, seed).task(recipe, subject.device) for dtype in ("bf16", "fp32")
        )
        seen = ((task, output) for task in tasks if (output := subject.output(task)))
        policies += [describe_policy(subject.name, *pair) for pair in [next(seen, None)] if pair]
    return tuple(policies)
