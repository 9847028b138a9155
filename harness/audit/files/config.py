"""A part of a config file, whose values are checked as they are asked for."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from ....backends.documents import read_json
from ....backends.errors import UsageError

T = TypeVar("T")

_KINDS = {str: "text", int: "a whole number", bool: "true or false", list: "a list", dict: "an object"}


@dataclass(frozen=True)
class Config:
    path: Path
    values: Mapping[str, Any]
    prefix: str = ""
    """The keys that lead here."""

    @staticmethod
    def read(path: Path) -> "Config":
        document = read_json(path)
        if not isinstance(document, dict):
            raise UsageError(f"{path}: damaged: it holds no JSON object")
        return Config(path, document)

    def __bool__(self) -> bool:
        return bool(self.values)

    def get(self, key: str, kind: type[T]) -> T | None:
        value = self.values.get(key)
        if value is not None and type(value) is not kind:
            raise self.broken(key, f"must be {_KINDS[kind]}, not {json.dumps(value)[:60]}")
        return value

    def need(self, key: str, kind: type[T]) -> T:
        value = self.get(key, kind)
        if value is None:
            raise self.broken(key, "is missing")
        return value

    def section(self, key: str) -> "Config":
        return Config(self.path, self.get(key, dict) or {}, f"{self.prefix}{key}.")

    def texts(self, key: str) -> list[str]:
        values = self.get(key, list) or []
        if not all(isinstance(value, str) for value in values):
            raise self.broken(key, "must be a list of names")
        return values

    def sections(self, key: str) -> list["Config"]:
        values = self.get(key, list) or []
        if not all(isinstance(value, dict) for value in values):
            raise self.broken(key, "must be a list of objects")
        return [Config(self.path, value, f"{self.prefix}{key}.") for value in values]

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
        sides = self.need(key, list)
        if len(sides) != 2 or not all(type(side) is int and side > 0 for side in sides):
            raise self.broken(key, f"must be two sizes, not {json.dumps(sides)[:60]}")
        return f"{sides[0]}x{sides[1]}"

    def place_of(self, key: str) -> str:
        return f"{key} in {self.path.name}"

    def broken(self, key: str, problem: str) -> UsageError:
        return UsageError(f"{self.path}: {self.prefix}{key} {problem}")

    def unknown(self, format: str, known: str) -> UsageError:
        return UsageError(f"{self.path}: audit does not read {format}; it reads {known}")
