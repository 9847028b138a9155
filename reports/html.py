"""One self-contained page: no script, no request, and every piece of a run escaped."""

import math
from collections.abc import Iterable, Sequence
from html import escape as escape_html
from pathlib import Path

from . import digest
from .model import Excerpt, Result, Run
from .text import describe, printable, sentence

_MOST_EXAMPLES = 60
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def escape(text: str) -> str:
    return escape_html(printable(text))


def render(run: Run) -> str:
    found = digest.findings(run)
    examples = digest.examples(found, _MOST_EXAMPLES)
    anchors = {id(result): f"finding-{number}" for number, result in enumerate(examples)}
    failed = [finding.example for finding in found if finding.failed]
    colour = "wrong" if run.exit_code else "identical"
    body = [
        f'<h1>samebits <span class="{colour}">{escape(digest.closing_line(run))}</span></h1>',
        f"<p>{escape(digest.heading(run))}<br><code>{escape(run.command)}</code></p>",
        *(f"<p>{escape(remark)}</p>" for remark in digest.remarks(run)),
        *(f'<p class="problem">{escape(problem)}</p>' for problem in run.problems),
        "<h2>Backends</h2><p>The worst verdict, and the share of codes that differ. Capitals fail the run.</p>",
        f'<div class="matrices">{"".join(_matrix(matrix, run) for matrix in digest.matrices(run))}</div>',
    ]
    if found:
        rows = (_finding(finding, anchors.get(id(finding.example))) for finding in found)
        body += [
            "<h2>Causes</h2>",
            _table(("Verdict", "Who", "Cause", "What happens", "Cases", ""), rows),
            "<h2>Blocks</h2>",
        ]
        body += [_example(r, run, anchors[id(r)], r is examples[0] or any(r is f for f in failed)) for r in examples]
    notes = [f"Skipped {info.name}: {info.reason}" for info in run.backends if info.reason]
    notes += [
        f"Skipped {', '.join(cases[:20])}{' and more' * (len(cases) > 20)}: {why}" for why, cases in digest.skips(run)
    ]
    notes += [*run.notes, *digest.policies(run), *(f"{name}: {value}" for name, value in run.environment.items())]
    items = "".join(f"<li>{escape(note)}</li>" for note in notes)
    body.append(f"<details><summary>Skips, notes and environment</summary><ul>{items}</ul></details>")
    style = Path(__file__).with_name("page.css").read_text(encoding="utf-8")
    head = (
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}"><title>samebits: {run.verdict}</title>'
    )
    page = f"<head>{head}<style>{style}</style></head><body>{''.join(body)}</body>"
    return f'<!doctype html>\n<html lang="en">{page}</html>\n'


def _table(headers: Sequence[str], rows: Iterable[Sequence[str]], kind: str = "") -> str:
    """`rows` hold whole cells, already escaped."""
    head = "".join(f"<th>{escape(header)}</th>" for header in headers)
    return f'<table class="{kind}"><tr>{head}</tr>{"".join(f"<tr>{row}</tr>" for row in map("".join, rows))}</table>'


def _cell(text: str, kind: str = "") -> str:
    return f'<td class="{kind}">{escape(text)}</td>'


def _matrix(matrix: digest.Matrix, run: Run) -> str:
    names = matrix.backends
    rows = (
        [
            _cell(f"{number + 1} {run.label(name)}"),
            *(_cell(str(matrix.cell(name, other)), matrix.cell(name, other).verdict) for other in names[: number + 1]),
        ]
        for number, name in enumerate(names)
    )
    return _table([matrix.family, *(str(number + 1) for number in range(len(names)))], rows, "matrix")


def _finding(finding: digest.Finding, anchor: str | None) -> list[str]:
    cause = finding.cause
    return [
        _cell(cause.verdict.upper() if finding.failed else cause.verdict, cause.verdict),
        _cell(finding.who),
        f'<td><a href="#{anchor}">{escape(cause.id)}</a></td>' if anchor else _cell(cause.id),
        _cell(cause.text),
        _cell(f"{finding.results:,}"),
        _cell("known" if cause.known else ""),
    ]


def _example(result: Result, run: Run, anchor: str, opened: bool) -> str:
    first, *rest = describe(result, run, remarks=False)
    lines = (f"<mark>{escape_html(line)}</mark>" if line.startswith(">") else escape_html(line) for line in rest)
    figures = _heat_map(result.heat) + (_number_line(result.excerpt) if result.excerpt else "")
    summary = f'<span class="{result.verdict}">{escape_html(first)}</span><br>{escape(sentence(result.causes[0]))}'
    text = "\n".join(lines)
    return (
        f'<details{" open" * opened}><summary>{summary}</summary><pre id="{anchor}">{text}</pre>'
        f'<div class="figures">{figures}</div></details>'
    )


def _heat_map(heat: Sequence[Sequence[float]]) -> str:
    if not heat:
        return ""
    cells = "".join(
        f'<rect x="{x}" y="{y}" width="1" height="1" opacity="{0.3 + 0.7 * share:.2f}">'
        f"<title>{share:.2%}</title></rect>"
        for y, row in enumerate(heat)
        for x, share in enumerate(row)
        if share
    )
    box = f'viewBox="0 0 {len(heat[0])} {len(heat)}" preserveAspectRatio="none"'
    caption = "Where in the tensor. Darker: a larger share of the blocks."
    return f'<figure><svg class="heat" role="img" {box}>{cells}</svg><figcaption>{caption}</figcaption></figure>'


def _number_line(excerpt: Excerpt) -> str:
    """The first marked element between the two values around it, and the code that each side took."""
    if not excerpt.neighbours:
        return ""
    index = excerpt.marked.index(True)
    disputed = excerpt.sides[0].scaled[index]
    below, above = excerpt.neighbours
    chosen = [(side, side.values[index]) for side in excerpt.sides]
    points = [below, above, disputed, *(value for _, value in chosen if math.isfinite(value))]
    low = min(points)
    high = max(points)

    def mark(value: float, kind: str, top: int, bottom: int, label: str, y: int) -> str:
        x = 20 + 520 * (value - low) / (high - low)
        anchor = "start" if x < 150 else "end" if x > 410 else "middle"
        line = f'<line x1="{x:.1f}" x2="{x:.1f}" y1="{top}" y2="{bottom}"/>'
        return f'<g class="{kind}">{line}<text x="{x:.1f}" y="{y}" text-anchor="{anchor}">{escape(label)}</text></g>'

    parts = [
        '<line class="axis" x1="20" x2="540" y1="60" y2="60"/>',
        mark((below + above) / 2, "tie", 48, 72, "tie", 44),
    ]
    parts += [mark(value, "level", 52, 68, f"{value:.6g}", 84) for value in (below, above)]
    parts.append(mark(disputed, "disputed", 22, 60, f"scaled input {disputed:.9g}", 16))
    for row, (side, value) in enumerate(chosen):
        label = f"{side.backend}: {side.codes[index]} = {value:.6g}"
        parts.append(mark(value if math.isfinite(value) else low, "choice", 90, 98 + 22 * row, label, 112 + 22 * row))
    caption = escape(
        f"The disputed value ({excerpt.axis} {excerpt.labels[index]}), in units of {chosen[0][0].backend}'s scale."
    )
    svg = f'<svg class="number-line" role="img" viewBox="0 0 560 145">{"".join(parts)}</svg>'
    return f"<figure>{svg}<figcaption>{caption}</figcaption></figure>"
