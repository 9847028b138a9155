"""Where emulation keeps what it builds. Folders are named by what went into them, and appear whole or not at all."""

import hashlib
import tempfile
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path

from ...backends.errors import UsageError
from ...backends.machine.cache import cache_folder
from . import NAME

_REWRITER = Path(__file__).with_name("ptx")


def root() -> Path:
    return cache_folder() / NAME


def prepared() -> Path:
    """This part holds no path of the machine that built it, so it can be copied to another."""
    return root() / "prepared"


def downloads() -> Path:
    return root() / "downloads"


def key(*facts: object, files: Iterable[Path] = ()) -> str:
    digest = hashlib.sha256(repr(facts).encode())
    for file in sorted(files):
        digest.update(hashlib.sha256(file.read_bytes()).digest())
    return digest.hexdigest()[:16]


def files_in(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts]


@cache
def rewriter_key() -> str:
    return key(files=files_in(_REWRITER))


def made_once(folder: Path, fill: Callable[[Path], None]) -> Path:
    """Calls `fill` on an empty folder unless `folder` is there. Of processes that race, the first to finish wins."""
    if folder.is_dir():
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(dir=folder.parent, prefix=".draft-")
    except OSError as error:
        problem = f"cannot write {folder.parent}: {error.strerror}"
        raise UsageError(f"{problem}; set SAMEBITS_CACHE to another folder") from error
    with scratch:
        draft = Path(scratch.name, folder.name)
        draft.mkdir()
        fill(draft)
        try:
            draft.rename(folder)
        except OSError:
            if not folder.is_dir():
                raise
    return folder
