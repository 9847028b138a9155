"""Faults of stochastic rounding: what a bias is like, and what only a second call can show."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import torch

from ....backends.spec import Quantized, Task
from ....backends.spec.formats import DTYPE_NAMES, GAPS, gap_kinds
from ....cases.case import Case
from ....reports.words import count
from ...judge import Judgement, judge, with_its_noise_tested
from ...judge.allowances import AMAX_FLOOR
from ...judge.blocks import judge_blocks
from ...judge.evidence import Evidence
from ...judge.noise import (
    CELLS,
    QUARTERS,
    Bias,
    Draws,
    Repeat,
    can_show_a_repeat,
    correlation,
    draws_of,
    even_chances,
    worst_repeat,
)
from ...judge.rules import Rule, interval_of
from ...mismatch.stages import same_but_for_nans
from ...subjects.subject import Subject
from .. import Attribution, Symptom
from ..dialect.profile import profile_of

_PROBES = {"halves": (512, 512), "fractions": (1024, 1024)}
_SAMPLE_ROWS = 512
_MOST_REDRAWN = 2**19
_MOST_BITS = 7


def noise_fault(subject: Subject, task: Task, judgement: Judgement) -> Attribution:
    """Repeated noise also looks like a bias, and a small case says little of a bias's kind. So the probes name it."""
    own = _described(judgement)
    known = profile_of(subject, task.recipe).shown_faults
    for family, shape in _PROBES.items():
        key = family, task.x.dtype
        if key not in known:
            known[key] = None
            probe = Case(family, shape, DTYPE_NAMES[task.x.dtype], 0).task(task.recipe, subject.device)
            if (output := subject.output(probe)) and (found := judge(probe, output, judgement.placement)).noise:
                known[key] = _described(found)
        if (shown := known[key]) and (family == "fractions" or shown.id == "repeated-noise"):
            return own if own.id == shown.id else shown
    return own


def _described(judgement: Judgement) -> Attribution:
    flaw, draws = judgement.noise, judgement.draws
    assert flaw and draws
    fixed = _fixed_rule(draws)
    if not fixed and (repeat := worst_repeat(draws)) and repeat.correlation > 0.5:
        flaw = repeat
    if isinstance(flaw, Repeat):
        rows, columns = (flaw.columns, flaw.rows) if judgement.task.recipe.run_axis == 0 else (flaw.rows, flaw.columns)
        apart = " and ".join(count(number, axis) for number, axis in ((rows, "row"), (columns, "column")) if number)
        text = f"elements {apart} apart draw the same noise"
        return Attribution("repeated-noise", f"{text} (correlation {flaw.correlation:.2f})", harm=0.0)
    if fixed:
        return fixed
    measured = f"{_where(flaw, judgement.task)}, {flaw.seen:.1%} round away from zero, where {flaw.expected:.1%} should"
    measured += f" ({flaw.count:,} values; chance allows {flaw.limit:.1%} either way)"
    if flaw.lane and _is_in_that_lane_alone(flaw, draws):
        return Attribution("biased-lane", f"its stochastic rounding is biased: {measured}")
    if bits := _noise_bits(draws):
        return Attribution(
            "few-bit-noise", f"its stochastic rounding is biased: the noise has only {count(bits, 'bit')}"
        )
    return Attribution("biased-rounding", f"its stochastic rounding is biased: {measured}")


def _where(bias: Bias, task: Task) -> str:
    signs = {cell // (4 * GAPS) for cell in bias.cells}
    kinds = {cell // 4 % GAPS for cell in bias.cells}
    quarters = {cell % 4 for cell in bias.cells}
    sign = "negative" if min(signs) else "positive"
    words = ["of the values" if len(signs) > 1 else f"of the {sign} values"]
    if len(kinds) == 1:
        element = task.recipe.element
        levels = [level for level in element.levels if level >= 0]
        gaps = [gap for gap, kind in enumerate(gap_kinds(element)) if kind in kinds]
        ends = f"{levels[gaps[-1]]:g} and {levels[gaps[-1] + 1]:g}"
        words.append(f"between {ends}" if len(gaps) == 1 else f"in gaps like that between {ends}")
    if len(quarters) == 1:
        start, stop = list(pairwise((0, *QUARTERS, 1)))[min(quarters)]
        words.append(f"that lie {start:.0%} to {stop:.0%} into their gap")
    if bias.lane:
        words.append(f"at index {bias.lane[0]} within each run of {bias.lane[1]}")
    return " ".join(words)


def _is_in_that_lane_alone(bias: Bias, draws: Draws) -> bool:
    in_every_lane = torch.isin(draws.cell, torch.tensor(bias.cells, device=draws.cell.device))
    return float(draws.surprise[in_every_lane].mean()) / (bias.seen - bias.expected) < 0.3


def _fixed_rule(draws: Draws) -> Attribution | None:
    counts = draws.cell < CELLS
    negative = draws.cell >= CELLS // 2
    clear = counts & ((draws.chance - 0.5).abs() > 0.01)
    tied = draws.away[counts & ~clear]
    if (draws.away == (draws.chance > 0.5))[clear].all() and (clear.any() or _has_no_noise(draws, tied)):
        return Attribution("no-noise", "it rounds to nearest, with no noise")
    for away in (negative, ~negative, counts, ~counts):
        if (draws.away == away)[counts].all():
            return Attribution("truncation", "elements are all rounded in one direction, with no noise")
    return None


def _has_no_noise(draws: Draws, tied: torch.Tensor) -> bool:
    """Where all are ties: those of one cell all go the same way."""
    cells = draws.cell[draws.cell < CELLS].long()
    away = torch.bincount(cells, tied.float(), CELLS)
    return bool(((away == 0) | (away == torch.bincount(cells, minlength=CELLS))).all())


def _noise_bits(draws: Draws) -> int | None:
    """The fewest with which nearly all of the bias goes away. Such noise may be centred, or lean either way."""
    cell = draws.cell[:_SAMPLE_ROWS].flatten().long()
    chance, away = (each[:_SAMPLE_ROWS].flatten().float() for each in (draws.chance, draws.away))
    counts = torch.bincount(cell, minlength=CELLS + 1)[:CELLS].clamp(min=1)

    def misfit_by_sign(expected: torch.Tensor) -> torch.Tensor:
        """About 1 for each cell if chance is all that is left."""
        left = torch.bincount(cell, away - expected, CELLS + 1)[:CELLS]
        return (4 * left.square() / counts).view(2, -1).sum(dim=1)

    if int((counts > 100).view(2, GAPS, 4).any(dim=1).any(dim=0).sum()) < 4:  # One fraction fits any number of bits.
        return None
    for bits in range(1, _MOST_BITS + 1):
        roundings = (torch.floor, torch.ceil, lambda each: (each + 0.5).floor(), lambda each: (each - 0.5).ceil())
        misfits = torch.stack([misfit_by_sign(rounding(chance * 2**bits) / 2**bits) for rounding in roundings])
        if misfits.amin(dim=0).sum() < min(2 * CELLS, misfit_by_sign(chance).sum() / 2):
            return bits
    return None


def faults_between_calls(subject: Subject, task: Task, output: Quantized, judgement: Judgement) -> list[Attribution]:
    again = subject.output(task)
    if again is not None and not same_but_for_nans(task, output, again):
        source = "torch's generator is seeded again" if subject.backend.draws_from_torch else "the seed is the same"
        return [Attribution("unseeded", f"the output changes although {source}, so no run can be repeated", harm=0.0)]
    draws = judgement.draws
    if draws is None or task.seed is None or not can_show_a_repeat(draws, even_chances(draws)[1]):
        return []
    if output.codes.numel() > _MOST_REDRAWN and even_chances(draws)[1].double().mean() < 0.5:  # A probe for bias.
        return []

    def shared_with(outputs: tuple[Quantized, ...]) -> float | None:
        other = draws_of(judgement.task, outputs[0]) if outputs else None
        return correlation(draws, other) if other else None

    if share := shared_with(subject.experiment(replace(task, seed=(task.seed + 0x3C6EF372) % 2**31))):
        return [Attribution("fixed-seed", f"another seed gives the same noise (correlation {share:.2f})", harm=0.0)]
    if subject.backend.draws_from_torch and (share := shared_with(subject.experiment(task, "next-call"))):
        text = f"the next call draws the same noise, so the generator does not advance (correlation {share:.2f})"
        return [Attribution("fixed-seed", text, harm=0.0)]
    return []


def faults_in_the_noise(subject: Subject, task: Task, output: Quantized, judgement: Judgement) -> list[Attribution]:
    """All of them, for an output whose first fault has ended the judge's work."""
    tested = with_its_noise_tested(judgement)
    found = [noise_fault(subject, task, tested)] if tested.noise else []
    has_no_noise = tested.draws and _fixed_rule(tested.draws)
    if tested.draws and isinstance(tested.noise, Bias) and not has_no_noise and (repeat := worst_repeat(tested.draws)):
        found.append(_described(replace(tested, noise=repeat)))
    if subject.backend.replays or has_no_noise:
        return found
    return found + faults_between_calls(subject, task, output, tested)


def shared_between_outputs(one: Judgement, other: Judgement) -> Attribution | None:
    """A kernel may number its draws as the input lies, or as each output does."""
    if not (one.draws and other.draws):
        return None
    for transposed in (False, True):
        if share := correlation(one.draws, other.draws, transposed):
            text = f"the row-wise and the column-wise output draw the same noise (correlation {share:.2f})"
            return Attribution("repeated-noise", text, harm=0.0)
    return None


def moved_fixed_points(symptom: Symptom) -> Iterator[Attribution]:
    moved = symptom.wrong[symptom.broken[symptom.wrong] == Rule.FIXED_POINT]
    if len(moved):
        yield Attribution("moved-fixed-point", "values that the format holds exactly are moved by the noise", moved)


def rounds_at_random(task: Task, output: Quantized) -> Attribution | None:
    """Under a recipe that rounds to nearest: codes are neighbours, and some are the far one in each direction."""
    if task.recipe.get("rounding") != "nearest":
        return None
    recipe = task.recipe.but(rounding="stochastic")
    evidence = Evidence.of(task, output)
    evidence = evidence[evidence.finite.nonzero()[: 2**16 // task.grid.size + 1, 0]]
    low, high = interval_of(recipe.element, evidence.codes)
    own = evidence.code_values
    # How far the value lies beyond the middle of its gap, where 1 is the gap's other end.
    beyond = (low - evidence.scaled) / (own - low), (evidence.scaled - high) / (high - own)
    outwards = own.abs() > evidence.scaled.abs()
    far = ((beyond[0] > 0.3) | (beyond[1] > 0.3)) & (evidence.block_amax > AMAX_FLOOR.limit)
    both_ways = min(int((far & outwards).sum()), int((far & ~outwards).sum())) >= 4
    if not both_ways or (judge_blocks(replace(evidence, recipe=recipe)) > Rule.FIXED_POINT).any():
        return None
    text = f"it rounds to either neighbour, as under {recipe}; if that is meant, say so in --recipe"
    as_meant = Evidence.of(replace(task, recipe=recipe), output)
    return Attribution("other-recipe", text, shows={"": str(recipe)}, undone=lambda rows: judge_blocks(as_meant[rows]))
