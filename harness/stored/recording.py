"""Recordings: a backend's outputs, saved on one machine and compared on another.

A recording is a folder. `manifest.json` has the format version, the backend, the environment and an entry per case;
the outputs are in safetensors files, whose checksums it holds. A seeded input is stored as its id and fingerprint.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from safetensors.torch import save
from torch import Tensor

from ...backends.errors import UsageError
from ...backends.protocol import Availability, Quantized, Task
from ...backends.spec.recipes import Recipe
from ...cases.case import Case, Source
from ...cases.files import open_safetensors, reading
from ...reports import json_report
from ...reports.model import BackendInfo
from . import storage

FORMAT = 1
MANIFEST = "manifest.json"
_FILE_BYTES = 2**28


@dataclass(frozen=True)
class Entry:
    recipe: str
    case: str
    fingerprint: str
    file: str
    prefix: str
    """Its tensors are named `prefix/field`."""
    tokens: tuple[int, ...] | None = None
    layout: str | None = None
    alignment: int | None = None


@dataclass(frozen=True)
class Manifest:
    backend: BackendInfo
    environment: dict[str, str]
    checksums: dict[str, str]
    dialects: dict[str, dict[str, str]]
    """The adapter's first guess at its dialect, by recipe."""
    entries: tuple[Entry, ...]
    remarks: dict[str, list[str]] = field(default_factory=dict)
    """By recipe."""


@dataclass(frozen=True)
class About:
    """What is recorded once for a recipe."""

    dialect: Mapping[str, str]
    remarks: tuple[str, ...]


def is_recording(path: Path) -> bool:
    return (path / MANIFEST).is_file()


def write(
    path: Path,
    backend: BackendInfo,
    environment: dict[str, str],
    outputs: Iterable[tuple[Source, Task, Quantized, About]],
) -> int:
    """Returns the number of cases. An earlier recording at `path` is replaced; nothing else is."""
    if path.exists() and not (path.is_dir() and (not any(path.iterdir()) or _holds_only_a_recording(path))):
        raise UsageError(f"{path} exists and is not a recording, so it is left as it is")
    entries: list[Entry] = []
    checksums: dict[str, str] = {}
    dialects: dict[str, dict[str, str]] = {}
    remarks: dict[str, list[str]] = {}
    pending: dict[str, Tensor] = {}
    with storage.writing(path.resolve()) as folder:
        folder.mkdir()

        def flush() -> None:
            data = save(pending)
            (folder / entries[-1].file).write_bytes(data)
            checksums[entries[-1].file] = hashlib.sha256(data).hexdigest()
            pending.clear()

        for source, task, output, about in outputs:
            tensors = storage.output_tensors(output)
            if not isinstance(source, Case) or source.family == "classic":
                tensors |= storage.input_tensors(task)
            recipe, file, prefix = str(task.recipe), f"outputs-{len(checksums)}.safetensors", str(len(entries))
            extras = (task.tokens, task.layout, task.alignment)
            entries.append(Entry(recipe, source.id, storage.fingerprint(task), file, prefix, *extras))
            dialects[recipe] = dict(about.dialect)
            remarks[recipe] = list(dict.fromkeys([*remarks.get(recipe, ()), *about.remarks]))
            pending |= {f"{prefix}/{name}": tensor for name, tensor in tensors.items()}
            if sum(tensor.nbytes for tensor in pending.values()) > _FILE_BYTES:
                flush()
        if not entries:
            raise UsageError(f"{backend.name} took none of the cases, so nothing was recorded")
        if pending:
            flush()
        manifest = json_report.plain(Manifest(backend, environment, checksums, dialects, tuple(entries), remarks))
        (folder / MANIFEST).write_text(json.dumps({"format": FORMAT} | manifest, indent=1) + "\n", encoding="utf-8")
    return len(entries)


def _holds_only_a_recording(path: Path) -> bool:
    ours = all(file.name == MANIFEST or file.match("outputs-*.safetensors") for file in path.iterdir())
    return ours and is_recording(path) and any(path.glob("outputs-*.safetensors"))


@dataclass(frozen=True)
class RecordedCase:
    """A recording's input: made again from its id, or read back if it was stored."""

    folder: Path
    entry: Entry

    @property
    def id(self) -> str:
        return self.entry.case

    def tensors(self) -> dict[str, Tensor]:
        path, prefix = self.folder / self.entry.file, f"{self.entry.prefix}/"
        with reading(path), open_safetensors(path) as file:
            names = (name for name in file.keys() if name.startswith(prefix))  # noqa: SIM118
            return {name.removeprefix(prefix): file.get_tensor(name) for name in names}

    def task(self, recipe: Recipe, device: str) -> Task:
        entry, tensors = self.entry, self.tensors()
        if "x" in tensors:
            task = Task(recipe, tensors["x"], entry.tokens, tensors.get("input_scales"), entry.layout, entry.alignment)
        else:
            task = Case.parse(entry.case).task(recipe, "cpu")
        if storage.fingerprint(task) != entry.fingerprint:
            raise UsageError(f"{self.folder}: case {entry.case} does not give the bits that were recorded")
        return task.to(device)


class Recording:
    """A recording as a backend. It declines any input that it does not hold."""

    device, trusted = "any", True

    def __init__(self, folder: Path) -> None:
        self.manifest = _read_manifest(folder)
        self.name = f"{self.manifest.backend.name}@{folder.resolve().name}"
        self.cases = [(Recipe.parse(entry.recipe), RecordedCase(folder, entry)) for entry in self.manifest.entries]
        self._by_input = {(recipe, case.entry.fingerprint): case for recipe, case in self.cases}

    def availability(self) -> Availability:
        return Availability(self.manifest.backend.version)

    def offers(self, recipe: Recipe) -> bool:
        return str(recipe) in self.manifest.dialects

    def dialect(self, recipe: Recipe, device: str) -> Mapping[str, str]:
        whole = recipe.but(nested="true") if recipe.scheme == "codebook" and not self.offers(recipe) else recipe
        return self.manifest.dialects.get(str(whole), {})

    def remarks(self, recipe: Recipe) -> tuple[str, ...]:
        return tuple(f"When recorded, {remark}" for remark in self.manifest.remarks.get(str(recipe), ()))

    def declines(self, task: Task) -> str | None:
        return None

    def quantize(self, task: Task) -> Quantized:
        case = self._by_input.get((task.recipe, storage.fingerprint(task)))
        if case is None:
            raise NotImplementedError("has no output for this input")
        return storage.output_from(case.tensors())


def _read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    with reading(path):
        document = json.loads(path.read_bytes())
        json_report.check_format(document, FORMAT, path, "recording")
        manifest = json_report.rebuild(Manifest, document)
    for name in {entry.file for entry in manifest.entries}:
        if Path(name).name != name:
            raise UsageError(f"{path}: damaged: {name!r} is not a file of the recording")
        with reading(folder / name), (folder / name).open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != manifest.checksums.get(name):
                raise UsageError(f"{folder / name}: damaged: its checksum is not the one in {MANIFEST}")
    return manifest
