"""For a user's own tests."""

from collections.abc import Callable, Sequence
from typing import Any

from ..backends.errors import UsageError, choose, parse_options
from ..backends.function import OPTIONS, FunctionBackend
from ..backends.protocol import Quantizer
from ..reports import digest
from ..reports.model import REQUIREMENTS, Run, Verdict
from ..reports.text import describe
from .engine import Engine
from .plan import Request, make_plan
from .runner import Mode, execute

Backend = str | Callable[..., Any] | Quantizer


def assert_conforms(
    backend: Backend,
    recipe: str,
    *,
    suite: str | None = None,
    cases: Sequence[str] | str = (),
    seed: int = 0,
    **options: Any,
) -> None:
    """Fails unless `backend` is valid for `recipe` on every case and call variation, as `samebits check` would.

    `backend` is a function, a `Quantizer`, or anything that names a backend on the command line. `options` are a
    function's: `packed`, `scales`, `inverse`, `device`, `dtypes` and `dequantize`.
    """
    __tracebackhide__ = True
    _assert_passed(check_run(backend, recipe, suite=suite, cases=cases, seed=seed, **options))


def check_run(
    backend: Backend,
    recipe: str,
    *,
    suite: str | None = None,
    cases: Sequence[str] | str = (),
    seed: int = 0,
    **options: Any,
) -> Run:
    return _run([backend], _request(recipe, suite, cases, seed), Mode(pairs=False, alone=True), options)


def assert_same_bits(
    a: Backend,
    b: Backend,
    recipe: str,
    *,
    require: str = "identical",
    suite: str | None = None,
    cases: Sequence[str] | str = (),
    seed: int = 0,
    **options: Any,
) -> None:
    """Fails unless `a` and `b` are identical, as `samebits compare` would. `require` may be `equivalent` or `valid`.

    `options` apply to whichever of the two are functions.
    """
    __tracebackhide__ = True
    mode = Mode(pairs=True, alone=False, require=choose(require, REQUIREMENTS, "requirement"))
    _assert_passed(_run([a, b], _request(recipe, suite, cases, seed), mode, options))


def _request(recipe: str, suite: str | None, cases: Sequence[str] | str, seed: int) -> Request:
    return Request([str(recipe)], [suite] if suite else [], [cases] if isinstance(cases, str) else cases, seed)


def _run(backends: Sequence[Backend], request: Request, mode: Mode, options: dict[str, Any]) -> Run:
    if options and all(isinstance(backend, str | Quantizer) for backend in backends):
        raise UsageError(f"{', '.join(options)}: these options are for a function; after a name, write NAME,key=value")
    engine = Engine(in_process=True)
    specs = [_register(engine, number, backend, options) for number, backend in enumerate(backends)]
    plan = make_plan(request, specs, engine.gpu, "thorough", variations=mode.alone)
    run = execute(
        engine, specs, plan, mode, Run("", engine.environment(), (), (), request.seed, mode.require), lambda *_: None
    )
    if run.interrupted:
        raise KeyboardInterrupt
    return run


def _assert_passed(run: Run) -> None:
    __tracebackhide__ = True
    if run.exit_code:
        found = [finding for finding in digest.findings(run) if finding.failed]
        reports = ["\n".join(describe(result)) for result in digest.examples(found, 3)]
        reasons = [reason for reason, _ in digest.skips(run)][:5] if run.verdict is Verdict.SKIPPED else []
        raise AssertionError("\n\n".join([digest.closing_line(run), *reports, *reasons]))


def _register(engine: Engine, number: int, backend: Backend, options: dict[str, Any]) -> str:
    """Returns the spec under which the session knows the backend."""
    assert engine.session is not None
    if isinstance(backend, str):
        return backend
    if isinstance(backend, Quantizer):
        engine.session.add(f"{backend.name} ({number + 1})", backend)
        return f"{backend.name} ({number + 1})"
    name, decoder = getattr(backend, "__name__", type(backend).__name__), options.get("dequantize")
    typed = {key: value if isinstance(value, list | tuple) else [value] for key, value in options.items()}
    words = {key: "+".join(str(item).removeprefix("torch.") for item in items) for key, items in typed.items()}
    given = parse_options(
        ",".join(f"{key}={word}" for key, word in words.items() if key != "dequantize"), OPTIONS, "function"
    )
    engine.session.add(f"{name}:{number + 1}", FunctionBackend(name, backend, given, decoder))
    return f"{name}:{number + 1}"
