"""A whole report in reading order: the answer, the findings, what to do next, one block, and what was tested."""

import math
from collections.abc import Iterator, Sequence

from ..findings import Finding, with_status
from ..model import Reach, Result, Run, Verdict
from ..text import block_view, rerun_lines
from ..words import count
from . import answer, audit, extent, gemms, tables
from .accounts import account_of, findings_to_tell, may_be_meant
from .next_steps import ON_THE_COMMAND_LINE, Spelling, entries_to_paste, next_step
from .parts import Account, Paragraph, Part, Section, Verbatim

ACCEPTED = "Accepted by --require or --allow"

_MOST_IN_FULL = 3
_MOST_LISTED = 12


def outline(run: Run, verbose: bool = False) -> list[Section]:
    found = findings_to_tell(run)
    step = next_step(run, found, ON_THE_COMMAND_LINE)
    sections = [
        _answer(run, found),
        *(_audit if run.audit else _backends)(run, found, step, verbose),
        entries_to_paste(run, found, ON_THE_COMMAND_LINE, verbose),
        [*_extent(run, verbose), answer.closing(run, found)],
    ]
    return list(filter(None, sections))


def failure_outline(run: Run, spelling: Spelling) -> list[Section]:
    """For a test that fails: what fails it, and nothing of the rest."""
    found = findings_to_tell(run)
    failed = with_status(found, "failed")
    reasons = [] if failed else extent.skipped_cases(run)[:3]
    sections = [
        _answer(run, found),
        *_in_brief(run, failed, spelling),
        next_step(run, found, spelling),
        *_one_block(run, failed),
        entries_to_paste(run, found, spelling, verbose=False),
        [Paragraph(text) for text in (*reasons, *extent.caveats(run, verbose=True))],
    ]
    return list(filter(None, sections))


def accounts(run: Run, found: Sequence[Finding], verbose: bool) -> list[Account]:
    if run.audit:
        return [audit.account_of(finding, run, each_module=verbose) for finding in found]
    has_many_recipes = len({result.recipe for result in run.results}) > 1
    return [account_of(finding, run, has_many_recipes, verbose) for finding in found]


def _answer(run: Run, found: Sequence[Finding]) -> Section:
    complaints = (Paragraph(text, "problem") for text in answer.complaints(run))
    return [answer.opening(run, found), *complaints, *map(Paragraph, answer.in_all(run, found))]


def _backends(run: Run, found: Sequence[Finding], step: Section, verbose: bool) -> Iterator[Section]:
    failed = with_status(found, "failed")
    accepted = with_status(found, "allowed", "passed")
    known = with_status(found, "known")
    if verbose:
        yield step
        for title, group in (
            ("", failed),
            (ACCEPTED, accepted),
            ("Known differences, which do not fail this run", known),
        ):
            yield from _in_full(run, group, title)
        yield from _table_sections(gemms.arithmetic(run), tables.agreement_in_full(run))
        return
    if run.is_of_gemms and len(run.backends) > 2:  # The table of agreement has their valid differences.
        accepted = with_status(found, "allowed")
    told = failed or accepted
    yield from _in_brief(run, told, ON_THE_COMMAND_LINE, "" if failed else ACCEPTED)
    if failed and (others := len(accepted) + len(known)):
        yield [Paragraph(f"Not shown: {count(others, 'known or accepted finding')}; see --verbose.", "aside")]
    if not failed:
        yield from _table_sections(tables.known_defects(run, known))
    yield step
    yield from _one_block(run, told)
    if not failed and len(run.backends) > 2:
        yield from _table_sections(tables.agreement_in_brief(run))
    if len(run.backends) <= 2 and not any(finding.cause.backend for finding in failed):
        yield from _table_sections(gemms.arithmetic(run))
    if not told and (telling := _most_telling(known)):
        yield [Paragraph("An example of a known defect", "title"), *accounts(run, [telling], verbose)]
        yield from _block(run, telling)


def _audit(run: Run, found: Sequence[Finding], step: Section, verbose: bool) -> Iterator[Section]:
    groups = audit.by_status(found)
    for title, group in groups:
        yield from _in_full(run, group, title) if verbose else _in_brief(run, group, ON_THE_COMMAND_LINE, title)
    yield step
    if verbose:
        yield from _table_sections(audit.worst_modules(run), *audit.totals(run))
    else:
        yield from _one_block(run, next((group for _, group in groups if group[0].failed), []))


def _numbered(run: Run, found: Sequence[Finding], verbose: bool) -> list[Account]:
    told = accounts(run, found, verbose)
    return told if len(told) == 1 else [account._replace(number=number) for number, account in enumerate(told, 1)]


def _in_full(run: Run, found: Sequence[Finding], title: str) -> Iterator[Section]:
    if title and found:
        yield [Paragraph(title, "title")]
    for finding, account in zip(found, _numbered(run, found, verbose=True), strict=True):
        yield [account]
        yield from _block(run, finding)


def _in_brief(run: Run, found: Sequence[Finding], spelling: Spelling, title: str = "") -> Iterator[Section]:
    """The first few are told in full, and the next by their headlines. Where there is no --verbose, all are."""
    if title and found:
        yield [Paragraph(title, "title")]
    told = _numbered(run, found[:_MOST_LISTED], verbose=False)
    in_full = _how_many_in_full(run, found) if spelling.has_verbose else len(told)
    yield from ([account] for account in told[:in_full])
    rest: list[Part] = [account.in_brief() for account in told[in_full:]]
    if len(found) > len(told):
        rest.append(Paragraph(f"There are {len(found) - len(told)} more."))
    if rest and spelling.has_verbose:
        rest.append(Paragraph("--verbose says what to change for each.", "aside"))
    yield rest


def _one_block(run: Run, found: Sequence[Finding]) -> Iterator[Section]:
    """That of the first finding which has one, among those that are told in full."""
    if found:
        number = next((each for each in range(_how_many_in_full(run, found)) if has_a_block(found[each])), 0)
        yield from _block(run, found[number], f"finding {number + 1}" if len(found) > 1 else "it")


def _how_many_in_full(run: Run, found: Sequence[Finding]) -> int:
    """After the first, a valid difference is only listed unless it changes the values of ordinary data.

    An option that is missing shows in several ways, and one of them is enough.
    """
    if found and may_be_meant(found[0].cause, run):
        return 1
    for number, finding in enumerate(found[1:_MOST_IN_FULL], 1):
        is_valid = finding.cause.verdict in (Verdict.DIALECT, Verdict.EQUIVALENT)
        if is_valid and (finding.reach is not Reach.ORDINARY or finding.cause.verdict is Verdict.EQUIVALENT):
            return number
    return min(len(found), _MOST_IN_FULL)


def _block(run: Run, finding: Finding, name: str = "it") -> Iterator[Section]:
    result = finding.example
    if has_a_block(finding):
        yield [Paragraph(block_caption(run, finding, name), "aside"), Verbatim(block_view(result, run), result.verdict)]
    if lines := rerun_lines(result, run):
        yield [Verbatim(lines)]


def block_caption(run: Run, finding: Finding, name: str = "it") -> str:
    if finding.example.is_of_a_gemm:
        return f"The first output that shows {name}, and the codes and scales of the terms at fault."
    sentences = [f"The first block that shows {name}.", _how_to_read(finding.example)]
    if any("unsigned=true" in run.info(backend).spec for backend in finding.example.backends):
        sentences.append("Unsigned codes and zero points are shown as signed ones.")
    return " ".join(filter(None, sentences))


def _how_to_read(result: Result) -> str:
    assert result.excerpt
    if result.operation == "dequantize":
        return 'Each code is followed by what it was decoded to, and ">" marks those at issue.'
    if not all(math.isfinite(side.scale) for side in result.excerpt.sides):
        return "Its scale is not finite, which spoils every element."
    if len({side.scale_bits for side in result.excerpt.sides}) > 1:
        return (
            'The scales differ, and ">" marks the codes at issue.'
            if any(result.excerpt.marked)
            else "Its scales differ, and those of later blocks may differ more."
        )
    return '">" marks the codes at issue.' if any(result.excerpt.marked) else ""


def has_a_block(finding: Finding) -> bool:
    """A result's block shows its first cause that has any."""
    result = finding.example
    shown = next((cause for cause in result.causes if cause.first_block is not None), result.causes[0])
    return result.excerpt is not None and shown.id == finding.cause.id


def _most_telling(known: Sequence[Finding]) -> Finding | None:
    """The known defect that does the most harm to ordinary data, or else the first with a block."""
    defects = [finding for finding in known if finding.cause.backend and has_a_block(finding)]
    ordinary = [finding for finding in defects if finding.cause.reach is Reach.ORDINARY]
    return max(ordinary, key=lambda finding: finding.cause.harm or 0.0, default=next(iter(defects), None))


def _table_sections(*content: tables.Table) -> Iterator[Section]:
    return ([table] for table in content if table.rows)


def _extent(run: Run, verbose: bool) -> Section:
    if run.audit:
        return [Paragraph(line) for line in (*run.notes, *audit.extent_lines(run, verbose))]
    if verbose:
        lines = extent.in_full(run)
    elif run.judged_nothing and not run.untested:  # The reasons are then the whole story.
        lines = [*extent.absences(run)[:3], *extent.skipped_cases(run)[:3], *extent.in_brief(run)]
    else:
        lines = extent.in_brief(run)
    return [*map(Paragraph, extent.caveats(run, verbose)), *(Paragraph(line, "aside") for line in lines)]
