"""Everything that may stand where a backend is named, taken apart."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ...backends.errors import choose, comma_list, fold
from ...backends.registry import backend_names, is_function


@dataclass(frozen=True)
class BackendSpec:
    """`TARGET[,option=value...]`. Its text is the key under which parent and worker know the backend."""

    kind: Literal["named", "function", "recording", "file"]
    target: str
    options: str
    """Without `python=`."""
    python: str | None
    """The interpreter or the environment to run it in."""

    @staticmethod
    def parse(text: str) -> "BackendSpec":
        target, *items = text.split(",")
        python = next((item for item in items if fold(item).startswith("python=")), None)
        options = ",".join(item for item in items if item != python)
        return BackendSpec(_kind_of(target), target, options, python and python.partition("=")[2])

    @property
    def path(self) -> Path:
        return Path(self.target).expanduser()

    @property
    def is_users_kernel(self) -> bool:
        """Whether it computes one recipe, which its user has to name."""
        return self.kind in ("function", "file")


def canonical(text: str) -> str:
    """A named backend under its proper spelling."""
    spec = BackendSpec.parse(text)
    if spec.kind != "named":
        return text
    return choose(spec.target, backend_names(), "backend") + text.removeprefix(spec.target)


def split_specs(typed: Sequence[str], spelling: Callable[[str], str] = canonical) -> list[str]:
    """Commas separate backends, except before an option."""
    specs: list[str] = []
    for word in comma_list(typed):
        if "=" in word and specs:
            specs[-1] += f",{word}"
        else:
            specs.append(word)
    return list(dict.fromkeys(map(spelling, specs)))


def runs_own_code(text: str) -> bool:
    """Whether loading it imports a file or starts a program that the text names."""
    spec = BackendSpec.parse(text)
    return is_function(spec.target) or spec.python is not None


def same_backend(one: str, other: str) -> bool:
    """A function is the same however its file is reached: by any path, or as a module."""
    if one == other or ":" not in one or ":" not in other:
        return one == other
    (file, name), (other_file, other_name) = _located(one), _located(other)
    return name == other_name and (file.endswith(other_file) or other_file.endswith(file))


def _located(function: str) -> tuple[str, str]:
    place, _, name = function.rpartition(":")
    return str(Path(place).resolve()) if place.endswith(".py") else f"/{place.replace('.', '/')}.py", name


def _kind_of(target: str) -> Literal["named", "function", "recording", "file"]:
    if fold(target) in map(fold, backend_names()):
        return "named"
    if target.endswith(".safetensors"):
        return "file"
    if Path(target).is_dir():
        return "recording"
    if is_function(target):
        return "function"
    return "recording" if "/" in target or Path(target).exists() else "named"
