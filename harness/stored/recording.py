"""Recordings: a backend's outputs, saved on one machine and compared on another.

A recording is a folder. `manifest.json` has the format version, the backend, the environment and an entry per case;
the outputs are in safetensors files, whose checksums it holds. A seeded input is stored as its id and fingerprint.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from safetensors.torch import save
from torch import Tensor

from ...backends.base import Backend, RecordedFailure
from ...backends.documents import read_json
from ...backends.errors import UsageError
from ...backends.machine.library import Availability
from ...backends.spec import Quantized, Recipe, Task
from ...backends.spec.quantized import STORED_FIELDS
from ...backends.spec.task import OPERANDS
from ...cases.case import Case
from ...cases.files import held_open, reading
from ...cases.source import Source
from ...reports import json_report
from ...reports.model import BackendInfo, is_case_id
from .files import writing
from .tensors import fingerprint, gather_settings, spread_settings, storable

FORMAT = 1
MANIFEST = "manifest.json"
_FILE_BYTES = 2**28
_LISTS = {"entries", "without_output"}


@dataclass(frozen=True)
class Entry:
    recipe: str
    case: str
    fingerprint: str
    file: str
    prefix: str
    """Its tensors are named `prefix/field`."""
    settings: dict[str, Any]
    refusal: str | None = None
    failure: tuple[str, ...] = ()
    """Its cause and its text."""


@dataclass(frozen=True)
class Manifest:
    backend: BackendInfo
    environment: dict[str, str]
    checksums: dict[str, str]
    dialects: dict[str, dict[str, str]]
    """The adapter's first guess at its dialect, by recipe."""
    entries: list[Entry]
    remarks: dict[str, list[str]] = field(default_factory=dict)
    """By recipe."""
    without_output: list[Entry] = field(default_factory=list)
    """The cases that the backend declined or failed on."""


@dataclass(frozen=True)
class Recorded:
    """One call, on its way into a recording."""

    source: Source
    task: Task
    output: Quantized | None = None
    dialect: Mapping[str, str] = field(default_factory=dict)
    remarks: tuple[str, ...] = ()
    refusal: str | None = None
    failure: tuple[str, ...] = ()


def write(path: Path, backend: BackendInfo, environment: dict[str, str], outputs: Iterable[Recorded]) -> int:
    """Returns the number of cases. An earlier recording at `path` is replaced; nothing else is."""
    if path.exists() and not (path.is_dir() and (not any(path.iterdir()) or _holds_only_a_recording(path))):
        raise UsageError(f"{path} exists and is not a recording, so it is left as it is")
    manifest = Manifest(backend, environment, checksums={}, dialects={}, entries=[])
    with writing(path.resolve()) as folder:
        writer = _Writer(folder, manifest)
        for recorded in outputs:
            writer.add(recorded)
        if not manifest.entries:
            raise UsageError(f"{backend.name} took none of the cases, so nothing was recorded")
        writer.finish()
    return len(manifest.entries)


class _Writer:
    def __init__(self, folder: Path, manifest: Manifest) -> None:
        folder.mkdir()
        self._folder = folder
        self._manifest = manifest
        self._pending: dict[str, Tensor] = {}

    def add(self, recorded: Recorded) -> None:
        manifest = self._manifest
        task = recorded.task
        recipe = str(task.recipe)
        prefix = str(len(manifest.entries) + len(manifest.without_output))
        entry = Entry(recipe, recorded.source.id, fingerprint(task), self._file, prefix, task.settings())
        entry = replace(entry, refusal=recorded.refusal, failure=recorded.failure)
        (manifest.entries if recorded.output else manifest.without_output).append(entry)
        manifest.dialects[recipe] = dict(recorded.dialect or manifest.dialects.get(recipe, {}))
        manifest.remarks[recipe] = list(dict.fromkeys([*manifest.remarks.get(recipe, ()), *recorded.remarks]))
        tensors = recorded.output.fields() if recorded.output else {}
        if not recorded.source.follows_from_id:
            tensors |= task.operands()
        self._pending |= {f"{prefix}/{name}": tensor for name, tensor in storable(tensors).items()}
        if sum(tensor.nbytes for tensor in self._pending.values()) > _FILE_BYTES:
            self._flush()

    def finish(self) -> None:
        if any(entry.file == self._file for entry in (*self._manifest.entries, *self._manifest.without_output)):
            self._flush()
        document = {"format": FORMAT} | json_report.plain(self._manifest)
        for key in _LISTS:
            document[key] = [spread_settings(entry) for entry in document[key]]
        (self._folder / MANIFEST).write_text(json.dumps(document, indent=1) + "\n", encoding="utf-8")

    @property
    def _file(self) -> str:
        return f"outputs-{len(self._manifest.checksums)}.safetensors"

    def _flush(self) -> None:
        data = save(self._pending)
        (self._folder / self._file).write_bytes(data)
        self._manifest.checksums[self._file] = hashlib.sha256(data).hexdigest()
        self._pending.clear()


def _holds_only_a_recording(path: Path) -> bool:
    ours = all(file.name == MANIFEST or file.match("outputs-*.safetensors") for file in path.iterdir())
    if not ours or not (path / MANIFEST).is_file():
        return False
    try:
        return {"format", "backend", "checksums", "entries"} <= read_json(path / MANIFEST, dict).keys()
    except UsageError:
        return False


@dataclass(frozen=True)
class RecordedCase(Source):
    """A recording's input: made again from its id, or read back if it was stored."""

    folder: Path
    entry: Entry

    @property
    def id(self) -> str:
        return self.entry.case

    def tensors(self) -> dict[str, Tensor]:
        path = self.folder / self.entry.file
        with reading(path):
            file = held_open(path)
            held = _names_in(file)
            names = {name: f"{self.entry.prefix}/{name}" for name in (*OPERANDS.values(), *STORED_FIELDS)}
            return {name: file.get_tensor(stored).clone() for name, stored in names.items() if stored in held}

    @property
    def reach(self) -> str:
        return Case.parse(self.id).reach if is_case_id(self.id) else "ordinary"

    @property
    def is_small(self) -> bool:
        return is_case_id(self.id) and Case.parse(self.id).is_small

    def task(self, recipe: Recipe, device: str) -> Task:
        entry = self.entry
        tensors = self.tensors()
        if "x" in tensors:
            task = Task.restore(recipe, tensors, entry.settings)
        else:
            task = Case.parse(entry.case).task(recipe, "cpu")
        if fingerprint(task) != entry.fingerprint:
            raise UsageError(f"{self.folder}: case {entry.case} does not give the bits that were recorded")
        return task.to(device)


@lru_cache(maxsize=2)
def _names_in(file: Any) -> frozenset[str]:
    return frozenset(file.keys())


class Recording(Backend):
    """A recording as a backend. It declines any input that it does not hold."""

    device = "any"
    trusted = True
    replays = True

    def __init__(self, folder: Path) -> None:
        self.manifest = _read_manifest(folder)
        self.name = f"{self.manifest.backend.name}@{folder.resolve().name}"
        self.hardware = self.manifest.backend.hardware
        entries = (*self.manifest.without_output, *self.manifest.entries)
        self.recipes = list(self.manifest.dialects)
        self.cases = [(Recipe.parse(entry.recipe), RecordedCase(folder, entry)) for entry in entries]
        # Diagnosis asks for the dialect of a nested codebook under its recipe without the nesting.
        self._dialects = {Recipe.parse(text).without_nesting: each for text, each in self.manifest.dialects.items()}
        self._by_input = {(recipe, case.entry.fingerprint): case for recipe, case in self.cases}

    def availability(self) -> Availability:
        return Availability(self.manifest.backend.version)

    def offers(self, recipe: Recipe) -> bool:
        return str(recipe) in self.manifest.dialects

    def dialect(self, recipe: Recipe, device: str) -> Mapping[str, str]:
        return self.manifest.dialects.get(str(recipe), self._dialects.get(recipe, {}))

    def remarks(self, recipe: Recipe) -> tuple[str, ...]:
        return tuple(f"When recorded, {remark}" for remark in self.manifest.remarks.get(str(recipe), ()))

    def declines(self, task: Task) -> str | None:
        return None

    def quantize(self, task: Task) -> Quantized:
        case = self._by_input.get((task.recipe, fingerprint(task)))
        if case is None:
            raise NotImplementedError("has no output for this input")
        if case.entry.failure:
            raise RecordedFailure(*case.entry.failure)
        if case.entry.refusal:
            raise NotImplementedError(case.entry.refusal)
        return Quantized.from_fields(case.tensors())


def _read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        problem = f"not a recording: no {MANIFEST} in it" if folder.exists() else "no such file"
        raise UsageError(f"{folder}: {problem}")
    with reading(path):
        document = read_json(path, dict)
        json_report.check_format(document, FORMAT, path, "recording")
        for key in _LISTS & document.keys():
            document[key] = [gather_settings(entry) for entry in document[key]]
        manifest = json_report.rebuild(Manifest, document)
    for name in {entry.file for entry in (*manifest.entries, *manifest.without_output)}:
        if Path(name).name != name:
            raise UsageError(f"{path}: damaged: {name!r} is not a file of the recording")
        with reading(folder / name), (folder / name).open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != manifest.checksums.get(name):
                raise UsageError(f"{folder / name}: damaged: its checksum is not the one in {MANIFEST}")
    return manifest
