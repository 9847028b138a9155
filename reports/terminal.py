"""The rich report. Nothing from a run is ever read as markup."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from . import digest
from .model import Result, Run, Verdict
from .text import describe, printable

_STYLES = {
    Verdict.SKIPPED: "dim",
    Verdict.IDENTICAL: "green",
    Verdict.VALID: "green",
    Verdict.EQUIVALENT: "cyan",
    Verdict.DIALECT: "yellow",
    Verdict.ERROR: "magenta",
    Verdict.WRONG: "red",
}
_MOST_FINDINGS = 15


def open_console(stderr: bool = False) -> Console:
    """Piped output and NO_COLOR get text without a single escape code, and piped lines are not folded at 80."""
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if console.is_terminal and not console.no_color:
        return console
    width = console.width if console.is_terminal else 160
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, force_terminal=False, width=width)


@contextmanager
def progress_bar(log_steps: str | None = None) -> Iterator[Any]:
    """Yields `advance(done, total, label)`. The bar shows on a terminal only, and leaves nothing behind.

    Elsewhere, with `log_steps`, each step is a line that starts with that text.
    """
    console = open_console(stderr=True)
    if log_steps and not console.is_terminal:
        yield lambda done, total, label: say(console, f"{log_steps}: {label}" + (f" {done}/{total}" if total else ""))
        return
    columns = (BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), TextColumn("{task.description}", markup=False))
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        bar = progress.add_task("starting", total=None)
        yield lambda done, total, label: progress.update(bar, completed=done, total=total, description=printable(label))


def table(headers: Sequence[str], rows: Iterable[Sequence[str | Text]], right: Sequence[int] = ()) -> Table:
    made = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, header in enumerate(headers):
        made.add_column(Text(printable(header)), justify="right" if index in right else "left", overflow="fold")
    for row in rows:
        made.add_row(*(cell if isinstance(cell, Text) else Text(printable(cell)) for cell in row))
    return made


def say(console: Console, text: str, style: str = "") -> None:
    console.print(Text(printable(text), style), soft_wrap=True)


def show(run: Run, console: Console, verbose: bool = False) -> None:
    say(console, digest.heading(run), "bold")
    for matrix in digest.matrices(run):
        console.print()
        console.print(_matrix(matrix, run))
    found = digest.findings(run)
    failed = [finding for finding in found if finding.failed]
    for result in digest.examples(found if verbose else failed or found[:1], len(found) if verbose else 3):
        console.print()
        show_result(result, run, console)
    if len(found) > 1 or any(finding.results > 1 for finding in found):
        shown = found if verbose else found[: max(_MOST_FINDINGS, len(failed))]
        console.print()
        console.print(
            table(("verdict", "who", "cause", "recipes", "cases", "blocks", ""), map(_finding, shown), (4, 5))
        )
        if len(shown) < len(found):
            say(console, f"and {len(found) - len(shown)} more that do not fail the run; --verbose shows them", "dim")
    console.print()
    for line in (*_skips(run, verbose), *digest.policies(run), *run.notes):
        say(console, line, "dim")
    for remark in digest.remarks(run):
        say(console, remark)
    for problem in run.problems:
        say(console, problem, "red")
    say(console, digest.closing_line(run), "bold red" if run.exit_code else "bold green")


def show_result(result: Result, run: Run, console: Console) -> None:
    first, *rest = describe(result, run, remarks=False)
    say(console, first, f"bold {_STYLES[result.verdict]}")
    for line in rest:
        say(console, line, "bold" if line.startswith(">") else "")


def _matrix(matrix: digest.Matrix, run: Run) -> Table:
    """The lower triangle. The share is that of the codes that differ; capitals mark what fails the run."""

    def cell(*backends: str) -> Text:
        found = matrix.cell(*backends)
        return Text(str(found), _STYLES[found.verdict])

    names = matrix.backends
    columns = names[:-1] if matrix.paired else []
    rows = [
        [
            f"{row + 1} {run.label(name)}" if matrix.paired else run.label(name),
            *([cell(name)] if matrix.judged_alone else []),
            *(cell(name, other) if column < row else "" for column, other in enumerate(columns)),
        ]
        for row, name in enumerate(names)
    ]
    return table([matrix.family, *["alone"] * matrix.judged_alone, *(f"vs {n + 1}" for n in range(len(columns)))], rows)


def _finding(finding: digest.Finding) -> list[str | Text]:
    cause = finding.cause
    verdict = Text(cause.verdict.upper() if finding.failed else cause.verdict, _STYLES[cause.verdict])
    numbers = (f"{finding.results:,}", f"{finding.blocks:,}" if finding.blocks else "")
    return [verdict, finding.who, cause.id, " ".join(finding.families), *numbers, "known" if cause.known else ""]


def _skips(run: Run, verbose: bool) -> Iterator[str]:
    for info in run.backends:
        if info.reason:
            yield f"Skipped {info.name}: {info.reason}"
    skips = digest.skips(run)
    seeded = [(reason, cases) for reason, cases in skips if all(case.count("/") >= 3 for case in cases)]
    brief = not verbose and len(seeded) > 6 and run.verdict is not Verdict.SKIPPED
    for reason, cases in skips:
        if (reason, cases) not in seeded:  # Tensors from files are always named.
            yield f"Skipped {', '.join(cases)}: {reason}"
        elif not brief:
            yield f"Skipped {cases[0] if len(cases) == 1 else digest.count(len(cases), 'case')}: {reason}"
    if brief:
        declined = {case for _, cases in seeded for case in cases}
        yield f"Some backends declined {len(declined)} cases ({seeded[0][0]}, and so on); --verbose gives every reason"
