"""The command line. Commands import what they need when they run, so that `--help` does not wait for torch."""

import io
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import typer
from typer.core import TyperCommand, TyperGroup

from ...backends.errors import UsageError
from ...reports.words import printable
from . import other_commands, verdict_commands
from .options import normalise


class _PlainFlags:
    """Some releases of typer show a flag as if it took a value of the type <bool>."""

    def get_params(self, ctx: Any) -> list[Any]:
        parameters = super().get_params(ctx)  # pyright: ignore[reportAttributeAccessIssue]
        for parameter in parameters:
            if getattr(parameter, "is_flag", False):
                parameter.metavar = " "
        return parameters


class _Command(_PlainFlags, TyperCommand):
    pass


class _Group(_PlainFlags, TyperGroup):
    pass


app = typer.Typer(
    cls=_Group,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "token_normalize_func": normalise},
)
app.callback(invoke_without_command=True)(verdict_commands.survey)
for _command in (
    verdict_commands.compare,
    verdict_commands.check,
    verdict_commands.gemm,
    verdict_commands.judge,
    verdict_commands.audit,
    other_commands.explain,
    verdict_commands.replay,
    other_commands.record,
    verdict_commands.merge,
    other_commands.backends,
    other_commands.accuracy,
    other_commands.bench,
    other_commands.prepare,
):
    app.command(cls=_Command)(_command)


def run(arguments: Sequence[str]) -> int:
    """Returns the exit code."""
    try:
        command = typer.main.get_command(app)
        return command.main(list(arguments), "samebits", standalone_mode=False, obj=list(arguments)) or 0
    except (KeyboardInterrupt, typer.Abort):
        return 130
    except Exception as error:
        # Typer's own usage errors are of classes that moved between releases.
        explain = getattr(error, "format_message", None)
        if not explain and not isinstance(error, UsageError):
            raise
        print(printable(f"samebits: {' '.join((explain() if explain else str(error)).splitlines())}"), file=sys.stderr)
        return 2


def main() -> NoReturn:
    for ending in (signal.SIGTERM, signal.SIGHUP):  # A cancelled job keeps its results, as Ctrl-C does.
        if signal.getsignal(ending) is not signal.SIG_IGN:
            signal.signal(ending, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A tensor's name need not fit the locale.
    code = run(sys.argv[1:])
    try:
        sys.stdout.flush()
    except OSError:  # The reader has gone, which changes no verdict.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    sys.exit(code)
