"""Markdown, sized for a CI job's summary."""

import re
from collections.abc import Sequence

from .model import Run
from .wording import audit, extent
from .wording.outline import outline
from .wording.parts import Account, Banner, Paragraph, Part, Table, Verbatim
from .words import printable

_MOST_NOTES = 100


def escape(text: str) -> str:
    """Text that stays text in a paragraph or a table's cell."""
    return re.sub(r"[\\`*_{}\[\]<>|&~#!$@]", lambda found: f"\\{found[0]}", printable(text))


def fenced(lines: Sequence[str]) -> str:
    text = "\n".join(map(printable, lines)).strip("\n")
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}text\n{text}\n{fence}"


def render(run: Run) -> str:
    paragraphs = [_markdown(part) for section in outline(run) for part in section]
    if run.audit:
        rest = [_table(table) for table in (audit.worst_modules(run), *audit.totals(run)) if table.rows]
    else:
        rest = ["\n".join(f"- {escape(line)}" for line in extent.in_full(run)[:_MOST_NOTES])]
    return "\n\n".join([*paragraphs, "<details><summary>What was tested</summary>", *rest, "</details>"]) + "\n"


def _markdown(part: Part) -> str:
    match part:
        case Banner():
            return f"**{escape(part.text)}**" if part.is_last else f"## samebits {escape(part.text)}"
        case Paragraph(kind="title"):
            return f"### {escape(part.text)}"
        case Paragraph():
            return f"**{escape(part.text.strip())}**" if part.kind == "problem" else escape(part.text)
        case Account():
            return _account(part)
        case Verbatim():
            return fenced(part.lines)
        case Table():
            return _table(part)


def _account(account: Account) -> str:
    number = f"{account.number}. " if account.number else ""
    items = [*map(escape, account.more), *(f"**{label}:** {escape(text)}" for label, text in account.facts)]
    if account.known:
        items.append(f"Known difference: {escape(account.known)}")
    paragraphs = [f"**{number}{escape(account.headline)}**", "\n".join(f"- {item}" for item in items)]
    if account.detail:
        paragraphs.append(fenced(account.detail))
    return "\n\n".join(filter(None, paragraphs))


def _table(table: Table) -> str:
    rows = [
        [escape(header) for header in table.headers],
        ["---" for _ in table.headers],
        *([escape(cell.text) for cell in row] for row in table.rows),
    ]
    return f"### {table.title}\n\n" + "\n".join(f"| {' | '.join(cells)} |" for cells in rows)
