"""What every rendering says of an audit: what is wrong and where, the worst modules, and the rest by kind and layer."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby

from .findings import Finding, examples
from .model import SETTINGS, Cause, Closeness, ModuleFacts, Result, Run, Verdict, worst
from .summary import Cell, Table
from .words import count, natural_order, some

_MOST_WORST = 5
_MOST_APART = 3
_MOST_KINDS = 8

TITLES = ("What fails this audit", "Warnings, which fail only under --strict", "Accepted by --allow")


def by_status(found: Sequence[Finding]) -> list[tuple[str, list[Finding]]]:
    """Under each title, errors before warnings."""
    ordered = sorted(found, key=lambda finding: -max(cause.verdict.rank for cause in finding.sightings.values()))
    groups = ([finding for finding in ordered if finding.status == each] for each in ("failed", "passed", "allowed"))
    return [(title, group) for title, group in zip(TITLES, groups, strict=True) if group]


def findings_table(title: str, found: Sequence[Finding], run: Run, each_module: bool = False) -> Table:
    """A fault in many modules is one row, which says what happens in one of them and names the others by kind."""
    quantized = {result.case for result in run.results if facts_of(result).scheme}
    rows = []
    for finding in found:
        causes = {module: cause for (_, module, _, _), cause in finding.sightings.items()}
        modules = sorted(causes, key=lambda module: (-causes[module].verdict.rank, natural_order(module)))
        is_many = not each_module and sum(not module.startswith(SETTINGS) for module in modules) > _MOST_APART
        for module in modules:
            if module.startswith(SETTINGS) or not is_many:
                example = finding.position if module == finding.example.case else None
                rows.append(_row(module, causes[module], example, _with_blocks(causes[module])))
        if is_many:
            modules = [module for module in modules if not module.startswith(SETTINGS)]
            shown = finding.example.case if finding.example.case in modules else modules[0]
            is_all = quantized == set(modules)
            who = f"all {count(len(modules), 'weight')}" if is_all else count(len(modules), "module")
            text = f"in {shown}, for one, {_with_blocks(causes[shown])}"
            more = () if is_all else (f"The modules are {_by_kind_in_words(modules, run)}",)
            rows.append(_row(who, causes[modules[0]], finding.position, text, more))
    return Table(title, ("verdict", "module", "cause", "what happens"), rows)


def has_gathered(found: Sequence[Finding]) -> bool:
    return any(len(finding.sightings) > _MOST_APART for finding in found)


def _row(who: str, cause: Cause, example: int | None, text: str, more: tuple[str, ...] = ()) -> list[Cell]:
    return [Cell(cause.verdict, cause.verdict), Cell(who), Cell(cause.id, example=example), Cell(text, more=more)]


def _with_blocks(cause: Cause) -> str:
    return f"{cause.text} ({count(cause.blocks, 'block')})" if cause.blocks else cause.text


def _by_kind_in_words(modules: Sequence[str], run: Run) -> str:
    named = set(modules)
    kinds = grouped((result for result in run.results if result.case in named), _kind_in_its_list)
    words = [f"{kind} ({len(results):,})" if len(results) > 1 else results[0].case for kind, results in kinds.items()]
    return some(words, _MOST_KINDS)


def _kind_in_its_list(facts: ModuleFacts) -> str:
    return f"{facts.layer.rpartition('.')[0]}.*.{facts.kind}" if facts.layer else facts.kind


def first_blocks(found: Sequence[Finding]) -> dict[int, Result]:
    """By position, a result that shows a block for each finding that has one."""
    ordered = [finding for _, group in by_status(found) for finding in group if finding.cause.first_block is not None]
    return examples(ordered, len(ordered))


def totals(run: Run) -> list[Table]:
    return [_by_kind(run), _by_layer(run)]


def coverage_line(run: Run) -> str:
    quantized = [result for result in run.results if facts_of(result).scheme]
    blocks = count(sum(result.blocks for result in quantized), "block")
    read = sum(facts_of(result).is_stored for result in run.results)
    whole = run.audit.modules if run.audit else 0
    modules = f"{read:,} of {count(whole, 'module')}" if read < whole else count(read, "module")
    return f"Read {modules}, {len(quantized):,} of them quantized, in {blocks}."


def advice(run: Run, found: Sequence[Finding]) -> list[str]:
    if any(finding.failed and finding.cause.id == "unexplained-distance" for finding in found):
        return ["If the model was trained after the original was saved, --allow unexplained-distance accepts that."]
    if run.judged_nothing and run.results:
        return ["No quantized module was read, so this run shows nothing of the quantization."]
    return []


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
    has_changed = facts.step in (Closeness.CHANGED, Closeness.SMOOTHED, Closeness.ROTATED)
    return bool(facts.scheme or result.causes or has_changed)


def gravity(result: Result) -> tuple[int, float]:
    """A key under which a fault is worse than any error."""
    return result.verdict.rank if result.causes else 0, facts_of(result).error or 0.0


def _compares(run: Run) -> bool:
    return bool(run.audit and run.audit.original)


def worst_modules(run: Run) -> Table:
    """With one module for each cause. Empty without the original, where the findings say it all."""
    measured = [each for each in run.results if each.causes or facts_of(each).scheme] if _compares(run) else []
    firsts = {}
    for result in sorted(measured, key=gravity, reverse=True):
        if facts_of(result).error is not None or result.blocks:
            firsts.setdefault(result.causes[0].id if result.causes else result.case, result)
    rows = [
        [
            Cell(result.verdict, result.verdict),
            Cell(result.case),
            Cell(error_in_words(facts_of(result).error)),
            Cell(facts_of(result).detail or ", ".join(cause.id for cause in result.causes)),
        ]
        for result in list(firsts.values())[:_MOST_WORST]
    ]
    return Table("The worst modules", ("verdict", "module", "relative error", "against the original"), rows)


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
        Cell(", ".join(f"{steps[step]:,} {step}" for step in reversed(Closeness) if steps[step])),
    ]
    return cells[: len(_headers(run))]
