"""Options for the pair suite. pytest loads this in every project, so it imports nothing heavy."""

import pytest

REMARK = "samebits-remark"
"""The name of the test property that holds one."""


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("samebits", "samebits: test_backend_pairs").addoption
    add("--samebits-recipe", action="append", default=[], metavar="RECIPE", help="Such as nvfp4:rule=mse, or all.")
    add("--samebits-suite", action="append", default=[], metavar="NAME", help="By default, quick.")
    add(
        "--samebits-backend", action="append", default=[], metavar="BACKEND", help="One more, such as file.py:function."
    )
    add("--samebits-input", action="append", default=[], metavar="FILE", help="Real tensors in place of a suite.")
    add("--samebits-known", action="append", default=[], metavar="FILE", help="More known differences, in TOML.")
    add("--samebits-seed", type=int, default=0, metavar="N", help="The seed of the first case.")
    add("--samebits-require", default="identical", metavar="VERDICT", help="identical, equivalent or valid.")
    add("--samebits-in-process", action="store_true", help="Use no worker, so that a debugger works.")
    add("--samebits-emulate", metavar="blackwell", help="Run sm_100a kernels on a Hopper GPU.")
    add("--require-backends", action="append", default=[], metavar="LIST", help="Fail, not skip, if these cannot run.")


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(_NothingCompared(), "samebits-nothing-compared")
    config.pluginmanager.register(_Remarks(), "samebits-remarks")


class _Remarks:
    """Says once, at the end, what the pair tests' results rest on. It shows for those that passed too."""

    def __init__(self) -> None:
        self.remarks: set[str] = set()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.remarks.update(str(value) for name, value in report.user_properties if name == REMARK)

    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter") -> None:
        for remark in sorted(self.remarks):
            terminalreporter.write_line(f"samebits: {remark}")


class _NothingCompared:
    """A run that selected pair tests and skipped every one has shown nothing, so it does not pass."""

    def __init__(self) -> None:
        self.selected = self.compared = 0

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if "::test_backend_pairs[" in report.nodeid and report.when != "teardown":
            self.selected += report.when == "setup"
            self.compared += report.when == "call" and (not report.skipped or hasattr(report, "wasxfail"))

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        in_xdist_worker = hasattr(session.config, "workerinput")
        if self.selected and not self.compared and not in_xdist_worker and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = 2

    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter") -> None:
        if self.selected and not self.compared:
            terminalreporter.write_line("samebits: nothing was compared, so this run does not pass", red=True)
