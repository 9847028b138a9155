"""What a report says of GEMMs alone: at which shapes a fault shows, what it costs, and how each computes."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import combinations

from ..causes import entry_for
from ..findings import Finding
from ..model import Errors, Reach, Result, Run, Skip, Verdict
from ..shapes import AXES, Shape, experts_of, rule_for, shape_of
from ..words import count, fine_percent, listed
from .inputs import GEMM_CASES, input_in_words
from .parts import Cell, Table

_SERIOUS = 0.02
"""Of the result's norm. That is about what quantizing both operands to FP8 costs."""
_MODERATE = 0.002
"""About what rounding the result to bf16 costs."""
_FEW_ROWS = 8
"""A case with fewer than this may by chance lack a value that its family is about."""


def where_it_shows(finding: Finding, run: Run) -> str | None:
    """By the family that shows it most often, since others may not show it at any shape. A rule holds for them too."""
    shown = [result for result in finding.results.values() if result.family and not result.variation]
    if not shown or not finding.cause.backend:
        return None
    recipe, family = Counter((result.recipe, result.family) for result in shown).most_common(1)[0][0]
    needs_a_bias = all("/bias" in result.case for result in shown)
    is_an_error = finding.cause.verdict is Verdict.ERROR
    failing = [shape_of(result) for result in shown if result.recipe == recipe and result.family == family]
    passing = [
        shape_of(result)
        for result in run.results
        if (result.backends, result.recipe, result.family, result.variation) == (finding.backends, recipe, family, None)
        and (result.verdict is Verdict.VALID or (is_an_error and result.verdict is Verdict.WRONG))
        and ("/bias" in result.case or not needs_a_bias)
    ]
    anywhere = [shape_of(result) for result in shown if result.recipe == recipe]
    smallest = f"MxNxK = {'x'.join(map(str, min(failing, key=math.prod)))}"
    # Only sums are tried at enough shapes for a rule to say much of the others.
    few = (
        ""
        if family == "sums"
        else f" These cases hold {GEMM_CASES.get(str(family), family)}, and were tried{_spans([*failing, *passing])}."
    )
    if family != "sums" and passing and min(passing)[0] < min(anywhere)[0] <= _FEW_ROWS:
        few += " Those with fewer rows may merely lack the value that sets it off."
    if not passing:
        return f"At {smallest}." if len(failing) == 1 else f"At all {len(failing)} shapes, from {smallest}.{few}"
    rule = rule_for(anywhere, passing)
    if not rule.clauses or len(failing) < 2 or rule.exceptions > len(failing) / 2:
        other = "x".join(map(str, passing[0]))
        which = f"such as {smallest}" if len(failing) > 1 else f"which is {smallest}"
        return f"At {len(failing)} of {len(failing) + len(passing)} shapes, {which}, and not at {other}.{few}"
    among = f"{len(failing)} of {len(failing) + rule.exceptions}" if rule.exceptions else f"all {len(failing)}"
    cases = f"in {among} such cases, and in none of the {len(passing) - rule.exceptions} others"
    return f"Where {listed(rule.clauses)}: {cases}. The smallest of them is {smallest}.{few}"


def _measured(finding: Finding) -> list[Errors]:
    return [cause.errors for cause in finding.sightings.values() if cause.errors and cause.reach is finding.reach]


def _on_normal_data(finding: Finding) -> tuple[float, float] | None:
    """Its greatest error there, and that of rounding alone."""
    pairs = [
        (each.on_normal_data, each.of_rounding or 0.0) for each in _measured(finding) if each.on_normal_data is not None
    ]
    return max(pairs, default=None)


def _in_its_cases(finding: Finding) -> float:
    return max((each.in_its_case for each in _measured(finding)), default=0.0)


def _off_by(error: float) -> str:
    if error == math.inf:
        return "holds NaN or Inf"
    return f"is off by {fine_percent(error)}" if error < 10 else "is off by many times its own size"


def _spares_normal_data(finding: Finding) -> bool:
    normal = _on_normal_data(finding)
    return normal is None or normal[0] - normal[1] < _MODERATE


def grade_of(finding: Finding) -> str:
    """docs/gemm.md states these limits."""
    if not finding.cause.backend:
        return "Slight" if (finding.harm or 0.0) < _MODERATE else "Moderate"
    if entry_for(finding.cause.id).harm.startswith("Serious"):
        return "Serious"
    if finding.reach is Reach.EXTREME:
        return "None, unless your scales are extreme"
    on_other_data = max(
        (
            cause.errors.in_its_case
            for cause in finding.sightings.values()
            if cause.errors and cause.reach is Reach.EDGE
        ),
        default=0.0,
    )
    harm = math.inf if finding.fatal_on in (Reach.ORDINARY, Reach.EDGE) else finding.harm or 0.0
    if harm >= _SERIOUS or on_other_data >= 5 * _SERIOUS:
        return "Serious"
    return "Moderate" if harm >= _MODERATE or _in_its_cases(finding) >= _SERIOUS else "Slight"


def harm_of(finding: Finding) -> str:
    normal = _on_normal_data(finding)
    if not finding.cause.backend:
        sizes = list(dict.fromkeys(map(fine_percent, reversed(normal or ()))))
        errors = f" Against float64 they are off by {listed(sizes)}." if sizes else ""
        extent = harm_in_brief(finding).capitalize()
        return f"{grade_of(finding)}. {extent}.{errors} It matters if the two must agree bit for bit."
    own_words = entry_for(finding.cause.id).harm
    if finding.example.variation or not _measured(finding):
        return own_words or f"{grade_of(finding)}. On {_data(finding)}, the result {_off_by(_in_its_cases(finding))}."
    sentences = [own_words if own_words.startswith("Serious") else f"{grade_of(finding)}."]
    if _spares_normal_data(finding):
        worst, result = max(
            (
                (cause.errors.in_its_case, finding.results[place])
                for place, cause in finding.sightings.items()
                if cause.errors
            ),
            key=lambda each: each[0],
        )
        sentences.append(f"On {input_in_words(result, None, finding.cause.id)}, the result {_off_by(worst)}.")
    if normal and fine_percent(min(normal[0], 1)) == fine_percent(normal[1]):
        if not own_words:  # Those faults depend on more than the data, so one right result says little.
            sentences.append("On normal data of such a shape, it adds nothing to what rounding costs.")
    elif normal:
        rounding = f", where rounding alone costs {fine_percent(normal[1])}" if normal[0] < 10 * _SERIOUS else ""
        sentences.append(f"On normal data of such a shape, the result {_off_by(normal[0])}{rounding}.")
    return " ".join(sentences)


def harm_in_brief(finding: Finding) -> str:
    if not finding.cause.backend:
        outputs = sum(result.blocks for result in finding.results.values())
        differing = sum(cause.blocks for cause in finding.sightings.values())
        if not differing:
            return "probes show it, and on normal data it is too rare for these cases to"
        return f"on normal data, {fine_percent(differing / max(outputs, 1))} of the outputs differ"
    normal = _on_normal_data(finding)
    if not _measured(finding):
        return "a call does damage"
    if normal and not _spares_normal_data(finding) and not finding.example.variation:
        return f"the result {_off_by(normal[0])} on normal data"
    return f"the result {_off_by(_in_its_cases(finding))} on {_data(finding)}"


def _data(finding: Finding) -> str:
    return input_in_words(finding.typical(finding.reach), finding.reach, finding.cause.id)


def shapes_reached(results: Sequence[Result]) -> str:
    """It follows a comma. A common multiple shows what a kernel has declined, or was never given."""
    judged = [result for result in results if result.family and result.is_evidence]
    experts = max((experts_of(result) for result in judged), default=0)
    among = f", among up to {experts} experts" if experts else ""
    return f"{_spans(list(map(shape_of, judged)))}{among}," if judged else ""


def _spans(shapes: Sequence[Shape]) -> str:
    spans = []
    for name, lengths in zip(AXES, zip(*shapes, strict=True), strict=False):
        step = math.gcd(*lengths)
        only = f" in multiples of {step}" if step > 1 and len(set(lengths)) > 2 else ""
        spans.append(
            f"{name} of {lengths[0]:,}"
            if len(set(lengths)) == 1
            else f"{name} from {min(lengths):,} to {max(lengths):,}{only}"
        )
    return f" with {listed(spans)}"


def caveats(run: Run) -> list[str]:
    if run.is_of_gemms and run.judged_nothing and any(result.verdict is Verdict.VALID for result in run.results):
        return ["Normal data is held only to wide bounds. For a verdict, give --cases the shape alone, as MxNxK."]
    left_out = Counter(
        result.backends[0]
        for result in run.results
        if result.is_of_a_gemm and result.skip is Skip.NOT_RUN and len(result.backends) == 1
    )
    return [
        f"Note: {name} is slow, so this run left out {count(number, 'case')}. --suite thorough runs them all."
        for name, number in left_out.items()
    ]


def arithmetic(run: Run) -> Table:
    """A step that changes with M is told for each."""
    found: dict[tuple[str, str], dict[str, dict[str, set[int]]]] = defaultdict(
        lambda: defaultdict(lambda: defaultdict(set))
    )
    for result in run.results:
        for step, words in result.arithmetic.items():
            found[result.backends[0], result.recipe][step][words].add(shape_of(result)[0])
    rows = [
        [Cell(name), Cell(recipe), Cell("; ".join(f"{step}: {_by_rows(ways)}" for step, ways in steps.items()))]
        for (name, recipe), steps in found.items()
    ]
    return Table("How each computes, as probes show it", ("GEMM", "a @ b", "arithmetic"), rows)


def _by_rows(ways: dict[str, set[int]]) -> str:
    """A probe looks only as far as K lets it, so what it finds gives way to a finding that reaches further."""
    merged = {words: set(rows) for words, rows in ways.items()}
    for words in sorted((each for each in ways if "kept for over" in each), key=_terms_in):
        width = words.partition(",")[0]
        further = [each for each in merged if each.startswith(width) and _terms_in(each) > _terms_in(words)]
        if not further:
            continue
        for row in merged.pop(words):
            at_this_m = [each for each in further if row in ways[each]]
            merged[max(at_this_m or further, key=lambda each: (_terms_in(each), each))].add(row)
    if len(merged) == 1:
        return next(iter(merged))
    in_order = sorted(merged.items(), key=lambda way: min(way[1]))
    told = ", but ".join(f"{words} at M = {listed(list(map(str, sorted(rows))), None)}" for words, rows in in_order)
    overlap = any(one & other for one, other in combinations(merged.values(), 2))
    return f"{told}, as N and K decide too" if overlap else told


def _terms_in(words: str) -> int:
    found = re.search(r"(\d+) terms", words)
    return int(found[1]) if found else 0
