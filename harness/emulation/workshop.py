"""What a library's build has to work with: its published source, a scratch folder, and commands with progress."""

import os
import re
import subprocess
import sys
import tarfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from ...backends.errors import UsageError
from . import cache
from .toolkit import find_compiler, find_program

Progress = Callable[[int, int | None, str], None]

_NINJA_STEP = re.compile(r"\[(\d+)/(\d+)\]")
_ERROR = re.compile(r"\b\w*error ?:.*", re.IGNORECASE)


@dataclass(frozen=True)
class Workshop:
    scratch: Path
    log: Path
    may_download: bool
    sources: Sequence[Path]
    """Source releases, or folders that hold some."""
    progress: Progress

    def source(self, distribution: str, version: str, environment: Mapping[str, str]) -> Path:
        """The unpacked source release. pip runs its setup.py to download it, under `environment`."""
        stem = f"{distribution.replace('-', '_')}-{version}"
        name = f"{stem}.tar.gz"
        places = [path / name if path.is_dir() else path for path in (*self.sources, cache.downloads() / name)]
        archive = next((place for place in places if place.name == name and place.is_file()), None)
        if archive is None:
            if not self.may_download:
                raise UsageError(f"the build needs {name}: add --download, or --source with the folder that holds it")
            options = ["--no-deps", "--no-build-isolation", "--no-binary", distribution, "--dest", cache.downloads()]
            self.pip(f"downloading {name}", ["download", *options, f"{distribution}=={version}"], environment)
            archive = places[-1]
        try:
            with tarfile.open(archive) as release:
                release.extractall(self.scratch, filter="data")
        except (tarfile.TarError, EOFError, OSError) as error:
            raise UsageError(f"{archive} is damaged ({error}): download it again") from error
        return self.scratch / stem

    def pip(self, step: str, arguments: Sequence[object], environment: Mapping[str, str]) -> None:
        """pip knows the user's index and credentials."""
        if find_spec("pip") is None:
            raise UsageError(f"{step} needs pip, and this environment has none: run {sys.executable} -m ensurepip")
        self.run(step, [sys.executable, "-m", "pip", *arguments], environment)

    def compile(self, script: str, environment: Mapping[str, str]) -> None:
        """Runs Python code that starts a ninja build."""
        find_compiler()
        find_program("ninja", "pip install ninja")
        self.run("compiling", [sys.executable, "-u", "-c", script], environment)

    def run(self, step: str, command: Sequence[object], environment: Mapping[str, str]) -> None:
        self.progress(0, None, step)
        process = subprocess.Popen(
            list(map(str, command)),
            cwd=self.scratch,
            env=os.environ | dict(environment),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        first_error = ""
        with process, self.log.open("a", encoding="utf-8") as log:
            for line in process.stdout or ():
                log.write(line)
                if found := _NINJA_STEP.match(line):
                    self.progress(int(found[1]), int(found[2]), step)
                elif not first_error and (found := _ERROR.search(line)):
                    first_error = f" ({found[0][:200]})"
        if process.returncode:
            raise UsageError(f"{step} failed{first_error}: the whole output is in {self.log}")
