"""A part of a config file, whose values are checked as they are asked for."""

import json
import re
from collections.abc import Mapping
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


@dataclass(frozen=True)
class Config:
    path: Path
    values: Mapping[str, Any]
    prefix: str = ""
    """The keys that lead here."""

    @staticmethod
    def read(path: Path) -> "Config":
        return Config(path, read_json(path, dict))

    def __bool__(self) -> bool:
        return bool(self.values)

    def get(self, key: str, kind: type[T]) -> T | None:
        value = self.values.get(key)
        try:
            return None if value is None else msgspec.convert(value, kind)
        except msgspec.ValidationError:
            raise self.broken(key, f"must be {_KINDS[kind]}, not {json.dumps(value)[:60]}") from None

    def need(self, key: str, kind: type[T]) -> T:
        value = self.get(key, kind)
        if value is None:
            raise self.broken(key, "is missing")
        return value

    def section(self, key: str) -> "Config":
        return Config(self.path, self.get(key, dict) or {}, f"{self.prefix}{key}.")

    def texts(self, key: str) -> list[str]:
        return self.get(key, list[str]) or []

    def sections(self, key: str) -> list["Config"]:
        return [Config(self.path, value, f"{self.prefix}{key}.") for value in self.get(key, list[dict]) or []]

    def patterns(self, key: str) -> list[str]:
        """Names, of which those after `re:` are regular expressions."""
        for pattern in self.texts(key):
            try:
                re.compile(pattern[3:] if pattern.startswith("re:") else "")
            except re.error as error:
                raise self.broken(key, f"holds {pattern}, which is no regular expression: {error}") from None
        return self.texts(key)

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
