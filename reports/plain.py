"""A report's parts as lines of text, for a terminal and for a test's failure."""

import re
import textwrap
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .model import Verdict
from .wording.parts import Account, Banner, Paragraph, Section, Verbatim
from .words import printable

_GLUE = "\x00"
"""Stands for a space at which no line is broken. Printable text cannot hold it."""


class Line(NamedTuple):
    text: str
    kind: str = "text"
    verdict: Verdict | None = None


def as_text(sections: Sequence[Section]) -> str:
    """For sections without a table. Nothing is folded, so that a test can match a phrase."""
    paragraphs = []
    for section in sections:
        parts = (part for part in section if isinstance(part, Paragraph | Banner | Account | Verbatim))
        paragraphs.append("\n".join(line.text for part in parts for line in lines_of(part, None)))
    return "\n\n".join(paragraphs)


def lines_of(part: Paragraph | Banner | Account | Verbatim, width: int | None) -> Iterator[Line]:
    """Without a width nothing is folded, so that a sentence can be searched for."""
    match part:
        case Paragraph():
            yield from (Line(text, part.kind) for text in folded(part.text, width))
        case Banner():  # Scripts read the last line.
            yield from (
                Line(text, "title", part.verdict) for text in folded(part.text, None if part.is_last else width)
            )
        case Account():
            yield from _account(part, width)
        case Verbatim():
            yield from _verbatim(part, width)


def folded(text: str, width: int | None, first: str = "") -> list[str]:
    """`first` starts the first line. The others are indented as far."""
    if width is None:
        return [first + printable(text)]
    glued = re.sub(r"(--(?:allow|require|recipe|original|suite)) ", rf"\1{_GLUE}", printable(text))
    indent = " " * len(first)
    lines = textwrap.wrap(
        glued, width, initial_indent=first, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )
    return [line.replace(_GLUE, " ") for line in lines]


def _account(account: Account, width: int | None) -> Iterator[Line]:
    number = f"{account.number}. " if account.number else ""
    indent = " " * len(number) or "  "
    yield from (Line(text, "title", account.verdict) for text in folded(account.headline, width, number))
    for sentence in account.more:
        yield from map(Line, folded(sentence, width, indent))
    yield from (Line(f"{indent}{printable(text.strip())}", "aside") for text in account.detail)
    label_width = max((len(label) for label, _ in account.facts), default=0) + 2
    for label, text in account.facts:
        yield from map(Line, folded(text, width, f"{indent}{f'{label}:':<{label_width}}"))
    if account.known:
        yield from (Line(text, "aside") for text in folded(f"Known difference: {account.known}", width, indent))


def _verbatim(part: Verbatim, width: int | None) -> Iterator[Line]:
    if part.verdict is None:
        yield from map(Line, part.lines)
        return
    for number, line in enumerate(part.lines):
        kind = "title" if number == 0 or line.startswith(">") else "text"
        pieces = _fields_folded(line, width) if width and len(line) > width else [line]
        yield from (Line(text, kind, None if number else part.verdict) for text in pieces)


def _fields_folded(line: str, width: int) -> list[str]:
    """It breaks between two fields. The rest goes to the right, where a heading stays over its column."""
    glued = re.sub(r"(?<![ ;]) (?! )", _GLUE, line)
    first, *rest = textwrap.wrap(glued, width, break_long_words=False, break_on_hyphens=False)
    return [piece.replace(_GLUE, " ") for piece in (first, *(piece.rjust(width) for piece in rest))]
