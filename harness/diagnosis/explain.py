"""`samebits explain`: infer a backend's dialect from probes alone, then confirm it on fresh cases."""

from collections.abc import Iterator
from dataclasses import dataclass

from ...backends.reference.dialects import knobs_for, settle
from ...backends.reference.formulas import filled_in
from ...backends.reference.knobs import Dialect
from ...backends.spec import Recipe
from ...cases.case import NON_FINITE, Case
from ...cases.shapes import usual_shape
from ...cases.suites import deep_probes
from ..judge.evidence import Evidence
from ..mismatch.stages import position
from ..subjects.subject import Subject
from .dialect.observation import Observation, merged, telling_blocks
from .dialect.profile import profile_of
from .dialect.search import fit, without_chance_defects
from .faults.blame import baseline_of
from .faults.transform import shown_on
from .pairs.differences import mean_method, scales_before_nesting
from .policy import describe_policy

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
    first_miss: str | None = None
    """The case of the first block that the dialect does not reproduce."""
    first_missed_block: str | None = None
    fault: str | None = None
    """What is wrong with its output on ordinary data, where no knob describes that."""
    given_its: str | None = None
    """What the reference must share with it, beyond the input, to give the same bits."""

    @property
    def reference(self) -> str:
        """The backend that computes this dialect."""
        return ",".join(["reference", *(f"{s.knob}={s.value}" for s in self.settings if not s.default)])


def explain(subject: Subject, recipe: Recipe, seed: int) -> Explanation:
    plain = recipe.without_nesting
    probes = _observe(subject, plain, seed)
    if not probes:
        outcome = subject.quantize(Case("normal", usual_shape(recipe), "bf16", seed).task(recipe, subject.device))
        return Explanation(subject.name, str(recipe), skipped=outcome.why_none or "it took none of the probes")
    baseline = baseline_of(subject, plain, probes[0].dtype)
    fault = baseline.cause if baseline and baseline.is_beyond_knobs else None
    if recipe.transform:
        fault = shown_on("normal", subject, recipe, probes[0].dtype) or fault
    dialect = _inferred(plain, probes, {})
    fresh = _observe(subject, plain, seed + _FRESH_SEED)
    if _missed(fresh, dialect) and not _missed(probes, dialect):
        # The probes left a knob open. These cases become probes too, and others must confirm the result.
        probes += fresh
        dialect = _inferred(plain, probes, dialect)
        fresh = _observe(subject, plain, seed + 2 * _FRESH_SEED)
    missed = _missed(fresh, dialect)
    if missed and baseline and baseline.is_beyond_knobs:  # The knobs that come nearest to such a fault mean nothing.
        dialect = {}
        missed = _missed(fresh, dialect)
    case, block = _first_miss(subject, plain, dialect, seed + _FRESH_SEED) if missed else (None, None)
    placements = profile_of(subject, plain).placements
    if placements:
        dialect["placement"] = placements[0]
    if "mean" in knobs_for(recipe):
        dialect["mean"], missed_means = _mean(subject, recipe, seed)
        missed += missed_means
    beyond_the_input = {"transform's last bits": recipe.transform, "noise": recipe.stochastic}
    return Explanation(
        subject.name,
        str(recipe),
        tuple(_settings(recipe, dialect, probes, placements)),
        fresh_cases=len(fresh),
        fresh_blocks=sum(map(len, fresh)),
        unexplained_blocks=missed,
        policies=tuple(_policies(subject, plain, seed)),
        first_miss=case,
        first_missed_block=block,
        fault=f"{fault.text} [{fault.id}]" if fault and missed else None,
        given_its=" and ".join(name for name, holds in beyond_the_input.items() if holds) or None,
    )


def _first_miss(subject: Subject, recipe: Recipe, dialect: Dialect, seed: int) -> tuple[str | None, str | None]:
    for case in (*deep_probes(recipe, seed), *deep_probes(recipe, seed + _FRESH_SEED)):
        for task, output in profile_of(subject, recipe).probe([case]):
            finite = telling_blocks(Evidence.of(task, output))
            missed = finite[~Observation.of(task, output, finite).follows(dialect)]
            if len(missed):
                return case.id, position(task, int(missed[0]))
    return None, None


def _settings(recipe: Recipe, dialect: Dialect, probes: list[Observation], placements: list[str]) -> Iterator[Setting]:
    reproduced = [seen[seen.follows(dialect).nonzero()[:, 0]] for seen in merged(probes)]
    for name, value in settle(recipe, dialect).items():
        knob = knobs_for(recipe)[name]
        default = value == knob.default
        if name == "non-finite" or (name == "nan-code" and default):
            continue
        defect = filled_in(knob.defects[value].text, recipe) if value in knob.defects else None
        alternatives = () if name in ("mean", "placement") else _alternatives(reproduced, dialect, name, value)
        if name == "placement" and recipe.transform:  # Without those that only have wider bounds than the first.
            alternatives = tuple(other for other in placements[1:] if not recipe.transform.is_loose(other))
        yield Setting(name, knob.about, value, default, len(knob.values) == 1, defect, alternatives)


def _inferred(recipe: Recipe, probes: list[Observation], start: Dialect) -> dict[str, str]:
    return dict(without_chance_defects(recipe, fit(recipe, probes, start), probes))


def _observe(subject: Subject, recipe: Recipe, seed: int) -> list[Observation]:
    probed = profile_of(subject, recipe).probe(deep_probes(recipe, seed))
    return [Observation.of(task, output) for task, output in probed]


def _missed(observations: list[Observation], dialect: Dialect) -> int:
    return sum(int((~observation.follows(dialect)).sum()) for observation in observations)


def _alternatives(probes: list[Observation], dialect: Dialect, name: str, value: str) -> tuple[str, ...]:
    values = knobs_for(probes[0].evidence.recipe)[name].values
    others = (other for other in values if other != value and other != "skips-nan")
    return tuple(other for other in others if all(seen.follows({**dialect, name: other}).all() for seen in probes))


def _mean(subject: Subject, recipe: Recipe, seed: int) -> tuple[str, int]:
    """The summation that gives the nested offset, and on how many tensors none does."""
    methods = []
    for step in range(16):
        task = Case("heavy-tails", usual_shape(recipe), "fp32", seed + step).task(recipe, subject.device)
        if (output := subject.output(task)) and output.nested_scales:
            methods.append(mean_method(subject, task, output, scales_before_nesting(subject, task)))
    return "torch" if "torch" in methods else "fp64", methods.count(None)


def _policies(subject: Subject, recipe: Recipe, seed: int) -> Iterator[str]:
    for family in NON_FINITE:
        for dtype in ("bf16", "fp32"):
            task = Case(family, usual_shape(recipe), dtype, seed).task(recipe, subject.device)
            if output := subject.output(task):
                yield describe_policy(subject.name, task, output)
                break
