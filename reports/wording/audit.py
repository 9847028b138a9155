"""What a report says of an audit: what is wrong and where, the worst modules, and the rest by kind and layer."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby

from ..causes import CHECKPOINTS, CauseEntry, entry_for
from ..causes.checkpoints import MISPLACED, OF_A_WARNING
from ..findings import Finding, with_status
from ..model import Cause, Closeness, ModuleFacts, Result, Run, Verdict, is_a_setting, worst
from ..words import count, natural_order, some
from .extent import machine_line
from .parts import Account, Cell, Table

_MOST_WORST = 5
_MOST_APART = 3
_MOST_KINDS = 8
_COARSE = 0.18
"""A relative error that formats of 3 bits exceed, and those of 4 do not."""

_TITLES = {"failed": "", "passed": "Warnings, which fail only under --strict", "allowed": "Accepted by --allow"}
_PREDICATES = {
    Verdict.WRONG: ("is wrong", "are wrong"),
    Verdict.ERROR: ("was not judged", "were not judged"),
    Verdict.WARNING: ("is suspect", "are suspect"),
}


def by_status(found: Sequence[Finding]) -> list[tuple[str, list[Finding]]]:
    """Under each title, errors before warnings. An unusable config comes first, since it misleads the rest."""

    def order(finding: Finding) -> tuple[int, bool]:
        return -max(cause.verdict.rank for cause in finding.sightings.values()), finding.cause.id != "unusable-config"

    ordered = sorted(found, key=order)
    return [(title, group) for status, title in _TITLES.items() if (group := with_status(ordered, status))]


def account_of(finding: Finding, run: Run, each_module: bool) -> Account:
    """Of a fault in many modules, it says what happens in one, and names the others by kind."""
    causes = {module: cause for (_, module, _, _), cause in finding.sightings.items()}
    names = sorted(causes, key=lambda name: (-causes[name].verdict.rank, natural_order(name)))
    modules = [name for name in names if not is_a_setting(name)]
    verdict = causes[names[0]].verdict
    sentences = []
    if not each_module and len(modules) > _MOST_APART:
        sentences += _of_many(modules, finding, run, causes)
        names = [name for name in names if is_a_setting(name)]
    for name in names:
        sentences.append(f"{name} {_PREDICATES[causes[name].verdict][0]}: {_with_blocks(causes[name])}")
    entry = _entry_for(finding.cause.id, verdict)
    first, *more = sentences
    return Account(verdict, f"{first} [{finding.cause.id}]", (("Harm", entry.harm), ("Fix", entry.fix)), more)


def _of_many(modules: Sequence[str], finding: Finding, run: Run, causes: dict[str, Cause]) -> Iterator[str]:
    is_all = set(modules) == {result.case for result in run.results if facts_of(result).scheme}
    who = f"All {count(len(modules), 'weight')}" if is_all else count(len(modules), "module")
    shown = finding.example.case if finding.example.case in modules else modules[0]
    yield f"{who} {_PREDICATES[causes[modules[0]].verdict][1]}. In {shown}, for one, {_with_blocks(causes[shown])}"
    if not is_all:
        yield f"The modules are {_by_kind_in_words(modules, run)}."


def _entry_for(cause: str, verdict: Verdict) -> CauseEntry:
    """The causes that an audit shares with kernels are all of layout, and their own entries speak of a kernel."""
    entry = entry_for(cause) if cause in CHECKPOINTS.entries else MISPLACED
    if verdict is Verdict.WARNING and entry.harm.startswith("Serious"):
        return CauseEntry(entry.meaning, f"If it is a real fault: {entry.fix[0].lower()}{entry.fix[1:]}", OF_A_WARNING)
    return entry


def _with_blocks(cause: Cause) -> str:
    return f"{cause.text} ({count(cause.blocks, 'block')})" if cause.blocks else cause.text


def _by_kind_in_words(modules: Sequence[str], run: Run) -> str:
    named = set(modules)
    kinds = grouped((result for result in run.results if result.case in named), _kind_in_its_list)
    words = [f"{kind} ({len(results):,})" if len(results) > 1 else results[0].case for kind, results in kinds.items()]
    return some(words, _MOST_KINDS)


def _kind_in_its_list(facts: ModuleFacts) -> str:
    return f"{facts.layer.rpartition('.')[0]}.*.{facts.kind}" if facts.layer else facts.kind


def totals(run: Run) -> list[Table]:
    return [_by_kind(run), _by_layer(run)]


def extent_lines(run: Run, verbose: bool) -> Iterator[str]:
    quantized = [result for result in run.results if facts_of(result).scheme]
    if run.judged_nothing and run.results:
        yield "No quantized module was read, so this run shows nothing of the quantization."
    measured = [result for result in quantized if not result.causes and facts_of(result).error is not None]
    if measured:
        largest = max(measured, key=gravity)
        which = "a weight" if len(measured) == len(quantized) else "an undamaged weight"
        facts = facts_of(largest)
        line = f"The largest relative error of {which} is {error_in_words(facts.error)}, in {largest.case}."
        if facts.ratio:
            times = "" if facts.ratio < 1.005 else f"{facts.ratio:.2f} times "
            line += f" That is {times}what rounding to nearest costs in this format."
        if (facts.error or 0) > _COARSE:
            line += " So coarse a format can ruin a model however faithful the copy is, so measure its perplexity too."
        yield line
    read = sum(facts_of(result).is_stored for result in run.results)
    whole = run.audit.modules if run.audit else 0
    modules = f"{read:,} of {count(whole, 'module')}" if read < whole else count(read, "module")
    hint = "" if verbose else " --verbose sums them up by kind and by layer."
    yield f"Read {modules}, {len(quantized):,} of them quantized, in {machine_line(run)}.{hint}"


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
    words = {} if _compares(run) else {Verdict.VALID: "well formed"}
    cells = [
        Cell(
            ", ".join(f"{verdicts[each]:,} {words.get(each, each)}" for each in reversed(Verdict) if verdicts[each]),
            worst(verdicts),
        ),
        Cell(error_in_words(largest_error(results))),
        Cell(", ".join(f"{steps[step]:,} {step}" for step in reversed(Closeness) if steps[step])),
    ]
    return cells[: len(_headers(run))]
