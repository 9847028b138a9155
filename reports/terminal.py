"""The rich report. Nothing from a run is ever read as markup."""

import os
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from .model import Run, Verdict
from .plain import Line, folded, lines_of
from .wording import parts
from .wording.outline import outline
from .words import printable

_STYLES = {
    None: "",
    Verdict.SKIPPED: "dim",
    Verdict.IDENTICAL: "green",
    Verdict.VALID: "green",
    Verdict.EQUIVALENT: "cyan",
    Verdict.DIALECT: "yellow",
    Verdict.WARNING: "yellow",
    Verdict.ERROR: "magenta",
    Verdict.WRONG: "red",
}
_KINDS = {"text": "", "title": "bold", "problem": "red", "aside": "dim"}
_WIDEST_TEXT = 110
"""Longer lines of prose are hard to follow, however wide the terminal is."""


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """A reader that has gone, such as `head`, does not change the exit code."""
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


def open_console(stderr: bool = False) -> Console:
    """Piped output and NO_COLOR get text without a single escape code, and a piped table may be 160 wide."""
    console = _Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if console.is_terminal and not console.no_color:
        return console
    width = console.width if console.is_terminal or "COLUMNS" in os.environ else 160
    return _Console(stderr=stderr, markup=False, emoji=False, highlight=False, force_terminal=False, width=width)


@contextmanager
def progress_bar(log_steps: str | None = None, pause: float = 0.0) -> Iterator[Any]:
    """Yields `advance(done, total, label)`. The bar shows on a terminal only, and leaves nothing behind.

    Elsewhere, with `log_steps`, a step is a line that starts with that text, at most one in `pause` seconds.
    """
    console = open_console(stderr=True)
    if log_steps and not console.is_terminal:
        last = time.monotonic()

        def log(done: int, total: int | None, label: str) -> None:
            nonlocal last
            if time.monotonic() - last >= pause:
                last = time.monotonic()
                say(console, f"{log_steps}: {label}" + (f" {done}/{total}" if total else ""))

        yield log
        return
    columns = (BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), TextColumn("{task.description}", markup=False))
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        bar = progress.add_task("starting", total=None)
        yield lambda done, total, label: progress.update(bar, completed=done, total=total, description=printable(label))


def table(headers: Sequence[str], rows: Iterable[Sequence[str | Text]], right: Sequence[int] = ()) -> Table:
    made = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, header in enumerate(headers):
        made.add_column(Text(printable(header)), justify="right" if index in right else "left", overflow="fold")
    for row in rows:
        made.add_row(*(cell if isinstance(cell, Text) else Text(printable(cell)) for cell in row))
    return made


def say(console: Console, text: str, style: str = "") -> None:
    console.print(Text(printable(text), style), soft_wrap=True)


def tell(console: Console, text: str, style: str = "", first: str = "") -> None:
    """As `say`, for prose, which is folded between words. `first` starts the first line."""
    for line in folded(text, _text_width(console), first):
        say(console, line, style)


def show(run: Run, console: Console, verbose: bool = False) -> None:
    width = _text_width(console)
    for number, section in enumerate(outline(run, verbose)):
        if number:
            console.print()
        for part in section:
            if isinstance(part, parts.Table):
                _show_table(console, part)
            else:
                for line in lines_of(part, width):
                    say(console, line.text, _style_of(line))


def _text_width(console: Console) -> int | None:
    """Piped prose is not folded, so that a log can be searched, unless COLUMNS asks for it."""
    if console.file.isatty():
        return min(console.width, _WIDEST_TEXT)
    return console.width if "COLUMNS" in os.environ else None


def _style_of(line: Line) -> str:
    return f"{_KINDS[line.kind]} {_STYLES[line.verdict]}".strip()


def _show_table(console: Console, content: parts.Table) -> None:
    say(console, content.title, "bold")
    rows = ([Text(printable(cell.text), _STYLES[cell.verdict]) for cell in row] for row in content.rows)
    console.print(table(content.headers, rows))
