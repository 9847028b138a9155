"""Refuses, before a run, a report's path that would cost the user a file or the run its results."""

import gzip
import os
import re
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path

from ....backends.errors import UsageError
from ....reports import json_report
from ...stored.files import check_writable

# What the start of each kind of report holds.
_MARKS = {
    "--json": re.compile(rb'\A\{\s*"format": ?\d+,\s*"(verdict|environment)"'),
    "--html": re.compile(rb"<title>samebits"),
    "--junit": re.compile(rb'<testsuite name="samebits"'),
    "--markdown": re.compile(rb"^## samebits", re.MULTILINE),
}


def check_destinations(outputs: Mapping[str, Path | None], inputs: Iterable[Path] = ()) -> None:
    """`outputs` is by option. A file is replaced only if it is empty, or an earlier report of the same kind."""
    taken = {path.expanduser().resolve(): "an input of this command" for path in inputs}
    for option, path in outputs.items():
        if path is None or (path.exists() and not path.is_file() and not path.is_dir()):
            continue
        if path.is_dir():
            raise UsageError(f"cannot write {path}: it is a folder")
        if path.resolve() in taken:
            raise UsageError(f"{option} {path}: that file is {taken[path.resolve()]}, so it is left as it is")
        if path.exists() and not _may_be_replaced(option, path):
            raise UsageError(f"{option} {path}: that file exists and is no such report, so it is left as it is")
        check_writable(path)
        taken[path.resolve()] = f"written by {option} too"


def refuse_to_merge_over_a_part(path: Path | None) -> None:
    """In `merge --json *.json`, the shell makes the first part the destination."""
    if path is None or not path.is_file() or not path.stat().st_size:
        return
    earlier = json_report.read(path)
    words = earlier.command.split()
    if words[1:2] != ["merge"] and (earlier.shard or "--shard" not in words):
        raise UsageError(f"--json {path}: that file holds a run's own results, so it is left as it is; name another")


def _may_be_replaced(option: str, path: Path) -> bool:
    if option == "--markdown" and str(path) == os.environ.get("GITHUB_STEP_SUMMARY"):
        return True
    try:
        with gzip.open(path) if path.suffix == ".gz" and path.stat().st_size else path.open("rb") as file:
            start = file.read(1024)
    except (OSError, EOFError, zlib.error):
        return False
    return not start.strip() or _MARKS[option].search(start) is not None
