"""An audit from its folders to its results, one for each module."""

from collections import defaultdict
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
from ...reports.model import SETTINGS, Audit, Cause, Closeness, ModuleFacts, Result, Run, Verdict
from ...reports.words import natural_order, some
from .alone.codes_and_scales import flaws_in_values, read_values
from .alone.gguf_blocks import flaws_in_blocks, read_blocks
from .alone.missing import absences
from .alone.plain import flaws_in_plain
from .alone.settings import implausible_settings
from .alone.siblings import Siblings
from .alone.sizes import wrong_sizes
from .alone.static_scales import flaws_in_scales
from .alone.trained.marks import Marks
from .checkpoint import Checkpoint, model_at
from .files.fingerprints import digest_of, of_contents, of_headers
from .files.folder import StoredModule
from .files.names import common_name, layer_and_kind
from .flaws import Comparison, Flaw, gathered
from .formats.unquantized import UnquantizedReader
from .gguf.model import GgufModel
from .gguf.weight import GgufWeight
from .locating import base_model_of, located, parts_of
from .original.accounting import left_out
from .original.comparer import Comparer
from .original.configs import changed_settings
from .original.devices import device_for
from .original.metadata import changed_metadata
from .original.model import Original, is_comparable
from .workers import in_parallel

_COMPARED_CODES = 16
"""Holding a byte of codes against the original takes about so many times as long as a byte of a plain tensor."""
# After these a comparison with the original would only say the same again.
_UNDECODABLE = ("non-finite-scale", "non-finite-weight", "unusable-global-scale", "vanished-scale", "negative-scale")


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
    auditor: "_Auditor"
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


def _auditors(path: Path, their_path: Path | None, device: str | None) -> list["_Auditor"]:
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
        auditors.append(_Auditor(checkpoint, original, part, chosen))
    if all(isinstance(each.checkpoint.reader, UnquantizedReader) for each in auditors):
        raise UsageError(f"{path}: none of the pipeline's parts is quantized; the original goes after --original")
    return auditors


class _Auditor:
    def __init__(self, checkpoint: Checkpoint, original: Original | None, part: str, device: str) -> None:
        self.checkpoint = checkpoint
        self.original = original
        self.part = part
        self.device = device
        self._siblings = Siblings(checkpoint)
        self._comparer = Comparer(original, device) if original else None
        self._marks = Marks(checkpoint)
        self._by_name: dict[str, list[Flaw]] = defaultdict(list)
        flaws = [*checkpoint.folder.index_flaws(), *wrong_sizes(checkpoint), *checkpoint.reader.flaws()]
        missing = list(absences(checkpoint))
        if original:
            ours = checkpoint.folder
            flaws += changed_metadata(ours, original) if isinstance(ours, GgufModel) else changed_settings(original)
            missing = _joined(missing, list(left_out(original)))
        else:
            flaws += implausible_settings(checkpoint.folder.architecture)
        for name, flaw in (*flaws, *missing):
            self._by_name[name].append(flaw)

    def modules(self) -> list[StoredModule]:
        """In the model's order, with those that are absent."""
        modules = {name: StoredModule(name, {}) for name in self._by_name} | self.checkpoint.modules
        return sorted(modules.values(), key=lambda module: natural_order(module.name))

    def name_of(self, module: str) -> str:
        """As a report has it."""
        name = self.checkpoint.folder.name_of(module)
        if not self.part:
            return name
        return name.replace(SETTINGS, f"{SETTINGS}{self.part}/") if name.startswith(SETTINGS) else f"{self.part}/{name}"

    def cost_of(self, module: StoredModule) -> int:
        """In bytes of a plain tensor."""
        return module.size * (_COMPARED_CODES if self.original and module.is_quantized else 1)

    def result(self, module: StoredModule) -> Result:
        parsed = self.checkpoint.read(module)
        values = [read_blocks(each) if isinstance(each, GgufWeight) else read_values(each) for each in parsed.weights]
        flaws = [*self._by_name.get(module.name, ()), *parsed.flaws]
        flaws += flaws_in_scales(module, parsed, self.checkpoint)
        flaws += flaws_in_plain(module, parsed, self.checkpoint.folder.architecture)
        flaws += flaws_in_values(module, parsed.weights, values)
        if parsed.weights and isinstance(parsed.weights[0], GgufWeight):
            flaws += flaws_in_blocks(values)
        comparison = Comparison()
        if module.tensors:
            flaws += self._siblings.flaws(module, parsed, max((each.peak for each in values), default=0.0))
            is_undecodable = any(flaw.id in _UNDECODABLE and flaw.verdict is Verdict.WRONG for flaw in flaws)
            if self._comparer and not is_undecodable:
                comparison = self._comparer.of(module, parsed)
            elif not self._comparer and not any(flaw.verdict is Verdict.WRONG for flaw in flaws):
                flaws += self._marks.flaws(parsed.weights)
        flaws = sorted(gathered([*flaws, *comparison.flaws]), key=lambda flaw: (-flaw.verdict.rank, not flaw.excerpt))
        without_a_label = "unknown" if module.is_quantized else ""
        format = parsed.format.label if parsed.format else without_a_label
        name = self.name_of(module.name)
        result = Result(
            Verdict.VALID,
            format or "unquantized",
            name,
            ("checkpoint",),
            excerpt=next((flaw.excerpt for flaw in flaws if flaw.excerpt), None),
            blocks=sum(weight.grid.count for weight in parsed.weights),
            module=ModuleFacts(
                *layer_and_kind(name),
                format,
                comparison.closeness,
                comparison.error,
                comparison.detail,
                comparison.ratio,
                bool(module.tensors),
            ),
        )
        worded = self.checkpoint.folder.in_its_own_words
        causes = [
            Cause(flaw.id, flaw.verdict, worded(flaw.text), None, flaw.blocks, flaw.excerpt and flaw.excerpt.block)
            for flaw in flaws
        ]
        is_identical = comparison.closeness in (Closeness.IDENTICAL, Closeness.UNCHANGED)
        return result.with_causes(causes, Verdict.IDENTICAL if is_identical else Verdict.VALID)


def _joined(by_config: list[tuple[str, Flaw]], by_original: list[tuple[str, Flaw]]) -> list[tuple[str, Flaw]]:
    """The original knows better what is missing. But a layer or an expert that is absent as a whole is named once."""
    theirs = [common_name(name) for name, _ in by_original]
    wholes = {common_name(name): (name, flaw) for name, flaw in by_config if name.rpartition(".")[2].isdigit()}
    parts = (each for each, name in zip(by_original, theirs, strict=True) if wholes.keys().isdisjoint(_ancestors(name)))
    return [*wholes.values(), *parts]


def _ancestors(name: str) -> list[str]:
    words = name.split(".")
    return [".".join(words[:length]) for length in range(1, len(words))]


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
    return [job for job in jobs if job.module.name.startswith(SETTINGS) or any(matches(job, one) for one in patterns)]


def _share(jobs: list[_Job], index: int, count: int) -> list[_Job]:
    """The largest are dealt first, back and forth, so that the shards take equally long."""
    by_size = sorted(range(len(jobs)), key=lambda position: -jobs[position].module.size)
    ours = (position for turn, position in enumerate(by_size) if turn % (2 * count) in (index, 2 * count - 1 - index))
    return [jobs[position] for position in sorted(ours)]


def _empty_run(
    request: AuditRequest, command: str, path: Path, auditors: Sequence["_Auditor"], chosen: Sequence[_Job]
) -> Run:
    checkpoints = [each.checkpoint for each in auditors]
    originals = [each.original for each in auditors if each.original]
    folders = [each.folder for each in (*checkpoints, *originals)]
    digest = of_headers(folders)
    is_a_part = request.shard[1] > 1 or bool(request.tensors)
    unread = (file for folder in folders for file in sorted(safetensors_in(folder.path) - set(folder.files)))
    notes = [f"{file} was not read, since transformers does not load it" for file in unread]
    ours = checkpoints[0].folder
    unknown = ours.architecture_name if isinstance(ours, GgufModel) and request.original and not originals else None
    index, count = request.shard
    formats = (f"{each.part}: {each.checkpoint.reader.name}".removeprefix(": ") for each in auditors)
    return Run(
        command,
        {"samebits": VERSION, "torch": str(torch.__version__), "hardware": "cpu"},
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
