"""What a run has tested and what it has left out: in a line or two, or in full."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence

from ..model import Loss, Reach, Result, Run, Skip, Verdict, family_of
from ..words import added_error, as_a_sentence, count, listed, percent, share, some
from . import gemms

_MOST_NAMED = 3
_MOST_TENSORS = 5
_MOST_REMARKS = 6
_NOTABLE = 0.1
"""The share of ordinary blocks from which an allowance is told in brief."""

_WHY_SKIPPED = {
    Skip.DECLINED: "on unsupported input",
    Skip.INAPPLICABLE: "that cannot run here",
    Skip.UNREADABLE: "on input that could not be read",
    Skip.NEEDS_GPU: "that need a GPU",
    Skip.NOT_RUN: "that only --suite thorough runs",
    Skip.MOOT: "that would only repeat a finding",
}


def machine_line(run: Run) -> str:
    machine = run.environment
    shard = f", shard {run.shard}" if run.shard else ""
    if audit := run.audit:
        original = f', against the original "{audit.original}"' if audit.original else ""
        return f'the checkpoint "{audit.folder}" ({audit.format}){original}{shard}'
    few = run.backends if len(run.backends) <= 2 else ()
    versions = "".join(f"{info.name} {info.version}, " for info in few if info.version and info.name != "torch")
    return f"{machine.get('hardware', '?')}, torch {machine.get('torch', '?')}, {versions}seed {run.seed}{shard}"


def caveats(run: Run, verbose: bool) -> list[str]:
    """What the verdict rests on, or does not cover, beyond the usual."""
    counted = _counted(run)
    losses = _losses(counted) if verbose or len(run.backends) <= 2 else _who_has_losses(counted)
    lines = [*(f"Note: {as_a_sentence(remark)}" for remark in remarks(run)), *losses, *_notable_allowances(counted)]
    if not verbose and len(lines) > _MOST_REMARKS:
        lines[_MOST_REMARKS - 1 :] = [f"--verbose gives {len(lines) - _MOST_REMARKS + 1} more such remarks."]
    return [*lines, *_skipped_tensors(run, verbose), *gemms.caveats(run), *run.notes]


def in_brief(run: Run) -> Iterator[str]:
    """A line for what was judged and where, and one for what was skipped."""
    counted = _counted(run)
    line = f"{_verb(run)} {count(sum(result.judged or 0 for result in counted), _unit(run))}"
    line += f" in {count(sum(result.verdict is not Verdict.SKIPPED for result in run.results), 'check')}"
    if shapes := [result.model_shape for result in counted if result.model_shape and result.is_evidence]:
        line += f", the largest of shape {_matrix(max(shapes, key=_size))},"
    if run.is_of_gemms:
        line += f",{gemms.shapes_reached(counted)}"
    yield f"{line} on {machine_line(run)}.{_unjudged_if_equal(run)}"

    skipped = Counter(_why_skipped(result, run) for result in run.results if result.verdict is Verdict.SKIPPED)
    parts = []
    if skipped:
        (why, most), *others = skipped.most_common()
        parts = [f"{count(most, 'check')} {why}", *(f"{number:,} {why}" for why, number in others)]
    if absent := [info.name for info in run.backends if info.reason]:
        parts.append(f"{count(len(absent), 'backend')} that cannot run here ({some(absent, _MOST_NAMED)})")
    if parts:
        yield f"Skipped {listed(parts, most=None)}; see --verbose."


def in_full(run: Run) -> list[str]:
    return [f"Ran on {machine_line(run)}.", *coverage_lines(run), *absences(run), *skipped_cases(run), *policies(run)]


def skipped_cases(run: Run) -> list[str]:
    """A line for each reason, the most frequent first."""
    lines = []
    for reason, results in sorted(_skips(run).items(), key=lambda item: -len(item[1])):
        if seeded := [result.title for result in results if result.family]:
            lines.append(f"Skipped {some(seeded, 1)}: {reason}")
    return lines


def _skipped_tensors(run: Run, verbose: bool) -> Iterator[str]:
    for reason, results in _skips(run).items():
        if names := [result.title for result in results if not result.family]:
            yield f"Skipped {some(names, len(names) if verbose else _MOST_TENSORS)}: {reason}"


def _why_skipped(result: Result, run: Run) -> str:
    lacks_a_gpu = run.environment.get("hardware", "").startswith("CPU")
    if lacks_a_gpu and result.skip is Skip.INAPPLICABLE and result.variation in ("side-stream", "graph"):
        return _WHY_SKIPPED[Skip.NEEDS_GPU]
    return _WHY_SKIPPED[result.skip or Skip.DECLINED]


def _counted(run: Run) -> list[Result]:
    return [result for result in run.results if result.judged is not None and not result.variation]


def _unit(run: Run) -> str:
    return "output" if run.is_of_gemms else "block"


def _verb(run: Run) -> str:
    is_judged = run.require == "valid" or any(len(result.backends) == 1 for result in run.results)
    return "Judged" if is_judged else "Compared"


def _unjudged_if_equal(run: Run) -> str:
    if _verb(run) == "Compared" and run.verdict is Verdict.IDENTICAL:
        return " Equal bits can both be wrong: --require valid judges them too."
    return ""


def _notable_allowances(results: Sequence[Result]) -> Iterator[str]:
    ordinary = [result for result in results if result.reach is Reach.ORDINARY]
    total = sum(result.blocks for result in ordinary)
    for allowance, blocks in sum((Counter(result.allowed) for result in ordinary), Counter()).items():
        if blocks > _NOTABLE * total:
            yield (
                f"{percent(blocks / total)} of the ordinary blocks are valid only through the allowance {allowance}: "
                "a departure from exact arithmetic that correct kernels make."
            )


def _who_has_losses(results: Sequence[Result]) -> Iterator[str]:
    if names := list(dict.fromkeys(loss.backend for result in results for loss in result.losses)):
        yield f"Scales have a floor in {listed(names)}. That is valid, but it costs tiny gradients precision."


def _losses(results: Sequence[Result]) -> Iterator[str]:
    by_backend: dict[str, dict[tuple[str, str], Loss]] = defaultdict(dict)
    for result in results:
        for loss in result.losses:
            by_backend[loss.backend][result.recipe, result.case] = loss
    for backend, by_input in by_backend.items():
        losses = by_input.values()
        yield (
            f"{backend} puts a floor under its scales, which costs small values such as gradients: "
            f"{count(sum(loss.blocks for loss in losses), 'block')} with an amax of up to "
            f"{max(loss.amax for loss in losses):.2g} got {added_error(max(loss.harm for loss in losses))} at worst. "
            "Such a floor is valid, but lower it if your data is that small."
        )


def coverage_lines(run: Run) -> list[str]:
    """How much was judged, and how much was not."""
    counted = _counted(run)
    lines = []
    if blocks := sum(result.blocks for result in counted):
        judged = sum(result.judged or 0 for result in counted)
        ordinary = sum(result.judged or 0 for result in counted if result.reach is Reach.ORDINARY)
        line = f"{_verb(run)} {judged:,} of {count(blocks, 'block')}, {ordinary:,} of them ordinary."
        if run.is_of_gemms:
            line = f"Of {count(blocks, 'output')},{gemms.shapes_reached(counted)} {judged:,} were judged exactly."
        lines.append(line + _unjudged_if_equal(run))
    allowed = sum((Counter(result.allowed) for result in counted if result.allowed), Counter())
    if allowed:
        named = some([f"{allowance} {number:,}" for allowance, number in allowed.most_common()], _MOST_NAMED)
        lines.append(f"{count(allowed.total(), 'block')} passed only through an allowance: {named}.")
    lines += [*_model_shapes(run.results), *_draws(counted)]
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
        lines.append(f"{len(declined):,} of {count(len(run.results), 'check')} were declined by a backend.")
    return lines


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


def _skips(run: Run) -> dict[str, list[Result]]:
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
    """Backends of which the same is said share a line."""
    names = {info.name for info in run.backends}
    subjects: dict[str, list[str]] = defaultdict(list)
    for remark in sorted({remark for result in run.results for remark in result.remarks}):
        first, _, rest = remark.partition(" ")
        if first in names and rest.startswith("ran "):
            subjects[rest].append(first)
        else:
            subjects[remark] = []
    lines = (f"{listed(who, most=None)} {rest}".lstrip() for rest, who in subjects.items())
    return [*lines, *_newer_releases(run)]
