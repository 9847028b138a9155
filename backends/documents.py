"""Reads JSON and TOML that users hand in, within stated limits."""

import codecs
import gzip
import json
import re
import tomllib
import zlib
from collections.abc import Callable
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from .errors import UsageError

T = TypeVar("T")
LARGEST_JSON = 2**29
LARGEST_TOML = 2**20
DEEPEST = 32
"""Levels of nesting, in any file."""

_LONG_KEY = re.compile(rf"^[\s\[]*(?:[\w\"' \t-]+\.){{{DEEPEST}}}|[{{,](?:[\w\"' \t-]+\.){{{DEEPEST}}}", re.MULTILINE)


def read_json(path: Path, kind: type[T]) -> T:
    """A name that ends in `.gz` is decompressed. The standard parser reads it, since configs may hold NaN or Inf."""
    document = _parsed(path, json.loads, _read(path, LARGEST_JSON))
    try:
        return msgspec.convert(document, kind)
    except (msgspec.ValidationError, UnicodeEncodeError) as error:
        raise UsageError(f"{path}: damaged: {error}") from error


def read_toml(path: Path) -> dict[str, Any]:
    data = _read(path, LARGEST_TOML)
    try:
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise UsageError(f"{path}: not UTF-8 text (byte {error.start}); save it as UTF-8") from error
    if _LONG_KEY.search(text):  # Parsing one takes the square of its length.
        raise too_deep(path)
    return _parsed(path, tomllib.loads, text.replace("\r\n", "\n").replace("\r", "\n"))


def too_deep(path: Path) -> UsageError:
    return UsageError(f"{path}: nests deeper than the limit of {DEEPEST} levels")


def _read(path: Path, limit: int) -> bytes:
    too_large = UsageError(f"{path}: is larger than the limit of {limit >> 20} MiB")
    data = bytearray()
    try:
        if path.stat().st_size > limit:
            raise too_large
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            while piece := file.read(2**20):
                data += piece
                if len(data) > limit:
                    raise too_large
    except (EOFError, zlib.error) as error:
        raise UsageError(f"{path}: damaged: {error}") from error
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror or error}") from error
    return bytes(data)


def _parsed(path: Path, parse: Callable[[Any], Any], content: str | bytes) -> Any:
    try:
        document = parse(content)
    except RecursionError:
        raise too_deep(path) from None
    except ValueError as error:
        raise UsageError(f"{path}: damaged: {error}") from error
    level = [document] if isinstance(document, dict | list) else []
    for _ in range(DEEPEST + 1):
        items = chain.from_iterable(each.values() if isinstance(each, dict) else each for each in level)
        level = [item for item in items if isinstance(item, dict | list)]
    if level:
        raise too_deep(path)
    return document
