"""One self-contained page: no script, no request, and every piece of a run escaped."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from . import audit, summary
from .error_map import error_maps
from .figures import escape_html, heat_map, number_line
from .findings import Finding, examples, findings
from .model import Result, Run
from .text import describe, formula_key, sentence
from .words import count, some

_MOST_EXAMPLES = 80
_MOST_SKIPPED = 20
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def render(run: Run) -> str:
    style = Path(__file__).with_name("page.css").read_text(encoding="utf-8")
    head = (
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}"><title>samebits: {run.outcome}</title>'
    )
    page = f"<head>{head}<style>{style}</style></head><body>{''.join(_body(run))}</body>"
    return f'<!doctype html>\n<html lang="en">{page}</html>\n'


def _body(run: Run) -> Iterator[str]:
    found = findings(run)
    colour = summary.banner_verdict(run, found)
    coverage = [audit.coverage_line(run), *audit.advice(run, found)] if run.audit else summary.coverage_lines(run)
    yield f'<h1>samebits <span class="{colour}">{escape_html(summary.opening_line(run, found))}</span></h1>'
    yield f"<p>{escape_html(summary.closing_line(run))}<br>{escape_html(' '.join(coverage))}</p>"
    yield f'<p class="aside">{escape_html(summary.heading(run))}<br><code>{escape_html(run.command)}</code></p>'
    yield from (f'<p class="problem">{escape_html(complaint)}</p>' for complaint in summary.complaints(run))
    yield from (f"<p>{escape_html(remark)}</p>" for remark in summary.remarks(run))
    yield from _audit(run, found) if run.audit else _comparisons(run, found)
    items = "".join(f"<li>{escape_html(note)}</li>" for note in _notes(run))
    yield f"<details><summary>Skips, notes and environment</summary><ul>{items}</ul></details>"


def _audit(run: Run, found: Sequence[Finding]) -> Iterator[str]:
    shown = audit.first_blocks(found)
    for title, group in audit.by_status(found):
        yield _table(audit.findings_table(title, group, run), shown)
    yield _table(audit.worst_modules(run), shown)
    yield error_maps(run)
    yield from (_example(result, run, position, n < 3) for n, (position, result) in enumerate(shown.items()))
    yield from (_table(table, shown) for table in audit.totals(run))


def _comparisons(run: Run, found: Sequence[Finding]) -> Iterator[str]:
    failed, accepted, known = summary.by_status(found)
    shown = examples(found, _MOST_EXAMPLES)
    waiting = dict(shown)

    def blocks(of: Sequence[Finding], opened: int) -> str:
        positions = [finding.position for finding in of]
        own = [(position, waiting.pop(position)) for position in dict.fromkeys(positions) if position in waiting]
        return "".join(_example(result, run, position, n < opened) for n, (position, result) in enumerate(own))

    yield _table(summary.findings_table("What fails this run", failed), shown)
    yield blocks(failed, 3)
    yield _table(summary.agreement_table(run), shown)
    yield _table(summary.findings_table("Accepted by --require or --allow", accepted), shown)
    yield blocks(accepted, 0)
    yield _table(summary.known_table(run, known), shown)
    if found:
        key = formula_key(value for finding in found for value in finding.cause.shows.values())
        yield f'<p class="aside">{escape_html(" ".join([summary.LEGEND, *key]))}</p>'
    if known:
        each = _table(summary.findings_table("Each known difference", known), shown) + blocks(known, 0)
        title = f"{count(len(known), 'known difference')}, with a block for each"
        yield f"<details><summary>{title}</summary>{each}</details>"


def _notes(run: Run) -> Iterator[str]:
    yield from summary.absences(run)
    for reason, results in summary.skips(run).items():
        yield f"Skipped {some([result.title for result in results], _MOST_SKIPPED)}: {reason}"
    yield from run.notes
    yield from summary.policies(run)
    yield from (f"{name}: {value}" for name, value in run.environment.items())


def _table(table: summary.Table, shown: Collection[int]) -> str:
    if not table.rows:
        return ""
    head = "".join(f"<th>{escape_html(header)}</th>" for header in table.headers)
    rows = "".join(f"<tr>{''.join(_cell(cell, shown) for cell in row)}</tr>" for row in table.rows)
    return f"<h2>{table.title}</h2><table><tr>{head}</tr>{rows}</table>"


def _cell(cell: summary.Cell, shown: Collection[int]) -> str:
    content = "<br>".join(map(escape_html, cell.lines))
    if cell.example in shown:
        content = f'<a href="#result-{cell.example}">{content}</a>'
    return f'<td class="{cell.verdict or ""}">{content}</td>'


def _example(result: Result, run: Run, position: int, opened: bool) -> str:
    first, *rest = describe(result, run, remarks=False)
    lines = (f"<mark>{escape_html(line)}</mark>" if line.startswith(">") else escape_html(line) for line in rest)
    text = "\n".join(lines)
    figures = heat_map(result.heat) + (number_line(result.excerpt) if result.excerpt else "")
    title = f'<span class="{result.verdict}">{escape_html(first)}</span><br>{escape_html(sentence(result.causes[0]))}'
    return (
        f'<details{" open" if opened else ""}><summary>{title}</summary><pre id="result-{position}">{text}</pre>'
        f'<div class="figures">{figures}</div></details>'
    )
