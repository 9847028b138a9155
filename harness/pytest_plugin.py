"""Options for the pair suite, and the verdict on a whole pytest session. It loads in every project, so it is light."""

import json
from collections.abc import Generator
from dataclasses import replace

import pytest

from ..backends.errors import comma_list, fold
from ..reports import json_report
from ..reports.coverage import untested
from ..reports.model import Run
from ..reports.words import printable

# The names of test properties, which reach the controller under pytest-xdist too.
_REMARK = "samebits-remark"
_EVIDENCE = "samebits-evidence"

_REQUIRE = "--require-backends"
_EXPECTED = pytest.StashKey[str]()

_running: list[pytest.Item] = []


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("samebits", "samebits: test_backend_pairs").addoption

    def repeatable(name: str, metavar: str, text: str) -> None:
        add(f"--samebits-{name}", action="append", default=[], metavar=metavar, help=text)

    repeatable("recipe", "RECIPE", "Such as nvfp4:rule=mse, or all.")
    repeatable("suite", "NAME", "By default, quick.")
    repeatable("backend", "BACKEND", "One more, such as file.py:function.")
    repeatable("gemm", "BACKEND", "One more GEMM, such as file.py:matmul.")
    repeatable("product", "'A @ B'", "The operands of the GEMMs to test, such as 'bf16 @ int4:block=1x128'.")
    repeatable("input", "FILE", "Real tensors in place of a suite.")
    repeatable("known", "FILE", "More known differences, in TOML.")
    repeatable("allow", "CAUSES", "Accept these causes.")
    repeatable("require-backends", "LIST", f"Fail unless these were tested. {_REQUIRE} does too, if that name is free.")
    add("--samebits-seed", type=int, default=0, metavar="N", help="The seed of the first case.")
    add("--samebits-require", metavar="VERDICT", help="identical, equivalent or valid. For GEMMs the default is valid.")
    add("--samebits-in-process", action="store_true", help="Use no worker, so that a debugger works.")
    add("--samebits-emulate", metavar="blackwell", help="Run sm_100a kernels on a Hopper GPU.")


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(parser: pytest.Parser, args: list[str]) -> Generator[None, None, None]:
    """The short name is taken only if it is used, and the project's own conftest has not claimed it."""
    yield
    if any(word.partition("=")[0] == _REQUIRE for word in parser.parse_known_and_unknown_args(args)[1]):
        parser.getgroup("samebits").addoption(_REQUIRE, action="append", dest="samebits_require_backends", default=[])


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """Where the options leave no GEMM to test, pytest would make a skip of that."""
    items[:] = [item for item in items if item.name != "test_gemm_pairs[NOTSET]"]


def pytest_configure(config: pytest.Config) -> None:
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(_Coverage(config), "samebits-coverage")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    """An assertion that meets a known difference lets the test go on, and it ends as an expected failure."""
    _running.append(item)
    try:
        yield
    finally:
        _running.pop()
    if _EXPECTED in item.stash:
        pytest.xfail(f"known difference: {item.stash[_EXPECTED]}")


def is_required(spec: str) -> bool:
    typed = comma_list(_running[-1].config.option.samebits_require_backends) if _running else []
    return any(fold(spec.partition(",")[0]) == fold(name) for name in typed)


def report_to_pytest(run: Run, sums_up: bool, expected: str | None = None) -> None:
    """With `sums_up`, the session passes only if its tests together have tested the run's required backends."""
    if not _running:
        return
    item = _running[-1]
    if expected:
        item.stash[_EXPECTED] = expected
    remarks = dict.fromkeys(remark for result in run.results for remark in result.remarks)
    item.user_properties += [(_REMARK, remark) for remark in remarks]
    plain = (result for result in run.results if not result.variation)
    results = tuple(replace(result, stages=(), excerpt=None, heat=(), remarks=()) for result in plain)
    slim = replace(run, environment={}, results=results, required=run.required if sums_up else ())
    if sums_up or item.config.option.samebits_require_backends:
        item.user_properties.append((_EVIDENCE, json.dumps(json_report.plain(slim))))


class _Coverage:
    """Says at the end what the results rest on, and fails a session that skipped what it was asked to test."""

    def __init__(self, config: pytest.Config) -> None:
        self._required = comma_list(config.option.samebits_require_backends)
        self._remarks: set[str] = set()
        self._runs: list[Run] = []
        self._pair_tests = 0
        self._compared = 0
        self._complaints: list[str] = []

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if "::test_backend_pairs[" in report.nodeid or "::test_gemm_pairs[" in report.nodeid:
            self._pair_tests += report.when == "setup"
            self._compared += report.when == "call" and (not report.skipped or hasattr(report, "wasxfail"))
        if report.when == "call":
            self._remarks.update(str(value) for name, value in report.user_properties if name == _REMARK)
            documents = (json.loads(str(value)) for name, value in report.user_properties if name == _EVIDENCE)
            self._runs += [json_report.rebuild(Run, document) for document in documents]
        report.user_properties = [pair for pair in report.user_properties if pair[0] != _EVIDENCE]

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if session.exitstatus != pytest.ExitCode.OK or session.config.option.collectonly:
            return
        results = [result for run in self._runs for result in run.results]
        if self._pair_tests and not self._compared:
            self._complaints = ["nothing was compared, so this run does not pass"]
            session.exitstatus = 2
        elif results and not any(result.is_evidence for result in results):
            self._complaints = ["nothing was judged, so this run does not pass", *untested(results, self._duties())]
            session.exitstatus = 2
        elif gaps := untested(results, self._duties()):
            self._complaints = gaps
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter") -> None:
        for remark in sorted(self._remarks):
            terminalreporter.write_line(f"samebits: {printable(remark)}")
        for complaint in self._complaints:
            terminalreporter.write_line(f"samebits: FAILED: {printable(complaint)}", red=True)

    def _duties(self) -> list[str]:
        names = {fold(info.spec.partition(",")[0]): info.name for run in self._runs for info in run.backends}
        typed = [names.get(fold(word), word) for word in self._required if "=" not in word]
        return list(dict.fromkeys([*typed, *(name for run in self._runs for name in run.required)]))
