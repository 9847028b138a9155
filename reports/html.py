"""One self-contained page: no script, no request, and every piece of a run escaped."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from .error_map import error_maps
from .figures import escape_html, heat_map, number_line
from .findings import Finding, with_status
from .html_filter import Filter
from .model import Run, Verdict
from .text import block_view, rerun_lines
from .wording import answer, audit, extent, gemms, tables
from .wording.accounts import findings_to_tell
from .wording.next_steps import ON_THE_COMMAND_LINE, entries_to_paste, next_step
from .wording.outline import ACCEPTED, accounts, block_caption, has_a_block
from .wording.parts import Account, Paragraph, Part, Table, Verbatim

_MOST_BLOCKS = 400
_MOST_OPEN = 3
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def render(run: Run) -> str:
    found = findings_to_tell(run)
    choices = Filter.of(run, found)
    style = Path(__file__).with_name("page.css").read_text(encoding="utf-8") + choices.style()
    head = (
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}"><title>samebits: {run.outcome}</title>'
    )
    page = f"<head>{head}<style>{style}</style></head><body>{''.join(_body(run, found, choices))}</body>"
    return f'<!doctype html>\n<html lang="en">{page}</html>\n'


def _body(run: Run, found: Sequence[Finding], choices: Filter) -> Iterator[str]:
    opening = answer.opening(run, found)
    yield f'<h1 class="{opening.verdict}">{escape_html(opening.text)}</h1>'
    yield from (f'<p class="problem">{escape_html(complaint)}</p>' for complaint in answer.complaints(run))
    yield from (f"<p>{escape_html(line)}</p>" for line in answer.in_all(run, found))
    yield from map(_step, next_step(run, found, ON_THE_COMMAND_LINE))
    yield f'<p class="aside">samebits on {escape_html(extent.machine_line(run))}<br>'
    yield f"{escape_html(answer.closing_line(run))}</p>"
    yield choices.form()
    yield from _audit(run, found, choices) if run.audit else _backends(run, found, choices)
    lines = [*run.notes] if run.audit else [*extent.caveats(run, verbose=True), *extent.in_full(run)]
    lines += [*(f"{name}: {value}" for name, value in run.environment.items()), f"command: {run.command}"]
    items = "".join(f"<li>{escape_html(line)}</li>" for line in lines)
    yield f"<details><summary>What was tested, what was skipped, and where</summary><ul>{items}</ul></details>"


def _audit(run: Run, found: Sequence[Finding], choices: Filter) -> Iterator[str]:
    for title, group in audit.by_status(found):
        yield _section(title, run, group, choices, is_open=True)
    yield from (f"<p>{escape_html(line)}</p>" for line in audit.extent_lines(run, verbose=True))
    yield error_maps(run)
    yield from map(_table, (audit.worst_modules(run), *audit.totals(run)))


def _backends(run: Run, found: Sequence[Finding], choices: Filter) -> Iterator[str]:
    failed = with_status(found, "failed")
    known = with_status(found, "known")
    defects = [finding for finding in known if finding.cause.backend]
    yield _section("", run, failed, choices, is_open=True)
    yield from map(_step, entries_to_paste(run, found, ON_THE_COMMAND_LINE, verbose=True))
    accepted = with_status(found, "allowed", "passed")
    yield _section(ACCEPTED, run, accepted, choices, is_open=not failed)
    yield _section("Known defects, which do not fail this run", run, defects, choices)
    yield _table(gemms.arithmetic(run))
    if len(run.backends) > 2:
        table = tables.agreement_in_full(run)
        yield _table(table, [choices.of_a_row(row[1].text.split(" = "), row[0].text) for row in table.rows])
    dialects = [finding for finding in known if not finding.cause.backend]
    yield _section("Known differences in which both sides are valid", run, dialects, choices)
    yield from (f'<p class="aside">{escape_html(line)}</p>' for line in extent.caveats(run, verbose=False))


def _section(title: str, run: Run, found: Sequence[Finding], choices: Filter, is_open: bool = False) -> str:
    if not found:
        return ""
    cards = [
        _card(account, finding, run, choices, is_open and number < _MOST_OPEN, number < _MOST_BLOCKS)
        for number, (finding, account) in enumerate(zip(found, accounts(run, found, verbose=False), strict=True))
    ]
    heading = f"<h2>{title}</h2>" if title else ""
    return f"<section>{heading}{''.join(cards)}{choices.tally(len(cards))}</section>"


def _card(account: Account, finding: Finding, run: Run, choices: Filter, is_open: bool, with_block: bool) -> str:
    title = f'<span class="{account.verdict}">{account.verdict}</span> {escape_html(account.headline)}'
    if account.gist:
        title += f'<div class="aside brief">{escape_html(account.gist)}</div>'
    labelled = [*account.facts, *([("Known", account.known)] if account.known else [])]
    facts = "".join(f"<dt>{label}</dt><dd>{escape_html(text)}</dd>" for label, text in labelled)
    more = "".join(f"<p>{escape_html(sentence)}</p>" for sentence in account.more)
    content = f"{more}<dl>{facts}</dl>{_preformatted(account.detail)}"
    result = finding.example
    if with_block and has_a_block(finding):
        assert result.excerpt
        # A fused kernel has rounded its own value, which the block does not hold.
        line = "" if "before=" in result.recipe or result.is_of_a_gemm else number_line(result.excerpt)
        figures = (
            f'<div class="figures">{heat_map(result.heat, is_a_fault=account.verdict is Verdict.WRONG)}{line}</div>'
        )
        content += f'<p class="aside">{escape_html(block_caption(run, finding))}</p>'
        content += f'<div class="block">{_preformatted(block_view(result, run))}{figures}</div>'
    content += _preformatted(rerun_lines(result, run))
    attributes = choices.of_a_finding(finding) + (" open" if is_open else "")
    return f'<details class="finding"{attributes}><summary>{title}</summary>{content}</details>'


def _step(part: Part) -> str:
    assert isinstance(part, Paragraph | Verbatim)
    if isinstance(part, Verbatim):
        return _preformatted(part.lines)
    text = re.sub(r"--(allow|require|recipe|original) [\w,-]+|--\w+", r"<code>\g<0></code>", escape_html(part.text))
    return f'<p class="next">{text}</p>'


def _preformatted(lines: Iterable[str]) -> str:
    marked = (f"<mark>{escape_html(line)}</mark>" if line.startswith(">") else escape_html(line) for line in lines)
    text = "\n".join(marked)
    return f"<pre>{text}</pre>" if text else ""


def _table(table: Table, attributes: Sequence[str] = ()) -> str:
    """`attributes` are those of each row."""
    if not table.rows:
        return ""
    head = "".join(f"<th>{escape_html(header)}</th>" for header in table.headers)
    rows = []
    for row, own in zip(table.rows, attributes or [""] * len(table.rows), strict=True):
        cells = "".join(f'<td class="{cell.verdict or ""}">{escape_html(cell.text)}</td>' for cell in row)
        rows.append(f"<tr{own}>{cells}</tr>")
    return f"<h2>{table.title}</h2><table><tr>{head}</tr>{''.join(rows)}</table>"
