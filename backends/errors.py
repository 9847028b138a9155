"""Errors that are the user's to fix, and forgiving look-up of the names that users type."""

import difflib
import re
import unittest
from collections.abc import Iterable

_SEPARATOR = re.compile(r"_|(?<!\^)(?<!\de)-")


class UsageError(ValueError):
    """Bad usage or input. The command line prints it as one line and exits with 2."""


class CannotRun(UsageError, unittest.SkipTest):
    """A backend needs a GPU or a library that this machine lacks. In a test, that is a skip."""


def fold(name: str) -> str:
    """The spelling under which names are compared: letter case, `-` and `_` do not count. An exponent's sign does."""
    return _SEPARATOR.sub("", name.strip().lower())


def choose(typed: str, names: Iterable[str], what: str) -> str:
    """The one of `names` that the user meant, or an error that offers the nearest ones."""
    folded = {fold(name): name for name in names}
    key = fold(typed)
    if key in folded:
        return folded[key]
    near = [name for name in folded if key and (name.startswith(key) or key.startswith(name))]
    near += difflib.get_close_matches(key, folded, n=3, cutoff=0.6)
    if near:
        hint = f"did you mean {' or '.join(folded[name] for name in list(dict.fromkeys(near))[:3])}?"
    else:
        hint = f"choose from {', '.join(folded.values())}" if folded else "it takes none"
    raise UsageError(f"unknown {what} {typed!r}: {hint}")


def parse_options(text: str, keys: Iterable[str], owner: str) -> dict[str, str]:
    """Read `key=value,key=value`, with keys resolved against `keys`."""
    keys = list(keys)
    options: dict[str, str] = {}
    for item in comma_list([text]):
        typed, _, value = item.partition("=")
        key = choose(typed.strip(), keys, f"{owner} option")
        if not value.strip():
            raise UsageError(f"{owner} option {key} needs a value, as in {key}=...")
        if key in options:
            raise UsageError(f"{owner} option {key} is given twice")
        options[key] = value.strip()
    return options


def comma_list(typed: Iterable[str]) -> list[str]:
    """The words of an option that may be repeated, and may hold several separated by commas."""
    return [word.strip() for item in typed for word in item.split(",") if word.strip()]


def parse_flag(value: str, what: str) -> bool:
    """Read `true` or `false`."""
    return choose(value, ("false", "true"), f"value of {what}") == "true"


def one_line(error: BaseException) -> str:
    """An exception's type and the first line of its message."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__


def without_numbers(message: str) -> str:
    """An error's message as it is on any shape. Digits that are part of a word, as in float16, stay."""
    return re.sub(r"(?<![A-Za-wyz_\d])(0x[0-9a-f]{6,}|\d+(\.\d+)?(e[-+]?\d+)?)", "N", message)
