"""Reproducers: one input as raw bits, with what it showed, where, and on which versions.

The file is safetensors. Besides `x` it holds the first backend's canonical output, so `samebits judge` reads it too.
"""

import hashlib
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors.torch import save

from ...backends.errors import UsageError
from ...backends.spec import Quantized, Recipe, Task
from ...cases.case import Case
from ...cases.files import reading
from ...cases.source import Source
from ...reports import json_report
from ...reports.model import BackendInfo, is_case_id
from .files import write_file
from .tensors import gather_settings, read_tensors, spread_settings, storable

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
    settings: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Reproducer(Source):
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
            return Reproducer(path, json_report.rebuild(Header, gather_settings(document)))

    @property
    def id(self) -> str:
        return self.path.name

    @property
    def reach(self) -> str:
        found_in = self.header.found_in
        return Case.parse(found_in).reach if is_case_id(found_in) else "ordinary"

    def task(self, recipe: Recipe, device: str) -> Task:
        tensors, _ = read_tensors(self.path)
        return Task.restore(recipe, tensors, self.header.settings).to(device)


def file_name(info: BackendInfo) -> str:
    """Backends that differ in their folder or their options get different names."""
    name = re.sub(r"\W+", "_", Path(info.name).name, flags=re.ASCII).strip("_")[:60]
    if "/" not in info.spec and "," not in info.spec and len(info.spec) <= 60:
        return name
    return f"{name}_{hashlib.sha256(info.spec.encode(errors='replace')).hexdigest()[:6]}"


def write(path: Path, header: Header, task: Task, output: Quantized | None) -> None:
    tensors = task.operands()
    if output:
        tensors |= output.fields()
    document = {"format": FORMAT} | spread_settings(json_report.plain(header))
    write_file(path, save(storable(tensors), {"samebits": json.dumps(document)}))
