"""What every rendering says of a run, as lines and tables.

It answers in this order: did it pass; who is wrong, how badly and on what data; who agrees with whom; what was judged.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from .agreement import agreements, on_ordinary_data
from .findings import Finding
from .model import Loss, Reach, Result, Run, Skip, Verdict, family_of
from .words import count, harm_in_words, percent, share, some

_MOST_NAMED = 3

_DATA = {Reach.ORDINARY: "ordinary data", Reach.EDGE: "edge values", Reach.EXTREME: "extreme values", None: ""}

LEGEND = (
    "Edge values are those that models do hold, such as zero blocks, ties and views. Extreme values are near the ends "
    "of the dtype, or NaN. Error is in the blocks concerned, against correct quantization."
)


class Cell(NamedTuple):
    text: str
    verdict: Verdict | None = None
    """Gives it a colour."""
    example: int | None = None
    """The position of the result that shows it."""
    more: tuple[str, ...] = ()
    """Lines below `text`."""

    @property
    def lines(self) -> tuple[str, ...]:
        return (self.text, *self.more)


class Table(NamedTuple):
    title: str
    headers: Sequence[str]
    rows: Sequence[Sequence[Cell]]


def heading(run: Run) -> str:
    machine = run.environment
    shard = f", shard {run.shard}" if run.shard else ""
    if audit := run.audit:
        return f"{audit.folder} ({audit.format}), {f'against {audit.original}' if audit.original else 'alone'}{shard}"
    few = run.backends if len(run.backends) <= 2 else ()
    versions = "".join(f"{info.name} {info.version}, " for info in few if info.version)
    return f"{machine.get('hardware', '?')}, torch {machine.get('torch', '?')}, {versions}seed {run.seed}{shard}"


def opening_line(run: Run, found: Sequence[Finding]) -> str:
    new = sum(finding.failed for finding in found)
    if new:
        return f"{run.outcome.upper()}: {count(new, 'new finding' if run.excuses_known else 'finding')}"
    if run.exit_code:
        return run.outcome.upper()
    if run.is_an_empty_shard:
        return "PASSED: there are more shards than work, and this one has none"
    if run.audit:
        return _passed_audit(run, found)
    return "PASSED: nothing new" if any(finding.status == "known" for finding in found) else "PASSED"


def _passed_audit(run: Run, found: Sequence[Finding]) -> str:
    line = "PASSED" if run.audit and run.audit.original else "PASSED, as far as the files show alone"
    if allowed := dict.fromkeys(finding.cause.id for finding in found if finding.status == "allowed"):
        line += f", only because --allow accepts {' and '.join(allowed)}"
    if warnings := sum(finding.status == "passed" for finding in found):
        line += f", with {count(warnings, 'kind')} of warning"
    return line


def banner_verdict(run: Run, found: Sequence[Finding]) -> Verdict:
    """For the colour of the first and last lines. An audit is green only if it has found nothing."""
    if run.exit_code:
        return Verdict.WRONG
    return Verdict.WARNING if run.audit and found else Verdict.IDENTICAL


def complaints(run: Run) -> list[str]:
    """What keeps the run from passing, besides its findings."""
    return [*run.bad_input, *run.problems, *run.untested]


def closing_line(run: Run) -> str:
    """Only a mismatch that fails the run is called by its verdict, so no pass reads as `wrong`."""
    statuses: Counter[str] = Counter()
    verdicts: Counter[Verdict] = Counter()
    for result in run.results:
        status = run.status(result)
        statuses[status] += 1
        if status not in ("known", "allowed"):
            verdicts[result.verdict] += 1
    is_alone = run.audit is not None and not run.audit.original
    words = {Verdict.VALID: "with no fault in the file"} if is_alone else {}
    parts = [f"{verdicts[each]:,} {words.get(each, each)}" for each in reversed(Verdict) if verdicts[each]]
    if statuses["known"]:
        parts.append(f"{statuses['known']:,} with known differences only")
    if statuses["allowed"]:
        parts.append(f"{statuses['allowed']:,} with allowed causes only")
    clauses = [", ".join(parts)] if parts else []
    if complaints(run) and not statuses["failed"]:
        clauses.insert(0, complaints(run)[0].partition(": ")[0])
    from_models = [result for result in run.results if result.model_shape]
    if from_models and not run.exit_code and all(result.verdict is Verdict.SKIPPED for result in from_models):
        clauses.append("none at a model's shape")
    if absent := sum(info.reason is not None for info in run.backends):
        clauses.append(f"{count(absent, 'backend')} could not run")
    line = ": ".join([run.outcome.upper(), "; ".join(clauses)]) if clauses else run.outcome.upper()
    return f"{line}. The weights were not compared with anything; to do so, add --original FOLDER" if is_alone else line


def findings_table(title: str, found: Sequence[Finding]) -> Table:
    rows = [
        [
            Cell(finding.cause.verdict, finding.cause.verdict),
            Cell(finding.who),
            Cell(finding.cause.id, example=finding.position),
            Cell(_harm(finding)),
            Cell(_data(finding)),
            Cell(" ".join(finding.families)),
            Cell(finding.cause.text + (" (known)" if finding.failed and finding.cause.known else "")),
        ]
        for finding in found
    ]
    return Table(title, ("verdict", "who", "cause", "harm", "on what data", "recipes", "what happens"), rows)


def known_table(run: Run, found: Sequence[Finding]) -> Table:
    """A row for each library. Valid differences are only counted."""
    defects: dict[str, list[Finding]] = defaultdict(list)
    dialects: dict[str, set[str]] = defaultdict(set)
    for finding in found:
        if finding.cause.backend:
            defects[finding.who].append(finding)
        else:
            dialects[finding.example.backends[-1]].add(finding.cause.id)
    rows = []
    for name in dict.fromkeys([*defects, *dialects]):
        row = [Cell(run.label(name))]
        for reach in Reach:
            here = [finding for finding in defects[name] if (finding.reach or Reach.EDGE) is reach]
            first, *more = [_in_brief(finding) for finding in here] or ["-"]
            row.append(Cell(first, Verdict.WRONG, here[0].position, tuple(more)) if here else Cell(first))
        rows.append([*row, Cell(str(len(dialects[name]) or "-"))])
    headers = ("library", *(f"wrong on {_DATA[reach]}" for reach in Reach), "dialects")
    return Table("Known differences, which do not fail this run", headers, rows)


def agreement_table(run: Run) -> Table:
    rows = []
    for found in agreements(run):
        first = Cell("", None) if len(found.groups[0]) == 1 else Cell("same bits", Verdict.IDENTICAL)
        rows.append([Cell(found.family), Cell(" = ".join(found.groups[0])), first])
        for group, difference in zip(found.groups[1:], found.differences, strict=True):
            told = Cell(f"differs: {difference}", difference.verdict) if difference else Cell("not compared with it")
            rows.append([Cell(""), Cell(" = ".join(group)), told])
    data = "ordinary data" if on_ordinary_data(run) else "these cases"
    return Table(f"Who agrees with whom on {data}", ("recipes", "backends", "against the first"), rows)


def coverage_lines(run: Run) -> list[str]:
    """How much was judged, and how much was not."""
    counted = [result for result in run.results if result.judged is not None and not result.variation]
    lines = []
    if blocks := sum(result.blocks for result in counted):
        judged = sum(result.judged or 0 for result in counted)
        ordinary = sum(result.judged or 0 for result in counted if result.reach is Reach.ORDINARY)
        alone = run.require == "valid" or any(len(result.backends) == 1 for result in counted)
        verb = "Judged" if alone else "Compared"
        lines.append(f"{verb} {judged:,} of {count(blocks, 'block')}, {ordinary:,} of them ordinary.")
        if not alone and run.verdict is Verdict.IDENTICAL:
            lines[-1] += " Equal bits are not judged; --require valid does that too."
    allowed = sum((Counter(result.allowed) for result in counted if result.allowed), Counter())
    if allowed:
        named = some([f"{allowance} {number:,}" for allowance, number in allowed.most_common()], _MOST_NAMED)
        lines.append(f"{count(allowed.total(), 'block')} passed only through an allowance: {named}.")
    lines += [*_losses(counted), *_model_shapes(run.results), *_draws(counted)]
    fused = [result for result in counted if "before=" in result.recipe]
    if elements := sum(result.elements for result in fused):
        choices = sum(result.choices for result in fused)
        ordinary = [result for result in fused if result.reach is Reach.ORDINARY and result.elements]
        lines.append(f"The transform's bounds left a choice of codes for {choices:,} of {count(elements, 'element')}")
        if ordinary:
            totals = (sum(result.choices for result in ordinary), sum(result.elements for result in ordinary))
            lines[-1] += f", and for {share(*totals)} of the ordinary ones"
        lines[-1] += "."
    declined = [result for result in run.results if result.verdict is Verdict.SKIPPED and result.skip is Skip.DECLINED]
    if declined:
        lines.append(f"{len(declined):,} of {count(len(run.results), 'result')} were declined by a backend.")
    return lines


def _losses(results: Sequence[Result]) -> Iterator[str]:
    by_backend: dict[str, dict[tuple[str, str], Loss]] = defaultdict(dict)
    for result in results:
        for loss in result.losses:
            by_backend[loss.backend][result.recipe, result.case] = loss
    for backend, by_input in by_backend.items():
        losses = by_input.values()
        harm = harm_in_words(max(loss.harm for loss in losses), Verdict.WRONG)
        yield (
            f"{backend} has a floor that costs small values, such as gradients: "
            f"{count(sum(loss.blocks for loss in losses), 'block')} with an amax of up to "
            f"{max(loss.amax for loss in losses):.2g} get {harm}, and are no evidence for a pass."
        )


def _model_shapes(results: Sequence[Result]) -> Iterator[str]:
    for operation, title in (("quantize", "Models' shapes"), ("dequantize", "Models' shapes in decoding")):
        offered = [result for result in results if result.model_shape and result.operation == operation]
        reached = {result.model_shape for result in offered if result.verdict not in (Verdict.SKIPPED, Verdict.ERROR)}
        missed = {result.model_shape for result in offered} - reached
        skipped = (result for result in offered if result.verdict is Verdict.SKIPPED)
        declined = missed & {result.model_shape for result in skipped if result.skip is not Skip.NOT_RUN}
        if not reached:
            yield from [f"{title}: none was reached."] if offered else []
            continue
        rows, columns, experts = ({shape[axis] for shape in reached} for axis in range(3))
        line = f"{title}: {_span(rows)} {'row' if max(rows) == 1 else 'rows'} of {_span(columns)} columns"
        if max(experts) > 1:
            line += f", among up to {max(experts):,} experts"
        line += f"; the largest was {_matrix(max(reached, key=_size))}."
        for word, shapes in (("Declined", declined), ("Not reached", missed - declined)):
            if shapes:
                line += f" {word}: {some(list(map(_matrix, sorted(shapes, key=_size))), _MOST_NAMED)}."
        yield line


def _span(numbers: Collection[int]) -> str:
    return f"{min(numbers):,} to {max(numbers):,}" if len(numbers) > 1 else f"{min(numbers):,}"


def _size(shape: tuple[int, ...]) -> int:
    return shape[0] * shape[1]


def _matrix(shape: tuple[int, ...]) -> str:
    return f"{shape[0]}x{shape[1]}"


def _draws(results: Sequence[Result]) -> Iterator[str]:
    stochastic = [result for result in results if result.drawn is not None]
    if elements := sum(result.elements for result in stochastic):
        yield (
            f"The noise was tested on {sum(result.drawn or 0 for result in stochastic):,} of "
            f"{count(elements, 'element')}. The others lie on a level, saturate, or are too few or too small."
        )


def _newer_releases(run: Run) -> list[str]:
    return [
        f"{info.name} {info.version} is newer than {info.newer_than}, the last release that samebits was tried with"
        for info in run.backends
        if info.newer_than and not info.reason
    ]


def skips(run: Run) -> dict[str, list[Result]]:
    """By reason, one result for each case that it hit."""
    cases: dict[str, dict[str, Result]] = defaultdict(dict)
    for result in run.results:
        if result.verdict is Verdict.SKIPPED and result.skip is not Skip.UNREADABLE:
            cases[result.reason].setdefault(result.title, result)
    return {reason: list(results.values()) for reason, results in cases.items()}


def absences(run: Run) -> list[str]:
    return [f"Skipped {info.name}: {info.reason}" for info in run.backends if info.reason]


def policies(run: Run) -> list[str]:
    """What each backend does with NaN and Inf, which no standard rules on. Those that do alike share a line."""
    families: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for result in run.results:
        if result.note:
            families[result.backends[0], result.note.rpartition(": ")[2]][family_of(result.recipe)] = None
    backends: dict[str, list[str]] = defaultdict(list)
    for (backend, policy), found in families.items():
        backends[f"({', '.join(found)}): {policy}"].append(backend)
    return [f"{', '.join(names)} {rest}" for rest, names in backends.items()]


def remarks(run: Run) -> list[str]:
    return [*sorted({remark for result in run.results for remark in result.remarks}), *_newer_releases(run)]


def by_status(found: Sequence[Finding]) -> tuple[list[Finding], list[Finding], list[Finding]]:
    """Those that fail the run, those that the user's options accept, and the known differences."""
    return (
        [finding for finding in found if finding.failed],
        [finding for finding in found if finding.status in ("allowed", "passed")],
        [finding for finding in found if finding.status == "known"],
    )


def _harm(finding: Finding) -> str:
    text = harm_in_words(finding.harm, finding.cause.verdict, finding.cause.id)
    if finding.fatal_on and finding.fatal_on is not finding.reach:
        text += f"; NaN or Inf on {_DATA[finding.fatal_on]}"
    return text


def _data(finding: Finding) -> str:
    if finding.reach is Reach.ORDINARY:
        return f"ordinary: {percent(finding.share)} of blocks" if finding.share else "ordinary"
    inputs = some(finding.inputs, 2)
    return f"{finding.reach}: {inputs}" if finding.reach else inputs


def _in_brief(finding: Finding) -> str:
    data = _data(finding).partition(": ")[2]
    return f"{finding.cause.id}: {_harm(finding)}" + (f" ({data})" if data else "")
