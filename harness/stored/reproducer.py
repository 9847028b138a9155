"""Reproducers: one input as raw bits, with what it showed, where, and on which versions.

The file is safetensors. Besides `x` it holds the first backend's canonical output, so `samebits judge` reads it too.
"""

import json
from dataclasses import dataclass
from pathlib import Path

from safetensors.torch import save

from ...backends.errors import UsageError
from ...backends.protocol import Quantized, Task
from ...backends.spec.recipes import Recipe
from ...cases.files import reading
from ...reports import json_report
from ...reports.model import BackendInfo
from . import storage
from .output_file import read_tensors

FORMAT = 1


@dataclass(frozen=True)
class Header:
    recipe: str
    backends: tuple[BackendInfo, ...]
    cause: str
    text: str
    found_in: str
    environment: dict[str, str]
    variation: str | None = None
    tokens: tuple[int, ...] | None = None
    layout: str | None = None
    alignment: int | None = None


@dataclass(frozen=True)
class Reproducer:
    path: Path
    header: Header

    @staticmethod
    def read(path: Path) -> "Reproducer":
        _, metadata = read_tensors(path)
        if "samebits" not in metadata:
            raise UsageError(f"{path}: not a reproducer; to judge a kernel's own output file, use samebits judge")
        with reading(path):
            document = json.loads(metadata["samebits"])
            json_report.check_format(document, FORMAT, path, "reproducer")
            return Reproducer(path, json_report.rebuild(Header, document))

    @property
    def id(self) -> str:
        return self.path.name

    def task(self, recipe: Recipe, device: str) -> Task:
        (tensors, _), header = read_tensors(self.path), self.header
        task = Task(recipe, tensors["x"], header.tokens, tensors.get("input_scales"), header.layout, header.alignment)
        return task.to(device)


def write(path: Path, header: Header, task: Task, output: Quantized | None) -> None:
    tensors = storage.input_tensors(task) | (storage.output_tensors(output) if output else {})
    document = json.dumps({"format": FORMAT} | json_report.plain(header))
    storage.write_file(path, save(tensors, {"samebits": document}))
