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

from . import audit, summary
from .findings import Finding, examples, findings
from .model import Result, Run, Verdict, is_case_id
from .text import describe, printable
from .words import count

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
_MOST_BLOCKS = 3
_MOST_ACCEPTED = 10
_MOST_SKIP_REASONS = 4


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """A reader that has gone, such as `head`, does not change the exit code."""
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


def open_console(stderr: bool = False) -> Console:
    """Piped output and NO_COLOR get text without a single escape code, and piped lines are not folded at 80."""
    console = _Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if console.is_terminal and not console.no_color:
        return console
    width = console.width if console.is_terminal else 160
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


def show(run: Run, console: Console, verbose: bool = False) -> None:
    found = findings(run)
    colour = f"bold {_STYLES[summary.banner_verdict(run, found)]}"
    say(console, summary.heading(run), "bold")
    say(console, summary.opening_line(run, found), colour)
    for complaint in summary.complaints(run):
        say(console, complaint, "red")
    (_show_audit if run.audit else _show_comparisons)(console, run, found, verbose)
    say(console, summary.closing_line(run), colour)


def _show_comparisons(console: Console, run: Run, found: Sequence[Finding], verbose: bool) -> None:
    failed, accepted, known = summary.by_status(found)
    _show_findings(console, "What fails this run", failed)
    if not failed:
        _show_others(console, run, accepted, known, verbose)
    if found:
        say(console, summary.LEGEND, "dim")
    brief = examples(failed, _MOST_BLOCKS) if failed else examples(found, 1)
    for result in (examples(found, len(found)) if verbose else brief).values():
        console.print()
        show_result(result, run, console)
    _show_table(console, summary.agreement_table(run))
    if failed:
        _show_others(console, run, accepted, known, verbose)

    console.print()
    for line in (*summary.absences(run), *_skips(run, verbose), *summary.policies(run), *run.notes):
        say(console, line, "dim")
    for line in (*summary.remarks(run), *summary.coverage_lines(run)):
        say(console, line)


def _show_audit(console: Console, run: Run, found: Sequence[Finding], verbose: bool) -> None:
    for title, group in audit.by_status(found):
        console.print()
        say(console, title, "bold")
        for verdict, module, cause, text in audit.findings_table(title, group, run, verbose).rows:
            _show_finding(console, verdict, f"{module.text} [{cause.text}]", *text.lines)
    if not verbose and audit.has_gathered(found):
        say(console, "--verbose gives each module its own lines", "dim")
    _show_table(console, audit.worst_modules(run))
    for result in audit.first_blocks(found).values():
        console.print()
        show_result(result, run, console)
    for content in audit.totals(run):
        _show_table(console, content)
    console.print()
    for line in (*run.notes, *audit.advice(run, found), audit.coverage_line(run)):
        say(console, line)


def show_result(result: Result, run: Run, console: Console) -> None:
    first, *rest = describe(result, run, remarks=False)
    say(console, first, f"bold {_STYLES[result.verdict]}")
    for line in rest:
        say(console, line, "bold" if line.startswith(">") else "")


def _show_others(
    console: Console, run: Run, accepted: Sequence[Finding], known: Sequence[Finding], verbose: bool
) -> None:
    shown = accepted if verbose else accepted[:_MOST_ACCEPTED]
    _show_findings(console, "Accepted by --require or --allow", shown)
    if len(shown) < len(accepted):
        say(console, f"and {len(accepted) - len(shown)} more; --verbose shows them", "dim")
    _show_table(console, summary.known_table(run, known))
    if verbose:
        _show_findings(console, "Each known difference", known)


def _show_findings(console: Console, title: str, found: Sequence[Finding]) -> None:
    """A terminal is too narrow for the last column, so each finding's sentence gets a line of its own."""
    if not found:
        return
    console.print()
    say(console, title, "bold")
    for verdict, who, cause, harm, data, recipes, text in summary.findings_table(title, found).rows:
        facts = f"{who.text} [{cause.text}] in {recipes.text}: {harm.text}; {data.text}"
        _show_finding(console, verdict, facts, text.text)


def _show_finding(console: Console, verdict: summary.Cell, facts: str, *sentences: str) -> None:
    console.print(Text.assemble((f"{verdict.text:<11}", _STYLES[verdict.verdict]), printable(facts)), soft_wrap=True)
    for sentence in sentences:
        say(console, f"{'':11}{sentence}", "dim")


def _show_table(console: Console, content: summary.Table) -> None:
    if content.rows:
        console.print()
        say(console, content.title, "bold")
        rows = (
            [Text("\n".join(map(printable, cell.lines)), _STYLES[cell.verdict]) for cell in row] for row in content.rows
        )
        console.print(table(content.headers, rows))


def _skips(run: Run, verbose: bool) -> Iterator[str]:
    seeded = []
    for reason, results in summary.skips(run).items():
        if all(is_case_id(result.case) for result in results):
            cases = results[0].title if len(results) == 1 else count(len(results), "case")
            seeded.append((len(results), f"Skipped {cases}: {reason}"))
        else:  # Tensors from files are always named.
            yield f"Skipped {', '.join(result.title for result in results)}: {reason}"
    lines = [line for _, line in sorted(seeded, key=lambda pair: -pair[0])]
    brief = not verbose and len(lines) > _MOST_SKIP_REASONS + 1
    yield from lines[:_MOST_SKIP_REASONS] if brief else lines
    if brief:
        yield f"and {len(lines) - _MOST_SKIP_REASONS} more reasons to skip; --verbose gives them"
