"""What every rendering says of an audit: what is wrong and where, the worst modules, and the rest by kind and layer."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby

from .findings import Finding, examples
from .model import ModuleFacts, Result, Run, Step, Verdict, worst
from .summary import Cell, Table
from .words import count, natural_order, some

_MOST_WORST = 5
_MOST_OTHERS = 20

TITLES = ("What fails this audit", "Warnings, which fail only under --strict", "Accepted by --allow")


def by_status(found: Sequence[Finding]) -> list[tuple[str, list[Finding]]]:
    """Under each title, errors before warnings."""
    ordered = sorted(found, key=lambda finding: -_verdict_of(finding).rank)
    groups = ([finding for finding in ordered if finding.status == each] for each in ("failed", "passed", "allowed"))
    return [(title, group) for title, group in zip(TITLES, groups, strict=True) if group]


def findings_table(title: str, found: Sequence[Finding], most: int | None) -> Table:
    """A row for each of a finding's first modules. The next ones are named in one row."""
    rows = []
    for finding in found:
        sightings = sorted(
            finding.sightings.items(), key=lambda each: (-each[1].verdict.rank, natural_order(each[0][1]))
        )
        for (_, module, _, _), cause in sightings[:most]:
            blocks = f" ({count(cause.blocks, 'block')})" if cause.blocks else ""
            example = finding.position if module == finding.example.case else None
            named = [Cell(cause.verdict, cause.verdict), Cell(module), Cell(cause.id, example=example)]
            rows.append([*named, Cell(cause.text + blocks)])
        if others := [module for (_, module, _, _), _ in sightings[most or len(sightings) :]]:
            verdict = sightings[-len(others)][1].verdict
            named = [Cell(verdict, verdict), Cell(f"{len(others):,} more"), Cell(finding.cause.id)]
            rows.append([*named, Cell(some(others, _MOST_OTHERS))])
    return Table(title, ("verdict", "module", "cause", "what happens"), rows)


def first_blocks(found: Sequence[Finding]) -> dict[int, Result]:
    """By position, a result that shows a block for each finding that has one."""
    ordered = [finding for _, group in by_status(found) for finding in group if finding.cause.first_block is not None]
    return examples(ordered, len(ordered))


def totals(run: Run) -> list[Table]:
    return [_by_kind(run), _by_layer(run)]


def coverage_line(run: Run) -> str:
    quantized = [result for result in run.results if facts_of(result).scheme]
    blocks = sum(result.blocks for result in quantized)
    line = (
        f"Read {count(len(run.results), 'module')}, {len(quantized):,} of them quantized, in {count(blocks, 'block')}."
    )
    if _compares(run):
        return line
    return f"{line} Without --original, swapped nibbles and misplaced scales do not show."


def facts_of(result: Result) -> ModuleFacts:
    return result.module or ModuleFacts("", result.case)


def error_in_words(error: float | None) -> str:
    return "" if error is None else f"{error:.3g}"


def grouped(results: Iterable[Result], key: Callable[[ModuleFacts], str]) -> dict[str, list[Result]]:
    groups: dict[str, list[Result]] = defaultdict(list)
    for result in results:
        groups[key(facts_of(result))].append(result)
    return {name: groups[name] for name in sorted(groups, key=natural_order)}


def largest_error(results: Iterable[Result]) -> float | None:
    return max((error for result in results if (error := facts_of(result).error) is not None), default=None)


def is_of_note(result: Result) -> bool:
    """A tensor that is not quantized has nothing to show unless it has changed, or is at fault."""
    facts = facts_of(result)
    return bool(facts.scheme or result.causes or facts.step is Step.CHANGED)


def _compares(run: Run) -> bool:
    return bool(run.audit and run.audit.original)


def _verdict_of(finding: Finding) -> Verdict:
    return worst(cause.verdict for cause in finding.sightings.values())


def worst_modules(run: Run) -> Table:
    """Empty without the original, where the findings say it all."""
    measured = [each for each in run.results if each.causes or facts_of(each).scheme] if _compares(run) else []
    measured.sort(key=lambda result: (-bool(result.causes) * result.verdict.rank, -(facts_of(result).error or 0.0)))
    rows = [
        [
            Cell(result.verdict, result.verdict),
            Cell(result.case),
            Cell(error_in_words(facts_of(result).error)),
            Cell(facts_of(result).detail or ", ".join(cause.id for cause in result.causes)),
        ]
        for result in measured[:_MOST_WORST]
    ]
    return Table("The worst modules", ("verdict", "module", "error", "against the original"), rows)


def _by_kind(run: Run) -> Table:
    kinds = grouped(filter(is_of_note, run.results), lambda facts: facts.kind)
    rows = []
    for kind, results in kinds.items():
        schemes = ", ".join(dict.fromkeys(result.recipe for result in results))
        rows.append([Cell(kind), Cell(schemes), *_figures(run, results)])
    return Table("By kind", ("kind", "scheme", *_headers(run)), rows)


def _by_layer(run: Run) -> Table:
    """Layers that follow each other and fare alike share a row."""
    layers = grouped(filter(is_of_note, run.results), lambda facts: facts.layer)

    def fate(layer: str) -> tuple[str, list[tuple[Verdict, str]]]:
        return layer.rpartition(".")[0], sorted({(each.verdict, facts_of(each).step or "") for each in layers[layer]})

    rows = []
    for _, alike in groupby(filter(None, layers), fate):
        first, *rest = names = list(alike)
        label = f"{first} to {rest[-1].rpartition('.')[2]}" if rest else first
        rows.append([Cell(label), *_figures(run, [result for name in names for result in layers[name]])])
    return Table("By layer", ("layer", *_headers(run)), rows)


def _headers(run: Run) -> tuple[str, ...]:
    return ("modules", "largest error", "against the original") if _compares(run) else ("modules",)


def _figures(run: Run, results: Sequence[Result]) -> list[Cell]:
    verdicts = Counter(result.verdict if result.causes else Verdict.VALID for result in results)
    steps = Counter(step for result in results if (step := facts_of(result).step))
    cells = [
        Cell(", ".join(f"{verdicts[each]:,} {each}" for each in reversed(Verdict) if verdicts[each]), worst(verdicts)),
        Cell(error_in_words(largest_error(results))),
        Cell(", ".join(f"{steps[step]:,} {step}" for step in reversed(Step) if steps[step])),
    ]
    return cells[: len(_headers(run))]
