"""Markdown, sized for a CI job's summary."""

import re
from collections.abc import Sequence

from . import audit, summary
from .findings import examples, findings
from .model import Run
from .text import describe, printable
from .words import count

_MOST_EXAMPLES = 10
_MOST_NOTES = 100


def escape(text: str) -> str:
    """Text that stays text in a paragraph or a table's cell."""
    return re.sub(r"[\\`*_{}\[\]<>|&~#!$@]", lambda found: f"\\{found[0]}", printable(text))


def fenced(lines: Sequence[str]) -> str:
    text = "\n".join(lines)
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}text\n{text}\n{fence}"


def render(run: Run) -> str:
    parts = [f"## samebits {escape(summary.closing_line(run))}", escape(summary.heading(run))]
    parts += [f"**{escape(complaint)}**" for complaint in summary.complaints(run)]
    parts += _audit(run) if run.audit else _comparisons(run)
    return "\n\n".join(parts) + "\n"


def _audit(run: Run) -> list[str]:
    found = findings(run)
    parts = []
    for title, group in audit.by_status(found):
        parts += _section(audit.findings_table(title, group, run))
    parts += _section(audit.worst_modules(run))
    parts += [fenced(describe(result, run)) for result in audit.first_blocks(found).values()]
    for table in audit.totals(run):
        parts += _section(table)
    return [*parts, *map(escape, (*run.notes[:_MOST_NOTES], *audit.advice(run, found), audit.coverage_line(run)))]


def _comparisons(run: Run) -> list[str]:
    found = findings(run)
    failed, accepted, known = summary.by_status(found)
    parts = [escape(remark) for remark in summary.remarks(run)]
    parts += _section(summary.findings_table("What fails this run", failed))
    parts += [fenced(describe(result, run, remarks=False)) for result in examples(failed, _MOST_EXAMPLES).values()]
    parts += _section(summary.agreement_table(run))
    parts += _section(summary.findings_table("Accepted by --require or --allow", accepted))
    parts += _section(summary.known_table(run, known))
    if found:
        parts.append(escape(summary.LEGEND))
    by_reason = summary.skips(run).items()
    skips = [f"Skipped {count(len(cases), 'case')} ({cases[0].title}): {why}" for why, cases in by_reason]
    notes = [*summary.coverage_lines(run), *summary.absences(run), *run.notes, *summary.policies(run), *skips]
    if notes:
        parts += ["### Notes", "\n".join(f"- {escape(note)}" for note in notes[:_MOST_NOTES])]
    return parts


def _section(table: summary.Table) -> list[str]:
    if not table.rows:
        return []
    lines = [
        [escape(header) for header in table.headers],
        ["---" for _ in table.headers],
        *(["; ".join(map(escape, cell.lines)) for cell in row] for row in table.rows),
    ]
    return [f"### {table.title}", "\n".join(f"| {' | '.join(cells)} |" for cells in lines)]
