"""A whole report in reading order: the answer, the findings, one block, how to go on, and what was tested."""

from collections.abc import Iterator, Sequence

from ..findings import Finding, findings, with_status
from ..model import Reach, Run, Verdict
from ..text import block_view, rerun_lines
from ..words import count
from . import answer, audit, extent, tables
from .accounts import account_of, may_be_meant
from .next_steps import ON_THE_COMMAND_LINE, Spelling, next_steps
from .parts import Account, Paragraph, Part, Section, Verbatim

_MOST_IN_FULL = 3
_MOST_LISTED = 12


def outline(run: Run, verbose: bool = False) -> list[Section]:
    found = findings(run)
    sections = [
        _answer(run, found),
        *(_audit(run, found, verbose) if run.audit else _backends(run, found, verbose)),
        next_steps(run, with_status(found, "failed"), ON_THE_COMMAND_LINE, verbose),
        [*_extent(run, verbose), answer.closing(run, found)],
    ]
    return list(filter(None, sections))


def failure_outline(run: Run, spelling: Spelling) -> list[Section]:
    """For a test that fails: what fails it, and nothing of the rest."""
    found = findings(run)
    failed = with_status(found, "failed")
    reasons = [] if failed else extent.skipped_cases(run)[:3]
    sections = [
        _answer(run, found),
        *_findings(run, failed, verbose=False, hint=spelling.verbose),
        next_steps(run, failed, spelling, verbose=False),
        [Paragraph(text) for text in (*reasons, *extent.caveats(run, verbose=True))],
    ]
    return list(filter(None, sections))


def accounts(run: Run, found: Sequence[Finding], verbose: bool) -> list[Account]:
    if run.audit:
        return [audit.account_of(finding, run, each_module=verbose) for finding in found]
    has_many_recipes = len({result.recipe for result in run.results}) > 1
    return [account_of(finding, run, has_many_recipes) for finding in found]


def _answer(run: Run, found: Sequence[Finding]) -> Section:
    complaints = (Paragraph(text, "problem") for text in answer.complaints(run))
    return [answer.opening(run, found), *complaints, *map(Paragraph, answer.in_all(run, found))]


def _backends(run: Run, found: Sequence[Finding], verbose: bool) -> Iterator[Section]:
    failed = with_status(found, "failed")
    accepted = with_status(found, "allowed", "passed")
    known = with_status(found, "known")
    yield from _findings(run, failed, verbose)
    if accepted and (verbose or not failed):
        yield from _findings(run, accepted, verbose, title="Accepted by --require or --allow")
    if verbose:
        yield from _findings(run, known, verbose, title="Known differences, which do not fail this run")
        yield from _table_sections(tables.agreement_in_full(run))
    elif failed:
        if others := len(accepted) + len(known):
            yield [Paragraph(f"--verbose shows {count(others, 'more finding')}, known or accepted.", "aside")]
    else:
        yield from _table_sections(tables.known_defects(run, known))
        if not accepted and (telling := _most_telling(known)):
            yield [Paragraph("One of them, as an example", "title"), accounts(run, [telling], verbose)[0]]
            yield from _block(run, telling)
        if len(run.backends) > 2:
            yield from _table_sections(tables.agreement_in_brief(run))


def _audit(run: Run, found: Sequence[Finding], verbose: bool) -> Iterator[Section]:
    for title, group in audit.by_status(found):
        yield from _findings(run, group, verbose, title, with_block=verbose or group[0].failed)
    if verbose:
        yield from _table_sections(audit.worst_modules(run), *audit.totals(run))


def _findings(
    run: Run, found: Sequence[Finding], verbose: bool, title: str = "", with_block: bool = True, hint: str = "--verbose"
) -> Iterator[Section]:
    """In brief, the first few are told in full, the next by their headlines, and one block is shown."""
    told = accounts(run, found if verbose else found[:_MOST_LISTED], verbose)
    if len(found) > 1:
        told = [account._replace(number=number) for number, account in enumerate(told, 1)]
    if title and found:
        yield [Paragraph(title, "title")]
    if verbose:
        for finding, account in zip(found, told, strict=True):
            yield [account]
            yield from _block(run, finding)
        return
    in_full = _how_many_in_full(run, found)
    yield from ([account] for account in told[:in_full])
    rest: list[Part] = [account.in_brief() for account in told[in_full:]]
    if rest and hint:
        rest.append(Paragraph(f"{hint} tells all {len(found)} in full, with what to change.", "aside"))
    elif len(found) > len(told):
        rest.append(Paragraph(f"There are {len(found) - len(told)} more."))
    yield rest
    if found and with_block:
        numbers = [number for number in range(in_full) if has_a_block(found[number])] or [0]
        yield from _block(run, found[numbers[0]], f"finding {numbers[0] + 1}" if len(found) > 1 else "it")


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
        marks = ' The rows marked ">" are those at issue.' if result.excerpt and any(result.excerpt.marked) else ""
        caption = Paragraph(f"A block that shows {name}.{marks}", "aside")
        yield [caption, Verbatim(block_view(result, run), result.verdict)]
    if lines := rerun_lines(result, run):
        yield [Verbatim(lines)]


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
