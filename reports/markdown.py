"""Markdown, sized for a CI job's summary."""

import re
from collections.abc import Iterable, Sequence

from . import digest
from .model import Run
from .text import describe, printable

_MOST_EXAMPLES = 10


def escape(text: str) -> str:
    """Text that stays text in a paragraph or a table's cell."""
    return re.sub(r"[\\`*_{}\[\]<>|&~#!$@]", lambda found: f"\\{found[0]}", " ".join(printable(text).split("\n")))


def fenced(lines: Sequence[str], language: str = "text") -> str:
    text = "\n".join(lines)
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}{language}\n{text}\n{fence}"


def table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [map(escape, headers), ["---"] * len(headers), *(map(escape, row) for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def render(run: Run) -> str:
    parts = [f"## samebits {escape(digest.closing_line(run))}", escape(digest.heading(run))]
    parts += map(escape, digest.remarks(run))
    parts += [f"**{escape(problem)}**" for problem in run.problems]
    found = digest.findings(run)
    for result in digest.examples([finding for finding in found if finding.failed], _MOST_EXAMPLES):
        parts.append(fenced(describe(result, run, remarks=False)))
    for matrix in digest.matrices(run):
        names = matrix.backends
        rows = ([run.label(name), *(str(matrix.cell(name, other)) for other in names)] for name in names)
        parts.append(table([matrix.family, *names], rows))
    if found:
        rows = (
            (f.cause.verdict, f.who, f.cause.id, f.cause.text, f"{f.results:,}", "known" if f.cause.known else "")
            for f in found
        )
        parts += ["### Causes", table(("Verdict", "Who", "Cause", "What happens", "Cases", "Known"), rows)]
    notes = [f"Skipped {info.name}: {info.reason}" for info in run.backends if info.reason]
    notes += [f"Skipped {digest.count(len(cases), 'case')} ({cases[0]}): {why}" for why, cases in digest.skips(run)]
    if notes := [*run.notes, *digest.policies(run), *notes]:
        parts += ["### Notes", "\n".join(f"- {escape(note)}" for note in notes)]
    return "\n\n".join(parts) + "\n"
