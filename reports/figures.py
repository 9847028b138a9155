"""The HTML page's drawings of one result, as inline SVG."""

import math
from collections.abc import Sequence
from html import escape

from .model import Excerpt
from .words import printable


def escape_html(text: str) -> str:
    return escape(printable(text))


def heat_map(heat: Sequence[Sequence[float]], is_a_fault: bool) -> str:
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
    caption = "The tensor, with its rows going down. Colour marks the affected blocks."
    if all(share == 1 for row in heat for share in row):
        caption = "The tensor. All of its blocks are affected."
    classes = "heat" if is_a_fault else "heat valid"
    return f'<figure><svg class="{classes}" role="img" {box}>{cells}</svg><figcaption>{caption}</figcaption></figure>'


def number_line(excerpt: Excerpt) -> str:
    """The first marked element between the two values around it, and the code that each side took."""
    if not excerpt.neighbours or len({side.scaled for side in excerpt.sides}) > 1:  # Two scales have no one line.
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
        anchor = "start" if x < 150 else "middle"
        if x > 410:
            anchor = "end"
        line = f'<line x1="{x:.1f}" x2="{x:.1f}" y1="{top}" y2="{bottom}"/>'
        text = f'<text x="{x:.1f}" y="{y}" text-anchor="{anchor}">{escape_html(label)}</text>'
        return f'<g class="{kind}">{line}{text}</g>'

    parts = ['<line class="axis" x1="20" x2="540" y1="60" y2="60"/>']
    parts.append(mark((below + above) / 2, "tie", 48, 72, "tie", 84))
    parts += [mark(value, "level", 52, 68, f"{value:.6g}", 84) for value in (below, above)]
    parts.append(mark(disputed, "disputed", 22, 60, f"scaled input {disputed:.9g}", 16))
    for row, (side, value) in enumerate(chosen):
        label = f"{side.backend}: {side.codes[index]} = {value:.6g}"
        parts.append(mark(value if math.isfinite(value) else low, "choice", 90, 98 + 22 * row, label, 112 + 22 * row))
    element = f"{excerpt.axis} {excerpt.labels[index]}"
    caption = escape_html(f"The disputed value ({element}), in units of {chosen[0][0].backend}'s scale.")
    svg = f'<svg class="number-line" role="img" viewBox="0 0 560 145">{"".join(parts)}</svg>'
    return f"<figure>{svg}<figcaption>{caption}</figcaption></figure>"
