"""An audit from what the user has named to its results."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch

from ...backends.errors import UsageError
from ...backends.version import VERSION
from ...cases.files import name_matches
from ...cases.model_folders import safetensors_in
from ...reports.coverage import with_coverage
from ...reports.model import Audit, Result, Run, is_a_setting
from ...reports.words import some
from .auditor import Auditor
from .checkpoint import Checkpoint, model_at
from .files.fingerprints import digest_of, of_contents, of_headers
from .files.folder import StoredModule
from .formats.unquantized import UnquantizedReader
from .gguf.model import GgufModel
from .locating import base_model_of, located, parts_of
from .original.devices import device_for
from .original.model import Original, is_comparable
from .original.settings.companions import changed_pipeline
from .original.settings.tokenizers import note_on_tokenizers
from .workers import in_parallel


@dataclass(frozen=True)
class AuditRequest:
    folder: Path
    original: Path | None = None
    tensors: Sequence[str] = ()
    shard: tuple[int, int] = (0, 1)
    strict: bool = False
    allow: tuple[str, ...] = ()
    download: bool = False
    device: str | None = None
    """None for the GPU, where it is worth starting."""


class _Job(NamedTuple):
    auditor: Auditor
    module: StoredModule

    @property
    def name(self) -> str:
        return self.auditor.name_of(self.module.name)


def audit(request: AuditRequest, command: str = "", advance: Callable[[int, int, str], None] | None = None) -> Run:
    """After Ctrl-C it returns the results so far. Progress is in MiB."""
    path = located(request.folder, request.download)
    their_path = located(request.original, request.download) if request.original else None
    auditors = _auditors(path, their_path, request.device)
    chosen = _chosen([_Job(each, module) for each in auditors for module in each.modules()], request.tensors)
    jobs = _share(chosen, *request.shard)
    run = _empty_run(request, command, path, auditors, chosen)
    run = replace(run, is_an_empty_shard=bool(chosen and not jobs))
    sizes = [job.auditor.cost_of(job.module) for job in jobs]
    total, done = sum(job.module.size for job in jobs), 0
    results: dict[int, Result] = {}
    on_a_gpu = any(each.device != "cpu" for each in auditors)
    try:
        with closing(in_parallel(lambda job: jobs[job].auditor.result(jobs[job].module), sizes, on_a_gpu)) as ended:
            for number, result in ended:
                results[number] = result
                done += jobs[number].module.size
                if advance:
                    advance(done >> 20, (total >> 20) + 1, result.case)
    except KeyboardInterrupt:
        run = replace(run, interrupted=True)
    run = replace(run, results=tuple(results[number] for number in sorted(results)))
    return run if run.interrupted else with_coverage(run)


def _auditors(path: Path, their_path: Path | None, device: str | None) -> list[Auditor]:
    """One for a model, and one for each part of a pipeline."""
    parts = parts_of(path)
    if parts and their_path and (absent := set(parts) ^ set(parts_of(their_path))):
        raise UsageError(f"{their_path}: the original is another pipeline: only one of the two has {min(absent)}")
    auditors = []
    for part in parts or [""]:
        checkpoint = Checkpoint(path / part, is_a_part=bool(part))
        theirs = model_at(their_path / part) if their_path else None
        original = Original(theirs, checkpoint) if theirs and is_comparable(theirs, checkpoint.folder) else None
        size = sum(stored.size for stored in original.folder.listing) if original else 0
        chosen = device if device and original else device_for(size, isinstance(checkpoint.folder, GgufModel))
        auditors.append(Auditor(checkpoint, original, part, chosen))
        if theirs and not original:
            auditors[-1].note_an_unused_original()
    if parts and their_path:
        auditors[0].speak_for_the_pipeline(list(changed_pipeline(path, their_path, parts)))
    if all(isinstance(each.checkpoint.reader, UnquantizedReader) for each in auditors):
        raise UsageError(f"{path}: none of the pipeline's parts is quantized; the original goes after --original")
    return auditors


def _chosen(jobs: list[_Job], patterns: Sequence[str]) -> list[_Job]:
    """A module is judged whole if its name matches, or that of any of its tensors. The config concerns them all."""

    def matches(job: _Job, pattern: str) -> bool:
        names = (job.name, *(stored.name for stored in job.module.tensors.values()))
        return any(name_matches(name, pattern) for name in names)

    for pattern in patterns:
        if not any(matches(job, pattern) for job in jobs):
            names = some([job.name for job in jobs], 3)
            raise UsageError(f"no tensor's name matches {pattern!r}; the modules are {names}")
    if not patterns:
        return jobs
    return [job for job in jobs if is_a_setting(job.name) or any(matches(job, one) for one in patterns)]


def _share(jobs: list[_Job], index: int, count: int) -> list[_Job]:
    """The largest are dealt first, back and forth, so that the shards take equally long."""
    by_size = sorted(range(len(jobs)), key=lambda position: -jobs[position].module.size)
    ours = (position for turn, position in enumerate(by_size) if turn % (2 * count) in (index, 2 * count - 1 - index))
    return [jobs[position] for position in sorted(ours)]


def _empty_run(
    request: AuditRequest, command: str, path: Path, auditors: Sequence[Auditor], chosen: Sequence[_Job]
) -> Run:
    checkpoints = [each.checkpoint for each in auditors]
    originals = [each.original for each in auditors if each.original]
    folders = [each.folder for each in (*checkpoints, *originals)]
    digest = of_headers(folders)
    is_a_part = request.shard[1] > 1 or bool(request.tensors)
    unread = (file for folder in folders for file in sorted(safetensors_in(folder.path) - set(folder.files)))
    notes = [f"{file} was not read, since transformers does not load it" for file in unread]
    notes += filter(None, (note_on_tokenizers(each.checkpoint.folder, each.folder) for each in originals))
    ours = checkpoints[0].folder
    unknown = ours.architecture_name if isinstance(ours, GgufModel) and request.original and not originals else None
    index, count = request.shard
    formats = (f"{each.part}: {each.checkpoint.reader.name}".removeprefix(": ") for each in auditors)
    return Run(
        command,
        {"samebits": VERSION, "torch": str(torch.__version__), "hardware": max(each.device for each in auditors)},
        backends=(),
        results=(),
        require="valid",
        notes=tuple(notes),
        shard=f"{index + 1}/{count}" if count > 1 else None,
        plan=digest_of([digest, *(job.name for job in chosen)]),
        allow=request.allow,
        audit=Audit(
            str(request.folder),
            ", ".join(formats),
            digest,
            str(request.original) if originals else None,
            request.strict,
            contents=of_contents(folders) if is_a_part else None,
            modules=sum(len(each.modules) for each in checkpoints),
            base_model=None if request.original else base_model_of(path),
            unknown_conversion=unknown,
        ),
    )
