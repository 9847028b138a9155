"""The tables of a run with many backends: their known defects, and who agrees with whom."""

from collections import defaultdict
from collections.abc import Sequence

from ..agreement import agreements, on_ordinary_data
from ..findings import Finding
from ..model import Run, Verdict
from ..words import listed
from .harm import grade_of, harm_in_brief
from .parts import Cell, Table


def known_defects(run: Run, known: Sequence[Finding]) -> Table:
    defects: dict[str, list[Finding]] = defaultdict(list)
    for finding in known:
        if finding.cause.backend:
            defects[finding.who].append(finding)
    rows = []
    for name, (worst, *others) in defects.items():
        where = worst.recipes[0] if len(worst.recipes) == 1 else listed(worst.families)
        families = listed(list(dict.fromkeys(family for other in others for family in other.families)), 9)
        more = f". {len(others)} more, in {families}" if others else ""
        told = f"In {where}: {harm_in_brief(worst)} [{worst.cause.id}]{more}"
        rows.append([Cell(run.label(name)), Cell(grade_of(worst).partition(",")[0].lower()), Cell(told)])
    return Table("Known defects, which do not fail this run", ("library", "harm", "its worst defect"), rows)


def agreement_in_brief(run: Run) -> Table:
    rows = []
    for found in agreements(run):
        others = [
            f"{' = '.join(group)} ({difference.in_brief if difference else 'not compared'})"
            for group, difference in zip(found.groups[1:], found.differences, strict=True)
        ]
        alike = Cell(", ".join(found.groups[0]), Verdict.IDENTICAL if len(found.groups[0]) > 1 else None)
        rows.append([Cell(found.family), alike, Cell(", ".join(others) or "-")])
    other_bits = f"other bits (share of {'outputs' if run.is_of_gemms else 'codes'} that differ)"
    return Table(_title(run), ("format", "the same bits", other_bits), rows)


def agreement_in_full(run: Run) -> Table:
    rows = []
    for found in agreements(run):
        first = Cell("") if len(found.groups[0]) == 1 else Cell("the same", Verdict.IDENTICAL)
        rows.append([Cell(found.family), Cell(" = ".join(found.groups[0])), first])
        for group, difference in zip(found.groups[1:], found.differences, strict=True):
            told = Cell(f"not compared with {found.groups[0][0]}")
            if difference:
                told = Cell(f"against {found.groups[0][0]}, {difference}", difference.verdict)
            rows.append([Cell(found.family), Cell(" = ".join(group)), told])
    return Table(_title(run), ("format", "backends", "bits"), rows)


def _title(run: Run) -> str:
    return f"Who agrees with whom on {'ordinary data' if on_ordinary_data(run) else 'these cases'}"
