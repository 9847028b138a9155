"""Writes files so that they appear whole or not at all."""

import gzip
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ...backends.errors import UsageError


@contextmanager
def writing(path: Path) -> Iterator[Path]:
    """Yields a place to write a file or a folder, which takes the place of `path` only once it is whole."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.name}.") as folder:
            draft = Path(folder, "new")
            previous = Path(folder, "old")
            yield draft
            if draft.is_dir() and path.is_dir():
                path.rename(previous)
            try:
                draft.replace(path)
            except BaseException:
                if previous.exists():
                    previous.rename(path)
                raise
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error


def check_writable(path: Path) -> None:
    try:
        path.resolve().parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error


def write_file(path: Path, content: str | bytes) -> None:
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    if path.exists() and not path.is_file() and not path.is_dir():  # /dev/stdout and the like
        try:
            path.write_bytes(data)
        except OSError as error:
            raise UsageError(f"cannot write {path}: {error.strerror}") from error
        return
    if path.suffix == ".gz":
        data = gzip.compress(data, compresslevel=6, mtime=0)
    with writing(path.resolve()) as draft:
        draft.write_bytes(data)
