"""For a user's own tests."""

import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ..backends.errors import CannotRun, UsageError, choose
from ..backends.function import FUNCTION_OPTIONS
from ..backends.machine.hardware import has_gpu
from ..backends.protocol import Quantizer
from ..backends.spec import Recipe
from ..reports.findings import findings, with_status
from ..reports.model import REQUIREMENTS, Run, Skip, Verdict
from ..reports.plain import as_text
from ..reports.wording.accounts import headline
from ..reports.wording.next_steps import IN_AN_ASSERTION, Spelling
from ..reports.wording.outline import failure_outline
from .gemm.session import GemmSession
from .objects import register, register_gemm, spec_for_a_worker
from .pytest_plugin import is_required, report_to_pytest
from .run import known_files
from .run.gemm_plan import GemmRequest, make_gemm_plan
from .run.known import KnownDifference
from .run.mode import Mode, allowed_causes
from .run.plan import Plan, Request, make_plan
from .run.runner import execute
from .run.supervisor import InProcess, Supervisor, supervise

AnyBackend = str | Callable[..., Any] | Quantizer


class _ListedCase(str):
    """One case out of many, so a backend may decline it. The pytest plugin sees to it that not all are declined."""

    __slots__ = ()


def case_ids(recipe: str, *, suite: str = "thorough", seed: int = 0) -> list[str]:
    """The cases that the assertions try, for one test per case:

        @pytest.mark.parametrize("case", case_ids("nvfp4"))
        def test_quantize(case):
            assert_conforms(quantize, "nvfp4", cases=case)

    A case that the backend declines is then a skip. Models' larger shapes are in the suite `models`.
    """
    parsed = Recipe.parse(str(recipe))
    plan = make_plan(Request([str(parsed)], [suite], (), seed), [], has_gpu(), suite, True)
    cases = [item.source for item in plan.items]
    if suite == "thorough":
        cases = [case for case in cases if case.is_small or not case.model_shape(parsed)]
    return list(dict.fromkeys(_ListedCase(case.id) for case in cases))


def assert_conforms(
    backend: AnyBackend,
    recipe: str,
    *,
    suite: str | None = None,
    cases: Sequence[str] | str = (),
    seed: int = 0,
    emulate: str | None = None,
    allow: Sequence[str] | str = (),
    known: Sequence[str | Path] | str | Path = (),
    out: str | Path | None = "samebits-out",
    **options: Any,
) -> None:
    """Fails unless `backend` is valid for `recipe` on every case and call variation, as `samebits check` would.

    `backend` is a function, a `Quantizer`, or anything that names a backend on the command line. `options` are a
    function's, as on the command line: `packed`, `scales`, `returns`, `dtypes` and so on.

    `allow` names causes to accept. Known differences, from the files in `known`, from samebits-known.toml and from
    samebits itself, make the test an expected failure. Reproducers go to `out`. A backend that cannot run on this
    machine is a skip. With `emulate="blackwell"` it runs in a worker process, which imports a function from its file.
    """
    __tracebackhide__ = True
    mode = _mode(False, "valid", allow, out)
    request = _request(recipe, suite, cases, seed)
    differences = known_files.load([Path(file) for file in _listed(known)], shipped=True)
    conclude(_run([backend], request, mode, differences, options, emulate), request.cases)


def assert_same_bits(
    a: AnyBackend,
    b: AnyBackend,
    recipe: str,
    *,
    require: str = "identical",
    suite: str | None = None,
    cases: Sequence[str] | str = (),
    seed: int = 0,
    emulate: str | None = None,
    allow: Sequence[str] | str = (),
    known: Sequence[str | Path] | str | Path = (),
    out: str | Path | None = "samebits-out",
    **options: Any,
) -> None:
    """Fails unless `a` and `b` are identical, as `samebits compare` would. `require` may be `equivalent` or `valid`.

    The rest is as for `assert_conforms`, and `options` apply to whichever of the two are functions. Only your own known
    differences count here: that a library is known to differ from the reference does not make two backends the same.
    """
    __tracebackhide__ = True
    mode = _mode(True, choose(require, REQUIREMENTS, "requirement"), allow, out)
    request = _request(recipe, suite, cases, seed)
    differences = known_files.load([Path(file) for file in _listed(known)], shipped=False)
    conclude(_run([a, b], request, mode, differences, options, emulate), request.cases)


def assert_gemm_conforms(
    backend: str | Callable[..., Any],
    a: str,
    b: str,
    *,
    suite: str | None = None,
    cases: Sequence[str] | str = (),
    seed: int = 0,
    allow: Sequence[str] | str = (),
    known: Sequence[str | Path] | str | Path = (),
    out: str | Path | None = "samebits-out",
    **options: Any,
) -> None:
    """Fails unless `backend` gives valid results for operands that are held as `a` and `b`, as `samebits gemm` would.

    `options` are a function's, with an underscore for the dot: `b_packed="low"`, `a_scales="tma"`, `multiple=128`.
    The rest is as for `assert_conforms`.
    """
    __tracebackhide__ = True
    supervisor = InProcess(host=GemmSession)
    spec = register_gemm(supervisor.session, backend, options)
    request = GemmRequest(str(a), str(b), suite, _listed(cases), seed)
    differences = known_files.load([Path(file) for file in _listed(known)], of_gemms=True)
    plan = make_gemm_plan(request, [spec] if isinstance(backend, str) else [], supervisor.gpu, is_a_survey=False)
    conclude(executed(supervisor, [spec], plan, _mode(False, "valid", allow, out), differences))


def _listed(items: Any) -> list[Any]:
    return [items] if isinstance(items, str | Path) else list(items)


def _request(recipe: str, suite: str | None, cases: Sequence[str] | str, seed: int) -> Request:
    return Request([str(recipe)], [suite] if suite else [], _listed(cases), seed)


def _mode(pair: bool, require: str, allow: Sequence[str] | str, out: str | Path | None) -> Mode:
    folder = None if out is None else Path(out)
    return Mode(pair, not pair, require, allowed_causes(_listed(allow)), excuses_known=True, out=folder)


def _run(
    backends: Sequence[AnyBackend],
    request: Request,
    mode: Mode,
    known: Sequence[KnownDifference],
    options: dict[str, Any],
    emulate: str | None,
) -> Run:
    __tracebackhide__ = True
    if options and all(isinstance(backend, str | Quantizer) for backend in backends):
        raise UsageError(f"{', '.join(options)}: these options are for a function; after a name, write NAME,key=value")
    options = {choose(key, FUNCTION_OPTIONS, "function option"): value for key, value in options.items()}
    if emulate is None:
        supervisor = InProcess()
        specs = register(supervisor.session, backends, options)
    else:
        specs = [spec_for_a_worker(backend, options) for backend in backends]
        supervisor = supervise(environment={"PYTHONPATH": os.pathsep.join(sys.path)}, emulate=emulate)
    if len(set(specs)) < len(specs):
        raise UsageError(f"{specs[0]} is named twice; to test one backend, use assert_conforms")
    with supervisor:
        plan = make_plan(request, specs, supervisor.gpu, "thorough", variations=mode.alone)
        return executed(supervisor, specs, plan, mode, known)


def executed(
    supervisor: Supervisor, specs: Sequence[str], plan: Plan[Any], mode: Mode, known: Sequence[KnownDifference]
) -> Run:
    __tracebackhide__ = True
    try:
        run = execute(supervisor, specs, plan, mode, known, "", lambda *_: None)
    except CannotRun as absent:
        if any(map(is_required, specs)):
            raise AssertionError(f"Required backend {absent}") from None
        raise
    if run.interrupted:
        raise KeyboardInterrupt
    return run


def conclude(run: Run, cases: Sequence[str] = (), spelling: Spelling = IN_AN_ASSERTION) -> None:
    """Fails, skips or passes the test that has asked for the run, on these cases."""
    __tracebackhide__ = True
    found = findings(run)
    failed = with_status(found, "failed")
    known = (headline(finding.cause, finding.example, run) for finding in with_status(found, "known"))
    one_of_many = bool(cases) and all(isinstance(case, _ListedCase) for case in cases)
    report_to_pytest(run, sums_up=one_of_many, expected=next(known, None))
    if not run.exit_code:
        return
    if not (failed or run.problems or run.bad_input):
        cannot_apply = all(result.skip is Skip.INAPPLICABLE for result in run.results)
        is_excused = run.results and cannot_apply and not any(is_required(info.spec) for info in run.backends)
        if run.verdict is Verdict.SKIPPED and (one_of_many or is_excused):
            raise CannotRun(run.results[0].reason if run.results else "there is no decoder to give it to")
        if one_of_many:
            return
    raise AssertionError(as_text(failure_outline(run, spelling)))
