"""What the verdict commands do once their options are read."""

import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ....backends.errors import UsageError, choose
from ....backends.registry import backend_names
from ....backends.spec.recipes import Recipe
from ....reports import html, json_report, junit, markdown, terminal
from ....reports.model import REQUIREMENTS, Run
from ...run import known_files
from ...run.plan import Item, Plan, Request, make_plan, parse_shard
from ...run.runner import Mode, execute
from ...stored.files import check_writable, write_file
from ...stored.reproducer import Reproducer
from ...subjects.naming import canonical, split_specs
from ..options import Findings, Process, Reports


def survey_backends(chosen: Sequence[str], required: Sequence[str]) -> tuple[list[str], list[str]]:
    """All that take part, and those of them that must."""
    needed = split_specs(required)
    return list(dict.fromkeys([*(split_specs(chosen) or backend_names()), *needed])), needed


def mode_of(findings: Findings, require: str, **kind: Any) -> Mode:
    return Mode(
        require=choose(require, REQUIREMENTS, "requirement"),
        known=known_files.load(findings.known or (), findings.shipped),
        shard=parse_shard(findings.shard),
        out=findings.out if findings.shrink else None,
        **kind,
    )


def run_and_report(
    arguments: Sequence[str], typed: Sequence[str], work: Request | Plan, mode: Mode, process: Process, reports: Reports
) -> int:
    specs = [canonical(spec) for spec in typed]
    if len(set(specs)) < len(specs):
        raise UsageError(f"{specs[0]} is named twice; to test one backend, use samebits check")
    _check_destinations(reports)
    with process.supervisor() as supervisor, terminal.progress_bar() as advance:
        if isinstance(work, Request):
            plan = make_plan(work, specs, supervisor.gpu, "quick" if mode.survey else "thorough", mode.alone)
        else:
            plan = work
        index, count = mode.shard
        blank = Run(
            command=shlex.join(["samebits", *arguments]),
            environment=supervisor.environment(),
            backends=(),
            results=(),
            seed=work.seed if isinstance(work, Request) else 0,
            require=mode.require,
            excuses_known=mode.survey,
            shard=f"{index + 1}/{count}" if count > 1 else None,
        )
        run = execute(supervisor, specs, plan, mode, blank, advance)
    return deliver(run, reports)


def replay(arguments: Sequence[str], file: Path, backend: str | None, process: Process, reports: Reports) -> int:
    saved = Reproducer.read(file)
    header = saved.header
    seen = header.environment
    specs = [backend or header.backends[0].spec, *(info.spec for info in header.backends[1:])]
    versions = " vs ".join(f"{info.name} {info.version}".strip() for info in header.backends)
    where = f"with torch {seen['torch']} on {seen['hardware']}"
    note = f"Saved as {header.cause} of {versions}, from {header.found_in}, {where}"
    plan = Plan([Item(Recipe.parse(header.recipe), saved, variation=header.variation)], [note])
    mode = mode_of(Findings(shrink=False), "identical", pairs=len(specs) == 2, alone=len(specs) == 1)
    return run_and_report(arguments, specs, plan, mode, process, reports)


def _destinations(reports: Reports) -> list[tuple[Path, Callable[[Run], str]]]:
    renderers = (
        (reports.json, json_report.render),
        (reports.html, html.render),
        (reports.junit, junit.render),
        (reports.markdown, markdown.render),
    )
    return [(path, render) for path, render in renderers if path]


def _check_destinations(reports: Reports) -> None:
    """Before the run, so that an hour's results are not lost to a typo."""
    for path, _ in _destinations(reports):
        if path.is_dir():
            raise UsageError(f"cannot write {path}: it is a folder")
        if path.is_file() or not path.exists():
            check_writable(path)


def deliver(run: Run, reports: Reports) -> int:
    try:
        for path, render in _destinations(reports):
            write_file(path, render(run))
    finally:
        terminal.show(run, terminal.open_console(), reports.verbose)
    return run.exit_code
