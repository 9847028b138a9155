"""For a user's own tests."""

import inspect
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import PathFinder
from typing import Any

from ..backends.errors import UsageError, choose
from ..backends.function import FUNCTION_OPTIONS, FunctionBackend, FunctionOptions
from ..backends.plugins import as_backend
from ..backends.protocol import Quantizer
from ..reports import digest
from ..reports.model import REQUIREMENTS, Run, Verdict
from ..reports.text import describe
from .run.plan import Request, make_plan
from .run.runner import Mode, execute
from .run.supervisor import InProcess, supervise
from .trials.session import Session

AnyBackend = str | Callable[..., Any] | Quantizer


def assert_conforms(
    backend: AnyBackend,
    recipe: str,
    *,
    suite: str | None = None,
    cases: Sequence[str] | str = (),
    seed: int = 0,
    emulate: str | None = None,
    **options: Any,
) -> None:
    """Fails unless `backend` is valid for `recipe` on every case and call variation, as `samebits check` would.

    `backend` is a function, a `Quantizer`, or anything that names a backend on the command line. `options` are a
    function's: `packed`, `scales`, `inverse`, `device`, `dtypes` and `dequantize`.

    With `emulate="blackwell"` it runs in a worker process, which imports a function from its file.
    """
    __tracebackhide__ = True
    _assert_passed(check_run(backend, recipe, suite=suite, cases=cases, seed=seed, emulate=emulate, **options))


def check_run(
    backend: AnyBackend,
    recipe: str,
    *,
    suite: str | None = None,
    cases: Sequence[str] | str = (),
    seed: int = 0,
    emulate: str | None = None,
    **options: Any,
) -> Run:
    return _run([backend], _request(recipe, suite, cases, seed), Mode(pairs=False, alone=True), options, emulate)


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
    **options: Any,
) -> None:
    """Fails unless `a` and `b` are identical, as `samebits compare` would. `require` may be `equivalent` or `valid`.

    `options` apply to whichever of the two are functions.
    """
    __tracebackhide__ = True
    mode = Mode(pairs=True, alone=False, require=choose(require, REQUIREMENTS, "requirement"))
    _assert_passed(_run([a, b], _request(recipe, suite, cases, seed), mode, options, emulate))


def _request(recipe: str, suite: str | None, cases: Sequence[str] | str, seed: int) -> Request:
    return Request([str(recipe)], [suite] if suite else [], [cases] if isinstance(cases, str) else cases, seed)


def _run(
    backends: Sequence[AnyBackend], request: Request, mode: Mode, options: dict[str, Any], emulate: str | None
) -> Run:
    if options and all(isinstance(backend, str | Quantizer) for backend in backends):
        raise UsageError(f"{', '.join(options)}: these options are for a function; after a name, write NAME,key=value")
    options = {choose(key, FUNCTION_OPTIONS, "function option"): value for key, value in options.items()}
    if emulate is None:
        supervisor = InProcess()
        specs = [_register(supervisor.session, n, backend, options) for n, backend in enumerate(backends, 1)]
    else:
        specs = [_spec_for_a_worker(backend, options) for backend in backends]
        supervisor = supervise(environment={"PYTHONPATH": os.pathsep.join(sys.path)}, emulate=emulate)
    with supervisor:
        plan = make_plan(request, specs, supervisor.gpu, "thorough", variations=mode.alone)
        blank = Run("", supervisor.environment(), (), (), request.seed, mode.require)
        run = execute(supervisor, specs, plan, mode, blank, lambda *_: None)
    if run.interrupted:
        raise KeyboardInterrupt
    return run


def _assert_passed(run: Run) -> None:
    __tracebackhide__ = True
    if run.exit_code:
        found = [finding for finding in digest.findings(run) if finding.failed]
        reports = ["\n".join(describe(result)) for result in digest.examples(found, 3)]
        reasons = [reason for reason, _ in digest.skips(run)][:5] if run.verdict is Verdict.SKIPPED else []
        raise AssertionError("\n\n".join([digest.closing_line(run), *reports, *reasons, *run.problems]))


def _register(session: Session, number: int, backend: AnyBackend, options: dict[str, Any]) -> str:
    """Returns the spec under which the session knows the backend."""
    if isinstance(backend, str):
        return backend
    if isinstance(backend, Quantizer):
        spec = f"{backend.name} ({number})"
        session.add(spec, as_backend(backend))
        return spec
    name = getattr(backend, "__name__", type(backend).__name__)
    spec = f"{name}:{number}"
    session.add(spec, FunctionBackend(name, backend, FunctionOptions.read(options), options.get("dequantize")))
    return spec


def _spec_for_a_worker(backend: AnyBackend, options: dict[str, Any]) -> str:
    if isinstance(backend, str):
        return backend
    place, name = _where_defined(backend)
    words = [f"{place}:{name}", str(FunctionOptions.read(options))]
    if decoder := options.get("dequantize"):
        decoders_place, decoders_name = _where_defined(decoder)
        if decoders_place != place:
            raise UsageError(f"under emulate=, dequantize must be a function of {place} too")
        words.append(f"dequantize={decoders_name}")
    return ",".join(words)


def _where_defined(function: object) -> tuple[str, str]:
    """Its module, if a worker can import that by name, or else its file; and its name there."""
    module = inspect.getmodule(function)
    names = [name for name, value in vars(module).items() if value is function] if module else []
    if module is None or not names or not getattr(module, "__file__", None):
        raise UsageError(
            f"emulate= imports {function!r} in a worker, so it must be a function at the top level of a file"
        )
    in_a_package = module.__package__ and PathFinder.find_spec(module.__package__.partition(".")[0])
    return module.__name__ if in_a_package else str(module.__file__), names[0]
