"""A run boiled down to what every rendering shows: matrices, findings, skips and a closing line."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from .model import Cause, Result, Run, Verdict, worst


@dataclass
class Cell:
    """All results for one pair, or one backend, in one recipe family."""

    verdict: Verdict = Verdict.SKIPPED
    cases: int = 0
    mismatching: int = 0
    elements: int = 0
    differing: int = 0
    failed: bool = False

    def __str__(self) -> str:
        if not self.cases:
            return "-"
        amount = f" {share(self.differing, self.elements)}" if self.differing else ""
        return f"{self.verdict.upper() if self.failed else self.verdict}{amount}"


@dataclass
class Matrix:
    family: str
    backends: list[str]
    cells: dict[frozenset[str], Cell]

    def cell(self, *backends: str) -> Cell:
        return self.cells.get(frozenset(backends), Cell())

    @property
    def judged_alone(self) -> bool:
        return any(len(key) == 1 for key in self.cells)

    @property
    def paired(self) -> bool:
        return any(len(key) == 2 for key in self.cells)


@dataclass
class Finding:
    """One cause, wherever it showed for one backend or pair."""

    cause: Cause
    who: str
    example: Result
    position: int
    """Where the example stands among the run's results."""
    failed: bool
    results: int = 0
    blocks: int = 0
    families: dict[str, None] = field(default_factory=dict)


def share(part: int, whole: int) -> str:
    percent = 100 * part / max(whole, 1)
    return "<0.01%" if 0 < percent < 0.01 else f"{percent:.2f}%" if percent < 10 else f"{percent:.0f}%"


def count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def matrices(run: Run) -> list[Matrix]:
    cells: dict[str, dict[frozenset[str], Cell]] = defaultdict(lambda: defaultdict(Cell))
    for result in run.results:
        if result.verdict is Verdict.SKIPPED:
            continue
        cell = cells[result.recipe.partition(":")[0]][frozenset(result.backends)]
        cell.verdict = worst((cell.verdict, result.verdict))
        cell.cases += 1
        cell.mismatching += bool(result.causes)
        cell.failed |= run.status(result) == "failed"
        for stage in result.stages[-1:] if result.operation == "quantize" else ():
            cell.elements += stage.total
            cell.differing += stage.differing
    return [
        Matrix(family, [info.name for info in run.backends if any(info.name in key for key in found)], dict(found))
        for family, found in cells.items()
    ]


def findings(run: Run) -> list[Finding]:
    """What fails the run comes first, then the graver verdict, then the order in which they were found."""
    found: dict[tuple[str, str, bool], Finding] = {}
    for position, result in enumerate(run.results):
        failing = result.failing(run.require)
        for cause in result.causes:
            who = cause.backend or " vs ".join(result.backends)
            failed = cause in failing and not (run.excuses_known and cause.known)
            finding = found.setdefault((who, cause.id, failed), Finding(cause, who, result, position, failed))
            if _fitness(result, cause) > _fitness(finding.example, finding.cause):
                finding.cause = cause
                finding.example = result
                finding.position = position
            finding.results += 1
            finding.blocks += cause.blocks
            finding.families[result.recipe.partition(":")[0]] = None
    # Where a backend differs from the reference for some cause, its other pairs with that cause say nothing new.
    shown = (
        finding
        for (_, cause, failed), finding in found.items()
        if finding.cause.backend
        or "reference" in finding.example.backends
        or not any((f"reference vs {name}", cause, failed) in found for name in finding.example.backends)
    )
    return sorted(shown, key=lambda finding: (not finding.failed, -finding.cause.verdict.rank))


def _fitness(result: Result, cause: Cause) -> tuple[bool, bool]:
    return cause is result.causes[0], result.reproducer is not None


def examples(found: list[Finding], limit: int) -> list[Result]:
    """The results that illustrate the first findings, each once."""
    return list({finding.position: finding.example for finding in found}.values())[:limit]


def skips(run: Run) -> list[tuple[str, list[str]]]:
    """Each reason for a skip, with the cases that it hit."""
    cases: dict[str, dict[str, None]] = defaultdict(dict)
    for result in run.results:
        if result.verdict is Verdict.SKIPPED:
            cases[result.reason][result.title] = None
    return [(reason, list(titles)) for reason, titles in cases.items()]


def policies(run: Run) -> list[str]:
    """What each backend does with NaN and Inf, which no standard rules on. Those that do alike share a line."""
    families: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for result in run.results:
        if result.note:
            families[result.backends[0], result.note.rpartition(": ")[2]][result.recipe.partition(":")[0]] = None
    backends: dict[str, list[str]] = defaultdict(list)
    for (backend, policy), found in families.items():
        backends[f"({', '.join(found)}): {policy}"].append(backend)
    return [f"{', '.join(names)} {rest}" for rest, names in backends.items()]


def remarks(run: Run) -> list[str]:
    return sorted({remark for result in run.results for remark in result.remarks})


def closing_line(run: Run) -> str:
    statuses = Counter(run.status(result) for result in run.results)
    verdicts = Counter(result.verdict for result in run.results)
    tally = ", ".join(f"{verdicts[verdict]:,} {verdict}" for verdict in reversed(Verdict) if verdicts[verdict])
    if statuses["known"]:
        tally += f"; {statuses['known']:,} mismatches are known differences"
    word = {0: "PASSED", 1: "FAILED", 2: "NOTHING WAS COMPARED", 130: "INTERRUPTED"}[run.exit_code]
    return f"{word}: {tally}" if tally else word


def heading(run: Run) -> str:
    machine = run.environment
    shard = f", shard {run.shard}" if run.shard else ""
    return f"{machine.get('hardware', '?')}, torch {machine.get('torch', '?')}, seed {run.seed}{shard}"
