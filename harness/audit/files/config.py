"""A part of a config file, whose values are checked as they are asked for."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from ....backends.documents import read_json
from ....backends.errors import UsageError

T = TypeVar("T")

_Side = Annotated[int, msgspec.Meta(gt=0)]
_KINDS = {str: "text", int: "a whole number", bool: "true or false", list: "a list", dict: "an object"}
_KINDS |= {list[str]: "a list of names", list[dict]: "a list of objects", tuple[_Side, _Side]: "two sizes"}
_KINDS |= {list[int]: "a list of sizes", list[str | list[str]]: "a list of names, or of lists of names"}


@dataclass(frozen=True)
class Config:
    path: Path
    values: Mapping[str, Any]
    prefix: str = ""
    """The keys that lead here."""

    @staticmethod
    def read(path: Path) -> "Config":
        return Config(path, read_json(path, dict))

    @staticmethod
    def read_if_there(path: Path) -> "Config":
        return Config.read(path) if path.exists() else Config(path, {})

    def __bool__(self) -> bool:
        return bool(self.values)

    def get(self, key: str, kind: type[T]) -> T | None:
        value = self.values.get(key)
        try:
            return None if value is None else msgspec.convert(value, kind)
        except (msgspec.ValidationError, UnicodeEncodeError):
            raise self.broken(key, f"must be {_KINDS[kind]}, not {json.dumps(value)[:60]}") from None

    def need(self, key: str, kind: type[T]) -> T:
        value = self.get(key, kind)
        if value is None:
            raise self.broken(key, "is missing")
        return value

    def first(self, keys: Iterable[str], kind: type[T]) -> T | None:
        """For keys that mean the same."""
        return next((value for key in keys if (value := self.get(key, kind)) is not None), None)

    def over(self, usual: "Config") -> "Config":
        """With the other's values where it has none."""
        own = {key: value for key, value in self.values.items() if value is not None}
        return Config(self.path, {**usual.values, **own}, self.prefix)

    def section(self, key: str) -> "Config":
        return Config(self.path, self.get(key, dict) or {}, f"{self.prefix}{key}.")

    def texts(self, key: str) -> list[str]:
        return self.get(key, list[str]) or []

    def nested_texts(self, key: str) -> list[str]:
        """For a list of names, or of lists of names."""
        entries = self.get(key, list[str | list[str]]) or []
        return [name for entry in entries for name in ([entry] if isinstance(entry, str) else entry)]

    def sections(self, key: str) -> list["Config"]:
        return [Config(self.path, value, f"{self.prefix}{key}.") for value in self.get(key, list[dict]) or []]

    def patterns(self, key: str) -> list[str]:
        """Names, of which those after `re:` are regular expressions."""
        for pattern in self.texts(key):
            if pattern.startswith("re:"):
                self.expression(key, pattern[3:])
        return self.texts(key)

    def expression(self, key: str, pattern: str) -> re.Pattern[str]:
        """For a pattern that stands under the key."""
        try:
            return re.compile(pattern)
        except re.error as error:
            raise self.broken(key, f"holds {pattern}, which is no regular expression: {error}") from None

    def tile(self, key: str) -> str:
        """`[128, 128]`, as a recipe spells a block."""
        rows, columns = self.need(key, tuple[_Side, _Side])
        return f"{rows}x{columns}"

    def place_of(self, key: str) -> str:
        return f"{key} in {self.path.name}"

    def broken(self, key: str, problem: str) -> UsageError:
        return UsageError(f"{self.path}: {self.prefix}{key} {problem}")

    def unknown(self, format: str, known: str) -> UsageError:
        return UsageError(f"{self.path}: audit does not read {format}; it reads {known}")
