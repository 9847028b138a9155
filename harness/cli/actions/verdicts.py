"""What the verdict commands do once their options are read."""

import shlex
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import typer

from ....backends.errors import UsageError, choose
from ....backends.gemm.product import Product, parse_any
from ....backends.gemm.registry import GEMMS, canonical_gemm
from ....backends.registry import backend_names
from ....reports import html, json_report, junit, markdown, terminal
from ....reports.model import REQUIREMENTS, Run, Verdict
from ....reports.words import count, listed, printable, some
from ...audit import run as audits
from ...run import known_files
from ...run.gemm_plan import GemmRequest, make_gemm_plan
from ...run.merge import merge_files
from ...run.mode import Mode, allowed_causes
from ...run.plan import Item, Plan, Request, make_plan, parse_shard
from ...run.runner import execute
from ...stored.files import write_file
from ...stored.gemm_reproducer import GemmReproducer
from ...stored.reproducer import Reproducer
from ...subjects.naming import canonical, runs_own_code, split_specs
from ..options import Findings, Process, Reports
from .destinations import check_destinations, refuse_to_merge_over_a_part

_SECONDS_BETWEEN_LINES = 15


def as_a_survey(mode: Mode, chosen: Sequence[str], required: Sequence[str]) -> tuple[list[str], Mode]:
    """The backends that take part, and the mode in which they do."""
    named = split_specs(chosen)
    needed = split_specs(required)
    specs = list(dict.fromkeys([*(named or backend_names()), *needed]))
    return specs, replace(mode, survey=True, excuses_known=True, required=needed, named=named)


def mode_of(findings: Findings, require: str, pairs: bool, alone: bool) -> Mode:
    return Mode(
        pairs,
        alone,
        choose(require, REQUIREMENTS, "requirement"),
        allowed_causes(findings.allow or ()),
        shard=parse_shard(findings.shard),
        out=findings.out if findings.shrink else None,
    )


def run_and_report(
    arguments: Sequence[str],
    typed: Sequence[str],
    work: Request | GemmRequest | Plan[Any],
    mode: Mode,
    options: tuple[Findings, Process, Reports],
) -> int:
    findings, process, reports = options
    of_gemms = isinstance(work, GemmRequest) or (isinstance(work, Plan) and isinstance(work.recipes[0], Product))
    specs = list(map(canonical_gemm if of_gemms else canonical, typed))
    if len(set(specs)) < len(specs):
        raise UsageError(
            f"{specs[0]} is named twice" + ("" if of_gemms else "; to test one backend, use samebits check")
        )
    known = known_files.load(findings.known or (), findings.shipped, of_gemms)
    check_destinations(_paths(reports), work.inputs if isinstance(work, Request) else ())
    with (
        process.supervisor(of_gemms) as supervisor,
        terminal.progress_bar("Running", _SECONDS_BETWEEN_LINES) as advance,
    ):
        if isinstance(work, Request):
            work = make_plan(work, specs, supervisor.gpu, "quick" if mode.survey else "thorough", mode.alone)
        elif isinstance(work, GemmRequest):
            work = make_gemm_plan(work, specs, supervisor.gpu, mode.survey)
        command = shlex.join(["samebits", *arguments])
        run = execute(supervisor, specs, work, mode, known, command, advance, partial(_deliver_early, reports.json))
    return deliver(run, reports)


def judge_gemms(
    arguments: Sequence[str],
    named: Sequence[str],
    required: Sequence[str],
    request: GemmRequest,
    mode: Mode,
    options: tuple[Findings, Process, Reports],
) -> int:
    """With no backend named it is a survey, in which known differences are expected."""
    if named and required:
        raise UsageError("backends that are named must be tested anyway, so leave out --require-backends")
    if not named:
        needed = split_specs(required, canonical_gemm)
        named = list(dict.fromkeys([*GEMMS, *needed]))
        mode = replace(mode, survey=True, excuses_known=True, required=needed)
    return run_and_report(arguments, named, request, mode, options)


def _deliver_early(json: Path | None, run: Run) -> None:
    """The first failure is shown and saved at once, so that not even a kill loses it."""
    (result,) = run.results
    cause = run.deciding_cause(result)
    what = f"{listed(result.backends)} give different bits"
    if cause.backend:
        is_wrong = "is wrong" if result.is_of_a_gemm else "breaks the recipe"
        what = f"{cause.backend} {'fails' if cause.verdict is Verdict.ERROR else is_wrong}"
    print(printable(f"First failure: {what} on the case {result.title}. The report follows."), file=sys.stderr)
    if json and (json.is_file() or not json.exists()):
        with suppress(UsageError):  # The full report will say so.
            write_file(json, json_report.render(run))


def audit_and_report(arguments: Sequence[str], request: audits.AuditRequest, reports: Reports) -> int:
    check_destinations(_paths(reports))
    with terminal.progress_bar("Auditing", _SECONDS_BETWEEN_LINES) as advance:
        run = audits.audit(request, shlex.join(["samebits", *arguments]), advance)
    return deliver(run, reports)


def replay(
    arguments: Sequence[str],
    file: Path,
    named: Sequence[str],
    allow: list[str] | None,
    process: Process,
    reports: Reports,
) -> int:
    saved: Any = GemmReproducer.read(file) or Reproducer.read(file)
    header = saved.header
    stored = [info.spec for info in header.backends]
    if len(named) > len(stored):
        raise UsageError(f"{file} has {count(len(stored), 'backend')}, and --backend is given {len(named)} times")
    specs = [*named, *stored[len(named) :]]
    _ask_before_running(file, specs, unnamed=specs[len(named) :])
    versions = " vs ".join(f"{info.name} {info.version}".strip() for info in header.backends)
    where = f"with torch {header.environment['torch']} on {header.environment['hardware']}"
    note = f"Saved as {header.cause} of {versions}, from {header.found_in}, {where}"
    plan = Plan([Item(parse_any(header.recipe), saved, variation=header.variation)], [note])
    findings = Findings(shrink=False, allow=allow)
    mode = replace(mode_of(findings, "identical", len(specs) == 2, len(specs) == 1), needs_evidence=False)
    return run_and_report(arguments, specs, plan, mode, (findings, process, reports))


def merge(arguments: Sequence[str], files: Sequence[Path], reports: Reports) -> int:
    check_destinations(_paths(reports), files)
    refuse_to_merge_over_a_part(reports.json)
    return deliver(merge_files(files, shlex.join(["samebits", *arguments])), reports)


def deliver(run: Run, reports: Reports) -> int:
    """A report that cannot be written stops no other, and makes a run that has passed exit with 2."""
    renderers = {"--json": json_report, "--html": html, "--junit": junit, "--markdown": markdown}
    unwritten = []
    for option, path in _paths(reports).items():
        try:
            if path:
                write_file(path, renderers[option].render(run))
        except UsageError as error:
            unwritten.append(str(error))
    terminal.show(replace(run, bad_input=(*run.bad_input, *unwritten)), terminal.open_console(), reports.verbose)
    if complaints := [*unwritten, *run.bad_input]:
        print(printable(f"samebits: {some(complaints, 1)}"), file=sys.stderr)
    return run.exit_code or (2 if unwritten else 0)


def _paths(reports: Reports) -> dict[str, Path | None]:
    return {"--json": reports.json, "--html": reports.html, "--junit": reports.junit, "--markdown": reports.markdown}


def _ask_before_running(file: Path, specs: Sequence[str], unnamed: Sequence[str]) -> None:
    """A reproducer may come from anyone, and the backends that it names may be any code on this machine."""
    if code := [spec for spec in unnamed if runs_own_code(spec)]:
        what = printable(f"{file} would run {' and '.join(code)}")
        if not (sys.stdin.isatty() and typer.confirm(f"{what}. Go on?", err=True)):
            naming = shlex.join(word for spec in specs for word in ("--backend", spec))
            raise UsageError(f"{what}, which you have not named. If you trust it, add {naming}")
