"""Finds the dialect that reproduces a set of observations.

Knobs are tried one at a time on a small sample, since each trial is a run of the reference. The best dialect is then
tested on everything, and the blocks that it gets wrong join the sample.
"""

from collections.abc import Iterator, Sequence
from itertools import product

import torch

from ....backends.reference.arithmetic import NeedsGpu
from ....backends.reference.dialects import departures, knobs_for, settle, without
from ....backends.reference.knobs import Dialect
from ....backends.reference.libraries import dialect_from
from ....backends.registry import library_dialects
from ....backends.spec import Recipe
from ..impact import sample_of
from .observation import Observation, merged

_ROUNDS = 5
_SAMPLE_ELEMENTS = 256  # From each observation, in each round.
_IMPOSSIBLE = (2**62, 0)

# Knobs that only pay off together.
_COUPLED = (
    ("tensor-scale", "scale-order"),
    ("tensor-scale", "element-order"),
    ("scale-order", "element-order"),
    ("input", "subnormal-steps"),
    ("summation", "fused", "reconstruction"),
    ("summation", "fused", "row-summation"),
    ("epsilon", "stored-amax"),
    ("element-order", "multiplier-type"),
    ("scale-order", "scale-type"),
    ("scale-type", "range-type", "zero-point"),
    ("scaled-type", "shift"),
)
_MAKE_NAN = {"tensor-guard": "none", "byte-0-multiplier": "inf", "zero-scale-codes": "unguarded", "epsilon": "0"}


def fit(recipe: Recipe, observations: Sequence[Observation], start: Dialect) -> Dialect:
    """The dialect that reproduces the most blocks. `start` is kept unless another does better."""
    best = current = departures(recipe, start)
    fewest = None
    sample = []
    wanted = max(1, _SAMPLE_ELEMENTS // recipe.blocking.size)
    for attempt in range(_ROUNDS + 1):
        followed = [observation.follows(current) for observation in observations]
        missed = sum(int((~mask).sum()) for mask in followed)
        stalled = fewest is not None and missed > 0.8 * fewest
        if fewest is None or missed < fewest:
            best = current
            fewest = missed
        if not missed or attempt == _ROUNDS or (stalled and attempt > 1):
            break
        for observation, mask in zip(observations, followed, strict=True):
            for part in [~mask] if attempt else [~mask, mask]:
                sample.append(observation[sample_of(part.nonzero()[:, 0], 1, wanted)])
        sample = merged(sample)
        before = current
        current = _climb(recipe, sample, current)
        if current == before:
            break
    return best


def without_chance_defects(recipe: Recipe, dialect: Dialect, observations: Sequence[Observation]) -> Dialect:
    """The dialect without the defects that fit some blocks by chance.

    Where a real defect would change a block, the backend mostly has the changed block, and hardly ever the unchanged.
    """
    knobs = knobs_for(recipe)
    by_chance = []
    for name in (name for name, value in dialect.items() if value in knobs[name].defects):
        matters, shown, absent = _evidence_for(dialect, name, observations)
        if absent > shown // 10 or 2 * shown < matters:
            by_chance.append(name)
    return without(dialect, by_chance)


def is_contradicted(dialect: Dialect, knob: str, observations: Sequence[Observation]) -> bool:
    """Whether more than a few blocks are as they would be with the knob at its default."""
    _, shown, absent = _evidence_for(dialect, knob, observations)
    return absent > shown // 10


def _evidence_for(dialect: Dialect, knob: str, observations: Sequence[Observation]) -> tuple[int, int, int]:
    """How many blocks the knob changes, and of those, how many the backend has changed and unchanged."""
    totals = torch.zeros(3, dtype=torch.int64)
    for seen in merged(observations):
        changed = seen.redone(dialect)
        unchanged = seen.redone(without(dialect, [knob]))
        matters = ~changed.agrees(unchanged)
        totals += torch.stack((matters, matters & seen.agrees(changed), matters & seen.agrees(unchanged))).sum(1).cpu()
    matters, shown, absent = totals.tolist()
    return matters, shown, absent


def _climb(recipe: Recipe, sample: Sequence[Observation], start: Dialect) -> dict[str, str]:
    knobs = knobs_for(recipe)
    scores = {}

    def score(dialect: Dialect) -> tuple[int, ...]:
        """Fewest wrong scales, then fewest wrong codes under right scales, then the plainest dialect."""
        chosen = departures(recipe, dialect)
        key = tuple(chosen.items())
        if key not in scores:
            defects = sum(value in knobs[name].defects for name, value in chosen.items())
            scores[key] = (*_errors(sample, chosen), defects, len(chosen))
        return scores[key]

    device = sample[0].inside.device.type
    of_libraries = [dialect_from(table, recipe, device) for table in library_dialects().values()]
    best = min([start, *of_libraries, {}], key=score)
    for joint in (False, True):
        while not (joint and score(best)[:2] == (0, 0)):
            before = best
            for moves in _joint_moves(recipe, sample, best) if joint else _single_moves(recipe):
                best = min([best, *({**best, **move} for move in moves)], key=score)
            if score(best) == score(before):
                break
    for moves in _single_moves(recipe):
        best = min([best, *({**best, **move} for move in moves)], key=score)
    return departures(recipe, best)


def _single_moves(recipe: Recipe) -> Iterator[list[Dialect]]:
    for name, knob in knobs_for(recipe).items():
        if name not in ("non-finite", "mean", "placement"):  # None of these bears on how a finite block is quantized.
            yield [{name: value} for value in knob.choices]


def _joint_moves(recipe: Recipe, sample: Sequence[Observation], best: Dialect) -> Iterator[list[Dialect]]:
    knobs = knobs_for(recipe)
    for group in dict.fromkeys(tuple(name for name in names if name in knobs) for names in _COUPLED):
        if len(group) > 1:
            settings = product(*(knobs[name].choices for name in group))
            yield [dict(zip(group, values, strict=True)) for values in settings]
    if "nan-code" in knobs and knobs["nan-code"].default == "largest":
        # A missing guard shows only together with the code that the NaN turns into, which is the code of zeros.
        differing = ((part.evidence, part.differences(part.redone(best))[1]) for part in sample)
        zeros = [seen.codes[differs & (seen.blocks.x == 0)] for seen, differs in differing]
        for code in torch.cat(zeros).unique()[:3].tolist():
            guards = [{name: value} for name, value in _MAKE_NAN.items() if name in settle(recipe, {})]
            yield [{**guard, "nan-code": str(code)} for guard in guards]


def _errors(sample: Sequence[Observation], dialect: Dialect) -> tuple[int, int]:
    totals = []
    for observation in sample:
        try:
            scales, codes = observation.differences(observation.redone(dialect))
        except NeedsGpu:
            return _IMPOSSIBLE
        totals.append(torch.stack((scales.sum(), (codes & ~scales[:, None]).sum())))
    wrong_scales, wrong_codes = torch.stack(totals).sum(dim=0).tolist()
    return wrong_scales, wrong_codes
